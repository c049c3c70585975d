//! "Can this program run here?", answered by reading it as the kernel and the loader would.
//!
//! Nothing is executed, every path is resolved beneath the root, and the work is bounded, so the
//! files may come from any image.

mod elf;
mod libraries;
mod machine;
mod root;
mod search;

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::StatVfsMountFlags;

use self::elf::Elf;
pub use self::machine::Machine;
use self::root::{Found, Lookup, Root};
use crate::{Code, Fault};

/// How much of a file the kernel reads to choose its format.
const HEAD: u64 = 256;
/// The kernel follows this many `#!` lines.
const MAX_SCRIPTS: usize = 5;
const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Where a program is to run.
#[derive(Clone, Copy)]
pub struct Setting<'a> {
    pub machine: &'a Machine,
    /// The folder that the program will see as `/`.
    pub root: &'a Path,
    pub role: Role,
    /// `PATH`, for `#!/usr/bin/env`.
    pub path: Option<&'a str>,
    /// `LD_LIBRARY_PATH`.
    pub library_path: Option<&'a str>,
}

/// Network plugins have fault codes of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Plugin,
    Other,
}

/// Says why `program`, a path from the setting's root, cannot run, or `None` if it can.
///
/// An error means that we cannot tell: there is nothing at that path, a file is closed to this
/// user, or the program refers to more files than any real one does.
pub fn check(program: &Path, setting: Setting<'_>) -> io::Result<Option<Fault>> {
    let check = Check { root: Root::open(setting.root)?, setting };
    match check.root.find(program)? {
        Lookup::Absent { link: None } => Err(rustix::io::Errno::NOENT.into()),
        Lookup::Absent { link: Some(link) } => Ok(Some(
            Fault::new(Code::CommandNotFound, format!("{} is a broken link", program.display()))
                .evidence(link)
                .fix("restore the file that it should lead to, or correct the link"),
        )),
        Lookup::Folder(_) | Lookup::Special => Ok(Some(not_a_file(program))),
        Lookup::File(found) => check.file(program, &found, 0),
    }
}

/// [`check`], for a program that is to run in this process's own root.
pub fn check_on_host(program: &Path, role: Role) -> io::Result<Option<Fault>> {
    let (machine, root) = (&Machine::this(), Path::new("/"));
    check(program, Setting { machine, root, role, path: None, library_path: None })
}

/// Why a program of the node's own, such as runc or QEMU, has just failed to run. `None` if nothing
/// in its files keeps it from running.
pub fn explain_helper(program: &Path) -> Option<Fault> {
    let fault = check_on_host(program, Role::Other).ok()??;
    let summary =
        format!("the node's own {} cannot run: {}", program.file_name()?.display(), fault.summary);
    Some(Fault { code: Code::HelperUnusable, summary, ..fault })
}

struct Check<'a> {
    root: Root,
    setting: Setting<'a>,
}

