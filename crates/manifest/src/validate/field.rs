//! A cursor into an object, with the checks that rules are built from.
//!
//! Every check but [`Field::required`] passes on a field that is not set, so they chain.

use std::cell::RefCell;
use std::collections::HashSet;
use std::ops::RangeInclusive;

use serde_json::Value;

use super::format::Format;
use crate::quantity::{self, Amount};
use crate::shape::Shape;
use crate::suggest::quoted;
use crate::{Document, Error, FieldPath};

#[derive(Clone)]
pub(super) struct Field<'a> {
    pub value: &'a Value,
    pub shape: &'a Shape,
    path: FieldPath,
    document: &'a Document,
    errors: &'a RefCell<Vec<Error>>,
}

impl<'a> Field<'a> {
    pub fn root(
        value: &'a Value,
        shape: &'a Shape,
        document: &'a Document,
        errors: &'a RefCell<Vec<Error>>,
    ) -> Self {
        Self { value, shape, path: FieldPath::default(), document, errors }
    }

    /// A field of a struct, or an entry of a map.
    pub fn get(&self, name: &str) -> Self {
        let shape = match self.shape {
            Shape::Map(entry) => entry,
            // A misspelt rule would otherwise pass for ever.
            other => other.field(name).unwrap_or_else(|| panic!("{} has no {name}", self.path)),
        };
        Self { value: &self.value[name], shape, path: self.path.key(name), ..*self }
    }

    /// The items of a list, less any that failed to decode.
    pub fn items(&self) -> impl Iterator<Item = Self> + use<'a> {
        let list = self.clone();
        let items = self.value.as_array().into_iter().flatten().enumerate();
        items.filter(|(_, value)| !value.is_null()).map(move |(index, value)| Self {
            value,
            shape: list.shape.element(),
            path: list.path.index(index),
            ..list
        })
    }

    /// The fields of a struct, or the entries of a map.
    pub fn set_fields(&self) -> impl Iterator<Item = (&'a str, Self)> + use<'a> {
        let parent = self.clone();
        let names = self.value.as_object().into_iter().flat_map(|fields| fields.keys());
        names.map(move |name| (name.as_str(), parent.get(name)))
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn is(&self, expected: impl PartialEq<Value>) -> bool {
        expected == *self.value
    }

    pub fn text(&self) -> Option<&'a str> {
        self.value.as_str()
    }

    pub fn number(&self) -> Option<i64> {
        self.value.as_i64()
    }

    pub fn amount(&self) -> Option<Amount> {
        quantity::parse(self.text()?).ok()
    }

    pub fn refuse(&self, message: impl Into<String>) {
        self.errors.borrow_mut().push(self.document.error(self.path.clone(), message));
    }

    /// Refuses a map's entry at its line, without showing its key.
    pub fn refuse_unnamed(&self, message: String) {
        let error = self.document.error(self.path.clone(), message);
        self.errors.borrow_mut().push(Error { field: self.path.parent(), ..error });
    }

    pub fn required(&self) -> &Self {
        if !self.is_set() {
            self.refuse("required");
        }
        self
    }

    pub fn forbidden(&self, message: &str) {
        if self.is_set() {
            self.refuse(message);
        }
    }

    pub fn matches(&self, format: Format) {
        if let Some(text) = self.text() {
            self.check_text(text, format);
        }
    }

    /// Holds `text`, which belongs to this field as its key or a part of it, to `format`.
    pub fn check_text(&self, text: &str, format: Format) {
        if !format.accepts(text) {
            self.refuse(format!("{} must be {}", quoted(text), format.description));
        }
    }

    pub fn one_of(&self, allowed: &[&str]) {
        if let Some(text) = self.text().filter(|text| !allowed.contains(text)) {
            self.refuse(format!("{} must be {}", quoted(text), alternatives(allowed)));
        }
    }

    pub fn within(&self, range: RangeInclusive<i64>) {
        if let Some(number) = self.number().filter(|number| !range.contains(number)) {
            self.refuse(format!("{number} must be from {} to {}", range.start(), range.end()));
        }
    }

    pub fn at_least(&self, least: i64) {
        if let Some(number) = self.number().filter(|number| *number < least) {
            self.refuse(format!("{number} must be at least {least}"));
        }
    }

    pub fn exactly_one_of(&self, fields: &[&str]) {
        let set: Vec<_> = fields.iter().copied().filter(|name| self.get(name).is_set()).collect();
        if set.is_empty() && self.is_set() {
            self.refuse(format!("needs {}", alternatives(fields)));
        }
        self.at_most_one(set);
    }

    /// Refuses a struct that has more than one of the fields `set`.
    pub fn at_most_one<'n>(&self, set: impl IntoIterator<Item = &'n str>) {
        let mut set = set.into_iter();
        if let (Some(first), Some(second)) = (set.next(), set.next()) {
            self.refuse(format!("cannot have both {first} and {second}"));
        }
    }
}

/// Refuses each of `fields` that repeats the text of an earlier one.
pub(super) fn unique<'a>(fields: impl Iterator<Item = Field<'a>>) {
    let mut seen = HashSet::new();
    for field in fields {
        if let Some(text) = field.text().filter(|text| !seen.insert(*text)) {
            field.refuse(format!("{} is used twice", quoted(text)));
        }
    }
}

fn alternatives(words: &[&str]) -> String {
    let words: Vec<_> = words.iter().copied().filter(|word| !word.is_empty()).collect();
    match &words[..] {
        [rest @ .., last] if !rest.is_empty() => format!("{} or {last}", rest.join(", ")),
        _ => words.concat(),
    }
}
