//! The entries of a tar stream, with their extended headers bounded and read right.
//!
//! The `tar` crate reads an extended header into memory whatever its size, and splits PAX records
//! at newlines, which loses any file capability that holds the byte 10. So the stream passes through
//! a tap that limits and keeps each entry's headers, and the records are split here by length.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use crate::limits;

const BLOCK: usize = 512;

/// The bytes read since the last entry ended, or `None` while an entry's content is read.
type Headers = Rc<RefCell<Option<Vec<u8>>>>;

pub struct Entries<R: Read> {
    archive: tar::Archive<Tap<R>>,
    headers: Headers,
}

/// One entry. Reading it gives its content.
pub struct Member<'a> {
    /// Relative, with no `.` or `..`, and empty for the root.
    pub path: PathBuf,
    /// The target of a link, as written.
    pub link: PathBuf,
    pub header: tar::Header,
    pub pax: Vec<(&'a [u8], &'a [u8])>,
    pub size: u64,
    content: &'a mut dyn Read,
}

impl<R: Read> Entries<R> {
    /// Reads a tar of at most `limit` bytes.
    pub fn new(inner: R, limit: u64) -> Self {
        let headers = Headers::default();
        let tap = Tap { inner, headers: headers.clone(), read: 0, limit };
        Self { archive: tar::Archive::new(tap), headers }
    }

    /// Visits every entry, then reads the stream to its end.
    pub fn for_each(mut self, mut visit: impl FnMut(Member) -> io::Result<()>) -> io::Result<()> {
        let mut entries = self.archive.entries()?;
        loop {
            self.headers.replace(Some(Vec::new()));
            let entry = entries.next();
            let headers = self.headers.take().unwrap_or_default();
            let Some(mut entry) = entry.transpose().map_err(hide_bytes)? else { break };
            if !entry.header().entry_type().is_pax_global_extensions() {
                let pax = pax_records(&headers)?;
                let path = to_path(last(&pax, b"path").unwrap_or(&entry.path_bytes()));
                let link = entry.link_name_bytes().unwrap_or_default();
                let link = to_path(last(&pax, b"linkpath").unwrap_or(&link));
                let (header, size, content) = (entry.header().clone(), entry.size(), &mut entry);
                clean(&path)
                    .and_then(|path| visit(Member { path, link, header, pax, size, content }))
                    .map_err(|error| name_entry(error, &path))?;
            }
            io::copy(&mut entry, &mut io::sink())?;
        }
        io::copy(&mut self.archive.into_inner(), &mut io::sink()).map(drop)
    }
}

impl Member<'_> {
    /// The value of a PAX record.
    pub fn record(&self, key: &str) -> Option<&[u8]> {
        last(&self.pax, key.as_bytes())
    }

    /// Copies the content, all of which must be there.
    pub fn copy_to(&mut self, file: &mut std::fs::File) -> io::Result<()> {
        let capacity = usize::try_from(self.size.min(256 << 10)).unwrap_or_default();
        let mut buffered = io::BufWriter::with_capacity(capacity, file);
        if io::copy(self.content, &mut buffered)? < self.size {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "it is cut short"));
        }
        io::Write::flush(&mut buffered)
    }
}

/// `path` as a relative path with no `.` or `..`. One that climbs out of the root is an error.
pub fn clean(path: &Path) -> io::Result<PathBuf> {
    let mut clean = PathBuf::new();
    for component in path.components() {
        match component {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir if !clean.pop() => {
                return Err(io::Error::other(format!("{path:?} leads outside the root")));
            }
            _ => {}
        }
    }
    Ok(clean)
}

/// The `tar` crate quotes a header that it cannot read, and that may be any bytes at all.
fn hide_bytes(error: io::Error) -> io::Error {
    if error.to_string().contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER) {
        return io::Error::other("it is not a tar, or one of its headers is damaged");
    }
    error
}

fn name_entry(error: io::Error, path: &Path) -> io::Error {
    match error.downcast::<berth_fault::Fault>() {
        Ok(fault) => io::Error::other(fault),
        Err(error) => io::Error::new(error.kind(), format!("entry {path:?}: {error}")),
    }
}

fn to_path(bytes: &[u8]) -> PathBuf {
    OsStr::from_bytes(bytes).into()
}

fn last<'a>(records: &[(&[u8], &'a [u8])], key: &[u8]) -> Option<&'a [u8]> {
    records.iter().rfind(|(name, _)| *name == key).map(|(_, value)| *value)
}

/// The PAX records among the headers of one entry.
fn pax_records(headers: &[u8]) -> io::Result<Vec<(&[u8], &[u8])>> {
    let malformed = || io::Error::other("an extended header is malformed");
    // First comes the padding of the entry before.
    let mut rest = &headers[headers.len() % BLOCK..];
    while let Some((block, after)) = rest.split_at_checked(BLOCK).filter(|(_, a)| !a.is_empty()) {
        let header = tar::Header::from_byte_slice(block);
        let kind = header.entry_type();
        let size = usize::try_from(header.entry_size()?).map_err(|_| malformed())?;
        if kind.is_pax_local_extensions() {
            return after.get(..size).and_then(split_records).ok_or_else(malformed);
        } else if kind.is_gnu_longname() || kind.is_gnu_longlink() {
            rest = after.get(size.next_multiple_of(BLOCK)..).ok_or_else(malformed)?;
        } else {
            break;
        }
    }
    Ok(Vec::new())
}

/// Splits `LENGTH KEY=VALUE\n` records, whose length counts the whole record.
fn split_records(mut data: &[u8]) -> Option<Vec<(&[u8], &[u8])>> {
    let mut records = Vec::new();
    while data.first().is_some_and(|&byte| byte != 0) {
        let space = data.iter().position(|&byte| byte == b' ')?;
        let length = str::from_utf8(&data[..space]).ok()?.parse().ok()?;
        let (record, rest) = data.split_at_checked(length)?;
        let pair = record.get(space + 1..)?.strip_suffix(b"\n")?;
        let equals = pair.iter().position(|&byte| byte == b'=')?;
        records.push((&pair[..equals], &pair[equals + 1..]));
        data = rest;
    }
    Some(records)
}

struct Tap<R> {
    inner: R,
    headers: Headers,
    read: u64,
    limit: u64,
}

impl<R: Read> Read for Tap<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut count = self.inner.read(buffer)?;
        // umoci ends a stream without padding its last entry. The digest, not the padding, shows
        // whether a stream is whole.
        if count == 0 && self.headers.borrow().as_ref().is_some_and(Vec::is_empty) {
            let missing = self.read.next_multiple_of(BLOCK as u64) - self.read;
            count = buffer.len().min(usize::try_from(missing).unwrap_or_default());
            buffer[..count].fill(0);
        }
        self.read += count as u64;
        if self.read > self.limit {
            return Err(io::Error::other(limits::exceeded("a tar stream", self.limit, "bytes")));
        }
        if let Some(headers) = self.headers.borrow_mut().as_mut() {
            headers.extend(&buffer[..count]);
            if headers.len() > limits::HEADER_BYTES {
                let fault = limits::exceeded("an entry's header", limits::HEADER_BYTES, "bytes");
                return Err(io::Error::other(fault));
            }
        }
        Ok(count)
    }
}
