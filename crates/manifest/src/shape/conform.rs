//! Holds a value to its shape: no unknown fields and no wrong types.
//!
//! A wrong type is described and never shown, because the value could be a Secret's.

use base64::Engine;
use base64::engine::{GeneralPurpose, general_purpose};
use k8s_openapi::jiff::Timestamp;
use serde_json::{Map, Value, json};

use super::Shape;
use crate::suggest::{did_you_mean, quoted};
use crate::{Document, Errors, FieldPath, quantity};

/// Returns `value` as the API server would decode it, with null in place of each wrong part.
pub(crate) fn conform(value: &Value, shape: &Shape, document: &Document) -> (Value, Errors) {
    let mut walk = Walk { document, enclosing: Vec::new(), errors: Errors::default() };
    (walk.value(value, shape, &FieldPath::default()), walk.errors)
}

struct Walk<'a> {
    document: &'a Document,
    /// The structs around the current one, outermost first.
    enclosing: Vec<(FieldPath, &'a Shape)>,
    errors: Errors,
}

impl<'a> Walk<'a> {
    fn value(&mut self, value: &Value, shape: &'a Shape, path: &FieldPath) -> Value {
        match (shape, value) {
            (Shape::Struct(..), Value::Object(fields)) => self.fields(fields, shape, path).into(),
            (Shape::List(shape), Value::Array(items)) => (items.iter().enumerate())
                .map(|(index, item)| self.value(item, shape, &path.index(index)))
                .collect(),
            (Shape::Map(shape), Value::Object(entries)) => (entries.iter())
                .map(|(key, entry)| (key.clone(), self.value(entry, shape, &path.key(key))))
                .collect(),
            _ => scalar(value, shape).unwrap_or_else(|message| {
                self.errors.push(self.document.error(path.clone(), message));
                Value::Null
            }),
        }
    }

    fn fields(
        &mut self,
        fields: &Map<String, Value>,
        shape: &'a Shape,
        path: &FieldPath,
    ) -> Map<String, Value> {
        self.enclosing.push((path.clone(), shape));
        let mut known = Map::new();
        for (name, value) in fields {
            match shape.field(name) {
                Some(_) if value.is_null() => {}
                Some(shape) => {
                    let value = self.value(value, shape, &path.key(name));
                    if !is_unset(name, &value, shape) {
                        known.insert(name.clone(), value);
                    }
                }
                None => {
                    let message = format!("unknown field{}", self.hint(name, shape, path));
                    self.errors.push(self.document.error(path.key(name), message));
                }
            }
        }
        self.enclosing.pop();
        known
    }

    /// Where an unknown field belongs if it is only badly indented, or else what it is a typo for.
    fn hint(&self, name: &str, shape: &Shape, path: &FieldPath) -> String {
        let below =
            shape.fields().iter().filter(|(_, child)| child.element().field(name).is_some());
        let (written, unwritten): (Vec<_>, Vec<_>) =
            below.map(|(child, _)| path.key(child)).partition(|child| self.document.has(child));
        let down = |child: &FieldPath| format!("; it belongs one level down, in {child}");
        let above = self.enclosing.iter().rev().nth(1);
        let has_room = |(path, shape): &&(FieldPath, &Shape)| {
            shape.field(name).is_some() && !self.document.has(&path.key(name))
        };
        let typo = did_you_mean(name, shape.fields().iter().map(|(known, _)| *known));

        match (above.filter(has_room), &written[..]) {
            (Some((parent, _)), _) if parent.steps().is_empty() => {
                "; it belongs one level up, at the top of the object".to_owned()
            }
            (Some((parent, _)), _) => format!("; it belongs one level up, in {parent}"),
            (None, [_, ..]) => {
                // Of several, the one that ends just above it is the one it fell out of.
                let line = |field: &FieldPath| self.document.locate(field).line;
                let before = written.iter().filter(|child| line(child) <= line(&path.key(name)));
                down(before.max_by_key(|child| line(child)).unwrap_or(&written[0]))
            }
            (None, []) if typo.is_empty() => unwritten.first().map(down).unwrap_or_default(),
            (None, []) => typo,
        }
    }
}

