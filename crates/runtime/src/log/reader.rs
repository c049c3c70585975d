//! Reads a log in order, across its rotated files, while it is still being written.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{Entry, rotated, rotated_path};

/// Well above the longest entry.
const CHUNK: usize = 64 << 10;

/// Where to begin.
#[derive(Clone, Copy, Debug, Default)]
pub struct Selection {
    /// Only the last so many lines.
    pub tail: Option<usize>,
    pub since: Option<Timestamp>,
}

#[derive(Debug)]
pub struct Reader {
    log: PathBuf,
    file: File,
    /// The start of an entry whose end has not been read.
    unfinished: Vec<u8>,
    since: Option<Timestamp>,
}

impl Reader {
    pub fn open(log: &Path, selection: Selection) -> io::Result<Self> {
        let mut files = open_all(log)?;
        let (index, offset) = match selection.tail {
            Some(lines) => find_tail(&files, lines)?,
            None => (0, 0),
        };
        let mut file = files.drain(index..).next().ok_or(io::ErrorKind::NotFound)?;
        file.seek(SeekFrom::Start(offset))?;
        Ok(Self { log: log.into(), file, unfinished: Vec::new(), since: selection.since })
    }

    /// Passes the next few entries to `each`. False once it has caught up with the writer.
    pub fn read(&mut self, mut each: impl FnMut(Entry<'_>)) -> io::Result<bool> {
        if self.fill()? == 0 {
            let Some(next) = self.successor()? else { return Ok(false) };
            // The writer may have added to this file just before it moved on.
            if self.fill()? == 0 {
                self.file = next;
                self.unfinished.clear();
            }
        }
        let complete =
            self.unfinished.iter().rposition(|&byte| byte == b'\n').map_or(0, |end| end + 1);
        for entry in self.unfinished[..complete]
            .split_inclusive(|&byte| byte == b'\n')
            .filter_map(Entry::parse)
        {
            if self.since.is_none_or(|since| !entry.is_before(since)) {
                self.since = None;
                each(entry);
            }
        }
        self.unfinished.drain(..complete);
        Ok(true)
    }

    fn fill(&mut self) -> io::Result<usize> {
        (&self.file).take(CHUNK as u64).read_to_end(&mut self.unfinished)
    }

    /// The file after this one, if the writer has moved on.
    fn successor(&self) -> io::Result<Option<File>> {
        let own = self.file.metadata()?.ino();
        if std::fs::metadata(&self.log).is_ok_and(|live| live.ino() == own) {
            return Ok(None);
        }
        let files = open_all(&self.log).unwrap_or_default();
        let position =
            files.iter().position(|file| file.metadata().is_ok_and(|file| file.ino() == own));
        // If ours has been deleted, the oldest that is left comes next.
        Ok(files.into_iter().nth(position.map_or(0, |index| index + 1)))
    }
}

/// A log's files, oldest first.
fn open_all(log: &Path) -> io::Result<Vec<File>> {
    loop {
        let numbers = rotated(log)?;
        let paths = numbers.iter().map(|&number| rotated_path(log, number)).chain([log.into()]);
        let files = paths.filter_map(|path| File::open(path).ok()).collect();
        // A rotation in between would have left a file out.
        if rotated(log)?.last() == numbers.last() {
            return Ok(files);
        }
    }
}

/// The file and offset at which the last `lines` lines begin.
fn find_tail(files: &[File], lines: usize) -> io::Result<(usize, u64)> {
    let mut seen = 0;
    for (index, file) in files.iter().enumerate().rev() {
        let mut end = file.metadata()?.len();
        while end > 0 {
            let start = end.saturating_sub(CHUNK as u64);
            let mut chunk = vec![0; usize::try_from(end - start).map_err(io::Error::other)?];
            file.read_exact_at(&mut chunk, start)?;
            let mut entries: Vec<&[u8]> = chunk.split_inclusive(|&byte| byte == b'\n').collect();
            // The first may have begun before the chunk. The next round reads it whole.
            if start > 0 && entries.len() > 1 {
                entries.remove(0);
            }
            for line in entries.into_iter().rev() {
                if line.ends_with(b"\n")
                    && Entry::parse(line).is_some_and(|entry| entry.ends_line() || seen == 0)
                {
                    if seen == lines {
                        return Ok((index, end));
                    }
                    seen += 1;
                }
                end -= line.len() as u64;
            }
        }
    }
    Ok((0, 0))
}
