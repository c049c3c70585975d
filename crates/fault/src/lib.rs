//! Failures that a user can meet, as values.
//!
//! One [`Fault`] becomes a container's waiting message, an event, a node condition or a line on the
//! terminal, so the same failure reads the same everywhere.

mod code;
pub mod program;

use std::error::Error;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use code::Code;

/// What went wrong, how we know, and what to do about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    pub code: Code,
    /// The cause, in one sentence with no full stop.
    pub summary: String,
    /// What was observed: a file and its contents, an error from the kernel.
    pub evidence: Vec<String>,
    /// A command to paste or a setting to change.
    pub fix: Option<String>,
}

impl Fault {
    pub fn new(code: Code, summary: impl Into<String>) -> Self {
        Self { code, summary: summary.into(), evidence: Vec::new(), fix: None }
    }

    #[must_use]
    pub fn evidence(mut self, evidence: impl Into<String>) -> Self {
        self.evidence.push(evidence.into());
        self
    }

    /// Adds `error` and its sources as evidence.
    #[must_use]
    pub fn caused_by(self, error: &dyn Error) -> Self {
        self.evidence(chain(error))
    }

    #[must_use]
    pub fn fix(mut self, fix: impl Into<String>) -> Self {
        self.fix = Some(fix.into());
        self
    }
}

/// One line by default, as a status message needs. `{:#}` gives each part a line, for a terminal.
impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if f.alternate() { "\n  " } else { ". " };
        f.write_str(&self.summary)?;
        if !self.evidence.is_empty() {
            write!(f, "{separator}Evidence: {}", self.evidence.join("; "))?;
        }
        match &self.fix {
            Some(fix) => write!(f, "{separator}Fix: {fix}"),
            None => Ok(()),
        }
    }
}

impl Error for Fault {}

/// An error and its sources on one line, leaving out a source that its parent already quotes.
pub fn chain(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for source in std::iter::successors(error.source(), |&error| error.source()) {
        let source = source.to_string();
        if !text.contains(&source) {
            text = format!("{text}: {source}");
        }
    }
    text
}

/// Turns a low-level error into a fault that names the operation.
pub trait OrFault<T> {
    fn or_fault<S: Into<String>>(self, code: Code, summary: impl FnOnce() -> S)
    -> Result<T, Fault>;
}

impl<T, E: Error> OrFault<T> for Result<T, E> {
    fn or_fault<S: Into<String>>(
        self,
        code: Code,
        summary: impl FnOnce() -> S,
    ) -> Result<T, Fault> {
        self.map_err(|error| Fault::new(code, summary()).caused_by(&error))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_on_one_line_or_several() {
        let fault = Fault::new(Code::AddressRangeFull, "no address is free")
            .evidence("10.0.0.0/30 has 1")
            .fix("widen the range");
        assert_eq!(
            fault.to_string(),
            "no address is free. Evidence: 10.0.0.0/30 has 1. Fix: widen the range"
        );
        assert_eq!(
            format!("{fault:#}"),
            "no address is free\n  Evidence: 10.0.0.0/30 has 1\n  Fix: widen the range"
        );
    }

    #[test]
    fn a_code_has_a_name_and_a_reason() {
        assert_eq!(Code::WrongArchitectureImage.name(), "wrong-architecture-image");
        assert_eq!(Code::WrongArchitectureImage.reason(), "WrongArchitectureImage");
    }
}
