//! Small JSON records, written by rename and stamped with a version and the boot id.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Whether a write must outlive a power cut.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Durability {
    /// Synced to disk before the call returns.
    Durable,
    /// Safe against a crash of the process only: for what a reboot ends anyway.
    Volatile,
}

/// A record as it was read back.
#[derive(Debug)]
pub struct Stored<T> {
    pub value: T,
    /// False if the host has rebooted since, so that its processes, mounts and links are gone.
    pub this_boot: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("cannot access {path}")]
    Io { path: PathBuf, source: io::Error },
    #[error("{path} is damaged")]
    Damaged { path: PathBuf, source: serde_json::Error },
    #[error("{path} has format version {version}, from a newer berth")]
    TooNew { path: PathBuf, version: u32 },
}

#[derive(Serialize, Deserialize)]
struct Envelope<T> {
    version: u32,
    boot: String,
    record: T,
}

/// A value that is kept in a file of its own.
pub trait Record: Serialize + DeserializeOwned {
    /// Raise this when an older berth would misread the new format.
    const VERSION: u32;
    const DURABILITY: Durability;

    fn save(&self, path: &Path) -> Result<(), RecordError> {
        encode(self)
            .and_then(|bytes| write_atomic(path, &bytes, 0o600, Self::DURABILITY))
            .map_err(|source| RecordError::Io { path: path.into(), source })
    }

    /// Whether saving it would change nothing.
    fn is_at(&self, path: &Path) -> bool {
        fs::read(path).is_ok_and(|found| encode(self).is_ok_and(|bytes| bytes == found))
    }

    /// Saves it unless it is there already, which needs no room on the disk.
    fn ensure(&self, path: &Path) -> Result<(), RecordError> {
        if self.is_at(path) { Ok(()) } else { self.save(path) }
    }

    /// Reads the record, or `None` if there is no such file.
    fn load(path: &Path) -> Result<Option<Stored<Self>>, RecordError> {
        let bytes = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            other => other.map_err(|source| RecordError::Io { path: path.into(), source })?,
        };
        let damaged = |source| RecordError::Damaged { path: path.into(), source };
        let header: Envelope<serde::de::IgnoredAny> =
            serde_json::from_slice(&bytes).map_err(damaged)?;
        if header.version > Self::VERSION {
            return Err(RecordError::TooNew { path: path.into(), version: header.version });
        }
        let envelope: Envelope<Self> = serde_json::from_slice(&bytes).map_err(damaged)?;
        Ok(Some(Stored { value: envelope.record, this_boot: envelope.boot == boot_id() }))
    }

    /// Reads a record of something that a reboot ends. One that is unreadable or from an earlier
    /// boot counts as absent, so that it can never block a teardown.
    fn load_live(path: &Path) -> Option<Self> {
        Self::load(path).ok().flatten().filter(|stored| stored.this_boot).map(|stored| stored.value)
    }
}

fn encode<R: Record>(record: &R) -> io::Result<Vec<u8>> {
    Ok(serde_json::to_vec(&Envelope { version: R::VERSION, boot: boot_id().into(), record })?)
}

/// The kernel's id for this boot.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| {
        fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default().trim().into()
    });
    &ID
}

/// Replaces `path` so that a reader sees the old contents or the new, never a part.
pub fn write_atomic(
    path: &Path,
    bytes: &[u8],
    mode: u32,
    durability: Durability,
) -> io::Result<()> {
    let temporary = path.with_file_name(format!(".{}.tmp", hex::encode(crate::random::<8>())));
    let write = || {
        let mut file =
            OpenOptions::new().write(true).create_new(true).mode(mode).open(&temporary)?;
        file.write_all(bytes)?;
        if durability == Durability::Durable {
            file.sync_all()?;
        }
        fs::rename(&temporary, path)
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary)))?;
    match path.parent() {
        Some(folder) if durability == Durability::Durable => File::open(folder)?.sync_all(),
        _ => Ok(()),
    }
}

/// The files in `folder` that [`write_atomic`] is writing, or was when it was killed.
pub fn unfinished(folder: &Path) -> impl Iterator<Item = PathBuf> {
    let is_temporary = |name: &str| name.starts_with('.') && name.ends_with(".tmp");
    (fs::read_dir(folder).into_iter().flatten().flatten())
        .filter(move |entry| entry.file_name().to_str().is_some_and(is_temporary))
        .map(|entry| entry.path())
}

/// Removes those files. No one may now be writing in `folder`.
pub fn remove_unfinished(folder: &Path) {
    unfinished(folder).for_each(|path| _ = fs::remove_file(path));
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    pub struct Count(pub u32);

    impl Record for Count {
        const VERSION: u32 = 1;
        const DURABILITY: Durability = Durability::Durable;
    }

    #[test]
    fn a_record_knows_its_boot_and_version() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("count.json");
        assert!(Count::load(&path).unwrap().is_none());

        Count(7).save(&path).unwrap();
        assert_eq!(Count::load_live(&path), Some(Count(7)));

        fs::write(&path, r#"{"version":1,"boot":"earlier","record":8}"#).unwrap();
        assert_eq!(Count::load(&path).unwrap().unwrap().value, Count(8));
        assert_eq!(Count::load_live(&path), None);

        fs::write(&path, r#"{"version":2,"boot":"","record":{"new":1}}"#).unwrap();
        assert!(matches!(Count::load(&path), Err(RecordError::TooNew { version: 2, .. })));

        fs::write(&path, "").unwrap();
        assert!(matches!(Count::load(&path), Err(RecordError::Damaged { .. })));
        assert_eq!(Count::load_live(&path), None);
    }
}
