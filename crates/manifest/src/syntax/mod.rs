//! Turns the bytes of a YAML or JSON file into trees that know their lines.
//!
//! Nothing here knows Kubernetes, and no error here repeats a value, which could be a Secret's.

mod builder;
mod json;
mod node;
mod scalar;
mod text;
mod yaml;

pub(crate) use node::Node;
pub(crate) use text::decode;

use crate::FieldPath;

/// The first thing that stops a file from being read.
#[derive(Debug)]
pub(crate) struct SyntaxError {
    pub line: usize,
    pub field: FieldPath,
    pub message: String,
}

impl SyntaxError {
    fn new(line: usize, message: impl Into<String>) -> Self {
        Self { line, field: FieldPath::default(), message: message.into() }
    }
}

/// One tree for each document in `bytes`.
pub(crate) fn parse(bytes: &[u8]) -> Result<Vec<Node>, SyntaxError> {
    let text = text::decode(bytes)?;
    let opens_as_json =
        text.trim_start().strip_prefix('{').is_some_and(|rest| rest.trim_start().starts_with('"'));
    if !opens_as_json {
        return yaml::parse(&text);
    }
    // What opens as JSON may go on as YAML: with a comment, a trailing comma or `---`.
    json::parse(&text).or_else(|as_json| {
        yaml::parse(&text).map_err(|as_yaml| if text.contains("\n---") { as_yaml } else { as_json })
    })
}
