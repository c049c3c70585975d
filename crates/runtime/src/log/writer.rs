//! Turns a container's output into log lines, and rotates the file as it fills.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use jiff::Timestamp;

use super::{Stream, rotated, rotated_path};

/// A longer line is split into parts, as containerd does.
const LONGEST_LINE: usize = 16 << 10;

#[derive(Clone, Copy, Debug)]
pub struct Rotation {
    pub file_size: u64,
    /// How many files to keep, the live one included.
    pub files: usize,
}

/// The kubelet's defaults.
impl Default for Rotation {
    fn default() -> Self {
        Self { file_size: 10 << 20, files: 5 }
    }
}

pub struct Writer {
    path: PathBuf,
    rotation: Rotation,
    file: File,
    size: u64,
    /// Write the start of a line at once, instead of holding it until the line ends.
    eager: bool,
    /// For each stream, the start of a line whose end has not come.
    held: [Vec<u8>; 2],
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o640).open(path)
}

impl Writer {
    pub fn open(path: &Path, rotation: Rotation, eager: bool) -> io::Result<Self> {
        let file = open(path)?;
        let size = file.metadata()?.len();
        Ok(Self { path: path.into(), rotation, file, size, eager, held: Default::default() })
    }

    pub fn write(&mut self, stream: Stream, output: &[u8], now: Timestamp) {
        let prefix = format!("{now:.9} {} ", stream.name());
        let mut pending = std::mem::take(&mut self.held[stream as usize]);
        pending.extend_from_slice(output);
        let (mut rest, mut lines) = (pending.as_slice(), Vec::new());
        while !rest.is_empty() {
            let window = &rest[..rest.len().min(LONGEST_LINE)];
            let piece = match window.iter().position(|&byte| byte == b'\n') {
                Some(end) => &window[..=end],
                None if self.eager || window.len() == LONGEST_LINE => window,
                None => break,
            };
            format_entry(&mut lines, &prefix, piece);
            rest = &rest[piece.len()..];
        }
        self.held[stream as usize] = rest.to_vec();
        self.append(&lines);
    }

    /// Writes out the lines that never ended.
    pub fn flush(&mut self, now: Timestamp) {
        let eager = std::mem::replace(&mut self.eager, true);
        for stream in Stream::BOTH {
            self.write(stream, &[], now);
        }
        self.eager = eager;
    }

    /// Output that the disk will not take is dropped: the container must not block on it.
    fn append(&mut self, lines: &[u8]) {
        if lines.is_empty() {
            return;
        }
        if self.size >= self.rotation.file_size {
            _ = self.rotate();
        }
        match self.file.write_all(lines) {
            Ok(()) => self.size += lines.len() as u64,
            // Half a line would swallow the next one.
            Err(_) => drop(self.file.set_len(self.size)),
        }
    }

    fn rotate(&mut self) -> io::Result<()> {
        let mut numbers = rotated(&self.path)?;
        let next = numbers.last().map_or(1, |last| last + 1);
        // The live file may be gone already, if the last attempt could not open a new one.
        if fs::rename(&self.path, rotated_path(&self.path, next)).is_ok() {
            numbers.push(next);
        }
        for &old in numbers.iter().rev().skip(self.rotation.files - 1) {
            fs::remove_file(rotated_path(&self.path, old))?;
        }
        (self.file, self.size) = (open(&self.path)?, 0);
        Ok(())
    }
}

fn format_entry(lines: &mut Vec<u8>, prefix: &str, piece: &[u8]) {
    let (tag, text) = piece.strip_suffix(b"\n").map_or((b"P ", piece), |text| (b"F ", text));
    for part in [prefix.as_bytes(), tag, text, b"\n"] {
        lines.extend_from_slice(part);
    }
}
