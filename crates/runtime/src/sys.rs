//! The system calls that no safe wrapper offers. Only `sandbox::init` has other `unsafe` code.
#![allow(unsafe_code)]

use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr;

use rustix::mount::{MountAttrFlags, MountPropagationFlags};
use rustix::process::{Pid, Signal};
use rustix::thread::UnshareFlags;
use tokio::io::unix::AsyncFd;

use crate::seccomp::{Filter, Instruction};

fn check(result: libc::c_long) -> io::Result<i32> {
    i32::try_from(result).ok().filter(|&value| value >= 0).ok_or_else(io::Error::last_os_error)
}

/// Returns the heap's free pages to the kernel. By itself glibc returns only those at its end.
pub fn return_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes the allocator's own locks, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Keeps a static executable to the name services that it has built in. Call it before any lookup.
///
/// glibc would load each plugin that `/etc/nsswitch.conf` names, and with it the host's own C
/// library, which works only if that is the very release that berth was linked with.
pub fn shun_name_service_plugins() {
    #[cfg(all(target_env = "gnu", target_feature = "crt-static"))]
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files")] {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                services: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: this is the signature in <nss.h>, and both strings live for ever.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

/// Has `command`'s child write `0`, which names the writer, to each of `files` before it executes.
pub fn write_before_exec(command: &mut Command, files: Vec<File>) {
    let write = move || {
        files
            .iter()
            .try_for_each(|file| rustix::io::write(file, b"0").map(drop).map_err(Into::into))
    };
    // SAFETY: the closure only calls write(2): it neither allocates nor takes a lock.
    unsafe { command.pre_exec(write) };
}

/// Has `command`'s process see every filesystem as read-only.
pub fn forbid_writes(command: &mut Command) {
    let forbid = || {
        unshare(UnshareFlags::NEWNS)?;
        let root = rustix::fs::open(
            c"/",
            rustix::fs::OFlags::PATH | rustix::fs::OFlags::CLOEXEC,
            0.into(),
        )?;
        // As a slave, it keeps nothing mounted that the host has let go.
        let (flags, propagation) =
            (MountAttrFlags::MOUNT_ATTR_RDONLY, MountPropagationFlags::DOWNSTREAM);
        mount_setattr(std::os::fd::AsFd::as_fd(&root), flags, propagation, true)
    };
    // SAFETY: the closure only makes system calls: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(forbid) };
}

/// Makes `command` a daemon: it gets a session of its own, and no descriptor but the standard three.
pub fn detach(command: &mut Command) {
    let detach = || {
        rustix::process::setsid()?;
        close_on_exec(3)
    };
    // SAFETY: the closure makes two system calls: it neither allocates nor takes a lock.
    unsafe { command.pre_exec(detach) };
}

/// Has the next exec close every descriptor from `first` up.
pub fn close_on_exec(first: RawFd) -> io::Result<()> {
    // SAFETY: this only marks descriptors.
    check(unsafe {
        libc::syscall(libc::SYS_close_range, first, u32::MAX, libc::CLOSE_RANGE_CLOEXEC)
    })
    .map(drop)
}

/// Whether the kernel has a system call. Only for those that refuse flags of all ones.
pub fn is_implemented(number: libc::c_long) -> bool {
    // SAFETY: every argument is -1: no valid descriptor, address, size or set of flags. The call
    // fails before it reads or changes anything.
    let result =
        check(unsafe { libc::syscall(number, -1_isize, -1_isize, -1_isize, -1_isize, -1_isize) });
    result.err().and_then(|error| error.raw_os_error()) != Some(libc::ENOSYS)
}

/// The signal of that number, real-time ones included. SIGTERM if there is none.
pub fn signal_numbered(number: i32) -> Signal {
    match number {
        // SAFETY: it is a valid signal, and not one of the two that the C library keeps.
        1..=31 | 34..=64 => unsafe { Signal::from_raw_unchecked(number) },
        _ => Signal::TERM,
    }
}

/// Has tokio watch `fd`.
pub fn register(fd: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an OwnedFd stays open, and the same, for as long as the AsyncFd holds it.
    Ok(unsafe { AsyncFd::register(fd) }?)
}

/// Proof that this process has one thread, and so that a forked child may run any code.
#[derive(Clone, Copy, Debug)]
pub struct OneThread(());

impl OneThread {
    /// The caller must start no thread afterwards.
    pub fn check() -> io::Result<Self> {
        match std::fs::read_dir("/proc/self/task")?.count() {
            1 => Ok(Self(())),
            threads => Err(io::Error::other(format!("cannot fork from {threads} threads"))),
        }
    }

    /// Forks, returning `None` in the child. With `cgroup`, a v2 folder, the child is born there,
    /// which skips the global lock that moving it would take.
    pub fn fork(self, new_pids: bool, cgroup: Option<BorrowedFd<'_>>) -> io::Result<Option<Pid>> {
        const CLONE_INTO_CGROUP: u64 = 1 << 33;
        let mut flags = if new_pids { u64::from(libc::CLONE_NEWPID.cast_unsigned()) } else { 0 };
        flags |= cgroup.map_or(0, |_| CLONE_INTO_CGROUP);
        self.clone3(flags, libc::SIGCHLD, cgroup)
    }

    /// Forks a process whose parent is this one's parent, returning `None` in it.
    pub fn fork_sibling(self) -> io::Result<Option<Pid>> {
        // The kernel wants no exit signal here: the sibling takes ours.
        self.clone3(libc::CLONE_PARENT.cast_unsigned().into(), 0, None)
    }

    fn clone3(
        self,
        flags: u64,
        signal: i32,
        cgroup: Option<BorrowedFd<'_>>,
    ) -> io::Result<Option<Pid>> {
        // struct clone_args: flags, pidfd, two tids, exit_signal, stack and its size, tls,
        // set_tid and its size, cgroup.
        let cgroup = cgroup.map_or(0, |fd| fd.as_raw_fd().cast_unsigned().into());
        let args: [u64; 11] =
            [flags, 0, 0, 0, signal.cast_unsigned().into(), 0, 0, 0, 0, 0, cgroup];
        // SAFETY: without CLONE_VM or a stack this is fork(2), and with one thread no lock can be
        // held in the child. `args` outlives the call.
        check(unsafe { libc::syscall(libc::SYS_clone3, args.as_ptr(), size_of_val(&args)) })
            .map(Pid::from_raw)
    }
}

/// Forks a child into a new user namespace. When a byte comes on `socket`, it unshares `others` and
/// answers with an errno, or 0. It exits when the socket closes.
pub fn fork_namespace_holder(socket: BorrowedFd<'_>, others: UnshareFlags) -> io::Result<Pid> {
    let flags = libc::c_long::from(libc::CLONE_NEWUSER | libc::SIGCHLD);
    // SAFETY: without CLONE_VM or a stack this is fork(2). Another thread may have held a lock, so
    // the child makes only system calls.
    let forked = check(unsafe { libc::syscall(libc::SYS_clone, flags, 0_usize, 0, 0, 0) })?;
    if let Some(child) = Pid::from_raw(forked) {
        return Ok(child);
    }
    live_as_child([socket], || {
        while rustix::io::read(socket, &mut [0; 1]) == Ok(1) {
            let errno = unshare(others).err().and_then(|error| error.raw_os_error());
            _ = rustix::io::write(socket, &errno.unwrap_or(0).to_ne_bytes());
        }
        0
    })
}

/// Runs `body` as the rest of a forked child's life, with only `kept` as its descriptors above the
/// standard three, and signals as a new program expects them.
pub fn live_as_child<const N: usize>(kept: [BorrowedFd<'_>; N], body: impl FnOnce() -> i32) -> ! {
    let mut kept = kept.map(|fd| fd.as_raw_fd().cast_unsigned());
    kept.sort_unstable();
    let mut first = 3;
    for end in kept.into_iter().chain([u32::MAX]) {
        // SAFETY: the values that own these descriptors live in frames that this function never
        // returns to, and `body` uses none of them. An empty range is refused, and closes nothing.
        unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) };
        first = end.saturating_add(1);
    }
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs no code of ours.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    // SAFETY: the set is initialised, and outlives the call.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, &signal_set(&[]), ptr::null_mut()) };
    let status = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
    exit(status.unwrap_or(1))
}

