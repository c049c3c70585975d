//! The first process of a PID namespace that a pod's containers share.
//!
//! They can all see it, so it must have nothing to show: it is a program of a few instructions,
//! alone on an empty root, with no privilege and no descriptor. It sleeps for ever with SIGCHLD
//! ignored, which makes the kernel reap the orphans that it inherits.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use berth_state::{Durability, ProcessId, Record};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{Gid, Mode, OFlags, Uid};
use rustix::mount::{self, MountFlags};
use rustix::process::{self, Signal, WaitId, WaitIdOptions};
use rustix::thread::{self, UnshareFlags};
use serde::{Deserialize, Serialize};

use crate::{Cgroup, sys};

/// The ELF machine, and `loop { pause() }` in its code.
#[cfg(target_arch = "x86_64")]
const SLEEP: (u16, &[u8]) = (
    62,
    &[
        0xb8, 34, 0, 0, 0, // mov eax, SYS_pause
        0x0f, 0x05, // syscall
        0xeb, 0xf7, // jmp to the start
    ],
);

/// There is no pause, but ppoll with nothing to wait for. An exec leaves the other registers zero.
#[cfg(target_arch = "aarch64")]
const SLEEP: (u16, &[u8]) = (
    183,
    &[
        0x00, 0x00, 0x80, 0xd2, // mov x0, 0
        0x28, 0x09, 0x80, 0xd2, // mov x8, SYS_ppoll
        0x01, 0x00, 0x00, 0xd4, // svc 0
        0xfd, 0xff, 0xff, 0x17, // b to the start
    ],
);

/// How long a killed init gets to see the last of its namespace's processes go.
const DYING: Timespec = Timespec { tv_sec: 10, tv_nsec: 0 };

#[derive(Serialize, Deserialize)]
pub struct Init(pub ProcessId);

impl Record for Init {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Init {
    /// Starts it as the user and group `id`. The calling thread is fit for nothing afterwards:
    /// its children are born in the new namespace.
    pub fn start(cgroup: &Cgroup, id: u32) -> io::Result<Self> {
        // The name that the stock node's has, which people look for in `ps`.
        let mut command = Command::new("/pause");
        command.env_clear();
        cgroup.create()?;
        cgroup.hold(&mut command)?;
        let program = executable();
        // SAFETY: the closure only makes system calls: it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || withdraw(&program, id)) };
        sys::unshare(UnshareFlags::NEWPID)?;
        ProcessId::of(command.spawn()?.id().cast_signed()).map(Self)
    }

    pub fn is_alive(&self) -> bool {
        !self.ends_within(&Timespec::default())
    }

    /// Ends it, and with it every process of its namespace.
    pub fn stop(&self) {
        self.0.signal(Signal::KILL);
        if let (true, Some(pidfd)) = (self.ends_within(&DYING), self.0.open()) {
            // This fails if an earlier daemon started it, and then the host's init reaps it.
            let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG;
            _ = process::waitid(WaitId::PidFd(pidfd.as_fd()), options);
        }
    }

    fn ends_within(&self, time: &Timespec) -> bool {
        self.0.open().is_none_or(|pidfd| {
            let poll =
                || rustix::event::poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(time));
            rustix::io::retry_on_intr(poll) == Ok(1)
        })
    }
}

/// Lets go of everything of the host's, between fork and exec.
fn withdraw(program: &[u8], id: u32) -> io::Result<()> {
    process::setsid()?;
    // As the kubelet's sandboxes: its death takes the whole pod. Lowering may be refused.
    _ = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, Mode::empty())
        .and_then(|score| rustix::io::write(score, b"-998"));

    crate::launch::blank::enter_empty_root()?;
    let file = rustix::fs::open(c"/pause", OFlags::WRONLY | OFlags::CREATE, Mode::empty())?;
    rustix::io::write(&file, program)?;
    // The kernel lets no user trace a program that it cannot read.
    rustix::fs::fchmod(file, Mode::from_raw_mode(0o111))?;
    mount::mount_remount(c"/", MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV, c"")?;

    thread::set_no_new_privs(true)?;
    thread::set_thread_groups(&[])?;
    thread::set_thread_gid(Gid::from_raw(id))?;
    thread::set_thread_uid(Uid::from_raw(id))?;
    // SAFETY: ignoring a signal runs no code of ours.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
    sys::close_on_exec(0)
}

/// An ELF file whose one segment is the whole file.
fn executable() -> Vec<u8> {
    const ADDRESS: u64 = 0x40_0000;
    const HEADER: u16 = 64;
    const SEGMENT: u16 = 56;
    let (machine, code) = SLEEP;
    let headers = u64::from(HEADER + SEGMENT);
    let size = headers + code.len() as u64;

    // 64 bits, little-endian, version 1.
    let mut file = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    // An executable, for this machine, version 1.
    file.extend([2, machine, 1, 0].map(u16::to_le_bytes).concat());
    // The entry point, and where the segment and section headers are.
    file.extend([ADDRESS + headers, HEADER.into(), 0].map(u64::to_le_bytes).concat());
    // No flags, the headers' sizes, one segment and no section.
    file.extend([0, 0, HEADER, SEGMENT, 1, 0, 0, 0].map(u16::to_le_bytes).concat());
    // The segment is loaded, to be read and executed.
    file.extend([1, 5].map(u32::to_le_bytes).concat());
    // Its offset, two addresses, size in the file and in memory, and alignment.
    file.extend([0, ADDRESS, ADDRESS, size, size, 0x1_0000].map(u64::to_le_bytes).concat());
    file.extend(code);
    file
}
