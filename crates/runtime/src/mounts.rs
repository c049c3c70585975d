//! The mounts that the calling thread sees: reading their table, and detaching them.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{MountPropagationFlags, UnmountFlags};

/// A line of `mountinfo`.
#[derive(Debug)]
pub struct Mount {
    pub id: u64,
    /// What of the filesystem shows at `point`.
    pub root: PathBuf,
    pub point: PathBuf,
    /// Its propagation, as in `shared:4` or `master:2`.
    pub tags: Vec<String>,
    pub kind: String,
    /// The filesystem's own, separated by commas.
    pub options: String,
}

impl Mount {
    /// In the order in which they were made.
    pub fn all() -> io::Result<Vec<Self>> {
        std::fs::read("/proc/thread-self/mountinfo").map(|table| Self::parse_table(&table))
    }

    pub fn parse_table(table: &[u8]) -> Vec<Self> {
        table.split(|&byte| byte == b'\n').filter_map(Self::parse).collect()
    }

    fn parse(line: &[u8]) -> Option<Self> {
        let text = |field: &[u8]| String::from_utf8_lossy(field).into_owned();
        let mut fields = line.split(|&byte| byte == b' ');
        Some(Self {
            id: text(fields.next()?).parse().ok()?,
            root: unescape(fields.nth(2)?),
            point: unescape(fields.next()?),
            tags: fields.by_ref().skip(1).take_while(|&field| field != b"-").map(text).collect(),
            kind: text(fields.next()?),
            options: text(fields.nth(1)?),
        })
    }
}

/// The kernel writes a space, tab, newline or backslash as `\` and three octal digits.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                path.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                path.push(*byte);
                rest
            }
            [] => return OsString::from_vec(path).into(),
        };
    }
}

/// Whether something is mounted at `path`.
pub fn is_mount(path: &Path) -> bool {
    let flags = AtFlags::SYMLINK_NOFOLLOW | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(CWD, path, flags, StatxFlags::empty())
        // A FUSE mount whose server has died cannot even be looked at.
        .map_or_else(
            |error| matches!(error, Errno::NOTCONN | Errno::STALE),
            |found| found.stx_attributes.contains(StatxAttributes::MOUNT_ROOT),
        )
}

/// Detaches all that is mounted at `path`. Succeeds if nothing is.
pub fn unmount(path: &Path) -> io::Result<()> {
    while is_mount(path) {
        // A bind of a shared mount is its peer, and would take the original's submounts with it.
        let alone = MountPropagationFlags::PRIVATE | MountPropagationFlags::REC;
        rustix::mount::mount_change(path, alone)?;
        rustix::mount::unmount(path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW)?;
    }
    Ok(())
}
