//! What is wrong with a manifest, and where.

use std::fmt;

use crate::{FieldPath, Origin, limits};

/// One mistake. It displays as `file:line: field.path: message`, less the parts that it lacks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub origin: Origin,
    pub field: FieldPath,
    pub message: String,
}

impl Error {
    /// A mistake that belongs to no field.
    pub(crate) fn at(origin: Origin, message: impl Into<String>) -> Self {
        Self { origin, field: FieldPath::default(), message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.field.steps() {
            [] => write!(f, "{}: {}", self.origin, self.message),
            _ => write!(f, "{}: {}: {}", self.origin, self.field, self.message),
        }
    }
}

/// The mistakes in some manifests, up to [`limits::ERRORS`]. It displays one on each line.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
pub struct Errors {
    shown: Vec<Error>,
    left_out: usize,
}

impl Errors {
    pub fn iter(&self) -> impl Iterator<Item = &Error> {
        self.shown.iter()
    }

    pub(crate) fn push(&mut self, error: Error) {
        if self.shown.len() < limits::ERRORS {
            self.shown.push(error);
        } else {
            self.left_out += 1;
        }
    }

    /// Adds the errors of one object, in the order of their lines.
    pub(crate) fn append(&mut self, mut other: Self) {
        other.shown.sort_by_key(|error| error.origin.line);
        other.shown.into_iter().for_each(|error| self.push(error));
        self.left_out += other.left_out;
    }

    /// `value`, unless something was wrong.
    pub(crate) fn or<T>(self, value: T) -> Result<T, Self> {
        if self.shown.is_empty() { Ok(value) } else { Err(self) }
    }
}

impl From<Error> for Errors {
    fn from(error: Error) -> Self {
        Self { shown: vec![error], left_out: 0 }
    }
}

/// The errors of one file, in the order of their lines.
impl From<Vec<Error>> for Errors {
    fn from(shown: Vec<Error>) -> Self {
        let mut errors = Self::default();
        errors.append(Self { shown, left_out: 0 });
        errors
    }
}

impl fmt::Display for Errors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lines: Vec<_> = self.shown.iter().map(Error::to_string).collect();
        if self.left_out > 0 {
            lines.push(format!("and {} more", self.left_out));
        }
        f.write_str(&lines.join("\n"))
    }
}
