//! Passes on only the entries that may have a sign, each with the patterns that are worth trying.

use std::ops::Range;

use super::index::Candidates;
use crate::catalogue::pattern::squeeze;

/// Entries that follow each other in a log.
#[derive(Default)]
pub struct Batch {
    text: Vec<u8>,
    /// Where each entry is in `text`, and its section.
    entries: Vec<(Range<usize>, u64)>,
    section: u64,
}

impl Batch {
    pub fn push(&mut self, entry: &[u8]) {
        self.section += u64::from(begins_section(entry));
        self.entries.push((self.text.len()..self.text.len() + entry.len(), self.section));
        self.text.extend_from_slice(entry);
    }

    /// Leaves an empty batch, for the entries that come next.
    pub fn take(&mut self) -> Self {
        let (text, section) = (Vec::with_capacity(self.text.len()), self.section);
        std::mem::replace(self, Self { text, entries: Vec::new(), section })
    }

    pub fn sift(self) -> Sifted {
        let (mut squeezed, mut candidates) = (Vec::new(), Candidates::new());
        let (mut text, mut watches, mut suspects) = (self.text, Vec::new(), Vec::new());
        for (entry, section) in self.entries {
            squeeze(&text[entry.clone()], &mut squeezed);
            let found = candidates.find(&text[entry.clone()], &squeezed);
            if !found.is_empty() {
                let (squeezed, watches) =
                    (append(&mut text, &squeezed), append(&mut watches, found));
                suspects.push(Place { entry, squeezed, watches, section });
            }
        }
        Sifted { text, watches, suspects }
    }
}

/// What is left of a batch. It is flat, since memory that another thread frees is slow to reuse.
pub struct Sifted {
    text: Vec<u8>,
    watches: Vec<(usize, Option<usize>)>,
    suspects: Vec<Place>,
}

struct Place {
    entry: Range<usize>,
    squeezed: Range<usize>,
    watches: Range<usize>,
    section: u64,
}

pub struct Suspect<'a> {
    pub entry: &'a [u8],
    pub squeezed: &'a [u8],
    /// The watches to try, in order, each with a pattern unless it needs none.
    pub watches: &'a [(usize, Option<usize>)],
    /// Counts commands and described objects, whose lines are about one pod without naming it.
    pub section: u64,
}

impl Sifted {
    pub fn suspects(&self) -> impl Iterator<Item = Suspect<'_>> {
        self.suspects.iter().map(|place| Suspect {
            entry: &self.text[place.entry.clone()],
            squeezed: &self.text[place.squeezed.clone()],
            watches: &self.watches[place.watches.clone()],
            section: place.section,
        })
    }
}

fn append<T: Copy>(all: &mut Vec<T>, more: &[T]) -> Range<usize> {
    all.extend_from_slice(more);
    all.len() - more.len()..all.len()
}

/// Whether the entry begins with a shell's prompt, or with a heading of `kubectl describe`.
fn begins_section(entry: &[u8]) -> bool {
    let head = &entry[..entry.len().min(48)];
    head.starts_with(b"Name:")
        || head.starts_with(b"Events:")
        || memchr::memchr2_iter(b'$', b'#', head).any(|at| head.get(at + 1) == Some(&b' '))
}