/// Go does not tell an empty string, list or map from an absent one.
fn is_unset(name: &str, value: &Value, shape: &Shape) -> bool {
    match value {
        Value::Null => true,
        // Here alone, empty means "no class" and absent means "the default class".
        Value::String(text) => text.is_empty() && name != "storageClassName",
        Value::Array(items) => items.is_empty(),
        Value::Object(entries) => entries.is_empty() && matches!(shape, Shape::Map(_)),
        _ => false,
    }
}

fn scalar(value: &Value, shape: &Shape) -> Result<Value, String> {
    let fits = |is_in_range: bool, bits: u32| {
        let too_wide = || format!("expected a whole number that fits in {bits} bits");
        is_in_range.then(|| value.clone()).ok_or_else(too_wide)
    };
    match (shape, value) {
        (Shape::Any, _)
        | (Shape::String | Shape::IntOrString, Value::String(_))
        | (Shape::Bool, Value::Bool(_)) => Ok(value.clone()),
        // In a list or a map, Go reads null as the zero value.
        (Shape::String | Shape::Base64, Value::Null) => Ok(json!("")),
        (Shape::Quantity, Value::Null) => Ok(json!("0")),
        (Shape::Int32 | Shape::IntOrString, Value::Number(number)) => {
            fits(number.as_i64().is_some_and(|number| i32::try_from(number).is_ok()), 32)
        }
        (Shape::Int64, Value::Number(number)) => fits(number.is_i64(), 64),
        (Shape::Quantity, Value::Number(number)) => canonical_quantity(&number.to_string()),
        (Shape::Quantity, Value::String(text)) => canonical_quantity(text),
        (Shape::Base64, Value::String(text)) => canonical_base64(text),
        (Shape::Time, Value::String(text)) if text.parse::<Timestamp>().is_ok() => {
            Ok(value.clone())
        }
        _ => Err(mismatch(value, shape)),
    }
}

fn canonical_quantity(text: &str) -> Result<Value, String> {
    match quantity::parse_with_notation(text) {
        Ok((amount, notation)) => Ok(amount.canonical(notation).into()),
        Err(error) => Err(format!("{} is not a quantity: {error}", quoted(text))),
    }
}

/// Go's decoder skips line breaks, which `base64` puts in long output, and ignores spare bits.
fn canonical_base64(text: &str) -> Result<Value, String> {
    const GO: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        general_purpose::PAD.with_decode_allow_trailing_bits(true),
    );
    match GO.decode(text.replace(['\r', '\n'], "")) {
        Ok(bytes) => Ok(GO.encode(bytes).into()),
        Err(_) => Err("not valid base64; plain text goes in a Secret's stringData or a \
            ConfigMap's data"
            .to_owned()),
    }
}

fn mismatch(value: &Value, shape: &Shape) -> String {
    let expected = match shape {
        Shape::Struct(..) | Shape::Map(_) | Shape::Any => "a mapping",
        Shape::List(_) => "a list",
        Shape::String => "a string",
        Shape::Bool => "true or false",
        Shape::Int32 | Shape::Int64 => "a whole number",
        Shape::IntOrString => "a whole number or a string",
        Shape::Quantity => "a quantity",
        Shape::Base64 => "a base64 string",
        Shape::Time => "a time such as 2025-01-31T12:00:00Z",
    };
    let found = match value {
        Value::Null => "nothing",
        Value::Bool(_) => "a boolean",
        Value::Number(_) => "a number",
        Value::String(_) => "a string",
        Value::Array(_) => "a list",
        Value::Object(_) => "a mapping",
    };
    let advice = match (shape, value) {
        (Shape::String, Value::Bool(_) | Value::Number(_)) => "; put it in quotes",
        (Shape::Int32 | Shape::Int64, Value::String(text)) if text.parse::<i64>().is_ok() => {
            "; remove the quotes"
        }
        (Shape::Bool, Value::String(text)) if text.parse::<bool>().is_ok() => "; remove the quotes",
        (Shape::List(_), _) => "; start each item with \"- \"",
        (Shape::Struct(..) | Shape::Map(_), Value::Array(_)) => "; remove the \"- \"",
        _ => "",
    };
    format!("expected {expected}, found {found}{advice}")
}
