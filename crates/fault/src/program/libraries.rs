//! Loads a program's libraries on paper: each must be found, and define the versions asked of it.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use super::elf::{self, Elf};
use super::root::Root;
use super::search::{self, Search};
use crate::{Code, Fault};

const MAX_LIBRARIES: usize = 1024;
/// How many names one sentence lists.
const MAX_LISTED: usize = 12;

pub struct Loaded {
    pub path: PathBuf,
    pub elf: Elf,
    /// The file that first needed this one.
    parent: Option<usize>,
}

struct Loader<'a> {
    root: &'a Root,
    search: Search<'a>,
    /// The program, its interpreter, and then the libraries, breadth first.
    files: Vec<Loaded>,
    by_name: HashMap<String, usize>,
}

pub fn check(
    root: &Root,
    library_path: Option<&str>,
    program: (PathBuf, Elf),
    interpreter: (PathBuf, Elf),
) -> io::Result<Option<Fault>> {
    let files = [program, interpreter].map(|(path, elf)| Loaded { path, elf, parent: None });
    let mut loader = Loader {
        root,
        search: Search::new(root, library_path, &files[0], &files[1])?,
        by_name: files[1].elf.soname.iter().map(|name| (name.clone(), 1)).collect(),
        files: files.into(),
    };
    Ok(loader.load()?.or_else(|| loader.missing_version()))
}

impl Loader<'_> {
    fn load(&mut self) -> io::Result<Option<Fault>> {
        let mut missing: Vec<(usize, String)> = Vec::new();
        let mut asker = 0;
        while asker < self.files.len() && missing.len() < MAX_LISTED {
            for name in self.files[asker].elf.needed.clone() {
                if self.by_name.contains_key(&name)
                    || self.search.is_built_in(&name)
                    || missing.len() == MAX_LISTED
                    || missing.iter().any(|(_, known)| *known == name)
                {
                    continue;
                }
                if self.files.len() == MAX_LIBRARIES {
                    return Err(io::Error::other("it needs too many libraries to check"));
                }
                match self.find(&name, asker)? {
                    Some((path, Ok(elf))) => {
                        for name in elf.soname.clone().into_iter().chain([name]) {
                            self.by_name.entry(name).or_insert(self.files.len());
                        }
                        self.files.push(Loaded { path, elf, parent: Some(asker) });
                    }
                    Some((path, Err(damage))) => return Ok(Some(self.damaged(&path, damage))),
                    None => missing.push((asker, name)),
                }
            }
            asker += 1;
        }
        (!missing.is_empty()).then(|| self.absent(&missing)).transpose()
    }

    fn chain(&self, from: usize) -> Vec<&Loaded> {
        let parent = |file: &&Loaded| file.parent.map(|parent| &self.files[parent]);
        std::iter::successors(Some(&self.files[from]), parent).collect()
    }

    /// The first candidate that is not for another CPU. A damaged one ends the search.
    fn find(
        &self,
        name: &str,
        asker: usize,
    ) -> io::Result<Option<(PathBuf, Result<Elf, &'static str>)>> {
        for path in self.search.candidates(name, &self.chain(asker)) {
            if let Some(found) = self.root.file(&path)?
                && elf::cpu(&found.file).is_none_or(|cpu| cpu == self.files[0].elf.cpu)
            {
                return Ok(Some((path, Elf::read(&found.file))));
            }
        }
        Ok(None)
    }

    fn damaged(&self, library: &Path, damage: &str) -> Fault {
        let (program, library) = (self.files[0].path.display(), library.display());
        Fault::new(Code::MissingLibrary, format!("{program} needs {library}, which is damaged"))
            .evidence(damage)
            .fix("install the library again")
    }

    fn absent(&self, missing: &[(usize, String)]) -> io::Result<Fault> {
        let names: Vec<_> = missing.iter().map(|(_, name)| name.as_str()).collect();
        let (program, names) = (self.files[0].path.display(), names.join(", "));
        let summary = format!("{program} needs {names}, which the loader cannot find");
        let mut fault = Fault::new(Code::MissingLibrary, summary)
            .fix(format!("install what provides {names}, or use a static build"));
        for (asker, name) in missing {
            fault = fault.evidence(format!("{} needs {name}", self.files[*asker].path.display()));
        }
        let (asker, name) = &missing[0];
        let mut folders = Vec::new();
        for path in self.search.candidates(name, &self.chain(*asker)).take(MAX_LISTED) {
            if let Some(cpu) = self.root.file(&path)?.and_then(|found| elf::cpu(&found.file)) {
                fault = fault.evidence(format!("{} is built for {cpu}", path.display()));
            }
            folders.extend(path.parent().map(|folder| folder.display().to_string()));
        }
        fault = fault.evidence(format!("the search includes {}", folders.join(", ")));
        if self.search.musl {
            return Ok(fault);
        }
        for folder in search::configured_folders(self.root)? {
            let found = self.root.file(&folder.join(name))?;
            if found.is_some_and(|found| elf::cpu(&found.file) == Some(self.files[0].elf.cpu)) {
                let folder = folder.display();
                return Ok(fault
                    .evidence(format!("it is in {folder}, which ld.so.conf names"))
                    .fix("run ldconfig: the loader reads only ld.so.cache, which lacks it"));
            }
        }
        Ok(fault)
    }

    /// musl ignores symbol versions, and glibc only warns of a library that has none at all.
    fn missing_version(&self) -> Option<Fault> {
        let needs = self.files.iter().filter(|_| !self.search.musl).flat_map(|asker| {
            asker.elf.versions_needed.iter().filter_map(move |(name, version)| {
                let library = &self.files[*self.by_name.get(name)?];
                let defined = &library.elf.versions_defined;
                (!defined.is_empty() && !defined.contains(version))
                    .then_some((asker, version, library))
            })
        });
        let (asker, needed, library) = needs
            .max_by_key(|(_, version, _)| (version.starts_with("GLIBC_"), numbers(version)))?;
        let present = (library.elf.versions_defined.iter())
            .filter(|version| family(version) == family(needed))
            .max_by_key(|version| numbers(version));
        let (program, path) = (self.files[0].path.display(), library.path.display());
        let has = present.map_or("lacks it".into(), |newest| format!("goes only up to {newest}"));
        let (code, fix) = match family(needed) {
            "GLIBC" | "GLIBCXX" | "CXXABI" | "GCC" => (
                Code::LibcTooOld,
                "build it statically or on a system as old as this one, or run it on a newer one",
            ),
            _ => (Code::MissingLibrary, "upgrade that library, or build against the one here"),
        };
        let fault = Fault::new(code, format!("{program} needs {needed}, but {path} {has}"));
        Some(fault.evidence(format!("{} asks for {needed}", asker.path.display())).fix(fix))
    }
}

/// `GLIBC`, of `GLIBC_2.34`.
fn family(version: &str) -> &str {
    version.split('_').next().unwrap_or_default()
}

/// 2 and 34, of `GLIBC_2.34`.
fn numbers(version: &str) -> Vec<u32> {
    version.split(['_', '.']).filter_map(|part| part.parse().ok()).collect()
}
