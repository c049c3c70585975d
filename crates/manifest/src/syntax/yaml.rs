//! Feeds the builder from YAML: anchors, aliases, tags, and advice for the usual slips.
//!
//! The parser is one that, like kubectl's, lets brackets and quotes span lines at any indentation.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use granit_parser::{Event, Parser, ScalarStyle, ScanError, Tag};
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
            Event::Scalar { value: text, style, anchor_id, tag, .. } => {
                let value = value(&text, style, tag.as_deref());
                let value = value.map_err(|message| builder.error(line, message))?;
                (anchor_id, builder.scalar(line, value)?)
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                (open_anchors.pop().unwrap_or(UNANCHORED), builder.close()?)
            }
            Event::SequenceStart { anchor_id, .. } => {
                open_anchors.push(anchor_id);
                builder.open_list(line)?;
                continue;
            }
            Event::MappingStart { anchor_id, .. } => {
                open_anchors.push(anchor_id);
                builder.open_mapping(line)?;
                continue;
            }
            Event::Alias { anchor_id, .. } => {
                let Some(node) = anchors.get(&anchor_id) else {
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
    let standard_tag = tag.and_then(|tag| tag.suffix_in_namespace("tag:yaml.org,2002:"));
    match standard_tag.as_deref() {
        None if tag.is_none() && matches!(style, ScalarStyle::Plain { .. }) => {
            scalar::resolve(text)
        }
        Some("null" | "bool" | "int" | "float") => scalar::resolve(text),
        Some("binary") => {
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
    // A line that is no key runs on into the next, and the parser stumbles only there.
    let nearby = || text.lines().take(line).skip(line.saturating_sub(3));
    let indentation = &source[..source.len() - source.trim_start().len()];
    // Some of the parser's messages end with a piece of the input.
    let info = error.info();
    let problem = info.split(": ").next().unwrap_or_default();
    let advice = if indentation.contains('\t') {
        "; indent with spaces, not tabs"
    } else if nearby().any(|line| line.contains('\u{a0}')) {
        "; replace the no-break spaces (U+00A0) on or just above this line"
    } else if nearby().any(|line| line.trim_start().starts_with("//")) {
        "; a comment starts with #, not //"
    } else if source.starts_with("```") {
        "; remove the Markdown fence"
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
