//! Why a container exited before its program began: a library, a symbol version or an interpreter
//! was missing, or the program is for another CPU.
//!
//! It takes two witnesses. The container's last words must be those of a loader or a shell, which
//! is cheap to see. Only then are its files mounted again and read, and they must show the same.

use std::path::{Path, PathBuf};

use berth_fault::program::{self, Machine, Role, Setting};
use berth_fault::{Code, Fault};
use oci_spec::runtime::Spec;

use crate::bundle::{Folder, Setup};
use crate::host::apart;
use crate::launch::mounts;
use crate::launch::root::Root;
use crate::log::{Reader, Selection, Stream};

const LIBRARY: &[Code] = &[Code::MissingLibrary];
const LOADER: &[Code] = &[Code::MissingLoader];
const CPU: &[Code] = &[Code::WrongArchitectureImage];

/// The exit codes and words of those who start programs, and what each complaint can stand for.
const COMPLAINTS: [(&[i32], &str, &[Code]); 12] = [
    // The loaders of glibc and musl.
    (&[127], "error while loading shared libraries", LIBRARY),
    (&[1, 127], "not found (required by", &[Code::LibcTooOld, Code::MissingLibrary]),
    (&[127], "error loading shared library", LIBRARY),
    (&[127], "error relocating", LIBRARY),
    // Shells and `env`. A shell takes a program that the kernel refuses for a script.
    (&[126, 127], "not found", LOADER),
    (&[126, 127], "no such file", LOADER),
    (&[126], "exec format error", CPU),
    (&[2], "syntax error", CPU),
    (&[2], " option", LOADER),
    (&[126], "permission denied", &[Code::ProgramNotExecutable]),
    // qemu-user, and then runc and crun.
    (&[1, 255], "could not open '", LOADER),
    (&[1, 255], "exec ", &[Code::MissingLoader, Code::WrongArchitectureImage]),
];

/// Bounds on what a container's output and environment can make us read.
const LINES: usize = 20;
const LINE_LENGTH: usize = 400;
const WORDS: usize = 24;
const PATH_FOLDERS: usize = 32;

pub fn explain(folder: &Folder, exit_code: i32) -> Option<Fault> {
    let complaints = || COMPLAINTS.iter().filter(|(codes, ..)| codes.contains(&exit_code));
    complaints().next()?;
    let setup = folder.setup()?;
    let line = last_words(&setup)?;
    let lower = line.to_lowercase();
    let heard = complaints().filter(|(_, words, _)| lower.contains(words));
    let expected: Vec<Code> = heard.flat_map(|(.., codes)| *codes).copied().collect();
    expected.first()?;

    let spec = folder.spec().ok()?;
    let fault = apart(|| {
        let root = mount_again(folder, &setup, &spec)?;
        let entry_point = spec.process().as_ref()?.args().as_ref()?.first()?;
        // A script may have been running well, and have named the program that it could not start.
        let named =
            line.split_whitespace().map(|word| word.trim_matches(|c| ":'\"`()".contains(c)));
        let mut programs = named.take(WORDS).chain([entry_point.as_str()]);
        let machine = Machine::this();
        programs.find_map(|name| {
            check(name, &spec, &root, &machine).filter(|fault| expected.contains(&fault.code))
        })
    })??;
    Some(fault.evidence(format!("the container exited with {exit_code} after {line:?}")))
}

/// The last line of standard error, which under a terminal is mixed into the output.
fn last_words(setup: &Setup) -> Option<String> {
    let mut reader = Reader::open(&setup.log, Selection { tail: Some(LINES), since: None }).ok()?;
    let mut last = None;
    let mut note = |entry: crate::log::Entry<'_>| {
        let text = entry.text.trim_ascii();
        if (setup.terminal || entry.stream == Stream::Stderr) && !text.is_empty() {
            last = Some(String::from_utf8_lossy(&text[..text.len().min(LINE_LENGTH)]).into_owned());
        }
    };
    while reader.read(&mut note).ok()? {}
    last
}

/// The container's files as it left them, with its volumes, in the calling thread's own namespace.
fn mount_again(folder: &Folder, setup: &Setup, spec: &Spec) -> Option<PathBuf> {
    let copy = Folder::at(folder.disk().join("autopsy"));
    _ = berth_state::remove_tree(copy.path());
    copy.create_root().ok()?;
    let layers = [&setup.layers[..], &[folder.disk().join(Folder::UPPER)]].concat();
    let volumes = mounts::volumes_to_read(spec).ok()?;
    mounts::attach(&Root::mount(&copy, &layers).ok()?, volumes).ok()?;
    Some(copy.path().join(Folder::ROOT))
}

/// Why the program that a shell would find as `name` cannot run.
fn check(name: &str, spec: &Spec, root: &Path, machine: &Machine) -> Option<Fault> {
    let process = spec.process().as_ref()?;
    let variable = |name: &str| {
        let mut entries = process.env().iter().flatten();
        entries.find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='))
    };
    let (path, library_path) = (variable("PATH"), variable("LD_LIBRARY_PATH"));
    let setting = Setting { machine, root, role: Role::Other, path, library_path };
    let folders = if name.contains('/') { "" } else { path? };
    let candidates = folders.split(':').take(PATH_FOLDERS);
    let mut paths = candidates.map(|folder| process.cwd().join(folder).join(name));
    // An empty word would be each folder itself.
    paths.find_map(|path| program::check(&path, setting).ok()).filter(|_| !name.is_empty())?
}
