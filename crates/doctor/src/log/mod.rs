//! Findings from a log or a paste, in one pass and in bounded memory.
//!
//! Bytes are decoded, unescaped, and gathered into entries. `sieve` drops those that can have none
//! of the catalogue's signs, `scan` notes the signs in the rest, and at the end `verdict` weighs
//! them. Reading, sifting and scanning each have threads of their own.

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
use std::sync::mpsc::sync_channel;
use std::{panic, thread};

use berth_fault::Code;
use encoding_rs::{Encoding, UTF_16BE, UTF_16LE};
use encoding_rs_io::DecodeReaderBytesBuilder;

use self::entries::Entries;
use self::scan::Scan;
use self::sieve::Batch;
use self::unescape::Unescape;
use crate::{Finding, Report};

const CHUNK: usize = 64 * 1024;
/// How far one thread may run ahead of the next.
const CHUNKS_AHEAD: usize = 8;
/// Sifting is over half of the work.
const SIEVES: usize = 2;

/// Reads `input` to its end. An archive, or any other file that is plainly not text, is an error.
pub fn examine(input: impl Read) -> io::Result<Vec<Finding>> {
    thread::scope(|scope| {
        let start_sieve = |_| {
            let (inbox, batches) = sync_channel::<Batch>(CHUNKS_AHEAD);
            let (sifted, outbox) = sync_channel(CHUNKS_AHEAD);
            scope.spawn(move || batches.iter().map(Batch::sift).try_for_each(|it| sifted.send(it)));
            (inbox, outbox)
        };
        // The sieves take turns, so the scan sees the entries in the log's order.
        let (mut inboxes, outboxes): (Vec<_>, Vec<_>) = (0..SIEVES).map(start_sieve).unzip();
        let scanning = scope.spawn(move || {
            let mut scan = Scan::new();
            let sifted = outboxes.iter().cycle().map_while(|outbox| outbox.recv().ok());
            sifted.for_each(|sifted| scan.add(&sifted));
            verdict::findings(&scan)
        });
        read(input, move |batch| {
            _ = inboxes[0].send(batch); // only a panic closes it, and the scope passes that on
            inboxes.rotate_left(1);
        })?;
        Ok(scanning.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
    })
}

/// The best finding in a text that is too short to be worth threads.
pub fn recognise(text: &str) -> Option<Finding> {
    let mut scan = Scan::new();
    read(text.as_bytes(), |batch| scan.add(&batch.sift())).ok()?;
    Report::new(verdict::findings(&scan)).findings().first().cloned()
}

/// The same, unless it is only a failure that the catalogue does not know.
pub fn known_fault(text: &str) -> Option<Finding> {
    recognise(text).filter(|finding| finding.code != Code::Unknown)
}

fn read(mut input: impl Read, mut emit: impl FnMut(Batch)) -> io::Result<()> {
    let mut head = Vec::new();
    input.by_ref().take(1024).read_to_end(&mut head)?;
    if let Some(complaint) = not_text(&head) {
        return Err(io::Error::new(io::ErrorKind::InvalidData, complaint));
    }
    let mut input = DecodeReaderBytesBuilder::new()
        .encoding(utf16(&head))
        .bom_override(true)
        .utf8_passthru(true)
        .strip_bom(true)
        .build(head.chain(input));
    let (mut unescape, mut entries) = (Unescape::default(), Entries::new());
    let (mut raw, mut text, mut batch) = (vec![0; CHUNK], Vec::new(), Batch::default());
    loop {
        let length = match input.read(&mut raw) {
            Ok(0) => break,
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            length => length?,
        };
        text.clear();
        unescape.feed(&raw[..length], &mut text);
        entries.feed(&text, &mut |entry| batch.push(entry));
        emit(batch.take());
    }
    entries.finish(&mut |entry| batch.push(entry));
    emit(batch);
    Ok(())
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
