//! A record that is kept twice: on disk, and on a tmpfs.

use std::io;
use std::path::PathBuf;

use crate::{Record, RecordError, Stored, remove_tree};

/// Where the two copies are. The one in memory is cheap to write, and neither a full disk nor a
/// failing one can touch it. The one on disk is for the next boot.
#[derive(Clone, Debug)]
pub struct Twin {
    pub memory: PathBuf,
    pub disk: PathBuf,
}

impl Twin {
    /// The copy in memory, or else the one on disk.
    pub fn load<R: Record>(&self) -> Result<Option<Stored<R>>, RecordError> {
        match R::load(&self.memory) {
            Ok(None) | Err(RecordError::Damaged { .. }) => R::load(&self.disk),
            found => found,
        }
    }

    /// Writes both. If the one in memory says this already, the disk may refuse.
    pub fn ensure<R: Record>(&self, record: &R) -> Result<(), RecordError> {
        match record.ensure(&self.disk) {
            Err(_) if record.is_at(&self.memory) => Ok(()),
            written => written.and_then(|()| record.ensure(&self.memory)),
        }
    }

    pub fn remove(&self) -> io::Result<()> {
        remove_tree(&self.disk).and_then(|()| remove_tree(&self.memory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record::tests::Count;

    #[test]
    fn either_copy_is_enough() {
        let folder = tempfile::tempdir().unwrap();
        let twin = Twin { memory: folder.path().join("a"), disk: folder.path().join("b") };
        for lost in [&twin.memory, &twin.disk] {
            twin.ensure(&Count(7)).unwrap();
            std::fs::write(lost, "{").unwrap();
            assert_eq!(twin.load::<Count>().unwrap().unwrap().value, Count(7));
        }

        let unwritable = Twin { disk: folder.path().join("no/such"), ..twin.clone() };
        unwritable.ensure(&Count(7)).unwrap();
        unwritable.ensure(&Count(8)).unwrap_err();
        twin.remove().unwrap();
        assert!(twin.load::<Count>().unwrap().is_none());
    }
}
