//! Assembles trees from a parser's events. Limits, duplicate keys and merge keys are dealt with
//! here, so that YAML and JSON cannot differ on them.

use std::collections::{BTreeMap, HashMap};

use serde_json::Value;

use super::SyntaxError;
use super::node::{Content, Node, Size};
use crate::{FieldPath, limits};

const MERGE_KEY: &str = "<<";

#[derive(Default)]
pub(super) struct Builder {
    open: Vec<(usize, Open)>,
    documents: Vec<Node>,
    values: usize,
    bytes: usize,
}

/// A list or a mapping whose end has not come yet.
enum Open {
    List(Vec<Node>),
    Mapping(Mapping),
}

#[derive(Default)]
struct Mapping {
    entries: BTreeMap<String, Node>,
    /// The line of each key that is written here, and not merged in.
    written: HashMap<String, usize>,
    /// The key that waits for its value, and its line.
    key: Option<(String, usize)>,
}

impl Builder {
    pub fn scalar(&mut self, line: usize, value: Value) -> Result<Node, SyntaxError> {
        let node = Node::new(line, Content::Scalar(value));
        self.insert(node.clone())?;
        Ok(node)
    }

    /// Adds a whole node, as an alias does.
    pub fn insert(&mut self, node: Node) -> Result<(), SyntaxError> {
        self.spend(node.line, node.size)?;
        self.place(node)
    }

    pub fn open_list(&mut self, line: usize) -> Result<(), SyntaxError> {
        self.open(line, Open::List(Vec::new()))
    }

    pub fn open_mapping(&mut self, line: usize) -> Result<(), SyntaxError> {
        self.open(line, Open::Mapping(Mapping::default()))
    }

    /// Ends the innermost list or mapping, and returns it.
    pub fn close(&mut self) -> Result<Node, SyntaxError> {
        let (line, open) = self.open.pop().expect("a parser closes only what it opened");
        let content = match open {
            Open::List(items) => Content::List(items),
            Open::Mapping(mapping) => Content::Mapping(mapping.entries),
        };
        let node = Node::new(line, content);
        self.place(node.clone())?;
        Ok(node)
    }

    pub fn finish(self) -> Vec<Node> {
        self.documents
    }

    /// An error about the field that is being read.
    pub fn error(&self, line: usize, message: impl Into<String>) -> SyntaxError {
        let field = self.open.iter().fold(FieldPath::default(), |path, (_, open)| match open {
            Open::List(items) => path.index(items.len()),
            Open::Mapping(Mapping { key: Some((key, _)), .. }) => path.key(key),
            Open::Mapping(_) => path,
        });
        SyntaxError { line, field, message: message.into() }
    }

    fn open(&mut self, line: usize, open: Open) -> Result<(), SyntaxError> {
        self.spend(line, Size { values: 1, bytes: 0, depth: 1 })?;
        self.open.push((line, open));
        Ok(())
    }

    fn spend(&mut self, line: usize, size: Size) -> Result<(), SyntaxError> {
        self.values += size.values;
        self.bytes += size.bytes;
        let message = if self.open.len() + size.depth > limits::DEPTH {
            format!("nested deeper than the limit of {} levels", limits::DEPTH)
        } else if self.values > limits::VALUES {
            format!("more than the limit of {} values, with aliases expanded", limits::VALUES)
        } else if self.bytes > limits::INPUT_BYTES {
            let limit = limits::INPUT_BYTES >> 20;
            format!("larger than the limit of {limit} MiB, with aliases expanded")
        } else {
            return Ok(());
        };
        Err(SyntaxError::new(line, message))
    }

    fn place(&mut self, node: Node) -> Result<(), SyntaxError> {
        let line = node.line;
        match self.open.last_mut() {
            None => self.documents.push(node),
            Some((_, Open::List(items))) => items.push(node),
            Some((_, Open::Mapping(mapping))) => {
                mapping.accept(node).map_err(|message| self.error(line, message))?;
            }
        }
        Ok(())
    }
}

impl Mapping {
    /// Takes a key and a value by turns.
    fn accept(&mut self, node: Node) -> Result<(), String> {
        match self.key.take() {
            None => self.accept_key(&node),
            Some((key, _)) if key == MERGE_KEY => self.merge(&node),
            Some((key, line)) => {
                self.entries.insert(key, Node { line, ..node });
                Ok(())
            }
        }
    }

    fn accept_key(&mut self, node: &Node) -> Result<(), String> {
        let key = match &*node.content {
            Content::Scalar(Value::String(key)) => key.clone(),
            Content::Scalar(Value::Null) => return Err("a key is empty or null".into()),
            Content::Scalar(other) => other.to_string(),
            Content::List(_) => return Err("a list cannot be a key".into()),
            Content::Mapping(_) => {
                return Err("`{{ }}` is not YAML; render the template first, or quote it".into());
            }
        };
        let (key, _) = self.key.insert((key, node.line));
        let first = self.written.insert(key.clone(), node.line);
        let Some(first) = first.filter(|_| key != MERGE_KEY) else { return Ok(()) };
        let hint = if key == "apiVersion" { "; is a `---` missing between objects?" } else { "" };
        Err(format!("duplicate key, first given on line {first}{hint}"))
    }

    /// As in kubectl, though not in YAML's own rules, a merge overrides the keys above it.
    fn merge(&mut self, node: &Node) -> Result<(), String> {
        let sources = match &*node.content {
            Content::List(items) => items,
            _ => std::slice::from_ref(node),
        };
        for source in sources.iter().rev() {
            let Content::Mapping(entries) = &*source.content else {
                return Err("`<<` takes a mapping, or a list of mappings".into());
            };
            self.entries.extend(entries.clone());
        }
        Ok(())
    }
}
