//! Disks: judging one that a user brings, and making the ones that a guest writes to.
//!
//! Everything here blocks. Nothing runs `qemu-img`, which would open whatever a disk names.

mod boot;
mod layout;
mod qcow2;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub use layout::find;
use qcow2::Qcow2;

/// The most bytes that a guest may see in one disk.
pub const LARGEST: u64 = 64 << 40;

const SECTOR: u64 = 512;

const CONVERT: &str = "convert it with `qemu-img convert -O qcow2`";
const UNPACK: &str = "decompress it, and serve or import the result";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Raw,
    Qcow2,
}

impl Format {
    /// As QEMU calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Raw => "raw",
            Self::Qcow2 => "qcow2",
        }
    }
}

/// A disk that is whole and names no other file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Base {
    pub path: PathBuf,
    pub format: Format,
    /// The bytes that a guest sees.
    pub size: u64,
}

/// Accepts a disk that is whole, names no other file, and that this machine's CPU can boot.
pub fn inspect(path: &Path) -> Result<Base, Fault> {
    let disk = Disk::open(path)?;
    boot::check(&disk, boot::Cpu::HOST)?;
    Ok(disk.base(path))
}

/// The same for a disk that need not boot.
pub fn inspect_data(path: &Path) -> Result<Base, Fault> {
    Ok(Disk::open(path)?.base(path))
}

/// [`inspect`], in the shape that the image store takes.
pub fn check(path: &Path) -> Result<(), Fault> {
    inspect(path).map(drop)
}

/// Whether a file that starts with `head` is meant as a disk, of whatever format.
pub fn is_disk(head: &[u8]) -> bool {
    let is_foreign = foreign_format(head).is_some_and(|(_, fix)| fix == CONVERT);
    head.starts_with(qcow2::MAGIC) || boot::is_signed(head) || is_foreign
}

/// Makes an empty qcow2 file of at least `size` to go over `base`. It does not name its base: whoever
/// starts QEMU does.
pub fn overlay(base: &Base, path: &Path, size: Option<u64>) -> Result<(), Fault> {
    blank(path, base.size.max(size.unwrap_or(0)))
}

/// Makes an empty qcow2 file.
pub fn blank(path: &Path, size: u64) -> Result<(), Fault> {
    let size = checked(size)?;
    create(path, |file| qcow2::write_empty(file, size))
}

/// Makes a copy of `base` that outlives it, and a power cut. Only a raw one grows to `size`.
pub fn copy(base: &Base, path: &Path, size: Option<u64>) -> Result<(), Fault> {
    let least = if base.format == Format::Raw { checked(size.unwrap_or(0))? } else { 0 };
    create(path, |file| {
        let source = File::open(&base.path)?;
        file.set_len(source.metadata()?.len().max(least))?;
        copy_data(&source, file)?;
        file.sync_all()
    })
}

fn checked(size: u64) -> Result<u64, Fault> {
    if size > LARGEST {
        let summary = format!("a disk of {size} bytes is larger than {} TiB", LARGEST >> 40);
        return Err(Fault::new(Code::VmSettingInvalid, summary).fix("ask for a smaller one"));
    }
    Ok(size.next_multiple_of(SECTOR))
}

/// Has `fill` write a file aside, so that it appears whole or not at all.
pub(crate) fn create(
    path: &Path,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> Result<(), Fault> {
    let aside = path.with_added_extension("new");
    _ = fs::remove_file(&aside);
    File::create_new(&aside)
        .and_then(|mut file| fill(&mut file))
        .and_then(|()| fs::rename(&aside, path))
        .map_err(|error| {
            _ = fs::remove_file(&aside);
            Fault::new(Code::StateUnusable, format!("cannot write {}", path.display()))
                .caused_by(&error)
                .fix("check that its disk is writable and not full")
        })
}

/// Copies all but the holes, which are most of a raw disk.
fn copy_data(source: &File, target: &mut File) -> io::Result<()> {
    let mut end = 0;
    loop {
        let start = match seek(source, SeekFrom::Data(end)) {
            Err(Errno::NXIO) => return Ok(()),
            start => start?,
        };
        end = seek(source, SeekFrom::Hole(start))?;
        seek(source, SeekFrom::Start(start))?;
        seek(&*target, SeekFrom::Start(start))?;
        io::copy(&mut source.take(end - start), target)?;
    }
}

/// A disk as its guest would read it.
enum Disk {
    Raw { file: File, size: u64 },
    Qcow2(Qcow2),
}

impl Disk {
    fn open(path: &Path) -> Result<Self, Fault> {
        let unreadable = |error: io::Error| {
            unusable(format!("cannot read the disk {}", path.display())).caused_by(&error)
        };
        let file = File::open(path).map_err(unreadable)?;
        let size = file.metadata().map_err(unreadable)?.len();
        let head = read_padded(&file, 0, 512)?;
        if head.starts_with(qcow2::MAGIC) {
            return Qcow2::open(file, size).map(Self::Qcow2);
        }
        match foreign_format(&head) {
            Some((name, fix)) => {
                Err(unusable(format!("the disk is in the format {name}, not qcow2 or raw"))
                    .fix(fix))
            }
            None => Ok(Self::Raw { file, size }),
        }
    }

    fn base(&self, path: &Path) -> Base {
        let (format, size) = match self {
            Self::Raw { size, .. } => (Format::Raw, *size),
            Self::Qcow2(disk) => (Format::Qcow2, disk.size),
        };
        Base { path: path.into(), format, size }
    }

    /// What lies past the end reads as zeros.
    fn read(&self, offset: u64, length: usize) -> Result<Vec<u8>, Fault> {
        match self {
            Self::Raw { size, .. } if offset >= *size => Ok(vec![0; length]),
            Self::Raw { file, .. } => read_padded(file, offset, length),
            Self::Qcow2(disk) => disk.read(offset, length),
        }
    }
}

fn read_padded(file: &File, offset: u64, length: usize) -> Result<Vec<u8>, Fault> {
    let (mut bytes, mut done) = (vec![0; length], 0);
    while done < length {
        match file.read_at(&mut bytes[done..], offset + done as u64) {
            Ok(0) => break,
            Ok(count) => done += count,
            Err(error) => return Err(unusable("cannot read the disk").caused_by(&error)),
        }
    }
    Ok(bytes)
}

/// The name of a format that would be taken for raw, and how to get out of it.
fn foreign_format(head: &[u8]) -> Option<(&'static str, &'static str)> {
    let formats: [(usize, &[u8], _); 9] = [
        (0, b"KDMV", ("VMDK", CONVERT)),
        (0, b"# Disk DescriptorFile", ("VMDK", CONVERT)),
        (0, b"vhdxfile", ("VHDX", CONVERT)),
        (0, b"conectix", ("VHD", CONVERT)),
        (0, b"QED\0", ("QED", CONVERT)),
        (64, b"\x7f\x10\xda\xbe", ("VDI", CONVERT)),
        (0, b"\xfd7zXZ\0", ("xz", UNPACK)),
        (4, b"1AY&SY", ("bzip2", UNPACK)),
        (0, b"PK\x03\x04", ("zip", UNPACK)),
    ];
    let found = |(at, magic, _): &(usize, &[u8], _)| head.get(*at..at + magic.len()) == Some(magic);
    formats.into_iter().find(found).map(|(.., format)| format)
}

fn unusable(summary: impl Into<String>) -> Fault {
    Fault::new(Code::VmDiskUnusable, summary)
}

/// The `N` bytes at `at`, which the caller has read.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| bytes[at + index])
}

#[cfg(test)]
mod tests;
