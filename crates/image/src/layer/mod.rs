//! One layer, from a compressed stream to a folder that overlayfs can stack.
//!
//! A layer is unpacked knowing nothing of the layers below it, so that all the layers of an image
//! unpack at once and any image can share the result. The little that does depend on lower layers
//! is noted in its [`Summary`] and supplied by a [`Graft`].

mod attributes;
mod entries;
mod graft;
mod tree;
mod unpack;

use std::ffi::OsString;
use std::io::{self, BufReader, Read};
use std::path::Path;

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record};
use serde::{Deserialize, Serialize};

pub use entries::{Entries, Member, clean};
pub use graft::Graft;
pub use tree::sync_tree;

use crate::Digest;
use crate::digest::{Hashed, corrupt};

/// How many layers of one image are fetched and unpacked at once.
pub const PARALLEL: usize = 4;

/// What a layer's folder cannot say itself. Paths are `OsString`s, which need not be UTF-8.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Summary {
    /// Bytes in its files.
    pub size: u64,
    /// Its root is opaque, which overlayfs would ignore: the layers below must be left out.
    pub hides_lower_layers: bool,
    /// Folders that it fills without listing them. They keep a lower layer's attributes.
    implied_folders: Vec<OsString>,
    /// Hard links to files of lower layers, as link and target.
    lower_links: Vec<(OsString, OsString)>,
}

impl Summary {
    /// For a layer that needs nothing from below.
    pub fn of_size(size: u64) -> Self {
        Self { size, ..Self::default() }
    }
}

impl Record for Summary {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

/// The digests that a layer must have.
#[derive(Clone, Copy, Debug)]
pub struct Expected {
    /// Of the stream as it comes. A Docker archive does not state one.
    pub blob: Option<Digest>,
    /// Of the plain tar.
    pub diff_id: Digest,
}

/// Unpacks `blob` into the new folder `root` and verifies it. On failure the caller removes `root`.
pub fn unpack(blob: impl Read, expected: Expected, root: &Path) -> Result<Summary, Fault> {
    let what = format!("layer {}", expected.blob.unwrap_or(expected.diff_id).short());
    let fault = |error| explain(error, &what);
    let mut blob = Hashed::new(blob);
    let mut tar = Hashed::new(decompress(&mut blob).map_err(fault)?);
    let summary = unpack::unpack(&mut tar, root, unpack::Budget::LIMITS).map_err(fault)?;
    let diff_id = tar.finish().map_err(fault)?;
    if let Some(digest) = expected.blob {
        digest.verify(blob.finish().map_err(fault)?, &what)?;
    }
    expected.diff_id.verify(diff_id, &format!("the content of {what}"))?;
    Ok(summary)
}

/// Undoes gzip or zstd. It goes by the first bytes, because media types are often wrong.
pub fn decompress<'a>(mut stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    const BUFFER: usize = 128 << 10;
    let mut magic = Vec::new();
    stream.by_ref().take(4).read_to_end(&mut magic)?;
    let whole = BufReader::with_capacity(BUFFER, io::Cursor::new(magic.clone()).chain(stream));
    let plain: Box<dyn Read> = match magic[..] {
        [0x1f, 0x8b, 0x08, _] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        // A frame, or a skippable frame.
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            Box::new(zstd::Decoder::with_buffer(whole)?)
        }
        _ => return Ok(Box::new(whole)),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER, plain)))
}

/// Blames an error met while unpacking `what` on the disk or on the content.
pub fn explain(error: io::Error, what: &str) -> Fault {
    use io::ErrorKind as Kind;
    let error = match error.downcast::<Fault>() {
        Ok(fault) => return fault,
        Err(error) => error,
    };
    let local = Fault::new(Code::StateUnusable, format!("cannot store {what}")).caused_by(&error);
    match error.kind() {
        Kind::StorageFull | Kind::QuotaExceeded => {
            local.fix("free space in the state folder, as with `berth image remove`")
        }
        Kind::PermissionDenied | Kind::ReadOnlyFilesystem | Kind::Unsupported => {
            local.fix("run as root, with BERTH_STATE_DIR on a writable ext4, XFS or Btrfs disk")
        }
        _ => corrupt(format!("{what} cannot be unpacked")).caused_by(&error),
    }
}
