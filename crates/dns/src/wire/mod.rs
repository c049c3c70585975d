//! DNS messages (RFC 1035, with EDNS from RFC 6891).
//!
//! A record's data stays bytes, so the forwarder passes on any type, known or not, as it came. Only
//! the names inside it are looked at, because they may point elsewhere in their message.

mod name;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub use self::name::Name;

/// The largest datagram that we send or ask for: no path has to fragment it.
pub(crate) const LARGEST_DATAGRAM: u16 = 1232;

pub(crate) const INTERNET: u16 = 1;

/// Types of record and of question.
pub(crate) mod kind {
    pub const A: u16 = 1;
    pub const NS: u16 = 2;
    pub const CNAME: u16 = 5;
    pub const SOA: u16 = 6;
    pub const PTR: u16 = 12;
    pub const MX: u16 = 15;
    pub const TXT: u16 = 16;
    pub const AAAA: u16 = 28;
    pub const SRV: u16 = 33;
    pub const OPT: u16 = 41;
    pub const IXFR: u16 = 251;
    pub const AXFR: u16 = 252;
    pub const ANY: u16 = 255;
}

/// Bits of a header's second word.
pub(crate) mod flag {
    pub const RESPONSE: u16 = 0x8000;
    pub const OPCODE: u16 = 0x7800;
    pub const AUTHORITATIVE: u16 = 0x0400;
    pub const TRUNCATED: u16 = 0x0200;
    pub const RECURSION_DESIRED: u16 = 0x0100;
    pub const RECURSION_AVAILABLE: u16 = 0x0080;
    pub const AUTHENTIC: u16 = 0x0020;
    pub const CHECKING_DISABLED: u16 = 0x0010;
}

/// Response codes.
pub(crate) mod code {
    pub const NOERROR: u16 = 0;
    pub const FORMERR: u16 = 1;
    pub const SERVFAIL: u16 = 2;
    pub const NXDOMAIN: u16 = 3;
    pub const NOTIMP: u16 = 4;
    pub const REFUSED: u16 = 5;
    pub const BADVERS: u16 = 16;
}

/// The bits of the response code that the header has room for. EDNS carries the rest.
const LOW_CODE: u16 = 0x000f;

/// In the TTL field of an OPT record.
const DNSSEC_OK: u32 = 0x8000;

/// Marks two bytes as the place of the rest of a name.
const POINTER: u16 = 0xc000;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub(crate) id: u16,
    /// Without the response code.
    pub(crate) flags: u16,
    pub(crate) code: u16,
    /// No server accepts more than one.
    pub(crate) question: Option<Question>,
    pub(crate) answers: Vec<Record>,
    pub(crate) authorities: Vec<Record>,
    pub(crate) additionals: Vec<Record>,
    pub(crate) edns: Option<Edns>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Question {
    pub name: Name,
    pub kind: u16,
    pub class: u16,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Record {
    pub name: Name,
    pub kind: u16,
    pub class: u16,
    pub ttl: u32,
    /// Any name in it is written out in full.
    pub data: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Edns {
    pub largest_datagram: u16,
    pub version: u8,
    pub dnssec_ok: bool,
}

impl Edns {
    pub fn ours(dnssec_ok: bool) -> Self {
        Self { largest_datagram: LARGEST_DATAGRAM, version: 0, dnssec_ok }
    }
}

impl Message {
    pub(crate) fn with_code(code: u16) -> Self {
        Self { code, ..Self::default() }
    }

    pub(crate) fn has(&self, flag: u16) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = &Record> {
        self.answers.iter().chain(&self.authorities).chain(&self.additionals)
    }

    pub(crate) fn records_mut(&mut self) -> impl Iterator<Item = &mut Record> {
        self.answers.iter_mut().chain(&mut self.authorities).chain(&mut self.additionals)
    }
}

/// For the types whose data may hold compressed names (RFC 3597): how many bytes come before those
/// names, and how many names there are.
fn names_in(kind: u16) -> (usize, usize) {
    match kind {
        // Also MD, MF, MB, MG, MR and DNAME.
        kind::NS | kind::CNAME | kind::PTR | 3 | 4 | 7..=9 | 39 => (0, 1),
        // MINFO and RP.
        kind::SOA | 14 | 17 => (0, 2),
        // AFSDB, RT and KX.
        kind::MX | 18 | 21 | 36 => (2, 1),
        kind::SRV => (6, 1),
        _ => (0, 0),
    }
}
