//! Finds and reads the files that `-f` names.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use crate::{Document, Error, Errors, Origin, limits, syntax};

const STDIN: &str = "-";
const ONE_DOCUMENT: &str = "expected one document; remove the `---`";
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Reads every object in `inputs`: files, folders, and `-` for standard input.
pub fn read(inputs: &[PathBuf]) -> Result<Vec<Document>, Errors> {
    let mut batch = Batch::default();
    for input in inputs {
        match files(input) {
            Ok(files) => files.iter().for_each(|file| batch.add_file(file)),
            Err(error) => batch.cannot_read(input, &error),
        }
    }
    batch.finish(&inputs.iter().map(|input| name(input)).collect::<Vec<_>>().join(", "))
}

/// Reads every object in `bytes`, which errors will call `name`.
pub fn parse(name: &str, bytes: &[u8]) -> Result<Vec<Document>, Errors> {
    let mut batch = Batch::default();
    batch.add(name, bytes);
    batch.finish(name)
}

/// Reads a file of settings: one mapping, which need not be an object of any kind, or nothing.
pub fn read_settings(path: &Path) -> Result<Option<Document>, Error> {
    let unreadable = |error| Error::at(Origin::file(&name(path)), format!("cannot read: {error}"));
    parse_settings(&name(path), &contents(path).map_err(unreadable)?)
}

/// The same for `bytes`, which errors will call `name`.
pub fn parse_settings(name: &str, bytes: &[u8]) -> Result<Option<Document>, Error> {
    let file = Origin::file(name);
    match &trees(&file, bytes)?[..] {
        [] => Ok(None),
        [tree] if tree.is_mapping() => Ok(Some(Document::new(tree, &file))),
        [tree] => Err(Error::at(file.on_line(tree.line), "expected lines of `key: value`")),
        [_, second, ..] => Err(Error::at(file.on_line(second.line), ONE_DOCUMENT)),
    }
}

/// Reads one YAML value of any type, which errors will call `name`. Nothing at all is null.
pub fn parse_value(name: &str, bytes: &[u8]) -> Result<serde_json::Value, Error> {
    let file = Origin::file(name);
    match &trees(&file, bytes)?[..] {
        [_, second, ..] => Err(Error::at(file.on_line(second.line), ONE_DOCUMENT)),
        trees => Ok(trees.first().map(syntax::Node::to_value).unwrap_or_default()),
    }
}

/// A text file, however it was saved, with no byte-order mark and with LF. `None` if it is not text.
pub fn text(bytes: &[u8]) -> Option<String> {
    syntax::decode(bytes).ok()
}

/// The documents in `bytes` that are not empty.
fn trees(file: &Origin, bytes: &[u8]) -> Result<Vec<syntax::Node>, Error> {
    if bytes.len() > limits::INPUT_BYTES {
        let message = format!("larger than the limit of {} MiB", limits::INPUT_BYTES >> 20);
        return Err(Error::at(file.clone(), message));
    }
    let trees = syntax::parse(bytes).map_err(|error| Error {
        origin: file.on_line(error.line),
        field: error.field,
        message: error.message,
    })?;
    Ok(trees.into_iter().filter(|tree| !tree.is_null()).collect())
}

#[derive(Default)]
struct Batch {
    documents: Vec<Document>,
    errors: Errors,
}

impl Batch {
    fn add_file(&mut self, path: &Path) {
        match contents(path) {
            Ok(bytes) => self.add(&name(path), &bytes),
            Err(error) => self.cannot_read(path, &error),
        }
    }

    fn add(&mut self, name: &str, bytes: &[u8]) {
        let file = Origin::file(name);
        match trees(&file, bytes) {
            Ok(trees) => {
                for tree in &trees {
                    Document::collect(tree, &file, &mut self.documents, &mut self.errors);
                }
            }
            Err(error) => self.errors.push(error),
        }
    }

    fn cannot_read(&mut self, path: &Path, error: &io::Error) {
        let name = name(path);
        let message = if name.starts_with("http://") || name.starts_with("https://") {
            "berth does not fetch URLs; download the file, or pipe it to `-f -`".to_owned()
        } else {
            format!("cannot read: {error}")
        };
        self.errors.push(Error::at(Origin::file(&name), message));
    }

    fn finish(self, name: &str) -> Result<Vec<Document>, Errors> {
        let documents = self.errors.or(self.documents)?;
        if documents.is_empty() {
            return Err(Error::at(Origin::file(name), "no objects found").into());
        }
        Ok(documents)
    }
}

fn name(path: &Path) -> String {
    if path == Path::new(STDIN) { "<stdin>".to_owned() } else { path.display().to_string() }
}

/// The manifests directly inside `input` if it is a folder, and otherwise `input` itself.
fn files(input: &Path) -> io::Result<Vec<PathBuf>> {
    if input == Path::new(STDIN) || !input.is_dir() {
        return Ok(vec![input.to_owned()]);
    }
    let mut files = Vec::new();
    for entry in fs::read_dir(input)? {
        let path = entry?.path();
        let extension = path.extension().unwrap_or_default();
        if EXTENSIONS.iter().any(|known| extension == *known) && !path.is_dir() {
            files.push(path);
        }
    }
    if files.is_empty() {
        return Err(io::Error::other("the folder has no .yaml, .yml or .json file"));
    }
    files.sort();
    Ok(files)
}

/// Reads at most one byte more than the limit, because a pipe or a device may never end.
fn contents(path: &Path) -> io::Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new(STDIN) { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(limits::INPUT_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}
