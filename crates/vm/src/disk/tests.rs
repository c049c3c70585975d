//! Disks made and checked by `qemu-img`, so that berth is not its own witness.

use std::os::unix::fs::{MetadataExt, symlink};

use berth_rig::{require, run};
use tempfile::TempDir;

use super::*;

struct Bench(TempDir);

impl Bench {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn tool(&self, program: &str, package: &str, words: &str) -> String {
        run(require(program, package).args(words.split(' ')).current_dir(self.0.path()))
    }

    fn qemu_img(&self, words: &str) -> String {
        self.tool("qemu-img", "qemu-utils", words)
    }

    /// A raw disk of 16 MiB with a signed boot sector and these `pieces`.
    fn raw(&self, name: &str, pieces: &[(u64, &[u8])]) -> PathBuf {
        let file = File::create(self.path(name)).unwrap();
        file.set_len(16 << 20).unwrap();
        for (at, bytes) in [(510, &[0x55, 0xaa][..])].iter().chain(pieces) {
            file.write_all_at(bytes, *at).unwrap();
        }
        self.path(name)
    }

    fn bios(&self) -> PathBuf {
        self.raw("bios", &[(0, b"\xeb\x63"), (9 << 20, &b"data".repeat(100_000))])
    }

    /// A GPT disk with one partition at 1 MiB, whose type is stored as `kind`.
    fn gpt(&self, kind: u128) -> PathBuf {
        let pieces: [(u64, &[u8]); 4] = [
            (512, b"EFI PART"),
            (512 + 72, &[2]),
            (1024, &kind.to_be_bytes()),
            (1024 + 32, &[0, 8]),
        ];
        self.raw("gpt", &pieces)
    }

    fn uefi(&self, loader: &str) -> PathBuf {
        let disk = self.gpt(0x28732ac1_1ff8_d211_ba4b_00a0c93ec93b);
        fs::write(self.path(loader), "MZ").unwrap();
        self.tool("mformat", "mtools", "-i gpt@@1M -T 16384 -h 64 -s 32 ::");
        self.tool("mmd", "mtools", "-i gpt@@1M ::EFI ::EFI/BOOT");
        self.tool("mcopy", "mtools", &format!("-i gpt@@1M {loader} ::EFI/BOOT"));
        disk
    }

    #[track_caller]
    fn refuses(&self, name: &str, words: &str) {
        let fault = inspect(&self.path(name)).unwrap_err();
        assert_eq!(fault.code, Code::VmDiskUnusable, "{fault}");
        assert!(fault.to_string().contains(words) && fault.fix.is_some(), "{fault}");
    }
}

#[test]
fn every_kind_of_qcow2_reads_as_the_raw_disk_does() {
    let bench = Bench::new();
    let raw = fs::read(bench.bios()).unwrap();
    for options in [
        "-o compat=0.10",
        "-o cluster_size=512",
        "-o cluster_size=2M",
        "-o extended_l2=on",
        "-o preallocation=metadata",
        "-c",
        "-c -o compression_type=zstd,cluster_size=4k",
    ] {
        bench.qemu_img(&format!("convert -O qcow2 {options} bios disk"));
        let disk = Disk::open(&bench.path("disk")).unwrap();
        let base = disk.base(Path::new(""));
        assert_eq!((base.format, base.size), (Format::Qcow2, 16 << 20));
        for at in [0, (9 << 20) - 1000] {
            assert!(disk.read(at as u64, 500_000).unwrap() == raw[at..][..500_000], "{options}");
        }
    }
}

#[test]
fn a_disk_that_names_another_file_is_refused() {
    let bench = Bench::new();
    bench.bios();
    bench.qemu_img("create -f qcow2 -b bios -F raw backed");
    bench.refuses("backed", "a backing file of its own. Evidence: its header names \"bios\"");
    bench.qemu_img("convert -O qcow2 -o data_file=data bios split");
    bench.refuses("split", "a data file of its own");
    bench.qemu_img("create -f vmdk -o subformat=monolithicFlat flat.vmdk 1M");
    bench.refuses("flat.vmdk", "format VMDK");
}

