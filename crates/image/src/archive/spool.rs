//! The files of an archive, copied aside so that they can be read in any order.
//!
//! An archive may come from a pipe, with its manifest last. Its names are only keys in a map and
//! never reach the filesystem.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use berth_fault::Fault;
use tar::EntryType;

use crate::digest::corrupt;
use crate::layer::{self, Entries, Member, clean};
use crate::store::{OrUnusable, Work};
use crate::{Digest, limits};

#[derive(Default)]
pub struct Spool {
    files: HashMap<PathBuf, PathBuf>,
    /// `docker save` writes a repeated layer as a link to its first copy.
    links: HashMap<PathBuf, PathBuf>,
}

impl Spool {
    pub fn fill(archive: impl Read, work: &Work) -> Result<Self, Fault> {
        let mut spool = Self::default();
        layer::decompress(archive)
            .map(|tar| Entries::new(tar, limits::ARCHIVE_BYTES))
            .and_then(|entries| entries.for_each(|member| spool.add(member, work)))
            .map_err(|error| layer::explain(error, "the archive"))?;
        Ok(spool)
    }

    fn add(&mut self, mut member: Member, work: &Work) -> io::Result<()> {
        if self.files.len() + self.links.len() >= limits::ARCHIVE_FILES {
            let fault = limits::exceeded("the archive", limits::ARCHIVE_FILES, "files");
            return Err(io::Error::other(fault));
        }
        let target = match member.header.entry_type() {
            EntryType::Regular => {
                let copy = work.scratch_path();
                member.copy_to(&mut File::create_new(&copy)?)?;
                self.files.insert(member.path, copy);
                return Ok(());
            }
            EntryType::Symlink => member.path.with_file_name("").join(&member.link),
            EntryType::Link => member.link,
            _ => return Ok(()),
        };
        self.links.extend(clean(&target).map(|target| (member.path, target)));
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.locate(name).is_some()
    }

    pub fn open(&self, name: &str) -> Result<File, Fault> {
        let copy = self.locate(name).ok_or_else(|| corrupt(format!("the archive lacks {name}")))?;
        File::open(copy).or_unusable(copy)
    }

    /// Reads one of the archive's JSON documents.
    pub fn document(&self, name: &str) -> Result<Vec<u8>, Fault> {
        let mut bytes = Vec::new();
        let mut file = self.open(name)?.take(limits::DOCUMENT_BYTES + 1);
        file.read_to_end(&mut bytes).or_unusable(Path::new(name))?;
        if file.limit() == 0 {
            return Err(limits::exceeded(name, limits::DOCUMENT_BYTES, "bytes"));
        }
        Ok(bytes)
    }

    /// Reads and verifies a document of an OCI layout.
    pub fn blob(&self, digest: Digest) -> Result<Vec<u8>, Fault> {
        let name = blob_name(digest);
        let bytes = self.document(&name)?;
        digest.verify(Digest::of(&bytes), &name)?;
        Ok(bytes)
    }

    fn locate(&self, name: &str) -> Option<&PathBuf> {
        let name = clean(Path::new(name)).ok()?;
        let hops = std::iter::successors(Some(&name), |&name| self.links.get(name));
        hops.take(8).find_map(|name| self.files.get(name))
    }
}

pub fn blob_name(digest: Digest) -> String {
    format!("blobs/sha256/{}", digest.hex())
}
