//! Notes which signs each entry has, and forgets those that the log shows to be over.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::LazyLock;

use berth_fault::Code;
use regex::bytes::Regex;

use super::index::{INDEX, Role, Watch};
use super::sieve::{Sifted, Suspect};
use crate::catalogue::{CATALOGUE, Kind, Sign};

/// Entries kept for each sign and pod.
const MAX_SAMPLES: usize = 4;
/// Entries kept for a sign that each pod can recover from: more than a node has pods. A failure
/// past that is never taken to be over.
const MAX_OPEN: usize = 128;

/// How logs name the pod that an entry is about. The name ends the match.
static POD: LazyLock<Regex> = LazyLock::new(|| {
    let pod = r#"(?-u)(?:pod="|"pod":"|pod/|for pod "|SandboxMetadata\{Name:)[a-z0-9./-]+"#;
    Regex::new(pod).expect("every test compiles it")
});

/// An entry that had a sign.
pub struct Sample {
    pub entry: Rc<[u8]>,
    /// The pod that it is about, if the sign's recovery depends on that.
    subject: Option<u64>,
    section: u64,
    /// How many entries it stands for.
    pub count: u64,
}

pub struct Scan {
    /// For each watch, what has been seen and is not over.
    samples: Vec<Vec<Sample>>,
    hasher: RandomState,
}

impl Scan {
    pub fn new() -> Self {
        Self {
            samples: INDEX.watches.iter().map(|_| Vec::new()).collect(),
            hasher: RandomState::new(),
        }
    }

    pub fn add(&mut self, sifted: &Sifted) {
        sifted.suspects().for_each(|suspect| self.entry(suspect));
    }

    fn entry(&mut self, Suspect { entry, squeezed, watches, section }: Suspect) {
        let index = &*INDEX;
        let (mut pod, mut shared) = (None, None::<Rc<[u8]>>);
        let (mut matched, mut explained) = (None, false);
        for &(watch, pattern) in watches {
            let Watch { sign, role } = &index.watches[watch];
            let unknown = matches!(role, Role::Sign { kind, .. } if kind.code == Code::Unknown);
            if matched == Some(watch)
                || (unknown && explained)
                || pattern.is_some_and(|pattern| !sign.text.0[pattern].is_match(squeezed))
            {
                continue;
            }
            matched = Some(watch);
            if !sign.admits(squeezed) {
                continue;
            }
            let mut pod = || *pod.get_or_insert_with(|| subject(entry, section, &self.hasher));
            let subject = match role {
                Role::Clue { name, ends } => {
                    explained |= *name == "noise";
                    for &ended in ends {
                        recover(&mut self.samples[ended], sign.per_pod.then(&mut pod), section);
                    }
                    None
                }
                Role::Sign { per_pod, .. } => {
                    explained |= !sign.needs_clues();
                    per_pod.then(pod)
                }
            };
            // Any one of the entries that are compared with a listing may be the odd one out.
            let keep = if sign.missing_from.is_some() { MAX_OPEN } else { MAX_SAMPLES };
            note(&mut self.samples[watch], keep, subject, section, || {
                Rc::clone(shared.get_or_insert_with(|| Rc::from(entry)))
            });
        }
    }

    /// Every sign that was seen and is not over, in the catalogue's order.
    pub fn signs(&self) -> impl Iterator<Item = (&'static Kind, &'static Sign, &[Sample])> {
        INDEX.watches.iter().zip(&self.samples).filter_map(|(watch, samples)| match watch.role {
            Role::Sign { kind, .. } if !samples.is_empty() => Some((kind, watch.sign, &**samples)),
            _ => None,
        })
    }

    /// The entries that had the clue `name`.
    pub fn clue(&self, name: &str) -> &[Sample] {
        let watch = CATALOGUE.clues.keys().position(|known| known == name);
        watch.map_or(&[], |watch| &self.samples[watch])
    }
}

/// Forgets the failures of `pod`, or else all of this section: another command's output proves
/// nothing. A log repeats a pod's failure on lines that do not name it, and those go with it.
fn recover(samples: &mut Vec<Sample>, pod: Option<u64>, section: u64) {
    if pod.is_none() {
        samples.retain(|sample| sample.section != section);
    } else if samples.iter().any(|sample| sample.subject == pod) {
        samples.retain(|sample| sample.subject != pod && sample.subject != Some(section));
    }
}

/// Keeps the entry, or past the limits only counts it.
fn note(
    samples: &mut Vec<Sample>,
    keep: usize,
    subject: Option<u64>,
    section: u64,
    entry: impl FnOnce() -> Rc<[u8]>,
) {
    let known = samples.iter().any(|sample| sample.subject == subject);
    let room = samples.len() < MAX_OPEN;
    let subject = subject.filter(|_| known || room);
    let mut same = samples.iter_mut().filter(|sample| sample.subject == subject);
    match same.nth(if room { keep - 1 } else { 0 }) {
        Some(sample) => sample.count += 1,
        None => samples.push(Sample { entry: entry(), subject, section, count: 1 }),
    }
}

fn subject(entry: &[u8], section: u64, hasher: &RandomState) -> u64 {
    if entry.starts_with(b"Warning") || entry.starts_with(b"Normal") {
        return section;
    }
    let unwrapped = match memchr::memchr(b'\n', entry) {
        Some(_) => Cow::Owned(entry.iter().copied().filter(|&byte| byte != b'\n').collect()),
        None => Cow::Borrowed(entry),
    };
    let named = POD.find(&unwrapped);
    let name = named.and_then(|named| named.as_bytes().rsplit(|b| b"/\":".contains(b)).next());
    name.map_or(section, |name| hasher.hash_one(name))
}
