//! The `RuntimeDefault` profile. It allows the calls that containerd's does, so that a program
//! that runs there runs here.

use oci_spec::runtime::{Capability, LinuxSeccomp};
use serde_json::{Value, json};

/// What any container may call, by subject.
const ALLOWED: [&str; 11] = [
    // Files and folders
    "access cachestat chdir chmod chown close close_range copy_file_range creat dup dup2 dup3 \
    faccessat faccessat2 fadvise64 fallocate fchdir fchmod fchmodat fchmodat2 fchown fchownat \
    fcntl fdatasync flock fstat fstatfs fsync ftruncate futimesat getcwd getdents getdents64 ioctl \
    lchown link linkat listmount lseek lstat memfd_create memfd_secret mkdir mkdirat mknod mknodat \
    name_to_handle_at newfstatat open openat openat2 pipe pipe2 pread64 preadv preadv2 pwrite64 \
    pwritev pwritev2 read readahead readlink readlinkat readv rename renameat renameat2 rmdir \
    sendfile splice stat statfs statmount statx symlink symlinkat sync sync_file_range syncfs tee \
    truncate umask unlink unlinkat utime utimensat utimes vmsplice write writev",
    // Extended attributes
    "fgetxattr flistxattr fremovexattr fsetxattr getxattr getxattrat lgetxattr listxattr \
    listxattrat llistxattr lremovexattr lsetxattr removexattr removexattrat setxattr setxattrat",
    // Waiting for events
    "epoll_create epoll_create1 epoll_ctl epoll_ctl_old epoll_pwait epoll_pwait2 epoll_wait \
    epoll_wait_old eventfd eventfd2 fanotify_mark futex futex_requeue futex_wait futex_waitv \
    futex_wake inotify_add_watch inotify_init inotify_init1 inotify_rm_watch io_cancel io_destroy \
    io_getevents io_pgetevents io_setup io_submit poll ppoll pselect6 select",
    // Memory
    "brk madvise map_shadow_stack membarrier mincore mlock mlock2 mlockall mmap mprotect mremap \
    mseal msync munlock munlockall munmap pkey_alloc pkey_free pkey_mprotect process_mrelease \
    remap_file_pages",
    // Processes
    "arch_prctl execve execveat exit exit_group fork get_robust_list get_thread_area getcpu \
    getpgid getpgrp getpid getppid getrandom getrlimit getrusage getsid gettid modify_ldt \
    pidfd_open prctl prlimit64 process_vm_readv process_vm_writev ptrace restart_syscall rseq \
    set_robust_list set_thread_area set_tid_address setpgid setrlimit setsid sysinfo times uname \
    uretprobe vfork wait4 waitid",
    // Identity, and giving it up
    "capget capset getegid geteuid getgid getgroups getresgid getresuid getuid landlock_add_rule \
    landlock_create_ruleset landlock_restrict_self seccomp setfsgid setfsuid setgid setgroups \
    setregid setresgid setresuid setreuid setuid",
    // Scheduling and time
    "adjtimex alarm clock_adjtime clock_getres clock_gettime clock_nanosleep getitimer getpriority \
    gettimeofday ioprio_get ioprio_set nanosleep sched_get_priority_max sched_get_priority_min \
    sched_getaffinity sched_getattr sched_getparam sched_getscheduler sched_rr_get_interval \
    sched_setaffinity sched_setattr sched_setparam sched_setscheduler sched_yield setitimer \
    setpriority time timer_create timer_delete timer_getoverrun timer_gettime timer_settime \
    timerfd_create timerfd_gettime timerfd_settime",
    // Signals
    "kill pause pidfd_send_signal rt_sigaction rt_sigpending rt_sigprocmask rt_sigqueueinfo \
    rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo sigaltstack signalfd signalfd4 \
    tgkill tkill",
    // Sockets
    "accept accept4 bind connect getpeername getsockname getsockopt listen recvfrom recvmmsg \
    recvmsg sendmmsg sendmsg sendto setsockopt shutdown socketpair",
    // Queues, semaphores and shared memory
    "mq_getsetattr mq_notify mq_open mq_timedreceive mq_timedsend mq_unlink msgctl msgget msgrcv \
    msgsnd semctl semget semop semtimedop shmat shmctl shmdt shmget",
    // Security modules
    "lsm_get_self_attr lsm_list_modules lsm_set_self_attr",
];

