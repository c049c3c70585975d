//! The system calls that no safe wrapper offers. All of this crate's `unsafe` is here.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::process::CommandExt;
use std::process::Command;

/// Has `command`'s child write `0`, which names the writer, to each of `files` before it executes.
pub fn write_before_exec(command: &mut Command, files: Vec<File>) {
    let write = move || {
        files.iter().try_for_each(|file| rustix::io::write(file, b"0").map(drop).map_err(Into::into))
    };
    // SAFETY: the closure only calls write(2): it neither allocates nor takes a lock.
    unsafe { command.pre_exec(write) };
}
