//! Undoes escaping of any depth, and drops colour codes. A sequence may be split between two
//! chunks, or by a wrapped line.

#[derive(Default)]
pub struct Unescape {
    state: State,
    /// What has been read of a `\u`, `\x` or `&` sequence.
    held: Vec<u8>,
    /// Whether a line has ended since the sequence began.
    wrapped: bool,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Plain,
    Backslash,
    Number {
        radix: u32,
        digits: usize,
    },
    Entity,
    Escape,
    Colour,
}

const ESCAPE: u8 = 0x1b;

impl Unescape {
    pub fn feed(&mut self, mut input: &[u8], out: &mut Vec<u8>) {
        loop {
            if self.state == State::Plain {
                let plain = memchr::memchr3(b'\\', ESCAPE, b'&', input).unwrap_or(input.len());
                out.extend_from_slice(&input[..plain]);
                input = &input[plain..];
            }
            let Some((&byte, rest)) = input.split_first() else { return };
            input = rest;
            self.step(byte, out);
        }
    }

    fn step(&mut self, byte: u8, out: &mut Vec<u8>) {
        match (self.state, byte) {
            (State::Plain, _) => self.begin(byte, out),
            (_, b'\n' | b'\r') => self.wrapped = true,
            // The next line's margin. The last three bytes make a box's border.
            (_, b' ' | b'\t' | b'>' | b'|' | 0xe2 | 0x94 | 0x82) if self.wrapped => {}
            (State::Backslash, b'\\') => {}
            (State::Backslash, b'n' | b'r') => self.begin(b'\n', out),
            (State::Backslash, b't') => self.begin(b' ', out),
            (State::Backslash, b'"' | b'\'' | b'/') => self.begin(byte, out),
            (State::Backslash, b'u') => self.state = State::Number { radix: 16, digits: 4 },
            (State::Backslash, b'x') => self.state = State::Number { radix: 16, digits: 2 },
            (State::Backslash, b'0') => self.state = State::Number { radix: 8, digits: 2 },
            (State::Number { radix, digits }, _) if char::from(byte).is_digit(radix) => {
                self.held.push(byte);
                if self.held.len() == digits {
                    let number = (self.held.iter())
                        .filter_map(|&digit| char::from(digit).to_digit(radix))
                        .fold(0, |number, digit| number * radix + digit);
                    self.letter(char::from_u32(number).unwrap_or(' '), out);
                }
            }
            (State::Entity, b'a'..=b'z' | b'0'..=b'9' | b'#') if self.held.len() < 6 => {
                self.held.push(byte);
            }
            (State::Entity, b';') => match &self.held[..] {
                b"&quot" | b"&#34" => self.begin(b'"', out),
                b"&apos" | b"&#39" | b"&#x27" => self.begin(b'\'', out),
                b"&lt" => self.begin(b'<', out),
                b"&gt" => self.begin(b'>', out),
                b"&amp" => self.begin(b'&', out),
                b"&nbsp" => self.begin(b' ', out),
                _ => self.give_up(byte, out),
            },
            (State::Escape, b'[') => self.state = State::Colour,
            (State::Colour, b'0'..=b'?') => {}
            (State::Colour, b'@'..=b'~') => self.state = State::Plain,
            _ => self.give_up(byte, out),
        }
    }

    /// Takes `byte` as plain text, or as the start of a sequence.
    fn begin(&mut self, byte: u8, out: &mut Vec<u8>) {
        self.held.clear();
        self.wrapped = false;
        self.state = match byte {
            b'\\' => State::Backslash,
            ESCAPE => State::Escape,
            b'&' => {
                self.held.push(byte);
                State::Entity
            }
            _ => {
                out.push(byte);
                State::Plain
            }
        };
    }

    fn letter(&mut self, letter: char, out: &mut Vec<u8>) {
        for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
            self.begin(byte, out);
        }
    }

    /// What looked like a sequence was none.
    fn give_up(&mut self, byte: u8, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.held);
        if self.wrapped {
            out.push(b'\n');
        }
        self.begin(byte, out);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_same_in_chunks_of_any_size() {
        for (escaped, plain) in [
            (r#"a \"b \\\"c\\\"\"\\nd\te"#, "a \"b \"c\"\"\nd e"),
            (r"\u003cnil\\u003e \u00e9 a=1\u0026b=2 ", "<nil> é a=1&b=2 "),
            ("\x1b[1;31mred\x1b[0m \\u001b[32mgreen\\033[m \\x1b[Kend", "red green end"),
            ("&quot;a&amp;quot; &lt;b&gt; R&D; x", "\"a\" <b> R&D; x"),
            ("cut \\\n>  u00\n> 3c, \x1b[3\n1mhere \\\n  --flag", "cut <, here \n--flag"),
        ] {
            for size in 1..=escaped.len() {
                let (mut unescape, mut out) = (Unescape::default(), Vec::new());
                escaped.as_bytes().chunks(size).for_each(|chunk| unescape.feed(chunk, &mut out));
                assert_eq!(String::from_utf8(out).unwrap(), plain);
            }
        }
    }
}