#[test]
fn what_is_damaged_or_no_disk_is_refused() {
    let bench = Bench::new();
    bench.bios();
    bench.qemu_img("convert -O qcow2 bios whole");
    let whole = fs::read(bench.path("whole")).unwrap();
    let with = |at: usize, byte| [&whole[..at], &[byte], &whole[at + 1..]].concat();
    for (content, words) in [
        (whole[..whole.len() - 100_000].to_vec(), "but has data at"),
        (whole[..50].to_vec(), "cut short"),
        (with(7, 1), "version 1"),
        (with(23, 60), "2^60"),
        (with(35, 2), "encrypted"),
        (with(36, 255), "L1 entries"),
        (with(79, 2), "marked it as corrupt"),
        (with(78, 1), "unknown features"),
        (b"<!DOCTYPE html>".to_vec(), "starts \"<!DOCTYPE html>..."),
        (b"\xfd7zXZ\0".to_vec(), "format xz"),
        (Vec::new(), "not a disk that boots"),
    ] {
        fs::write(bench.path("bad"), content).unwrap();
        bench.refuses("bad", words);
    }
    for (format, name) in [("vmdk", "VMDK"), ("vhdx", "VHDX"), ("vpc", "VHD"), ("vdi", "VDI")] {
        bench.qemu_img(&format!("create -f {format} foreign 1M"));
        bench.refuses("foreign", &format!("format {name},"));
    }
}

#[test]
fn a_disk_for_another_cpu_is_named() {
    let bench = Bench::new();
    let verdict = |path: PathBuf, host| {
        let fault = boot::check(&Disk::open(&path).unwrap(), host).err();
        fault.map(|fault| format!("{} {}", fault.summary, fault.evidence[0])).unwrap_or_default()
    };
    let arm = bench.uefi("bootaa64.efi");
    assert_eq!(verdict(arm, boot::ARM64), "");
    bench.qemu_img("convert -O qcow2 -c gpt packed");
    assert_eq!(
        verdict(bench.path("packed"), boot::AMD64),
        "the disk is for arm64, and this node is amd64 its UEFI loader is BOOTAA64.EFI"
    );
    assert!(verdict(bench.uefi("BOOTRISCV64.EFI"), boot::AMD64).contains("for riscv64"));
    assert!(verdict(bench.uefi("BOOTX64.EFI"), boot::AMD64).contains("that a BIOS can start"));
    let root = bench.gpt(0x45b021b9_f01d_c341_af44_4c6f280d3fae);
    assert!(verdict(root, boot::AMD64).ends_with("the type for arm64"));
    assert_eq!(verdict(bench.bios(), boot::AMD64), "");
    assert!(verdict(bench.bios(), boot::ARM64).contains("code for a PC"));
}

#[test]
fn qemu_writes_to_and_snapshots_a_new_disk() {
    let bench = Bench::new();
    let base = inspect_data(&bench.bios()).unwrap();
    for (asked, size) in [(None, base.size), (Some(1), base.size), (Some(LARGEST - 1), LARGEST)] {
        overlay(&base, &bench.path("top"), asked).unwrap();
        assert_eq!(inspect_data(&bench.path("top")).unwrap().size, size);
        let write = format!("write {} 512", size - 512);
        run(require("qemu-io", "qemu-utils").args(["-c", &write]).arg(bench.path("top")));
        bench.qemu_img("snapshot -c first top");
        assert!(bench.qemu_img("check top").contains("No errors"));
    }
    assert_eq!(blank(&bench.path("top"), LARGEST + 1).unwrap_err().code, Code::VmSettingInvalid);
}

#[test]
fn a_copy_keeps_its_holes_and_grows() {
    let bench = Bench::new();
    let base = inspect_data(&bench.bios()).unwrap();
    copy(&base, &bench.path("copy"), Some(1 << 30)).unwrap();
    bench.qemu_img("compare bios copy");
    let copied = fs::metadata(bench.path("copy")).unwrap();
    assert!(copied.len() == 1 << 30 && copied.blocks() * 512 < 8 << 20, "{copied:?}");
}

#[test]
fn the_one_file_that_the_layers_show_is_the_disk() {
    let bench = Bench::new();
    let layers = ["a", "b", "c", "d"].map(|name| bench.path(name));
    for (layer, file) in [("a", "disk/old"), ("b", "disk/new"), ("c", "disk/other")] {
        fs::create_dir_all(bench.path(layer).join("disk")).unwrap();
        fs::write(bench.path(layer).join(file), "").unwrap();
    }
    assert_eq!(find(&layers[..1]), Ok(bench.path("a/disk/old")));
    assert!(find(&layers[..2]).unwrap_err().evidence[0].contains(r#"["new", "old"]"#));
    symlink(bench.path("c/disk/other"), bench.path("b/disk/old")).unwrap();
    assert_eq!(find(&layers[..2]), Ok(bench.path("b/disk/new")));
    fs::create_dir(&layers[3]).unwrap();
    symlink(bench.path("c/disk"), layers[3].join("disk")).unwrap();
    assert_eq!(find(&layers).unwrap_err().summary, "the image holds no disk");
}
