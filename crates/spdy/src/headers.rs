//! Header blocks. All that go one way on a connection are parts of a single zlib stream.

use std::io;

use bytes::{Buf, BufMut};
use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};

use crate::malformed;

/// Fixed by the SPDY/3 specification. Its Adler-32 is `e3c6a7c2`.
const DICTIONARY: &[u8] = include_bytes!("dictionary.bin");

/// The most that a block may inflate to. Kubernetes' are under a hundred bytes.
const LARGEST_BLOCK: usize = 8 << 10;

/// A stream's names and values, in the order in which they came.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Headers(pub Vec<(String, String)>);

impl Headers {
    pub fn get(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().find(|(each, _)| each.eq_ignore_ascii_case(name))?;
        Some(value)
    }

    fn parse(mut block: &[u8]) -> Option<Self> {
        fn text(block: &mut &[u8]) -> Option<String> {
            let length = block.try_get_u32().ok()? as usize;
            Some(str::from_utf8(block.split_off(..length)?).ok()?.into())
        }
        let count = block.try_get_u32().ok()?;
        let pairs = (0..count).map(|_| Some((text(&mut block)?, text(&mut block)?)));
        pairs.collect::<Option<_>>().filter(|_| block.is_empty()).map(Self)
    }

    fn block(&self) -> Option<Vec<u8>> {
        let mut block = Vec::new();
        block.put_u32(self.0.len().try_into().ok()?);
        for text in self.0.iter().flat_map(|(name, value)| [name, value]) {
            block.put_u32(text.len().try_into().ok()?);
            block.put_slice(text.as_bytes());
        }
        Some(block)
    }
}

pub struct Inflater(Decompress);

impl Default for Inflater {
    fn default() -> Self {
        Self(Decompress::new(true))
    }
}

impl Inflater {
    pub fn read(&mut self, mut packed: &[u8]) -> io::Result<Headers> {
        // The inflater stops at the capacity, so a bomb costs no more than this.
        let mut block = Vec::with_capacity(LARGEST_BLOCK + 1);
        loop {
            let before = self.0.total_in();
            let outcome = self.0.decompress_vec(packed, &mut block, FlushDecompress::Sync);
            packed.advance(usize::try_from(self.0.total_in() - before).map_err(io::Error::other)?);
            match outcome {
                Ok(_) => break,
                Err(error) if error.needs_dictionary().is_some() => {
                    self.0.set_dictionary(DICTIONARY)?
                }
                Err(error) => return Err(error.into()),
            };
        }
        if !packed.is_empty() || block.len() > LARGEST_BLOCK {
            return Err(malformed("a header block is too large"));
        }
        Headers::parse(&block).ok_or_else(|| malformed("a header block is malformed"))
    }
}

pub struct Deflater(Compress);

impl Default for Deflater {
    fn default() -> Self {
        let mut zlib = Compress::new(Compression::default(), true);
        zlib.set_dictionary(DICTIONARY).expect("a new stream takes a dictionary");
        Self(zlib)
    }
}

impl Deflater {
    pub fn write(&mut self, headers: &Headers) -> io::Result<Vec<u8>> {
        let block = headers.block().ok_or_else(|| malformed("a header block is too large"))?;
        // Deflate adds far less than this, so one call takes the whole block.
        let mut packed = Vec::with_capacity(2 * block.len() + 64);
        self.0.compress_vec(&block, &mut packed, FlushCompress::Sync)?;
        Ok(packed)
    }
}