/// Ends a forked child, running none of its parent's exit handlers.
pub fn exit(status: i32) -> ! {
    // SAFETY: _exit has no precondition.
    unsafe { libc::_exit(status) }
}

/// Replaces this process. Returns only on failure. No system call comes between `filter` and
/// the exec, so a profile need allow nothing for our sake.
pub fn execve(
    program: &CStr,
    args: &[CString],
    env: &[CString],
    filter: Option<&Filter>,
) -> io::Error {
    let pointers = |strings: &[CString]| -> Vec<*const libc::c_char> {
        strings.iter().map(|string| string.as_ptr()).chain([ptr::null()]).collect()
    };
    let (args, env) = (pointers(args), pointers(env));
    if let Some(Err(error)) = filter.map(Filter::install) {
        return io::Error::other(format!("the kernel refused the seccomp filter: {error}"));
    }
    // SAFETY: both arrays end in null, and point to strings that outlive the call.
    unsafe { libc::execve(program.as_ptr(), args.as_ptr(), env.as_ptr()) };
    io::Error::last_os_error()
}

pub fn install_seccomp(program: &[Instruction], flags: libc::c_ulong) -> io::Result<()> {
    let program = libc::sock_fprog {
        len: program.len().try_into().map_err(io::Error::other)?,
        filter: program.as_ptr().cast_mut().cast(),
    };
    // SAFETY: an `Instruction` is laid out as a sock_filter, and the kernel only reads them.
    check(unsafe {
        libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
    })
    .map(drop)
}

