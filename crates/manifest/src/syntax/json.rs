//! Feeds the builder from JSON, which YAML's grammar nearly covers: it lacks surrogate pairs,
//! free use of tabs, and objects that simply follow one another.

use std::cell::Cell;
use std::{fmt, io};

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;

use super::builder::Builder;
use super::{Node, SyntaxError, scalar};

pub(super) fn parse(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let line = Cell::new(1);
    let mut parser =
        serde_json::Deserializer::from_reader(LineCounter { rest: text.as_bytes(), line: &line });
    let mut feed = Feed { builder: Builder::default(), line: &line, refusal: None };
    while parser.end().is_err() {
        if let Err(error) = feed.deserialize(&mut parser) {
            let message = error.to_string();
            let problem = message.split(" at line ").next().unwrap_or_default();
            let invalid = || SyntaxError::new(error.line(), format!("invalid JSON: {problem}"));
            return Err(feed.refusal.unwrap_or_else(invalid));
        }
    }
    Ok(feed.builder.finish())
}

/// serde_json tells no positions, but it reads byte by byte, so its reader knows the line.
struct LineCounter<'a> {
    rest: &'a [u8],
    line: &'a Cell<usize>,
}

impl io::Read for LineCounter<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.rest.read(buffer)?;
        let newlines = buffer[..count].iter().filter(|&&byte| byte == b'\n').count();
        self.line.set(self.line.get() + newlines);
        Ok(count)
    }
}

struct Feed<'a> {
    builder: Builder,
    line: &'a Cell<usize>,
    /// The builder's error, which serde could carry only as text.
    refusal: Option<SyntaxError>,
}

impl<'de> DeserializeSeed<'de> for &mut Feed<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        // Noted now, because the end of a number is found by reading past it.
        let line = self.line.get();
        deserializer.deserialize_any(Next { feed: self, line })
    }
}

/// The value that begins on `line`.
struct Next<'a, 'b> {
    feed: &'a mut Feed<'b>,
    line: usize,
}

impl Next<'_, '_> {
    fn build<T, E: de::Error>(
        &mut self,
        step: impl FnOnce(&mut Builder, usize) -> Result<T, SyntaxError>,
    ) -> Result<(), E> {
        step(&mut self.feed.builder, self.line).map(drop).map_err(|error| {
            self.feed.refusal = Some(error);
            E::custom("refused")
        })
    }

    fn scalar<E: de::Error>(mut self, value: impl Into<Value>) -> Result<(), E> {
        self.build(|builder, line| builder.scalar(line, value.into()))
    }
}

impl<'de> Visitor<'de> for Next<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        self.scalar(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.scalar(scalar::float(value))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        self.scalar(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        self.build(Builder::open_list)?;
        while items.next_element_seed(&mut *self.feed)?.is_some() {}
        self.build(|builder, _| builder.close())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<(), A::Error> {
        self.build(Builder::open_mapping)?;
        while entries.next_key_seed(&mut *self.feed)?.is_some() {
            entries.next_value_seed(&mut *self.feed)?;
        }
        self.build(|builder, _| builder.close())
    }
}
