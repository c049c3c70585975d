//! The qcow2 format: enough to judge a file, to read its partition table, and to write an empty one.
//!
//! A guest's offset leads through an entry of the L1 table and one of an L2 table to a cluster.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;

use berth_fault::Fault;

use super::{LARGEST, field, read_padded, unusable};

pub const MAGIC: &[u8] = b"QFI\xfb";

// Where the header has each field. Version 2 ends before FEATURES.
const VERSION: usize = 4;
const BACKING_OFFSET: usize = 8;
const BACKING_LENGTH: usize = 16;
const CLUSTER_BITS: usize = 20;
const SIZE: usize = 24;
const ENCRYPTION: usize = 32;
const L1_ENTRIES: usize = 36;
const L1_OFFSET: usize = 40;
const REFCOUNT_OFFSET: usize = 48;
const REFCOUNT_CLUSTERS: usize = 56;
const FEATURES: usize = 72;
const REFCOUNT_ORDER: usize = 96;
const HEADER_LENGTH: usize = 100;

// The features that a reader must understand. Bit 0 concerns only writers.
const MARKED_CORRUPT: u64 = 1 << 1;
const DATA_FILE: u64 = 1 << 2;
const ZSTD: u64 = 1 << 3;
const EXTENDED_L2: u64 = 1 << 4;
const KNOWN_FEATURES: u64 = (1 << 5) - 1;

// The parts of a table's entry.
const OFFSET: u64 = 0x00ff_ffff_ffff_fe00;
const COMPRESSED: u64 = 1 << 62;
const ZEROS: u64 = 1;

/// QEMU's own limit.
const MOST_L1_ENTRIES: u32 = 4 << 20;

pub struct Qcow2 {
    file: File,
    /// The bytes that a guest sees.
    pub size: u64,
    cluster_bits: u32,
    features: u64,
    /// Where each L2 table is, or 0.
    tables: Vec<u64>,
}

enum Cluster {
    Zeros,
    Plain { offset: u64 },
    Compressed { offset: u64, length: usize },
}

impl Qcow2 {
    /// Checks the header, and that every table and cluster lies within the file's `length`.
    pub fn open(file: File, length: u64) -> Result<Self, Fault> {
        let header = read_padded(&file, 0, 104)?;
        let short = |at| u32::from_be_bytes(field(&header, at));
        let long = |at| u64::from_be_bytes(field(&header, at));
        let features = match short(VERSION) {
            2 => 0,
            3 => long(FEATURES),
            other => return Err(corrupt(format!("its header has version {other}, not 2 or 3"))),
        };
        if long(BACKING_OFFSET) != 0 {
            let name_length = short(BACKING_LENGTH).min(200) as usize;
            let name = read_padded(&file, long(BACKING_OFFSET).min(length), name_length)?;
            let name = String::from_utf8_lossy(&name);
            return Err(dependent("backing").evidence(format!("its header names {name:?}")));
        }
        if features & DATA_FILE != 0 {
            return Err(dependent("data"));
        }
        if short(ENCRYPTION) != 0 {
            return Err(unusable("the disk is encrypted").fix("decrypt it with `qemu-img convert`"));
        }
        if features & MARKED_CORRUPT != 0 {
            return Err(corrupt("QEMU has marked it as corrupt".into()));
        }
        if features & !KNOWN_FEATURES != 0 {
            return Err(corrupt(format!("its header has the unknown features {features:#x}")));
        }
        let (size, cluster_bits, entries) = (long(SIZE), short(CLUSTER_BITS), short(L1_ENTRIES));
        if !(9..=21).contains(&cluster_bits) {
            return Err(corrupt(format!("its clusters have 2^{cluster_bits} bytes")));
        }
        let mut disk = Self { file, size, cluster_bits, features, tables: Vec::new() };
        if size > LARGEST || entries > MOST_L1_ENTRIES || entries as u64 * disk.reach() < size {
            return Err(corrupt(format!("it has {entries} L1 entries for {size} bytes")));
        }

        let within = |what, offset: u64, bytes: u64| match offset.checked_add(bytes) {
            Some(end) if end <= length => Ok(()),
            _ => Err(corrupt(format!("it ends at byte {length}, but has {what} at {offset}"))),
        };
        within("its reference counts", long(REFCOUNT_OFFSET), 8)?;
        within("its L1 table", long(L1_OFFSET), entries as u64 * 8)?;
        let l1 = read_padded(&disk.file, long(L1_OFFSET), entries as usize * 8)?;
        disk.tables =
            l1.as_chunks().0.iter().map(|&entry| u64::from_be_bytes(entry) & OFFSET).collect();
        let tables: Vec<u64> = disk.tables.iter().copied().filter(|&table| table != 0).collect();
        // This also bounds the work below by the size of the file.
        if (tables.len() as u64) << cluster_bits > length {
            return Err(corrupt(format!(
                "{} L2 tables cannot fit in {length} bytes",
                tables.len()
            )));
        }
        for table in tables {
            within("an L2 table", table, 1 << cluster_bits)?;
            for entry in read_padded(&disk.file, table, 1 << cluster_bits)?.chunks(disk.stride()) {
                if let Cluster::Plain { offset } | Cluster::Compressed { offset, .. } =
                    disk.cluster(entry)
                {
                    within("data", offset, 1)?;
                }
            }
        }
        Ok(disk)
    }

