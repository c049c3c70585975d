//! A JSON value in which every part knows its line.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::path::Step;

/// Cloning shares the content, so an alias costs nothing until the tree is known to be in bounds.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// For the value of a mapping, the line of its key.
    pub line: usize,
    pub(super) content: Arc<Content>,
    pub(super) size: Size,
}

#[derive(Debug)]
pub(super) enum Content {
    Scalar(Value),
    List(Vec<Node>),
    Mapping(BTreeMap<String, Node>),
}

/// What a node amounts to with its aliases expanded.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Size {
    pub values: usize,
    pub bytes: usize,
    pub depth: usize,
}

impl Node {
    pub(super) fn new(line: usize, content: Content) -> Self {
        let around = |size: Size, (key, child): (&str, &Self)| Size {
            values: size.values + child.size.values,
            bytes: size.bytes + key.len() + child.size.bytes,
            depth: size.depth.max(child.size.depth + 1),
        };
        let empty = Size { values: 1, bytes: 0, depth: 1 };
        let size = match &content {
            Content::Scalar(value) => {
                Size { values: 1, bytes: value.as_str().map_or(0, str::len), depth: 0 }
            }
            Content::List(items) => items.iter().map(|item| ("", item)).fold(empty, around),
            Content::Mapping(entries) => {
                entries.iter().map(|(key, value)| (key.as_str(), value)).fold(empty, around)
            }
        };
        Self { line, content: Arc::new(content), size }
    }

    pub fn is_null(&self) -> bool {
        matches!(*self.content, Content::Scalar(Value::Null))
    }

    pub fn is_mapping(&self) -> bool {
        matches!(*self.content, Content::Mapping(_))
    }

    pub fn as_str(&self) -> Option<&str> {
        match &*self.content {
            Content::Scalar(value) => value.as_str(),
            _ => None,
        }
    }

    /// Null counts as an empty list, which is how Go writes one.
    pub fn as_list(&self) -> Option<&[Self]> {
        match &*self.content {
            Content::List(items) => Some(items),
            _ => self.is_null().then_some(&[]),
        }
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        match &*self.content {
            Content::Mapping(entries) => entries.get(key),
            _ => None,
        }
    }

    /// The node after each step, for as long as there is one.
    pub fn descend<'a>(&'a self, steps: &'a [Step]) -> impl Iterator<Item = &'a Self> {
        steps.iter().scan(self, |node, step| {
            *node = match step {
                Step::Key(key) => node.get(key)?,
                Step::Index(index) => node.as_list()?.get(*index)?,
            };
            Some(*node)
        })
    }

    pub fn to_value(&self) -> Value {
        match &*self.content {
            Content::Scalar(value) => value.clone(),
            Content::List(items) => items.iter().map(Self::to_value).collect(),
            Content::Mapping(entries) => {
                entries.iter().map(|(key, value)| (key.clone(), value.to_value())).collect()
            }
        }
    }
}