/// What a capability adds.
const WITH_CAPABILITY: [(Capability, &str); 14] = [
    (Capability::Bpf, "bpf"),
    (Capability::DacReadSearch, "open_by_handle_at"),
    (Capability::Perfmon, "perf_event_open"),
    (
        Capability::SysAdmin,
        "bpf clone clone3 fanotify_init fsconfig fsmount fsopen fspick lookup_dcookie \
        mount mount_setattr move_mount \
        open_tree perf_event_open quotactl quotactl_fd setdomainname sethostname setns syslog \
        umount2 unshare",
    ),
    (Capability::SysBoot, "reboot"),
    (Capability::SysChroot, "chroot"),
    (Capability::SysModule, "delete_module finit_module init_module"),
    (Capability::SysNice, "get_mempolicy mbind set_mempolicy set_mempolicy_home_node"),
    (Capability::SysPacct, "acct"),
    (Capability::SysPtrace, "kcmp pidfd_getfd process_madvise"),
    (Capability::SysRawio, "ioperm iopl"),
    (Capability::SysTime, "clock_settime settimeofday"),
    (Capability::SysTtyConfig, "vhangup"),
    (Capability::Syslog, "syslog"),
];

/// Linux, Linux on 32 bits, each of those posing as version 2.6, and the query.
const PERSONALITIES: [u32; 5] = [0, 0x8, 0x2_0000, 0x2_0008, u32::MAX];

const NEW_NAMESPACES: i32 = libc::CLONE_NEWNS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWUTS
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWNET;

/// The profile for a container that has `capabilities`.
pub fn default_profile(capabilities: &[Capability]) -> LinuxSeccomp {
    let granted = WITH_CAPABILITY.iter().filter(|(needed, _)| capabilities.contains(needed));
    let lists = ALLOWED.into_iter().chain(granted.map(|&(_, calls)| calls));
    let names: Vec<&str> = lists.flat_map(str::split_whitespace).collect();
    let mut rules = vec![
        json!({"names": names, "action": "SCMP_ACT_ALLOW"}),
        // Every family but two: the kernel's ciphers (38), and VM sockets (40), which no
        // namespace confines.
        allow_if("socket", "SCMP_CMP_LT", libc::AF_ALG.cast_unsigned()),
    ];
    // Not "above 40", which a high bit that the kernel ignores would satisfy.
    rules.extend([39, 41].map(|family| allow_if("socket", "SCMP_CMP_EQ", family)));
    for pair in [42, 44] {
        let condition =
            json!({"index": 0, "op": "SCMP_CMP_MASKED_EQ", "value": !1_u64, "valueTwo": pair});
        rules.push(json!({"names": ["socket"], "action": "SCMP_ACT_ALLOW", "args": [condition]}));
    }
    rules.extend(PERSONALITIES.map(|each| allow_if("personality", "SCMP_CMP_EQ", each)));
    if !capabilities.contains(&Capability::SysAdmin) {
        rules.push(allow_if("clone", "SCMP_CMP_MASKED_EQ", NEW_NAMESPACES.cast_unsigned()));
        // A filter cannot see clone3's flags. On ENOSYS, a C library uses clone instead.
        rules.push(
            json!({"names": ["clone3"], "action": "SCMP_ACT_ERRNO", "errnoRet": libc::ENOSYS}),
        );
    }
    serde_json::from_value(json!({"defaultAction": "SCMP_ACT_ERRNO", "syscalls": rules}))
        .expect("the profile has the form that OCI specifies")
}

fn allow_if(call: &str, first_argument: &str, value: u32) -> Value {
    let condition = json!({"index": 0, "op": first_argument, "value": value});
    json!({"names": [call], "action": "SCMP_ACT_ALLOW", "args": [condition]})
}
