//! Owner, mode, time and extended attributes: read from an entry or a folder, and put on a file.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use super::Member;

/// The kernel's bound on an attribute's value and on a list of names.
const XATTR_MAX: usize = 64 << 10;

#[derive(Clone, Debug, PartialEq)]
pub struct Attributes {
    uid: Uid,
    gid: Gid,
    pub mode: Mode,
    modified: Timespec,
    xattrs: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Attributes {
    /// Those of a folder that no layer lists.
    pub const IMPLIED: Self = Self {
        uid: Uid::ROOT,
        gid: Gid::ROOT,
        mode: Mode::from_raw_mode(0o755),
        modified: Timespec { tv_sec: 0, tv_nsec: 0 },
        xattrs: Vec::new(),
    };

    pub fn of_member(member: &Member) -> io::Result<Self> {
        let header = &member.header;
        let text = |key| member.record(key).and_then(|value| str::from_utf8(value).ok());
        let id = |key, in_header: io::Result<u64>| {
            // Some builders leave the field blank. To chown, the highest id means "no change".
            let id = text(key).map_or(Some(in_header.unwrap_or(0)), |id| id.parse().ok());
            id.and_then(|id| u32::try_from(id).ok())
                .filter(|&id| id != u32::MAX)
                .ok_or_else(|| io::Error::other(format!("its {key} is out of range")))
        };
        let seconds = header.mtime().ok().and_then(|time| time.try_into().ok()).unwrap_or(0);
        let xattrs = member.pax.iter().filter_map(|(key, value)| {
            let name = key.strip_prefix(b"SCHILY.xattr.").filter(|name| belongs_to_image(name))?;
            Some((name.to_vec(), value.to_vec()))
        });
        Ok(Self {
            uid: Uid::from_raw(id("uid", header.uid())?),
            gid: Gid::from_raw(id("gid", header.gid())?),
            mode: Mode::from_raw_mode(header.mode()? & 0o7777),
            modified: text("mtime")
                .and_then(parse_time)
                .unwrap_or(Timespec { tv_sec: seconds, tv_nsec: 0 }),
            xattrs: xattrs.collect(),
        })
    }

    pub fn of_folder(folder: BorrowedFd<'_>) -> io::Result<Self> {
        let stat = fs::fstat(folder)?;
        let mut buffer = vec![0; XATTR_MAX];
        let length = fs::flistxattr(folder, &mut buffer[..])?;
        let names = buffer[..length].to_vec();
        let mut xattrs = Vec::new();
        for name in names.split(|&byte| byte == 0).filter(|name| belongs_to_image(name)) {
            let length = fs::fgetxattr(folder, name, &mut buffer[..])?;
            xattrs.push((name.to_vec(), buffer[..length].to_vec()));
        }
        Ok(Self {
            uid: Uid::from_raw(stat.st_uid),
            gid: Gid::from_raw(stat.st_gid),
            mode: Mode::from_raw_mode(stat.st_mode),
            modified: Timespec {
                tv_sec: stat.st_mtime,
                tv_nsec: stat.st_mtime_nsec.try_into().unwrap_or(0),
            },
            xattrs,
        })
    }

    /// Whether these differ from [`Self::IMPLIED`] in more than their time.
    pub fn are_notable(&self) -> bool {
        *self != Self { modified: self.modified, ..Self::IMPLIED }
    }

    /// Roughly how much memory these take.
    pub fn weight(&self) -> usize {
        self.xattrs.iter().map(|(name, value)| name.len() + value.len() + 48).sum()
    }

    /// Sets them on an open file or folder.
    pub fn apply(&self, file: BorrowedFd<'_>) -> io::Result<()> {
        // The owner comes first: a chown clears the setuid bit and file capabilities.
        fs::fchown(file, Some(self.uid), Some(self.gid))?;
        fs::fchmod(file, self.mode)?;
        for (name, value) in &self.xattrs {
            match fs::fsetxattr(file, &name[..], value, XattrFlags::empty()) {
                // Builders leave attributes of other systems, and no program needs those. One
                // that lost its capability would fail later, and far from the cause.
                Err(Errno::NOTSUP | Errno::PERM | Errno::INVAL | Errno::RANGE | Errno::TOOBIG)
                    if name != b"security.capability" => {}
                other => other?,
            }
        }
        Ok(fs::futimens(file, &self.times())?)
    }

    /// Sets owner and time on what cannot be opened: a symlink, a device or a FIFO.
    pub fn apply_at(&self, folder: BorrowedFd<'_>, name: &Path) -> io::Result<()> {
        fs::chownat(folder, name, Some(self.uid), Some(self.gid), AtFlags::SYMLINK_NOFOLLOW)?;
        Ok(fs::utimensat(folder, name, &self.times(), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn times(&self) -> Timestamps {
        Timestamps { last_access: self.modified, last_modification: self.modified }
    }
}

/// False for attributes that describe the builder's host, or that would steer our overlay.
fn belongs_to_image(name: &[u8]) -> bool {
    const FOREIGN: [&[u8]; 3] = [b"trusted.", b"user.overlay.", b"user.fuseoverlayfs."];
    if name.starts_with(b"security.") {
        return name == b"security.capability";
    }
    !name.is_empty() && !FOREIGN.iter().any(|prefix| name.starts_with(prefix))
}

/// Reads PAX's `SECONDS[.FRACTION]`.
fn parse_time(text: &str) -> Option<Timespec> {
    let (seconds, fraction) = text.split_once('.').unwrap_or((text, ""));
    let nanoseconds: u32 = format!("{fraction:0<9.9}").parse().ok()?;
    Some(Timespec { tv_sec: seconds.parse().ok()?, tv_nsec: nanoseconds.into() })
}
