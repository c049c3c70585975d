//! Whether a disk can boot here, judged by its boot sector, partition types and UEFI loaders.
//!
//! Firmware that finds nothing to boot waits for ever and says little. A disk that gives no sign
//! of its CPU is let through.

use std::collections::BTreeMap;

use berth_fault::{Code, Fault};

use super::{Disk, SECTOR, field, unusable};

/// A CPU, by the name that images use for it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu(pub &'static str);

impl Cpu {
    pub const HOST: Self = if cfg!(target_arch = "aarch64") { ARM64 } else { AMD64 };
}

pub const AMD64: Cpu = Cpu("amd64");
pub const ARM64: Cpu = Cpu("arm64");
const ARM: Cpu = Cpu("arm");
const RISCV64: Cpu = Cpu("riscv64");

/// GPT partition types, from the Discoverable Partitions Specification.
const PARTITIONS: [(u128, Cpu); 6] = [
    (0x4f68bce3_e8cd_4db1_96e7_fbcaf984b709, AMD64),
    (0xb921b045_1df0_41c3_af44_4c6f280d3fae, ARM64),
    (0x69dad710_2ce4_4e3c_b16c_21a1d49abed3, ARM),
    (0x72ec70a6_cf74_40e6_bd49_4bda08e8f224, RISCV64),
    (0xc31c45e6_3f39_412e_80fb_4809c4980599, Cpu("ppc64le")),
    (0x9e1a2d38_c612_4316_aa26_8b49521e5a8b, Cpu("ppc64le")), // PReP boot
];
const EFI_SYSTEM: u128 = 0xc12a7328_f81f_11d2_ba4b_00a0c93ec93b;

/// The default loader of each CPU, as a FAT folder lists it.
const LOADERS: [(&[u8], &str, Cpu); 4] = [
    (b"BOOTX64 EFI", "BOOTX64.EFI", AMD64),
    (b"BOOTAA64EFI", "BOOTAA64.EFI", ARM64),
    (b"BOOTARM EFI", "BOOTARM.EFI", ARM),
    (b"BOOTRI~1EFI", "BOOTRISCV64.EFI", RISCV64),
];

/// How much of the EFI system partition is searched for them. Its folders are written first.
const SEARCHED: usize = 8 << 20;

/// Whether `head` ends its first sector as a boot sector does.
pub fn is_signed(head: &[u8]) -> bool {
    head.get(510..512) == Some(&[0x55, 0xaa])
}

pub fn check(disk: &Disk, host: Cpu) -> Result<(), Fault> {
    let first = disk.read(0, 512)?;
    if !is_signed(&first) {
        let start = first[..32].escape_ascii().to_string().replace("\\x00", ".");
        return Err(unusable("the file is not a disk that boots")
            .evidence(format!("it has no boot sector or partition table, and starts \"{start}\""))
            .fix("name a whole disk, such as a cloud image: not a web page or a bare filesystem"));
    }
    // Only a PC's BIOS runs code from there.
    let has_code = first[..440].iter().any(|&byte| byte != 0);
    if has_code && host == AMD64 {
        return Ok(());
    }
    let mut signs = signs(disk, &first)?;
    if has_code && signs.is_empty() {
        signs.insert(AMD64, "its boot sector holds code for a PC".into());
    }
    match signs.first_key_value() {
        Some((Cpu(theirs), sign)) if !signs.contains_key(&host) => {
            let summary = format!("the disk is for {theirs}, and this node is {}", host.0);
            Err(Fault::new(Code::WrongArchitectureDisk, summary)
                .evidence(sign)
                .fix(format!("use the {} build of the disk", host.0)))
        }
        _ if host == AMD64 => Err(unusable("the disk has no boot loader that a BIOS can start")
            .evidence("its boot sector holds no code, so it boots by UEFI or not at all")
            .fix("use a disk that also boots by BIOS, as most cloud images do")),
        _ => Ok(()),
    }
}

/// Each CPU that the disk shows a sign of.
fn signs(disk: &Disk, first: &[u8]) -> Result<BTreeMap<Cpu, String>, Fault> {
    let (mut signs, partitions) = (BTreeMap::new(), partitions(disk, first)?);
    for (kind, cpu) in PARTITIONS {
        if partitions.iter().any(|&(found, _)| found == kind) {
            signs.insert(cpu, format!("it has a partition of the type for {}", cpu.0));
        }
    }
    if let Some((_, start)) = partitions.into_iter().find(|&(kind, _)| kind == EFI_SYSTEM) {
        let content = disk.read(start, SEARCHED)?;
        for entry in content.chunks(32).filter(|entry| entry[0] == b'B') {
            if let Some((_, name, cpu)) = LOADERS.iter().find(|(id, ..)| entry.starts_with(id)) {
                signs.insert(*cpu, format!("its UEFI loader is {name}"));
            }
        }
    }
    Ok(signs)
}

/// The GPT type and first byte of each partition. Of an MBR's, only an EFI system partition.
fn partitions(disk: &Disk, first: &[u8]) -> Result<Vec<(u128, u64)>, Fault> {
    let header = disk.read(SECTOR, 512)?;
    if !header.starts_with(b"EFI PART") {
        let entries = first[446..510].chunks(16).filter(|entry| entry[4] == 0xef);
        let start = |entry| u64::from(u32::from_le_bytes(field(entry, 8))) * SECTOR;
        return Ok(entries.map(|entry| (EFI_SYSTEM, start(entry))).collect());
    }
    let offset = |bytes, at| u64::from_le_bytes(field(bytes, at)).saturating_mul(SECTOR);
    let table = disk.read(offset(&header, 72), 128 * 128)?;
    Ok(table.chunks(128).map(|entry| (guid(field(entry, 0)), offset(entry, 32))).collect())
}

/// A GUID's first three groups are stored lowest byte first.
fn guid(mut bytes: [u8; 16]) -> u128 {
    for group in [0..4, 4..6, 6..8] {
        bytes[group].reverse();
    }
    u128::from_be_bytes(bytes)
}
