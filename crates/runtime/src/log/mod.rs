//! Container logs in the CRI format: one line of `TIME STREAM TAG TEXT` for each piece of output,
//! where the tag is `F` for the end of a line and `P` for a part of one.
//!
//! The live file is `NAME`. A full one is renamed `NAME.1`, `NAME.2` and so on, ever upwards.

mod reader;
mod writer;

use std::io;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

pub use self::reader::{Reader, Selection};
pub(crate) use self::writer::{Rotation, Writer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    Stderr,
}

impl Stream {
    pub const BOTH: [Self; 2] = [Self::Stdout, Self::Stderr];

    pub fn name(self) -> &'static str {
        match self {
            Self::Stdout => "stdout",
            Self::Stderr => "stderr",
        }
    }
}

/// One line of a log file.
#[derive(Debug, PartialEq, Eq)]
pub struct Entry<'a> {
    /// RFC 3339, with nine decimals.
    pub time: &'a str,
    pub stream: Stream,
    /// As the container wrote it: with its newline, if it ends a line.
    pub text: &'a [u8],
}

impl<'a> Entry<'a> {
    /// Parses a line that still has its newline.
    fn parse(line: &'a [u8]) -> Option<Self> {
        let mut fields = line.splitn(4, |&byte| byte == b' ');
        let time = str::from_utf8(fields.next()?).ok()?;
        let stream = fields.next()?;
        let stream = Stream::BOTH.into_iter().find(|each| each.name().as_bytes() == stream)?;
        let text = match (fields.next()?, fields.next()?) {
            (b"F", text) => text,
            (b"P", text) => text.strip_suffix(b"\n")?,
            _ => return None,
        };
        Some(Self { time, stream, text })
    }

    pub fn ends_line(&self) -> bool {
        self.text.ends_with(b"\n")
    }

    fn is_before(&self, time: Timestamp) -> bool {
        self.time.parse::<Timestamp>().is_ok_and(|own| own < time)
    }
}

fn rotated_path(log: &Path, number: u64) -> PathBuf {
    log.with_added_extension(number.to_string())
}

/// The numbers of `log`'s rotated files, oldest first.
fn rotated(log: &Path) -> io::Result<Vec<u64>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir(log.parent().unwrap_or(Path::new(".")))? {
        let path = entry?.path();
        if path.file_stem() == log.file_name() {
            numbers
                .extend(path.extension().and_then(|number| number.to_str()?.parse::<u64>().ok()));
        }
    }
    numbers.sort_unstable();
    Ok(numbers)
}

/// Removes a log with its rotated files. Succeeds if it is already gone.
pub fn remove(log: &Path) -> io::Result<()> {
    for number in rotated(log).unwrap_or_default() {
        berth_state::remove_tree(&rotated_path(log, number))?;
    }
    berth_state::remove_tree(log)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const SMALL: Rotation = Rotation { file_size: 200, files: 1000 };

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    fn drain(reader: &mut Reader) -> Vec<u8> {
        let mut text = Vec::new();
        while reader.read(|entry| text.extend(entry.text)).unwrap() {}
        text
    }

    fn read(log: &Path, selection: Selection) -> String {
        String::from_utf8(drain(&mut Reader::open(log, selection).unwrap())).unwrap()
    }

    #[test]
    fn writes_the_cri_format() {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("0.log");
        let mut writer = Writer::open(&log, Rotation::default(), false).unwrap();
        writer.write(Stream::Stdout, b"one\n\ntw", at(0));
        writer.write(Stream::Stderr, b"oops\n", at(1));
        writer.write(Stream::Stdout, b"o\nend", at(2));
        writer.flush(at(3));
        assert_eq!(
            std::fs::read_to_string(&log).unwrap(),
            "1970-01-01T00:00:00.000000000Z stdout F one\n\
             1970-01-01T00:00:00.000000000Z stdout F \n\
             1970-01-01T00:00:01.000000000Z stderr F oops\n\
             1970-01-01T00:00:02.000000000Z stdout F two\n\
             1970-01-01T00:00:03.000000000Z stdout P end\n"
        );
        let tail = |lines| read(&log, Selection { tail: Some(lines), since: None });
        assert_eq!([tail(0), tail(1), tail(2)], ["", "end", "two\nend"]);
        assert_eq!(read(&log, Selection { tail: None, since: Some(at(2)) }), "two\nend");
    }

    #[test]
    fn keeps_only_the_newest_files() {
        let folder = tempfile::tempdir().unwrap();
        let log = folder.path().join("0.log");
        let mut writer = Writer::open(&log, Rotation { file_size: 1, files: 3 }, false).unwrap();
        for line in 0..10 {
            writer.write(Stream::Stdout, format!("{line}\n").as_bytes(), at(line));
        }
        assert_eq!(read(&log, Selection::default()), "7\n8\n9\n");
        remove(&log).unwrap();
        assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
    }

    proptest! {
        /// Whatever the chunks, and however far behind it falls, a follower reads the same bytes.
        #[test]
        fn a_follower_loses_nothing_across_rotations(
            chunks in prop::collection::vec(("[a \r\n]{0,40}", any::<bool>()), 0..40),
            tail in 0..20_usize,
        ) {
            let folder = tempfile::tempdir().unwrap();
            let log = folder.path().join("0.log");
            let mut writer = Writer::open(&log, SMALL, true).unwrap();
            let mut reader = Reader::open(&log, Selection::default()).unwrap();
            let (mut written, mut followed) = (String::new(), Vec::new());
            for (chunk, catch_up) in chunks {
                writer.write(Stream::Stdout, chunk.as_bytes(), at(0));
                written += &chunk;
                if catch_up {
                    followed.extend(drain(&mut reader));
                }
            }
            followed.extend(drain(&mut reader));
            prop_assert_eq!(followed, written.as_bytes());

            let lines: Vec<&str> = written.split_inclusive('\n').collect();
            let last = lines[lines.len().saturating_sub(tail)..].concat();
            prop_assert_eq!(read(&log, Selection { tail: Some(tail), since: None }), last);
        }

        #[test]
        fn any_line_parses_or_is_skipped(line in prop::collection::vec(any::<u8>(), 0..80)) {
            prop_assert!(Entry::parse(&line).is_none_or(|entry| entry.text.len() < line.len()));
        }
    }
}
