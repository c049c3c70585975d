//! One object as it was written, and the lines that its fields came from.

use std::fmt;
use std::sync::Arc;

use serde_json::Value;

use crate::syntax::Node;
use crate::{Error, Errors, FieldPath};

/// A place in the input. It displays as `file:line`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub file: Arc<str>,
    /// Counted from 1. `None` stands for the file as a whole.
    pub line: Option<usize>,
}

impl Origin {
    pub(crate) fn file(name: &str) -> Self {
        Self { file: name.into(), line: None }
    }

    pub(crate) fn on_line(&self, line: usize) -> Self {
        Self { file: self.file.clone(), line: Some(line) }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line {
            Some(line) => write!(f, "{}:{line}", self.file),
            None => f.write_str(&self.file),
        }
    }
}

/// A value, and where its manifest begins.
#[derive(Clone, Debug, PartialEq)]
pub struct Located<T> {
    pub value: T,
    pub origin: Origin,
}

/// One object of any kind, not yet checked or defaulted.
#[derive(Clone, Debug)]
pub struct Document {
    /// Always a JSON object.
    pub value: Value,
    pub origin: Origin,
    tree: Node,
    /// A field of `value` that conversion made, and the field of `tree` that it came from.
    renamed: Option<(FieldPath, FieldPath)>,
}

impl Document {
    /// `tree` must be a mapping.
    pub(crate) fn new(tree: &Node, file: &Origin) -> Self {
        Self {
            value: tree.to_value(),
            origin: file.on_line(tree.line),
            tree: tree.clone(),
            renamed: None,
        }
    }

    pub(crate) fn rewritten(self, value: Value, renamed: Option<(FieldPath, FieldPath)>) -> Self {
        Self { value, renamed, ..self }
    }

    /// Whether it is a Pod that was written with Arktos's `virtualMachine`.
    pub fn is_converted_pod(&self) -> bool {
        self.renamed.is_some() && self.value["kind"] == "Pod"
    }

    fn as_written(&self, field: &FieldPath) -> FieldPath {
        let moved = self.renamed.as_ref().and_then(|(made, written)| field.moved(made, written));
        moved.unwrap_or_else(|| field.clone())
    }

    /// Where `field` is written or, if it is absent, the nearest thing that encloses it.
    pub fn locate(&self, field: &FieldPath) -> Origin {
        let field = self.as_written(field);
        self.origin.on_line(self.tree.descend(field.steps()).last().unwrap_or(&self.tree).line)
    }

    /// An error about `field`, at its line.
    pub fn error(&self, field: FieldPath, message: impl Into<String>) -> Error {
        Error {
            origin: self.locate(&field),
            field: self.as_written(&field),
            message: message.into(),
        }
    }

    pub(crate) fn has(&self, field: &FieldPath) -> bool {
        let field = self.as_written(field);
        self.tree.descend(field.steps()).count() == field.steps().len()
    }

    /// Adds the object that `tree` holds to `documents`, or each of its items if it is a list.
    pub(crate) fn collect(
        tree: &Node,
        file: &Origin,
        documents: &mut Vec<Self>,
        errors: &mut Errors,
    ) {
        let origin = file.on_line(tree.line);
        if !tree.is_mapping() {
            return errors.push(Error::at(origin, not_an_object(tree)));
        }
        let text = |key| tree.get(key).and_then(Node::as_str);
        let items = tree.get("items");
        // A custom kind may be called AllowList and be no list at all.
        let item_kind = text("kind").and_then(|kind| kind.strip_suffix("List"));
        let Some(item_kind) = item_kind.filter(|kind| kind.is_empty() || items.is_some()) else {
            return documents.push(Self::new(tree, file));
        };
        let Some(items) = items.and_then(Node::as_list) else {
            let message = "expected a list of objects".to_owned();
            return errors.push(Error { origin, field: ["items"].into(), message });
        };
        let first = documents.len();
        for item in items {
            Self::collect(item, file, documents, errors);
        }
        // The API server leaves these two out of the items of a PodList.
        if !item_kind.is_empty() {
            for item in documents[first..].iter_mut().filter(|item| item.value["kind"].is_null()) {
                item.value["kind"] = item_kind.into();
                item.value["apiVersion"] = text("apiVersion").into();
            }
        }
    }
}

fn not_an_object(tree: &Node) -> &'static str {
    match tree.as_list() {
        Some([_, ..]) => {
            "expected a Kubernetes object, found a list; put `---` between objects, or use `kind: List`"
        }
        _ => "expected a Kubernetes object, with apiVersion and kind",
    }
}
