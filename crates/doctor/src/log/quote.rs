//! Goes from a match in squeezed text back to the words as they were written, less any secret.

use std::ops::Range;

use crate::catalogue::pattern::{Match, Pattern, Patterns, Take, squeeze, survives};
use crate::catalogue::template::Details;
use crate::redact::{self, MASK};

/// Bytes quoted on each side of a match, and of the match itself.
const CONTEXT: usize = 200;
const MAX_MATCH: usize = 400;
const MAX_DETAIL: usize = 300;
/// Matches of one pattern that are looked at in one entry.
const MAX_MATCHES: usize = 64;

pub struct Entry {
    masked: Vec<u8>,
    squeezed: Vec<u8>,
    /// Where each squeezed byte is in `masked`.
    places: Vec<usize>,
}

/// One match, as a place in the entry and the contents of its holes.
#[derive(Default)]
pub struct Hit {
    place: Range<usize>,
    pub details: Details,
}

impl Entry {
    pub fn new(text: &[u8]) -> Self {
        let mut squeezed = Vec::new();
        squeeze(text, &mut squeezed);
        let places = (0..text.len()).filter(|&at| survives(text[at])).collect();
        let printable: Vec<u8> = text.iter().map(|&b| if b == MASK { 1 } else { b }).collect();
        Self { masked: redact::mask(&printable), squeezed, places }
    }

    pub fn hits<'a>(&'a self, patterns: &'a Patterns) -> impl Iterator<Item = Hit> + 'a {
        patterns.0.iter().flat_map(move |pattern| {
            let matches = pattern.matches(&self.squeezed).take(MAX_MATCHES);
            matches.map(move |found| self.hit(pattern, found))
        })
    }

    fn hit(&self, pattern: &Pattern, found: Match) -> Hit {
        let mut place = self.unsqueeze(found.whole);
        let mut details = Details::new();
        for (hole, range) in pattern.holes.iter().zip(found.holes) {
            let Some(range) = range.map(|range| self.unsqueeze(range)) else { continue };
            let caught = &self.masked[range.clone()];
            // At an edge of the pattern, a line break more likely ends the word than wraps it.
            let ends_word = |&byte: &u8| {
                !survives(byte) && byte != MASK && (byte != b'\n' || hole.take != Take::Longest)
            };
            let mut words = caught.split(ends_word);
            let word = match hole.take {
                Take::First => words.next(),
                Take::Last => words.next_back(),
                Take::Longest => words.max_by_key(|word| word.len()),
                Take::All => Some(&caught[..caught.len().min(MAX_DETAIL)]),
            };
            let mut word = word.unwrap_or_default().to_vec();
            match hole.take {
                Take::First => place.end = range.start + word.len(),
                Take::Last => place.start = range.end - word.len(),
                Take::Longest => word.retain(|&byte| byte != b'\n'),
                // Squeezing drops backticks, so a closing one is just outside the match.
                Take::All if word.iter().filter(|&&byte| byte == b'`').count() % 2 == 1 => {
                    word.push(b'`');
                }
                Take::All => {}
            }
            if hole.take == Take::All || !word.contains(&MASK) {
                details.insert(hole.name.clone(), redact::show(&word).trim_end_matches('.').into());
            }
        }
        Hit { place, details }
    }

    fn unsqueeze(&self, range: Range<usize>) -> Range<usize> {
        self.places[range.start]..self.places[range.end - 1] + 1
    }

    /// The lines that `hit` is on. With `onward`, those that follow too.
    pub fn quote(&self, hit: &Hit, onward: bool) -> String {
        let text = &self.masked;
        let Range { start, end } = hit.place;
        let end = end.min(start + MAX_MATCH);
        let line_start = memchr::memrchr(b'\n', &text[..start]).map_or(0, |at| at + 1);
        let line_end = memchr::memchr(b'\n', &text[end..]).filter(|_| !onward);
        let line_end = line_end.map_or(text.len(), |at| end + at);
        let from = line_start.max(start.saturating_sub(CONTEXT));
        let to = line_end.min(end + if onward { 3 * CONTEXT } else { CONTEXT });
        let dots = |cut| if cut { "..." } else { "" };
        format!(
            "{}{}{}",
            dots(from > line_start),
            redact::show(&text[from..to]),
            dots(to < line_end)
        )
    }

    /// The names and addresses from `hit` to the end of the entry, with wrapped lines read both
    /// as joined and as apart.
    pub fn words_from(&self, hit: &Hit) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.masked[hit.place.start..]).to_lowercase();
        let both = format!("{text} {}", text.replace('\n', ""));
        let words = both.split(|letter: char| !letter.is_alphanumeric() && !".-".contains(letter));
        words.filter(|word| word.contains('.')).map(|word| word.trim_matches('.').into()).collect()
    }
}
