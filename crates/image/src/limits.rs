//! What an image may cost. Each limit is far above real use, and stops a damaged or hostile image
//! from filling the disk or the daemon's memory.

use berth_fault::{Code, Fault};

/// Bytes in a manifest, an index or an image configuration.
pub const DOCUMENT_BYTES: u64 = 16 << 20;
/// Indexes inside one another.
pub const INDEX_DEPTH: usize = 4;
/// Layers in an image. overlayfs stacks 500 folders, and a layer may bring a graft.
pub const LAYERS: usize = 250;
/// Bytes in one layer, unpacked.
pub const LAYER_BYTES: u64 = 128 << 30;
/// Files, folders and links in one layer.
pub const LAYER_ENTRIES: u64 = 4_000_000;
/// Bytes of folder names, folder attributes, whiteouts and links to lower layers in one layer.
/// These stay in memory until the layer ends.
pub const LAYER_MEMORY_BYTES: u64 = 512 << 20;
/// Bytes in the name and attributes of one entry.
pub const HEADER_BYTES: usize = 1 << 20;
/// Bytes in an archive, decompressed.
pub const ARCHIVE_BYTES: u64 = 512 << 30;
/// Bytes in the file of a virtual machine's disk, decompressed.
pub const DISK_BYTES: u64 = 512 << 30;
/// Files in an archive.
pub const ARCHIVE_FILES: usize = 100_000;

pub(crate) fn exceeded(what: &str, limit: impl std::fmt::Display, unit: &str) -> Fault {
    Fault::new(Code::ImageTooLarge, format!("{what} has more than {limit} {unit}"))
        .fix("check that this is the image you meant, and rebuild it within the limit")
}
