//! The catalogue's patterns, and the form of text that they are matched against.
//!
//! Both are *squeezed*: lower-cased, and stripped of spaces, line breaks, quotes and backslashes.
//! It then makes no difference where a line was wrapped, or how often a message was quoted.

use std::cmp::Reverse;
use std::iter::Peekable;
use std::ops::Range;
use std::str::Bytes;
use std::sync::OnceLock;

use regex::bytes::Regex;
use serde::Deserialize;

/// A longer anchor only makes the automaton larger.
const MAX_ANCHOR: usize = 24;
/// A shorter one is in most lines.
const MIN_ANCHOR: usize = 5;

/// Each byte's squeezed form, or 0 if it is dropped.
static SQUEEZED: [u8; 256] = {
    let mut table = [0; 256];
    let mut byte = b'!';
    while byte <= b'~' {
        if !matches!(byte, b'"' | b'\'' | b'`' | b'\\' | b'<' | b'>' | b'|' | b'*') {
            table[byte as usize] = byte.to_ascii_lowercase();
        }
        byte += 1;
    }
    table
};

pub fn survives(byte: u8) -> bool {
    SQUEEZED[usize::from(byte)] != 0
}

/// Replaces `squeezed` with the squeezed form of `text`.
pub fn squeeze(text: &[u8], squeezed: &mut Vec<u8>) {
    squeezed.resize(text.len(), 0);
    let (room, mut length) = (&mut squeezed[..], 0);
    // No branch on the byte: this loop sees the whole log.
    for &byte in text {
        let byte = SQUEEZED[usize::from(byte)];
        room[length] = byte;
        length += usize::from(byte != 0);
    }
    squeezed.truncate(length);
}

/// Patterns, one to a line, of which any may match.
#[derive(Default, Deserialize)]
#[serde(try_from = "String")]
pub struct Patterns(pub Vec<Pattern>);

impl TryFrom<String> for Patterns {
    type Error = String;

    fn try_from(lines: String) -> Result<Self, String> {
        let parse = |line| Pattern::parse(line).map_err(|why| format!("{line}: {why}"));
        lines.lines().map(parse).collect::<Result<_, _>>().map(Self)
    }
}

impl Patterns {
    pub fn any(&self, squeezed: &[u8]) -> bool {
        self.0.iter().any(|pattern| pattern.is_match(squeezed))
    }
}

pub struct Pattern {
    /// Every match holds a string from each of these sets. The likely rarest set is first.
    pub anchors: Vec<Vec<String>>,
    pub holes: Vec<Hole>,
    source: String,
    /// Compiled when first needed, which for most patterns is never.
    regex: OnceLock<Regex>,
}

/// A `{name}` in a pattern.
pub struct Hole {
    pub name: String,
    pub take: Take,
}

/// Squeezed text has no word boundaries, so a hole may catch parts of its neighbours. This says
/// which of the caught words is meant.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Take {
    /// The hole begins the pattern.
    Last,
    /// The hole ends the pattern.
    First,
    /// The hole has text on both sides.
    Longest,
    All,
}

pub struct Match {
    pub whole: Range<usize>,
    /// One for each of the pattern's holes.
    pub holes: Vec<Option<Range<usize>>>,
}

impl Pattern {
    pub fn parse(line: &str) -> Result<Self, &'static str> {
        let mut parser =
            Parser { rest: line.bytes().peekable(), source: String::new(), holes: Vec::new() };
        let mut anchors = parser.sequence()?;
        anchors.retain(|set| set.iter().all(|anchor| anchor.len() >= MIN_ANCHOR));
        if parser.rest.next().is_some() {
            return Err("a | or ) is outside any group");
        }
        let Parser { source, holes, .. } = parser;
        Ok(Self { anchors, holes, source, regex: OnceLock::new() })
    }

    fn regex(&self) -> &Regex {
        let compile = || Regex::new(&format!("(?s-u){}", self.source));
        self.regex.get_or_init(|| compile().expect("the parser escapes what it is given"))
    }

    pub fn is_match(&self, squeezed: &[u8]) -> bool {
        self.regex().is_match(squeezed)
    }

    pub fn matches(&self, squeezed: &[u8]) -> impl Iterator<Item = Match> {
        self.regex().captures_iter(squeezed).map(|groups| Match {
            whole: groups.get_match().range(),
            holes: groups.iter().skip(1).map(|group| Some(group?.range())).collect(),
        })
    }
}