    pub fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            let at = offset.saturating_add(bytes.len() as u64);
            let cluster = self.read_cluster(at)?;
            let rest = &cluster[index(at % cluster.len() as u64)..];
            bytes.extend(&rest[..rest.len().min(length - bytes.len())]);
        }
        Ok(bytes)
    }

    /// The whole cluster that holds the guest's byte `at`.
    fn read_cluster(&self, at: u64) -> Result<Vec<u8>, Fault> {
        let mut plain = vec![0; 1 << self.cluster_bits];
        let Some(&table @ 1..) = self.tables.get(index(at / self.reach())) else {
            return Ok(plain);
        };
        let entry = table + ((at % self.reach()) >> self.cluster_bits) * self.stride() as u64;
        match self.cluster(&read_padded(&self.file, entry, 8)?) {
            Cluster::Zeros => Ok(plain),
            Cluster::Plain { offset } => read_padded(&self.file, offset, plain.len()),
            Cluster::Compressed { offset, length } => {
                let packed = &read_padded(&self.file, offset, length)?[..];
                let outcome = match self.features & ZSTD {
                    0 => flate2::bufread::DeflateDecoder::new(packed).read_exact(&mut plain),
                    _ => zstd::Decoder::with_buffer(packed)
                        .and_then(|mut decoder| decoder.read_exact(&mut plain)),
                };
                outcome.map_err(|error| corrupt(format!("the cluster at {offset}: {error}")))?;
                Ok(plain)
            }
        }
    }

    fn cluster(&self, entry: &[u8]) -> Cluster {
        let entry = u64::from_be_bytes(field(entry, 0));
        if entry & COMPRESSED != 0 {
            // The larger the clusters, the more of these 62 bits count sectors.
            let offset_bits = 70 - self.cluster_bits;
            let sectors = ((entry & (COMPRESSED - 1)) >> offset_bits) + 1;
            let offset = entry & ((1 << offset_bits) - 1);
            return Cluster::Compressed { offset, length: index(sectors * 512) };
        }
        match entry & OFFSET {
            offset @ 1.. if entry & ZEROS == 0 => Cluster::Plain { offset },
            _ => Cluster::Zeros,
        }
    }

    /// The bytes in an L2 entry.
    fn stride(&self) -> usize {
        if self.features & EXTENDED_L2 == 0 { 8 } else { 16 }
    }

    /// How many of the guest's bytes one L2 table covers.
    fn reach(&self) -> u64 {
        (1 << (2 * self.cluster_bits)) / self.stride() as u64
    }
}

/// Writes, a cluster each, a header, a reference-count table and its one block; then an L1 table
/// of zeros.
pub fn write_empty(file: &File, size: u64) -> io::Result<()> {
    const BITS: u32 = 16;
    const CLUSTER: u64 = 1 << BITS;
    let entries = size.div_ceil(CLUSTER * CLUSTER / 8).max(1);
    let clusters = 3 + (entries * 8).div_ceil(CLUSTER);
    let entries = u32::try_from(entries).map_err(io::Error::other)?;

    let mut header = [0; 104];
    let mut set = |at: usize, bytes: &[u8]| header[at..at + bytes.len()].copy_from_slice(bytes);
    set(0, MAGIC);
    for (at, value) in [
        (VERSION, 3),
        (CLUSTER_BITS, BITS),
        (L1_ENTRIES, entries),
        (REFCOUNT_CLUSTERS, 1),
        (REFCOUNT_ORDER, 4),
        (HEADER_LENGTH, 104),
    ] {
        set(at, &value.to_be_bytes());
    }
    for (at, value) in [(SIZE, size), (L1_OFFSET, 3 * CLUSTER), (REFCOUNT_OFFSET, CLUSTER)] {
        set(at, &value.to_be_bytes());
    }
    file.write_all_at(&header, 0)?;
    file.write_all_at(&(2 * CLUSTER).to_be_bytes(), CLUSTER)?;
    file.write_all_at(&1u16.to_be_bytes().repeat(index(clusters)), 2 * CLUSTER)?;
    file.set_len(clusters * CLUSTER)
}

fn index(number: u64) -> usize {
    number.try_into().unwrap_or(usize::MAX)
}

fn corrupt(evidence: String) -> Fault {
    unusable("the qcow2 disk is corrupt or cut short")
        .evidence(evidence)
        .fix("fetch or build it again; `qemu-img check` says more")
}

/// QEMU would open that file on the node, and show it to the guest.
fn dependent(kind: &str) -> Fault {
    unusable(format!("the disk names a {kind} file of its own"))
        .fix("make it stand alone with `qemu-img convert -O qcow2`")
}
