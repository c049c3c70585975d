//! Reads Kubernetes manifests as the API server would.
//!
//! [`read`] turns files into [`Document`]s, which may be of any kind and remember their lines.
//! [`objects`] turns those into what a node can run by itself: checked against the API's types,
//! defaulted and validated. Either returns everything or only [`Errors`], so that nothing is ever
//! half applied.

pub mod arktos;
pub mod cloud_init;
mod defaults;
mod document;
mod error;
mod input;
mod intake;
mod kind;
pub mod limits;
mod marks;
pub mod network;
mod object;
mod path;
pub mod placement;
pub mod quantity;
mod replicas;
mod shape;
mod suggest;
mod syntax;
mod validate;
pub mod vm;

pub use defaults::NAMESPACE_NAME_LABEL;
pub use document::{Document, Located, Origin};
pub use error::{Error, Errors};
pub use input::{parse, parse_settings, parse_value, read, read_settings, text};
pub use intake::objects;
pub use kind::Kind;
pub use marks::{Label, Taint};
pub use object::{Object, ObjectKey};
pub use path::FieldPath;
pub use replicas::replicas;
pub use suggest::{did_you_mean, quoted};
