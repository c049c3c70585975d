//! The reader, through its public interface.

mod arktos;
mod defaults;
mod files;
mod quantity;
mod replicas;
mod robustness;
mod rules;
mod syntax;

use berth_manifest::{Object, objects, parse};

/// The objects in a file called `m`, or its errors as the user sees them.
fn load(text: impl AsRef<[u8]>) -> Result<Vec<Object>, String> {
    parse("m", text.as_ref())
        .and_then(|documents| objects(&documents, "default"))
        .map(|objects| objects.into_iter().map(|object| object.value).collect())
        .map_err(|errors| errors.to_string())
}
