//! From bytes to a message. Any pod may have written them.

use super::{DNSSEC_OK, Edns, LOW_CODE, Message, Name, POINTER, Question, Record, kind, names_in};

/// As many as the longest name has labels, and one more.
const MOST_POINTERS: usize = 128;

impl Message {
    /// `None` if it is malformed.
    pub fn read(bytes: &[u8]) -> Option<Self> {
        let (mut message, [answers, authorities, additionals], mut reader) = start(bytes)?;
        let mut section = |count| (0..count).map(|_| reader.record()).collect::<Option<Vec<_>>>();
        message.answers = section(answers)?;
        message.authorities = section(authorities)?;
        for record in section(additionals)? {
            if record.kind != kind::OPT {
                message.additionals.push(record);
                continue;
            }
            let [high_code, version, ..] = record.ttl.to_be_bytes();
            let dnssec_ok = record.ttl & DNSSEC_OK != 0;
            let edns = Edns { largest_datagram: record.class, version, dnssec_ok };
            message.code |= u16::from(high_code) << 4;
            if message.edns.replace(edns).is_some() {
                return None;
            }
        }
        Some(message)
    }

    /// The id and the flags alone, which are enough to say that the rest is malformed.
    pub(crate) fn read_header(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader { bytes: bytes.get(..12)?, at: 0 };
        let (id, flags) = (reader.word()?, reader.word()?);
        Some(Self { id, flags: flags & !LOW_CODE, code: flags & LOW_CODE, ..Self::default() })
    }

    /// All but the records, since a truncated message may end in the middle of one.
    pub(crate) fn read_question(bytes: &[u8]) -> Option<Self> {
        start(bytes).map(|(message, ..)| message)
    }
}

fn start(bytes: &[u8]) -> Option<(Message, [u16; 3], Reader<'_>)> {
    let mut message = Message::read_header(bytes)?;
    let mut reader = Reader { bytes, at: 4 };
    let (questions, counts) = (reader.word()?, [reader.word()?, reader.word()?, reader.word()?]);
    message.question = match questions {
        0 => None,
        1 => Some(Question { name: reader.name()?, kind: reader.word()?, class: reader.word()? }),
        _ => return None,
    };
    Some((message, counts, reader))
}

#[derive(Clone)]
pub(super) struct Reader<'a> {
    pub bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Reader<'a> {
    pub fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let taken = self.bytes.get(self.at..self.at + count)?;
        self.at += count;
        Some(taken)
    }

    pub fn rest(&self) -> &'a [u8] {
        self.bytes.get(self.at..).unwrap_or_default()
    }

    fn word(&mut self) -> Option<u16> {
        Some(u16::from_be_bytes(self.take(2)?.try_into().ok()?))
    }

    pub fn name(&mut self) -> Option<Name> {
        let (mut name, mut reader, mut pointers) = (Name::default(), self.clone(), 0);
        loop {
            let length = *reader.rest().first()?;
            let target = if (u16::from(length) << 8) & POINTER == POINTER {
                Some(usize::from(reader.word()? & !POINTER))
            } else {
                let label = &reader.take(1 + usize::from(length))?[1..];
                if length > 0 {
                    name.push(label)?;
                }
                None
            };
            // What follows the name comes after its first pointer.
            if pointers == 0 {
                self.at = reader.at;
            }
            match target {
                Some(_) if pointers == MOST_POINTERS => return None,
                Some(target) => (reader.at, pointers) = (target, pointers + 1),
                None if length == 0 => return Some(name),
                None => {}
            }
        }
    }

    fn record(&mut self) -> Option<Record> {
        let (name, kind, class) = (self.name()?, self.word()?, self.word()?);
        let ttl = u32::from_be_bytes(self.take(4)?.try_into().ok()?);
        let length = usize::from(self.word()?);
        let mut inside = Reader { bytes: self.bytes.get(..self.at + length)?, at: self.at };
        self.at += length;

        let (before, names) = names_in(kind);
        let mut data = inside.take(before)?.to_vec();
        for _ in 0..names {
            data.extend(inside.name()?.to_data());
        }
        data.extend_from_slice(inside.rest());
        Some(Record { name, kind, class, ttl, data })
    }
}
