//! SHA-256 digests, which name everything that an image is made of.

use std::fmt;
use std::io::{self, Read};
use std::str::FromStr;

use berth_fault::{Code, Fault};
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

/// A digest, written `sha256:` and 64 hex digits.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Digest([u8; 32]);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        let mut context = Context::new(&SHA256);
        context.update(bytes);
        Self::finish(context)
    }

    pub fn hex(&self) -> String {
        hex::encode(self.0)
    }

    /// The first twelve hex digits, for tables and progress bars.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..6])
    }

    /// Fails unless `actual`, the digest of `what`, is this one.
    pub(crate) fn verify(self, actual: Self, what: &str) -> Result<(), Fault> {
        if self == actual {
            return Ok(());
        }
        Err(corrupt(format!("{what} does not match its digest"))
            .evidence(format!("expected {self}, got {actual}")))
    }

    fn finish(context: Context) -> Self {
        Self(context.finish().as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }
}

/// The fault for content that is not what it claims to be.
pub(crate) fn corrupt(summary: impl Into<String>) -> Fault {
    Fault::new(Code::ImageCorrupt, summary).fix("push or save the image again from a good copy")
}

impl FromStr for Digest {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let mut bytes = [0; 32];
        text.strip_prefix("sha256:")
            .filter(|digits| !digits.bytes().any(|digit| digit.is_ascii_uppercase()))
            .and_then(|digits| hex::decode_to_slice(digits, &mut bytes).ok())
            .map(|()| Self(bytes))
            .ok_or_else(|| {
                let summary = format!("{text:?} is not `sha256:` and 64 lowercase hex digits");
                Fault::new(Code::InvalidImageName, summary)
            })
    }
}

impl TryFrom<String> for Digest {
    type Error = Fault;

    fn try_from(text: String) -> Result<Self, Fault> {
        text.parse()
    }
}

impl From<Digest> for String {
    fn from(digest: Digest) -> Self {
        digest.to_string()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", self.hex())
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A reader that hashes what passes through it.
pub(crate) struct Hashed<R> {
    inner: R,
    context: Context,
}

impl<R: Read> Hashed<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, context: Context::new(&SHA256) }
    }

    /// Reads what is left, and returns the digest of the whole.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(Digest::finish(self.context))
    }
}

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(buffer)?;
        self.context.update(&buffer[..count]);
        Ok(count)
    }
}