impl Check<'_> {
    fn file(&self, name: &Path, found: &Found, scripts: usize) -> io::Result<Option<Fault>> {
        if let Some(fault) = forbidden(name, found)? {
            return Ok(Some(fault));
        }
        let mut head = Vec::new();
        (&found.file).take(HEAD).read_to_end(&mut head)?;
        let emulated = self.setting.machine.emulates(name, &head, &self.root);
        match &head[..] {
            [0x7f, b'E', b'L', b'F', ..] => self.elf(name, found, emulated),
            _ if emulated => Ok(None),
            [b'#', b'!', line @ ..] => self.script(name, line, scripts),
            _ => Ok(Some(self.foreign_format(name, &head))),
        }
    }

    fn elf(&self, name: &Path, found: &Found, emulated: bool) -> io::Result<Option<Fault>> {
        let shown = name.display();
        if let Some(cpu) = elf::cpu(&found.file)
            && !emulated
            && !self.setting.machine.runs(cpu)
        {
            let own = self.setting.machine.cpu();
            let summary = format!("{shown} is built for {cpu}, but this machine is {own}");
            return Ok(Some(
                Fault::new(self.wrong_architecture(), summary)
                    .evidence(format!("its ELF header names {cpu}"))
                    .evidence("no enabled binfmt_misc entry would run it")
                    .fix(format!("use a build for {own}, or register an emulator for {cpu} with binfmt_misc's flag F")),
            ));
        }
        let program = match Elf::read(&found.file) {
            Ok(program) if program.starts => program,
            Ok(_) => return Ok(Some(malformed(name, "is not a program", "it has no entry point"))),
            Err(damage) => return Ok(Some(malformed(name, "is damaged", damage))),
        };
        let Some(interpreter) = program.interpreter.clone() else { return Ok(None) };
        let unusable = |state: &str| {
            let loader = interpreter.display();
            self.no_loader(format!("{shown} exists, but its ELF interpreter {loader} {state}"))
                .evidence(format!("it is linked dynamically, and asks for {loader}"))
                .fix(format!(
                    "use a static build (for Go, CGO_ENABLED=0), or a system or base image with {}",
                    if search::is_musl(&interpreter) { "musl" } else { "that loader" }
                ))
        };
        let loader = match self.root.find(&interpreter)? {
            Lookup::File(loader) => loader,
            Lookup::Folder(_) | Lookup::Special => return Ok(Some(unusable("is not a file"))),
            Lookup::Absent { link } => {
                return Ok(Some(link.into_iter().fold(unusable("does not"), Fault::evidence)));
            }
        };
        if let Some(fault) = forbidden(&interpreter, &loader)? {
            return Ok(Some(fault.evidence(format!("it is the ELF interpreter of {shown}"))));
        }
        match Elf::read(&loader.file) {
            Ok(elf) if elf.cpu == program.cpu => libraries::check(
                &self.root,
                self.setting.library_path,
                (found.path.clone(), program),
                (loader.path, elf),
            ),
            Ok(elf) => Ok(Some(unusable(&format!("is built for {}", elf.cpu)))),
            Err(damage) => Ok(Some(unusable("is damaged").evidence(damage))),
        }
    }

    fn script(&self, name: &Path, rest: &[u8], scripts: usize) -> io::Result<Option<Fault>> {
        let shown = name.display();
        if scripts == MAX_SCRIPTS {
            return Ok(Some(malformed(name, "never leads to a program", "the #! lines loop")));
        }
        let line = rest.split(|&byte| byte == b'\n' || byte == 0).next().unwrap_or_default();
        let quoted = format!("its first line is #!{}", line.escape_ascii());
        let mut words = line.split(|byte| b" \t".contains(byte)).filter(|word| !word.is_empty());
        let Some(interpreter) = words.next().map(as_path) else {
            return Ok(Some(malformed(name, "names no interpreter", &quoted)));
        };
        // A return after a flag is for the interpreter to refuse, as every shell does.
        if line.ends_with(b"\r") {
            let summary = format!("the #! line of {shown} ends in a carriage return");
            let fix = "save the script with Unix line endings (LF, not CRLF)";
            return Ok(Some(self.no_loader(summary).evidence(quoted).fix(fix)));
        }
        let missing = |wanted: &Path| {
            let wanted = wanted.display();
            self.no_loader(format!("{shown} exists, but its interpreter {wanted} does not"))
                .evidence(&quoted)
                .fix("install that interpreter, or name one that is there")
        };
        let follow = |path: &Path, found: &Found| {
            let why = format!("the #! line of {shown} leads to {}", path.display());
            let fault = self.file(path, found, scripts + 1);
            fault.map(|fault| fault.map(|fault| fault.evidence(why)))
        };
        let fault = match self.root.find(interpreter)? {
            Lookup::File(found) => follow(interpreter, &found)?,
            Lookup::Folder(_) | Lookup::Special => Some(not_a_file(interpreter).evidence(&quoted)),
            Lookup::Absent { link } => {
                Some(link.into_iter().fold(missing(interpreter), Fault::evidence))
            }
        };
        if fault.is_some() || !interpreter.ends_with("env") {
            return Ok(fault);
        }
        let Some(command) = command_of_env(words) else { return Ok(None) };
        let search = self.setting.path.unwrap_or(DEFAULT_PATH);
        let candidates: Vec<PathBuf> = match command.as_os_str().as_bytes().contains(&b'/') {
            true => vec![command.into()],
            false => search.split(':').map(|folder| Path::new(folder).join(command)).collect(),
        };
        for path in candidates {
            if let Some(found) = self.root.file(&path)?.filter(Found::is_executable) {
                return follow(&path, &found);
            }
        }
        Ok(Some(missing(command).evidence(format!("PATH={search}"))))
    }

    fn foreign_format(&self, name: &Path, head: &[u8]) -> Fault {
        let shown = name.display();
        let other_system = |format: &str, system: &str| {
            let summary = format!("{shown} is built for {system}, not for Linux");
            Fault::new(self.wrong_architecture(), summary)
                .evidence(format!("it is a {format} file"))
                .fix(format!("use a build for Linux on {}", self.setting.machine.cpu()))
        };
        match head {
            [] => malformed(name, "is empty", "it has 0 bytes"),
            [0xef, 0xbb, 0xbf, b'#', b'!', ..]
            | [0xff, 0xfe, b'#', 0, ..]
            | [0xfe, 0xff, 0, b'#', ..] => self
                .no_loader(format!("a byte order mark (BOM) hides the #! line of {shown}"))
                .evidence(format!("it begins with {}", head[..4].escape_ascii()))
                .fix("save the script as UTF-8 without a BOM"),
            [0xce | 0xcf, 0xfa, 0xed, 0xfe, ..]
            | [0xfe, 0xed, 0xfa, 0xce | 0xcf, ..]
            | [0xca, 0xfe, 0xba, 0xbe, 0, 0, 0, 1..20, ..] => other_system("Mach-O", "macOS"),
            [b'M', b'Z', ..] => other_system("PE", "Windows"),
            _ => malformed(name, "is not a program", "it has neither an ELF header nor a #! line")
                .fix("begin a script with a #! line; download or unpack anything else again"),
        }
    }

    fn no_loader(&self, summary: String) -> Fault {
        match self.setting.role {
            Role::Plugin => Fault::new(Code::CniBinaryMissingLoader, summary),
            Role::Other => Fault::new(Code::MissingLoader, summary),
        }
    }

    fn wrong_architecture(&self) -> Code {
        match self.setting.role {
            Role::Plugin => Code::WrongArchitecturePlugin,
            Role::Other => Code::WrongArchitectureImage,
        }
    }
}