struct Parser<'a> {
    rest: Peekable<Bytes<'a>>,
    source: String,
    holes: Vec<Hole>,
}

impl Parser<'_> {
    /// Translates up to a `|` or `)`. Returns its sets of anchors, of which there is at least one.
    fn sequence(&mut self) -> Result<Vec<Vec<String>>, &'static str> {
        let mut choices = Vec::new();
        let mut literal = String::new();
        while let Some(byte) = self.rest.next_if(|byte| !b"|)".contains(byte)) {
            let gap = byte == b'.' && self.rest.clone().take(2).eq(*b"..");
            let not = byte == b'~';
            if gap || not || b"({".contains(&byte) {
                choices.push(vec![std::mem::take(&mut literal)]);
            }
            match byte {
                b'(' => choices.push(self.group()?),
                b'{' => self.hole()?,
                _ if not => {
                    let letter = self.rest.next().filter(u8::is_ascii_lowercase);
                    let letter = char::from(letter.ok_or("a ~ needs a small letter")?);
                    self.source.push_str(&format!("(?:[^{letter}]|$)"));
                }
                _ if gap => {
                    self.rest.nth(1);
                    self.source.push_str(".*?");
                }
                _ => {
                    let byte = if byte == b'\\' { self.rest.next().unwrap_or(byte) } else { byte };
                    if survives(byte) {
                        let letter = char::from(byte.to_ascii_lowercase()).to_string();
                        self.source.push_str(&regex::escape(&letter));
                        if literal.len() < MAX_ANCHOR {
                            literal.push_str(&letter);
                        }
                    }
                }
            }
        }
        choices.push(vec![literal]);
        choices.sort_by_key(|set| Reverse(set.iter().map(String::len).min()));
        Ok(choices)
    }

    fn group(&mut self) -> Result<Vec<String>, &'static str> {
        let mut anchors = Vec::new();
        self.source.push_str("(?:");
        loop {
            anchors.extend(self.sequence()?.swap_remove(0));
            let end = self.rest.next().ok_or("a group is not closed")?;
            self.source.push(char::from(end));
            if end == b')' {
                return Ok(anchors);
            }
        }
    }

    fn hole(&mut self) -> Result<(), &'static str> {
        let inside = self.rest.by_ref().take_while(|&byte| byte != b'}');
        let inside: String = inside.map(char::from).collect();
        let (name, class) = inside.split_once(':').unwrap_or((&inside, "word"));
        let last = self.rest.peek().is_none();
        // Only `text` admits anything that a shell would interpret.
        let class = match class {
            "word" => r"[\w./@+~-]+",
            "path" => r"\.?/[\w./@+~-]+",
            "image" => r"[\w./@:-]+",
            "number" => r"\d+(?:\.\d+)*",
            "ip" => r"\d+\.\d+\.\d+\.\d+",
            "range" => r"[\da-f.:]+/\d+",
            "first-ip" => r"\d+\.\d+\.\d+\.1|[\da-f:]+::1",
            "text" if last => ".+",
            "text" => ".+?",
            _ => return Err("a hole has an unknown class"),
        };
        let take = match () {
            () if class.starts_with('.') => Take::All,
            () if class.starts_with(r"\d+\.") => Take::Longest,
            () if self.source.is_empty() => Take::Last,
            () if last => Take::First,
            () => Take::Longest,
        };
        // A word stops at the first place where the rest of the pattern fits.
        let lazy = if class.ends_with("]+") && !last { "?" } else { "" };
        self.source.push_str(&format!("({class}{lazy})"));
        self.holes.push(Hole { name: name.into(), take });
        Ok(())
    }
}
