//! The doctor: gathers evidence of why pods are stuck, and ranks the causes.
//!
//! Each source of evidence yields [`Finding`]s, and a [`Report`] folds, ranks and redacts them. The
//! doctor only reads.

pub mod binary;
mod catalogue;
pub mod cluster;
pub mod host;
pub mod log;
mod redact;
mod report;

pub use redact::redact;
pub use report::{Certainty, Finding, Report};
