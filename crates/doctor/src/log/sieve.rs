//! Passes on only the entries that may have a sign, each with the patterns that are worth trying.

use super::index::Candidates;
use crate::catalogue::pattern::squeeze;

pub struct Suspect {
    pub entry: Vec<u8>,
    pub squeezed: Vec<u8>,
    /// The watches to try, in order, each with a pattern unless it needs none.
    pub watches: Vec<(usize, Option<usize>)>,
    /// Counts commands and described objects, whose lines are about one pod without naming it.
    pub section: u64,
}

pub struct Sieve {
    section: u64,
    squeezed: Vec<u8>,
    candidates: Candidates,
}

impl Sieve {
    pub fn new() -> Self {
        Self { section: 0, squeezed: Vec::new(), candidates: Candidates::new() }
    }

    pub fn sift(&mut self, entry: &[u8]) -> Option<Suspect> {
        self.section += u64::from(begins_section(entry));
        squeeze(entry, &mut self.squeezed);
        let watches = self.candidates.find(entry, &self.squeezed);
        (!watches.is_empty()).then(|| Suspect {
            entry: entry.to_vec(),
            squeezed: self.squeezed.clone(),
            watches: watches.to_vec(),
            section: self.section,
        })
    }
}

/// Whether the entry begins with a shell's prompt, or with a heading of `kubectl describe`.
fn begins_section(entry: &[u8]) -> bool {
    let head = &entry[..entry.len().min(48)];
    head.starts_with(b"Name:")
        || head.starts_with(b"Events:")
        || memchr::memchr2_iter(b'$', b'#', head).any(|at| head.get(at + 1) == Some(&b' '))
}
