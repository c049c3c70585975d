//! The last steps, inside the container: find the program, run it, and say why if it will not run.

use std::ffi::CString;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use berth_fault::program::{self, Machine, Role, Setting};
use berth_fault::{Code, Fault};
use rustix::fs::{Access, CWD, Mode, OFlags, ResolveFlags};

use super::{Step, failed};
use crate::seccomp::Filter;
use crate::sys;

/// Refuses links such as `/proc/self/fd/3`, which could lead out of the root (CVE-2024-21626).
pub fn enter_working_folder(folder: &Path) -> Result<(), Fault> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    rustix::fs::openat2(CWD, folder, flags, Mode::empty(), ResolveFlags::NO_MAGICLINKS)
        .and_then(rustix::process::fchdir)
        .step(&format!("enter the working directory {}", folder.display()))
}

/// Executes `command`. Returns only on failure.
pub fn execute(
    command: &[String],
    env: &[String],
    terminal: bool,
    filter: Option<&Filter>,
) -> Fault {
    let Some(name) = command.first() else {
        return Fault::new(Code::CommandNotFound, "there is no command to run");
    };
    let variable =
        |name: &str| env.iter().find_map(|entry| entry.strip_prefix(name)?.strip_prefix('='));
    let search = variable("PATH").unwrap_or_default();
    let Some(path) = locate(name, search) else {
        return Fault::new(
            Code::CommandNotFound,
            format!("{name:?}: executable file not found in $PATH"),
        )
        .evidence(format!("PATH={search}"))
        .fix("correct the command, or use an image that has it");
    };
    let term = (terminal && variable("TERM").is_none()).then_some("TERM=xterm");
    let args: Result<Vec<_>, _> = command.iter().map(|arg| CString::new(arg.as_str())).collect();
    let env: Result<Vec<_>, _> =
        env.iter().map(String::as_str).chain(term).map(CString::new).collect();
    match (CString::new(path.as_os_str().as_bytes()), args, env) {
        (Ok(program), Ok(args), Ok(env)) => {
            explain(&path, search, &sys::execve(&program, &args, &env, filter))
        }
        _ => Fault::new(
            Code::LaunchFailed,
            "an argument or an environment variable holds a NUL byte",
        )
        .fix("mount binary data as a file instead"),
    }
}

fn locate(name: &str, search: &str) -> Option<PathBuf> {
    if name.contains('/') {
        return Some(name.into());
    }
    (search.split(':').map(|folder| Path::new(folder).join(name)))
        .find(|path| path.is_file() && rustix::fs::access(path, Access::EXEC_OK).is_ok())
}

/// The kernel says "no such file" of a program whose interpreter is the file that is missing, so
/// the program is read to find the cause.
fn explain(path: &Path, search: &str, error: &io::Error) -> Fault {
    let shown = path.display();
    let number = error.raw_os_error();
    let setting = Setting {
        machine: &Machine::this(),
        root: Path::new("/"),
        role: Role::Other,
        path: Some(search),
        library_path: None,
    };
    let read = std::path::absolute(path).and_then(|path| program::check(&path, setting));
    // The kernel stops short of the libraries, so one of those cannot be why it refused.
    let is_kernels = |fault: &Fault| !matches!(fault.code, Code::MissingLibrary | Code::LibcTooOld);
    match (read.ok().flatten().filter(is_kernels), number) {
        (
            Some(fault),
            Some(libc::ENOENT | libc::ENOEXEC | libc::EACCES | libc::ELOOP | libc::ELIBBAD),
        ) => fault.evidence(format!("executing it fails with: {error}")),
        (_, Some(libc::ENOENT)) if !path.exists() => Fault::new(
            Code::CommandNotFound,
            format!("{shown}: no such file or directory in the container"),
        )
        .fix("correct the command, or use an image that has it"),
        (_, Some(libc::ENOENT)) => {
            Fault::new(Code::MissingLoader, format!("{shown} exists, but its interpreter does not"))
                .caused_by(error)
                .fix("add the interpreter to the image, or link the program statically")
        }
        (_, Some(libc::EACCES)) => failed(format!("cannot execute {shown}"), error)
            .fix("make it a file that the container's user may execute"),
        _ => failed(format!("cannot execute {shown}"), error),
    }
}
