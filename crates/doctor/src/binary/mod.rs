//! Findings from reading a program.

#[cfg(test)]
mod tests;

use std::io;
use std::path::Path;

use berth_fault::program::{self, Machine, Role, Setting};

use crate::Finding;

/// Why `path` cannot run on this machine, beneath `root` or else in this process's environment.
pub fn examine(path: &Path, root: Option<&Path>) -> io::Result<Option<Finding>> {
    let path = match root {
        // A shell completes the path as the host sees it.
        Some(root) => Path::new("/").join(path.strip_prefix(root).unwrap_or(path)),
        None => std::path::absolute(path)?,
    };
    let is_plugin = path.parent().is_some_and(|folder| folder.iter().any(|name| name == "cni"));
    let variable = |name| std::env::var(name).ok().filter(|_| root.is_none());
    let (search, libraries) = (variable("PATH"), variable("LD_LIBRARY_PATH"));
    let setting = Setting {
        machine: &Machine::this(),
        root: root.unwrap_or(Path::new("/")),
        role: if is_plugin { Role::Plugin } else { Role::Other },
        path: search.as_deref(),
        library_path: libraries.as_deref(),
    };
    Ok(program::check(&path, setting)?.map(Finding::confirmed))
}