fn signal_set(signals: &[i32]) -> libc::sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: sigemptyset initialises the set.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for &signal in signals {
            libc::sigaddset(set.as_mut_ptr(), signal);
        }
        set.assume_init()
    }
}

/// Blocks SIGCHLD and returns a descriptor that is readable while one is pending.
pub fn child_signals() -> io::Result<OwnedFd> {
    let set = signal_set(&[libc::SIGCHLD]);
    // SAFETY: the set outlives both calls, and signalfd returns a descriptor that no one else owns.
    unsafe {
        libc::sigprocmask(libc::SIG_BLOCK, &set, ptr::null_mut());
        let fd = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK).into())?;
        Ok(OwnedFd::from_raw_fd(fd))
    }
}

/// Takes a descriptor that the previous program of this process left open for us.
/// Call it once for each, before anything else is opened.
pub fn inherit(fd: RawFd) -> Option<OwnedFd> {
    // SAFETY: fcntl proves that it is open, and nothing else in this program has taken it.
    (fd > 2 && unsafe { libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC) } == 0)
        // SAFETY: as above.
        .then(|| unsafe { OwnedFd::from_raw_fd(fd) })
}

/// Gives the calling thread new namespaces.
pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    assert!(!flags.contains(UnshareFlags::FILES));
    // SAFETY: only unsharing the descriptor table could invalidate a descriptor.
    Ok(unsafe { rustix::thread::unshare_unsafe(flags) }?)
}

/// Gives this process a session keyring of its own, so that it cannot use the host's keys.
pub fn leave_session_keyring() {
    // SAFETY: a null name asks for an anonymous keyring. It may fail, as over the key quota.
    unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0) };
}

/// Sets flags and propagation on a mount, attached or not, and if `recursive` on those beneath it.
pub fn mount_setattr(
    mount: BorrowedFd<'_>,
    set: MountAttrFlags,
    propagation: MountPropagationFlags,
    recursive: bool,
) -> io::Result<()> {
    change_mount(mount, [set.bits().into(), 0, propagation.bits().into(), 0], recursive)
}

/// Maps the ids of a detached mount, and of those beneath it, through a user namespace.
pub fn idmap(mount: BorrowedFd<'_>, users: BorrowedFd<'_>) -> io::Result<()> {
    let (set, users) = (MountAttrFlags::MOUNT_ATTR_IDMAP, users.as_raw_fd().cast_unsigned());
    change_mount(mount, [set.bits().into(), 0, 0, users.into()], true)
}

/// `attr` is a struct mount_attr: set, clear, propagation, user namespace.
fn change_mount(mount: BorrowedFd<'_>, attr: [u64; 4], recursive: bool) -> io::Result<()> {
    let flags = libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 };
    let (fd, path, size) = (mount.as_raw_fd(), c"".as_ptr(), size_of_val(&attr));
    // SAFETY: the path and `attr` outlive the call, which only reads them.
    check(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, path, flags, attr.as_ptr(), size) })
        .map(drop)
}

/// Loads an eBPF program that decides on device access, and attaches it to a v2 cgroup.
pub fn attach_device_filter(cgroup: BorrowedFd<'_>, program: &[[u8; 8]]) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;
    #[repr(C)]
    struct Load {
        kind: u32,
        length: u32,
        instructions: u64,
        licence: u64,
    }
    let load = Load {
        kind: PROG_TYPE_CGROUP_DEVICE,
        length: program.len().try_into().map_err(io::Error::other)?,
        instructions: program.as_ptr() as u64,
        licence: c"Apache-2.0".as_ptr() as u64,
    };
    // SAFETY: `load` is a prefix of union bpf_attr, and what it points to outlives the call. The
    // descriptor that comes back is ours alone.
    let loaded = unsafe {
        OwnedFd::from_raw_fd(check(libc::syscall(
            libc::SYS_bpf,
            PROG_LOAD,
            &load,
            size_of::<Load>(),
        ))?)
    };
    let [target, loaded] = [cgroup.as_raw_fd(), loaded.as_raw_fd()].map(i32::cast_unsigned);
    let attach = [target, loaded, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: `attach` is a prefix of union bpf_attr, and outlives the call.
    check(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, &attach, size_of_val(&attach)) })
        .map(drop)
}
