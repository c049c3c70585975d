//! Gathers lines into entries. A line continues the one before, as a wrapped line does, unless it
//! begins the way that log lines, events and shell prompts do.

use std::sync::LazyLock;

use regex::bytes::Regex;

/// A longer entry is handed over in pieces, which overlap so that no message is lost in a cut.
const MAX_ENTRY: usize = 8192;
const OVERLAP: usize = 1024;

static START: LazyLock<Regex> = LazyLock::new(|| {
    let start = r#"(?x-u) ^(?:
          \[? \d{4} [-/] \d\d [-/] \d\d [T\ ]
        | \w{3} \ + \d+ \ \d\d:\d\d:
        | \[ \ * \d+ \. \d{6} \] | \[ \w{3} \ \w{3} \ + \d+ \ \d\d:
        | \[? (?: INFO | WARN | WARNING | ERROR | ERRO | FATAL | FATA | DEBUG | DEBU ) [\[\]]
        | \{ "(?: level | ts | time | @?timestamp | log | msg | component | severity | __\w+ )"
        | (?: \S*[$\#] | / \ \# | \[\S+ \ \S+\] [$\#] ) \ [a-z]
        | (?: Name | Events ) : (?: \ \ | $ ) | (?: udp | tcp ) \ {2,} \d
        | Error (?: : | \ from \ server ) | panic: | Traceback
        # After a prefix, such as the names that `stern` adds or the columns of `get events`.
        | (?: \S+ \ + ){0,4}
          (?: [IWEF] \d{4} \ \d\d: | time=" | level= | (?: Normal | Warning ) \ + [A-Z] )
    )"#;
    Regex::new(start).expect("every test compiles it")
});

pub struct Entries {
    /// The lines so far, without their margins.
    entry: Vec<u8>,
    /// The start of a line that the last chunk did not finish.
    partial: Vec<u8>,
    /// Whether `partial` is the rest of a line that was too long to hold.
    cut: bool,
}

impl Entries {
    pub fn new() -> Self {
        Self { entry: Vec::new(), partial: Vec::new(), cut: false }
    }

    pub fn feed(&mut self, text: &[u8], emit: &mut impl FnMut(&[u8])) {
        let mut start = 0;
        for end in memchr::memchr2_iter(b'\n', b'\r', text) {
            if self.partial.is_empty() {
                self.line(&text[start..end], emit);
            } else {
                self.partial.extend_from_slice(&text[start..end]);
                self.flush_partial(emit);
            }
            (start, self.cut) = (end + 1, false);
        }
        self.partial.extend_from_slice(&text[start..]);
        if self.partial.len() > MAX_ENTRY {
            self.flush_partial(emit);
            self.cut = true;
        }
    }

    pub fn finish(mut self, emit: &mut impl FnMut(&[u8])) {
        self.flush_partial(emit);
        emit(&self.entry);
    }

    fn flush_partial(&mut self, emit: &mut impl FnMut(&[u8])) {
        let partial = std::mem::take(&mut self.partial);
        self.line(&partial, emit);
    }

    fn line(&mut self, mut line: &[u8], emit: &mut impl FnMut(&[u8])) {
        if !self.cut {
            line = without_margin(line);
            if !line.is_empty() && !self.entry.is_empty() {
                if START.is_match(line) {
                    emit(&self.entry);
                    self.entry.clear();
                } else {
                    self.entry.push(b'\n');
                }
            }
        }
        while self.entry.len() + line.len() > MAX_ENTRY {
            let (fits, rest) = line.split_at(MAX_ENTRY.saturating_sub(self.entry.len()));
            self.entry.extend_from_slice(fits);
            emit(&self.entry);
            self.entry.drain(..MAX_ENTRY - OVERLAP);
            line = rest;
        }
        self.entry.extend_from_slice(line);
    }
}

/// Drops indentation, the marks of a quoted mail, and the borders that terminal tools draw.
fn without_margin(mut line: &[u8]) -> &[u8] {
    loop {
        line = match line {
            [b' ' | b'\t' | b'>' | b'|' | 0, rest @ ..]
            | [0xc2, 0xa0, rest @ ..]
            | [0xe2, 0x94, 0x82, rest @ ..] => rest,
            [rest @ .., b' ', 0xe2, 0x94, 0x82] => rest.trim_ascii_end(),
            _ => return line,
        };
    }
}
