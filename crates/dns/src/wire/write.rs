//! From a message to as many bytes as the other side can take.

use std::collections::HashMap;

use super::read::Reader;
use super::{DNSSEC_OK, LOW_CODE, Message, Name, POINTER, Record, flag, kind, names_in};

const HEADER: usize = 12;

/// An OPT record with no options.
const EDNS: usize = 11;

impl Message {
    /// `limit` is at least 512, which any question fits. Additional records that do not fit are
    /// left out silently. Of the others, it keeps as many as it can and says that it is truncated:
    /// a client with no TCP, such as an older musl, makes do with those.
    pub fn write(&self, limit: u16) -> Vec<u8> {
        let room = usize::from(limit) - self.edns.map_or(0, |_| EDNS);
        let mut writer = Writer { bytes: vec![0; HEADER], places: HashMap::new() };
        if let Some(question) = &self.question {
            writer.name(&question.name);
            writer.words([question.kind, question.class]);
        }

        let (mut counts, mut flags) = ([0; 3], self.flags | (self.code & LOW_CODE));
        let sections = [&self.answers, &self.authorities, &self.additionals];
        for (index, records) in sections.into_iter().enumerate() {
            let start = writer.bytes.len();
            let fitting = records.iter().take_while(|record| writer.record(record, room));
            counts[index] = fitting.fold(0_u16, |count, _| count + 1);
            if usize::from(counts[index]) == records.len() {
                continue;
            }
            if index == 2 {
                counts[index] = 0;
                writer.bytes.truncate(start);
            } else {
                flags |= flag::TRUNCATED;
            }
            break;
        }
        if let Some(edns) = self.edns {
            let dnssec = if edns.dnssec_ok { DNSSEC_OK } else { 0 };
            let ttl = (u32::from(self.code >> 4) << 24) | (u32::from(edns.version) << 16) | dnssec;
            writer.bytes.push(0);
            writer.words([kind::OPT, edns.largest_datagram]);
            writer.bytes.extend(ttl.to_be_bytes());
            writer.words([0]);
            counts[2] += 1;
        }

        let header = [self.id, flags, self.question.is_some().into()].into_iter().chain(counts);
        writer.bytes.splice(..HEADER, header.flat_map(u16::to_be_bytes));
        writer.bytes
    }
}

struct Writer {
    bytes: Vec<u8>,
    /// Where each name, and each of its parents, was first written. In lower case, so that a record
    /// about the question's name points at it, and has its case.
    places: HashMap<Vec<u8>, u16>,
}

impl Writer {
    fn words<const N: usize>(&mut self, words: [u16; N]) {
        self.bytes.extend(words.into_iter().flat_map(u16::to_be_bytes));
    }

    fn name(&mut self, name: &Name) {
        let (bytes, lowercase) = (name.as_bytes(), name.to_lowercase());
        let mut at = 0;
        for label in name.labels() {
            let rest = &lowercase.as_bytes()[at..];
            if let Some(&place) = self.places.get(rest) {
                return self.words([POINTER | place]);
            }
            if let Some(place) = u16::try_from(self.bytes.len()).ok().filter(|at| at & POINTER == 0)
            {
                self.places.insert(rest.into(), place);
            }
            self.bytes.extend_from_slice(&bytes[at..=at + label.len()]);
            at += 1 + label.len();
        }
        self.bytes.push(0);
    }

    /// Whether it fits in `room`. If it does not, no name may be written afterwards.
    fn record(&mut self, record: &Record, room: usize) -> bool {
        let start = self.bytes.len();
        self.name(&record.name);
        self.words([record.kind, record.class]);
        self.bytes.extend(record.ttl.to_be_bytes());
        self.words([0]);
        let data = self.bytes.len();
        let length = self.data(record).and_then(|()| u16::try_from(self.bytes.len() - data).ok());
        let Some(length) = length.filter(|_| self.bytes.len() <= room) else {
            self.bytes.truncate(start);
            return false;
        };
        self.bytes[data - 2..data].copy_from_slice(&length.to_be_bytes());
        true
    }

    fn data(&mut self, record: &Record) -> Option<()> {
        let mut data = Reader { bytes: &record.data, at: 0 };
        // Only in the types of RFC 1035 must every client expect a pointer.
        if record.kind <= kind::MX {
            let (before, names) = names_in(record.kind);
            self.bytes.extend_from_slice(data.take(before)?);
            for _ in 0..names {
                self.name(&data.name()?);
            }
        }
        self.bytes.extend_from_slice(data.rest());
        Some(())
    }
}