fn as_path(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// The program that `env` would run, unless it is told to look for it somewhere else.
fn command_of_env<'a>(mut words: impl Iterator<Item = &'a [u8]>) -> Option<&'a Path> {
    while let Some(word) = words.next() {
        match word.strip_prefix(b"-S").unwrap_or(word) {
            b"-u" | b"-C" => _ = words.next(),
            word if word.starts_with(b"PATH=") => return None,
            word if word.is_empty() || word.starts_with(b"-") || word.contains(&b'=') => {}
            word => return Some(as_path(word)),
        }
    }
    None
}

/// What the kernel refuses before it reads a byte.
fn forbidden(name: &Path, found: &Found) -> io::Result<Option<Fault>> {
    let fault = |what| Fault::new(Code::ProgramNotExecutable, format!("{} {what}", name.display()));
    if !found.is_executable() {
        let mode = format!("its mode is {:04o}", found.mode & 0o7777);
        return Ok(Some(fault("is not executable").evidence(mode).fix("run chmod +x on it")));
    }
    let noexec = rustix::fs::fstatvfs(&found.file)?.f_flag.contains(StatVfsMountFlags::NOEXEC);
    Ok(noexec.then(|| {
        fault("is on a noexec mount")
            .evidence(format!("the filesystem of {} is mounted noexec", found.path.display()))
            .fix("move the program, or remount its filesystem with the option exec")
    }))
}

fn not_a_file(name: &Path) -> Fault {
    Fault::new(Code::ProgramNotExecutable, format!("{} is not a regular file", name.display()))
        .evidence("it is a folder, a device, a socket or a pipe")
        .fix("name the program itself, and check that no volume is mounted over it")
}

fn malformed(name: &Path, what: &str, evidence: &str) -> Fault {
    Fault::new(Code::ProgramMalformed, format!("{} {what}", name.display()))
        .evidence(evidence)
        .fix("install it again, and check that the disk is not full")
}
