//! Findings from a log or a paste, in one pass and in bounded memory.
//!
//! Bytes are decoded, unescaped, gathered into entries and sifted. On a second thread, `scan` notes
//! the catalogue's signs in the entries that are left, and at the end `verdict` weighs them.

mod entries;
mod index;
mod quote;
mod scan;
mod sieve;
#[cfg(test)]
mod tests;
mod unescape;
mod verdict;

use std::io::{self, Read};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::{panic, thread};

use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use self::entries::Entries;
use self::scan::Scan;
use self::sieve::{Sieve, Suspect};
use self::unescape::Unescape;
use crate::{Finding, Report};

const CHUNK: usize = 64 * 1024;
/// How far reading may run ahead of the scan.
const CHUNKS_AHEAD: usize = 8;

/// Reads `input` to its end. An archive, or any other file that is plainly not text, is an error.
pub fn examine(mut input: impl Read) -> io::Result<Vec<Finding>> {
    let mut head = Vec::new();
    input.by_ref().take(1024).read_to_end(&mut head)?;
    if let Some(complaint) = not_text(&head) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, complaint));
    }
    let input = DecodeReaderBytesBuilder::new()
        .encoding(utf16(&head))
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(head.chain(input));
    let (sender, suspects) = sync_channel::<Vec<Suspect>>(CHUNKS_AHEAD);
    let scanning = thread::Builder::new().spawn(move || {
        let mut scan = Scan::new();
        suspects.into_iter().flatten().for_each(|suspect| scan.entry(&suspect));
        verdict::findings(&scan)
    })?;
    sift(input, sender)?;
    Ok(scanning.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
}

/// Sends the suspects of each chunk. Only a panic ends the scan early, and joining it passes that on.
fn sift(mut input: impl Read, scan: SyncSender<Vec<Suspect>>) -> io::Result<()> {
    let (mut unescape, mut entries, mut sieve) =
        (Unescape::default(), Entries::new(), Sieve::new());
    let (mut raw, mut text) = (vec![0; CHUNK], Vec::new());
    loop {
        let length = match input.read(&mut raw) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            length => length?,
        };
        text.clear();
        unescape.feed(&raw[..length], &mut text);
        let mut suspects = Vec::new();
        entries.feed(&text, &mut |entry| suspects.extend(sieve.sift(entry)));
        if !suspects.is_empty() && scan.send(suspects).is_err() {
            return Ok(());
        }
    }
    entries.finish(&mut |entry| _ = scan.send(Vec::from_iter(sieve.sift(entry))));
    Ok(())
}

/// The best finding in a short text.
pub(crate) fn recognise(text: &str) -> Option<Finding> {
    Report::new(examine(text.as_bytes()).ok()?).findings().first().cloned()
}

/// UTF-16 with no byte order mark shows by its zeros: in a log, nearly every second byte.
fn utf16(head: &[u8]) -> Option<&'static Encoding> {
    let mostly = |zero: usize| {
        let pairs = head.chunks_exact(2).filter(|pair| pair[zero] == 0 && pair[1 - zero] != 0);
        pairs.count() * 4 > head.len()
    };
    [(1, UTF_16LE), (0, UTF_16BE)].into_iter().find(|(zero, _)| mostly(*zero)).map(|(_, it)| it)
}

/// Saying "no fault found" of these would be a lie.
fn not_text(head: &[u8]) -> Option<&'static str> {
    match head {
        [0x1f, 0x8b, ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [0xfd, b'7', b'z', b'X', b'Z', ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..]
        | [b'P', b'K', 3, 4, ..] => {
            Some("it is compressed; unpack it into a pipe, as in: zcat FILE | berth doctor")
        }
        [0x7f, b'E', b'L', b'F', ..] => Some("it is a program; use --binary"),
        [0x89, b'P', b'N', b'G', ..] | [0xff, 0xd8, 0xff, ..] => Some("it is a picture, not text"),
        _ if head.starts_with(b"LPKSHHRH") => {
            Some("it is a binary journal; run: journalctl --file FILE | berth doctor")
        }
        _ => None,
    }
}
