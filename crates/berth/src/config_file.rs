//! Reading a command's config file, whose values are written as its flags' are.

use std::cell::RefCell;
use std::path::{Path, PathBuf};

use berth_cluster::Argument;
use berth_manifest::{Document, Error, Errors, FieldPath, Label, did_you_mean};
use serde_json::Value;

/// Gives the top of the file to `settings`, and reports every mistake at once.
pub fn read<T: Default>(path: &Path, settings: impl FnOnce(&Field) -> T) -> Result<T, Errors> {
    let Some(document) = berth_manifest::read_settings(path)? else { return Ok(T::default()) };
    let folder = path.parent().unwrap_or(Path::new(""));
    let file = File { document: &document, folder, errors: RefCell::default() };
    let read = settings(&Field { file: &file, path: FieldPath::default(), value: &document.value });
    let errors = file.errors.into_inner();
    if errors.is_empty() { Ok(read) } else { Err(errors.into()) }
}

/// A list from the command line replaces the file's whole.
pub fn either<T>(flags: Vec<T>, file: Vec<T>) -> Vec<T> {
    if flags.is_empty() { file } else { flags }
}

struct File<'a> {
    document: &'a Document,
    folder: &'a Path,
    errors: RefCell<Vec<Error>>,
}

/// A place in the file. Reading one that is absent gives nothing, and so does reading one that is
/// wrong, which also notes the error.
pub struct Field<'a> {
    file: &'a File<'a>,
    path: FieldPath,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn get(&self, key: &str) -> Self {
        Self { file: self.file, path: self.path.key(key), value: &self.value[key] }
    }

    pub fn accept<T>(&self, read: Result<T, String>) -> Option<T> {
        let error = |message| self.file.document.error(self.path.clone(), message);
        read.map_err(|message| self.file.errors.borrow_mut().push(error(message))).ok()
    }

    /// The value as `convert` sees it, which must be a thing of the kind `expected`.
    fn shaped<T>(&self, expected: &str, convert: fn(&'a Value) -> Option<T>) -> Option<T> {
        let value = Some(self.value).filter(|value| !value.is_null())?;
        self.accept(convert(value).ok_or_else(|| format!("expected {expected}")))
    }

    pub fn parse<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let text = self.shaped("one value, with no space after a colon", |value| match value {
            Value::String(text) => Some(text.clone()),
            Value::Number(_) | Value::Bool(_) => Some(value.to_string()),
            _ => None,
        });
        self.accept(parse(&text?))
    }

    /// Where relative paths start.
    pub fn folder(&self) -> &'a Path {
        self.file.folder
    }

    pub fn path(&self) -> Option<PathBuf> {
        self.parse(|text| Ok(self.folder().join(text)))
    }

    /// Lines of `key: value`.
    pub fn labels(&self) -> Vec<Label> {
        let label = |(key, field): (&str, Field)| {
            // YAML has already turned `1.10` into 1.1, and `on` into true.
            field.accept(match field.value {
                Value::Null => Label::new(key, ""),
                Value::String(value) => Label::new(key, value),
                _ => Err("a label's value is text: put it in quotes".into()),
            })
        };
        self.entries().into_iter().filter_map(label).collect()
    }

    /// A list of flags for each program of the control plane.
    pub fn arguments(&self) -> Vec<Argument> {
        let entries = self.entries().into_iter();
        entries
            .flat_map(|(program, flags)| flags.list(|flag| Argument::new(program, flag)))
            .collect()
    }

    pub fn switch(&self) -> bool {
        self.shaped("true or false", Value::as_bool).unwrap_or_default()
    }

    pub fn items(&self) -> Vec<Self> {
        let items = self.shaped("a list, such as [a, b]", Value::as_array).into_iter().flatten();
        let field = |(index, value)| Self { file: self.file, path: self.path.index(index), value };
        items.enumerate().map(field).collect()
    }

    pub fn list<T>(&self, parse: impl Fn(&str) -> Result<T, String>) -> Vec<T> {
        self.items().iter().filter_map(|item| item.parse(&parse)).collect()
    }

    pub fn entries(&self) -> Vec<(&'a str, Self)> {
        let entries = self.shaped("lines of `key: value`", Value::as_object).into_iter().flatten();
        entries.map(|(key, _)| (key.as_str(), self.get(key))).collect()
    }

    pub fn allow_only(&self, known: &[&str]) {
        for (key, field) in self.entries().iter().filter(|(key, _)| !known.contains(key)) {
            let hint = match did_you_mean(key, known.iter().copied()) {
                hint if hint.is_empty() => format!("; the keys are {}", known.join(", ")),
                hint => hint,
            };
            field.accept::<()>(Err(format!("unknown key{hint}")));
        }
    }
}
