//! Feeds the builder from YAML: anchors, aliases, tags, and advice for the usual slips.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, Tag};
use serde_json::Value;

use super::builder::Builder;
use super::{Node, SyntaxError, scalar};

/// The parser's number for "no anchor".
const UNANCHORED: usize = 0;

pub(super) fn parse(text: &str) -> Result<Vec<Node>, SyntaxError> {
    let mut builder = Builder::default();
    let mut anchors = HashMap::<usize, Node>::new();
    let mut open_anchors = Vec::new();
    for event in Parser::new_from_str(text) {
        let (event, span) = event.map_err(|error| explain(&error, text))?;
        let line = span.start.line();
        let (anchor, node) = match event {
            Event::Scalar(text, style, anchor, tag) => {
                let value = value(&text, style, tag.as_deref());
                let value = value.map_err(|message| builder.error(line, message))?;
                (anchor, builder.scalar(line, value)?)
            }
            Event::SequenceEnd | Event::MappingEnd => {
                (open_anchors.pop().unwrap_or(UNANCHORED), builder.close()?)
            }
            Event::SequenceStart(anchor, _) => {
                open_anchors.push(anchor);
                builder.open_list(line)?;
                continue;
            }
            Event::MappingStart(anchor, _) => {
                open_anchors.push(anchor);
                builder.open_mapping(line)?;
                continue;
            }
            Event::Alias(anchor) => {
                let Some(node) = anchors.get(&anchor) else {
                    return Err(builder.error(line, "an alias cannot be inside its own anchor"));
                };
                builder.insert(Node { line, ..node.clone() })?;
                continue;
            }
            _ => continue,
        };
        if anchor != UNANCHORED {
            anchors.insert(anchor, node);
        }
    }
    Ok(builder.finish())
}

fn value(text: &str, style: ScalarStyle, tag: Option<&Tag>) -> Result<Value, &'static str> {
    match tag.map(|tag| (tag.is_yaml_core_schema(), tag.suffix.as_str())) {
        None if style == ScalarStyle::Plain => scalar::resolve(text),
        Some((true, "null" | "bool" | "int" | "float")) => scalar::resolve(text),
        Some((true, "binary")) => {
            let bytes = BASE64_STANDARD.decode(text.replace([' ', '\n'], "")).ok();
            let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
            text.map(Value::from).ok_or("!!binary must be the base64 of UTF-8 text")
        }
        _ => Ok(text.into()),
    }
}

fn explain(error: &ScanError, text: &str) -> SyntaxError {
    let line = error.marker().line();
    let source = text.lines().nth(line.saturating_sub(1)).unwrap_or_default();
    let indentation = &source[..source.len() - source.trim_start().len()];
    // Some of the parser's messages end with a piece of the input.
    let problem = error.info().split(": ").next().unwrap_or_default();
    let advice = if indentation.contains('\t') {
        "; indent with spaces, not tabs"
    } else if indentation.contains('\u{a0}') {
        "; the line is indented with no-break spaces"
    } else if source.contains("{{") {
        "; render the template first"
    } else if problem.contains("mapping values are not allowed") {
        "; check the indentation, and quote a value that contains \": \""
    } else if problem.contains("did not find expected") && problem.contains("block") {
        "; check the indentation"
    } else {
        ""
    };
    SyntaxError::new(line, format!("invalid YAML: {problem}{advice}"))
}
