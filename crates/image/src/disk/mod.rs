//! A virtual machine's disk as an image: one layer, in KubeVirt's containerDisk layout.
//!
//! So a disk that is downloaded or imported is named, leased and collected like any image. What
//! makes a file a good disk is for the caller's [`DiskCheck`] to say.

mod download;
mod translation;

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use serde_json::json;

pub(crate) use translation::{Origin, Translation, Translations, is_disk_name};

use crate::digest::Hashed;
use crate::layer::{self, Summary};
use crate::manifest::Configuration;
use crate::store::{Naming, OrUnusable, Work};
use crate::{Digest, Image, Reference, Store, limits};

/// Judges a disk before it enters the store.
pub type DiskCheck = fn(&Path) -> Result<(), Fault>;

/// The grain of the holes that zeros leave in a stored disk.
const BLOCK: usize = 64 << 10;

impl Store {
    /// Imports a disk, plain, gzip or zstd, for every tenant to use.
    pub fn import_disk(
        &self,
        disk: impl Read,
        name: &Reference,
        check: DiskCheck,
    ) -> Result<Image, Fault> {
        if name.is_builtin() {
            let summary = format!("{name} is the name of the built-in image");
            return Err(Fault::new(Code::InvalidImageName, summary).fix("choose another"));
        }
        let work = Work::begin(self)?;
        let staged = Staged::fill(disk, &work)?;
        staged.verify(name.digest(), check)?;
        staged.publish(&work, name.clone(), None, HashMap::new())
    }
}

/// The first bytes of `file` once decompressed, and the file from its start. It may be a pipe.
pub fn peek(mut file: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    // Enough for zstd's largest block.
    let mut start = Vec::new();
    file.by_ref().take(256 << 10).read_to_end(&mut start)?;
    let mut head = Vec::new();
    // Whoever reads the whole file meets the same error, and knows what to call it.
    _ = layer::decompress(&start[..]).and_then(|plain| plain.take(512).read_to_end(&mut head));
    Ok((head, io::Cursor::new(start).chain(file)))
}

/// A disk in a work folder.
struct Staged {
    path: PathBuf,
    /// Of the file as it came, which is the digest that its publisher states.
    digest: Digest,
    /// Bytes on disk.
    size: u64,
}

impl Staged {
    fn fill(disk: impl Read, work: &Work) -> Result<Self, Fault> {
        let (path, mut disk) = (work.scratch_path(), Hashed::new(disk));
        let file = File::create_new(&path).or_unusable(&path)?;
        let size = layer::decompress(&mut disk).and_then(|plain| write_sparse(plain, &file));
        let staged = size.and_then(|size| Ok(Self { path, size, digest: disk.finish()? }));
        staged.map_err(|error| match layer::explain(error, "the disk") {
            fault if fault.code == Code::ImageCorrupt => {
                Fault { code: Code::VmDiskUnusable, ..fault }.fix("fetch or compress it again")
            }
            fault => fault,
        })
    }

    fn verify(&self, expected: Option<Digest>, check: DiskCheck) -> Result<(), Fault> {
        match expected {
            Some(expected) if expected != self.digest => {
                Err(Fault::new(Code::VmDiskUnusable, "the disk does not match its digest")
                    .evidence(format!("expected {expected}, got {}", self.digest))
                    .fix(
                        "compare the digest with its publisher's: the file may have been replaced",
                    ))
            }
            _ => check(&self.path),
        }
    }

    fn publish(
        self,
        work: &Work,
        reference: Reference,
        tenant: Option<String>,
        labels: HashMap<String, String>,
    ) -> Result<Image, Fault> {
        // No tar hashes to this, so no other layer can stand in for it.
        let key = Digest::of(format!("disk {}", self.digest).as_bytes());
        work.pin(&[key])?;
        work.publish(key, |root| {
            fs::create_dir_all(root.join("disk"))
                .and_then(|()| fs::rename(&self.path, root.join("disk/disk")))
                .or_unusable(root)?;
            Ok(Summary::of_size(self.size))
        })?;
        let configuration = json!({"config": {"Labels": labels}, "rootfs": {"diff_ids": [key]}});
        let configuration = Configuration::parse(configuration.to_string().as_bytes(), 1)?;
        work.add_image(&configuration, Naming { reference, tenant, manifest: Some(self.digest) })
    }
}

/// Returns how many bytes were not left as holes.
fn write_sparse(mut disk: impl Read, file: &File) -> io::Result<u64> {
    let (zeros, mut block) = (vec![0; BLOCK], Vec::with_capacity(BLOCK));
    let (mut length, mut written) = (0, 0);
    while disk.by_ref().take(BLOCK as u64).read_to_end(&mut block)? > 0 {
        if block != zeros {
            file.write_all_at(&block, length)?;
            written += block.len() as u64;
        }
        length += block.len() as u64;
        if length > limits::DISK_BYTES {
            return Err(io::Error::other(too_large()));
        }
        block.clear();
    }
    file.set_len(length).map(|()| written)
}

fn too_large() -> Fault {
    limits::exceeded("the disk", limits::DISK_BYTES, "bytes")
}
