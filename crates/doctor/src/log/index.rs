//! The prefilter. One automaton finds the anchors of all patterns, and a pattern's regex runs only
//! on an entry that has all of its anchors.

use std::collections::HashMap;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use berth_fault::Code;

use crate::catalogue::{CATALOGUE, Kind, Sign};

pub static INDEX: LazyLock<Index> = LazyLock::new(Index::new);

pub struct Index {
    /// The clues, then the signs of known kinds, then those of unknown failures.
    pub watches: Vec<Watch>,
    anchors: AhoCorasick,
    /// For each anchor, the patterns that have it in their first set.
    triggers: Vec<Vec<Trigger>>,
    /// The watches that go by klog's level.
    klog: Vec<usize>,
}

pub struct Watch {
    pub sign: &'static Sign,
    pub role: Role,
}

pub enum Role {
    /// `ends` are the watches of the kinds that last until this clue.
    Clue { name: &'static str, ends: Vec<usize> },
    /// `per_pod` says that one pod can recover from it while another does not.
    Sign { kind: &'static Kind, per_pod: bool },
}

struct Trigger {
    watch: usize,
    pattern: usize,
    /// The pattern's other sets of anchors.
    also: Vec<Vec<usize>>,
}

impl Index {
    fn new() -> Self {
        let watches = watches();
        let mut anchors: Vec<&str> = Vec::new();
        let mut numbers = HashMap::new();
        let mut triggers: Vec<Vec<Trigger>> = Vec::new();
        for (watch, sign) in watches.iter().map(|watch| watch.sign).enumerate() {
            for (pattern, sets) in sign.text.0.iter().map(|it| &it.anchors).enumerate() {
                let mut sets = sets.iter().map(|set| {
                    let numbered = set.iter().map(|anchor| {
                        *numbers.entry(anchor).or_insert_with(|| {
                            anchors.push(anchor);
                            anchors.len() - 1
                        })
                    });
                    numbered.collect::<Vec<usize>>()
                });
                let first = sets.next().unwrap_or_default();
                let also: Vec<_> = sets.collect();
                triggers.resize_with(anchors.len(), Vec::new);
                for anchor in first {
                    triggers[anchor].push(Trigger { watch, pattern, also: also.clone() });
                }
            }
        }
        let anchors = AhoCorasick::builder().kind(Some(AhoCorasickKind::DFA)).build(anchors);
        Self {
            anchors: anchors.expect("the catalogue is small"),
            triggers,
            klog: (0..watches.len()).filter(|&at| watches[at].sign.klog_errors).collect(),
            watches,
        }
    }
}

fn watches() -> Vec<Watch> {
    let (clues, kinds) = (&CATALOGUE.clues, CATALOGUE.kinds.iter());
    let mut signs: Vec<_> =
        kinds.flat_map(|kind| kind.signs.iter().map(move |sign| (kind, sign))).collect();
    signs.sort_by_key(|(kind, _)| kind.code == Code::Unknown);
    let mut watches = Vec::new();
    for (name, sign) in clues {
        let numbered = (clues.len()..).zip(&signs);
        let ends = numbered.filter(|(_, (kind, _))| kind.until.contains(name));
        let ends = ends.map(|(watch, _)| watch).collect();
        watches.push(Watch { sign, role: Role::Clue { name, ends } });
    }
    for (kind, sign) in signs {
        let per_pod = kind.until.iter().any(|clue| clues[clue].per_pod);
        watches.push(Watch { sign, role: Role::Sign { kind, per_pod } });
    }
    watches
}

/// Room for the work on one entry, kept from each to the next.
pub struct Candidates {
    /// The anchors in the entry, as a list and as a table.
    present: Vec<usize>,
    is_present: Vec<bool>,
    found: Vec<(usize, Option<usize>)>,
}

impl Candidates {
    pub fn new() -> Self {
        Self {
            present: Vec::new(),
            is_present: vec![false; INDEX.triggers.len()],
            found: Vec::new(),
        }
    }

    /// The watches to try on an entry, in order, each with a pattern unless it needs none.
    pub fn find(&mut self, entry: &[u8], squeezed: &[u8]) -> &[(usize, Option<usize>)] {
        let index = &*INDEX;
        for anchor in self.present.drain(..) {
            self.is_present[anchor] = false;
        }
        for found in index.anchors.find_overlapping_iter(squeezed) {
            let anchor = found.pattern().as_usize();
            if !std::mem::replace(&mut self.is_present[anchor], true) {
                self.present.push(anchor);
            }
        }
        self.found.clear();
        for trigger in self.present.iter().flat_map(|&anchor| &index.triggers[anchor]) {
            if trigger.also.iter().all(|set| set.iter().any(|&anchor| self.is_present[anchor])) {
                self.found.push((trigger.watch, Some(trigger.pattern)));
            }
        }
        match klog_level(entry) {
            Some(b'E' | b'F') => self.found.extend(index.klog.iter().map(|&watch| (watch, None))),
            Some(_) => self.found.retain(|(watch, _)| !index.klog.contains(watch)),
            None => {}
        }
        self.found.sort_unstable();
        self.found.dedup();
        &self.found
    }
}

/// The letter of klog's header, as in `E0819 15:26:08`.
fn klog_level(entry: &[u8]) -> Option<u8> {
    let head = &entry[..entry.len().min(160)];
    memchr::memchr_iter(b':', head).find_map(|at| match head[..at].last_chunk::<8>()? {
        [level @ (b'I' | b'W' | b'E' | b'F'), date @ .., b' ' | b'\n', _, _] => {
            date.iter().all(u8::is_ascii_digit).then_some(*level)
        }
        _ => None,
    })
}
