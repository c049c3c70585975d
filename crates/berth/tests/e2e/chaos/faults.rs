//! The faults, and how each is brought about and ended.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::Duration;

use berth_rig::sh;
use rustix::process::{Pid, Signal, kill_process};

use super::Cluster;
use super::cutter::LAYER_BYTES;
use super::node::{Node, within};
use crate::dice::Dice;
use crate::strace::Injection;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    CutPull,
    KillDaemon,
    KillKeeper,
    /// As it enters one of the system calls by which it makes or removes something.
    KillDaemonAtAStep,
    KillKeeperAtAStep,
    FreezeApiServer,
    KillApiServer,
    Partition,
    FillDisk,
    TruncateState,
    FlushFirewall,
}

/// Each call, with how often one thread makes it in half a round, roughly. `?` spares strace a name
/// that this CPU lacks.
const DAEMON_STEPS: [(&str, usize); 11] = [
    ("?mkdir,mkdirat", 40),
    ("?rmdir", 20),
    ("unlinkat", 40),
    ("?rename,?renameat,renameat2", 15),
    ("mount", 6),
    ("umount2", 6),
    ("unshare", 2),
    ("mknodat", 3),
    ("sendto", 15),
    ("sendmsg", 6),
    ("pidfd_send_signal", 3),
];
const KEEPER_STEPS: [(&str, usize); 7] = [
    ("accept4", 12),
    ("clone3", 8),
    ("?open,openat", 40),
    ("?rename,?renameat,renameat2", 8),
    ("sendto", 8),
    ("sendmsg", 8),
    ("wait4", 12),
];

/// Silent, as a dead switch is.
const CUT: &str = "table ip cut {
    chain in { type filter hook prerouting priority -500; iifname eth0 drop; }
    chain out { type filter hook postrouting priority 500; oifname eth0 drop; }
}";

impl Fault {
    pub const ALL: [Self; 11] = [
        Self::CutPull,
        Self::KillDaemon,
        Self::KillDaemonAtAStep,
        Self::KillKeeper,
        Self::KillKeeperAtAStep,
        Self::FreezeApiServer,
        Self::FillDisk,
        Self::Partition,
        Self::TruncateState,
        Self::FlushFirewall,
        Self::KillApiServer,
    ];

    /// Those that take seconds to get over are rare, and the one with most forms is common.
    pub fn draw(dice: &mut Dice) -> Self {
        let weight = |fault| match fault {
            Self::KillApiServer => 1,
            Self::CutPull | Self::Partition | Self::FreezeApiServer => 5,
            Self::FillDisk | Self::TruncateState | Self::FlushFirewall => 10,
            Self::KillDaemon | Self::KillKeeper | Self::KillKeeperAtAStep => 16,
            Self::KillDaemonAtAStep => 40,
        };
        dice.pick(&Self::ALL.map(|fault| vec![fault; weight(fault)]).concat())
    }

    /// A keeper takes with it the exit codes that it has not collected.
    pub fn loses_exit_codes(self) -> bool {
        matches!(self, Self::KillKeeper | Self::KillKeeperAtAStep)
    }

    /// Those that a keeper has read and not yet written, or that the disk will not take.
    pub fn loses_log_lines(self) -> bool {
        self.loses_exit_codes() || self == Self::FillDisk
    }

    /// Does `work` under this fault. False if the fault's moment never came.
    pub fn strike(
        self,
        cluster: &Cluster,
        node: &Node,
        dice: &mut Dice,
        work: impl FnOnce() + Send,
    ) -> bool {
        let trap = match self {
            Self::KillDaemonAtAStep => Trap::set(node.daemon(), true, &DAEMON_STEPS, dice),
            // Following its children would lead into the containers.
            Self::KillKeeperAtAStep => Trap::set(node.keeper(), false, &KEEPER_STEPS, dice),
            Self::CutPull => {
                cluster.cutter.cut_after(dice.below(LAYER_BYTES));
                work();
                return cluster.cutter.relent();
            }
            _ => {
                // With dice of its own, since what it draws depends on what it finds.
                let mut dice = Dice(dice.below(usize::MAX) as u64);
                return std::thread::scope(|scope| {
                    scope.spawn(work);
                    sleep(milliseconds(dice.below(300)));
                    self.inflict(cluster, node, &mut dice);
                    true
                });
            }
        };
        work();
        trap.remove()
    }

    fn inflict(self, cluster: &Cluster, node: &Node, dice: &mut Dice) {
        let (lasts, images) = (milliseconds(dice.below(1000)), cluster.host.state.join("images"));
        let api_server = |dice: &mut Dice| {
            let found = sh("pgrep -x kube-apiserver || true");
            let found: Vec<u32> = found.lines().map(|pid| pid.parse().unwrap()).collect();
            dice.pick(&found)
        };
        match self {
            Self::KillDaemon => signal(node.daemon(), Signal::KILL),
            Self::KillKeeper => signal(node.keeper(), Signal::KILL),
            Self::KillApiServer => signal(api_server(dice), Signal::KILL),
            Self::FreezeApiServer => {
                let pid = api_server(dice);
                signal(pid, Signal::STOP);
                sleep(lasts);
                signal(pid, Signal::CONT);
            }
            Self::Partition => {
                let [network, ..] = node.networks();
                within(network, &format!("nft '{CUT}\n'"));
                sleep(lasts);
                within(network, "nft delete table ip cut");
            }
            Self::FlushFirewall => {
                let network = dice.below(3);
                // From a router, sometimes only the table that keeps its tenant in.
                let border = "nft list tables | sed -n '/border-/s/^/delete /p' | nft -f -";
                let is_partial = network > 0 && dice.below(3) == 0;
                within(
                    &node.networks()[network],
                    if is_partial { border } else { "nft flush ruleset" },
                );
            }
            Self::FillDisk => {
                // The first node shares a disk with the control planes.
                let is_own = node.name != cluster.nodes[0].name && dice.below(4) > 0;
                let ballast = if is_own { &node.folder } else { &images }.join("ballast");
                fill(&ballast, dice.below(2) == 0);
                if dice.below(3) == 0 {
                    signal(node.daemon(), Signal::KILL);
                }
                sleep(lasts);
                fs::remove_dir_all(ballast).unwrap();
            }
            Self::TruncateState => {
                for path in records(&node.folder, &images).iter().filter(|_| dice.below(2) == 0) {
                    let file = File::options().write(true).open(path);
                    _ = file.and_then(|file| file.set_len(file.metadata()?.len() / 2));
                }
                // So that they are read.
                signal(node.daemon(), Signal::KILL);
            }
            Self::CutPull | Self::KillDaemonAtAStep | Self::KillKeeperAtAStep => unreachable!(),
        }
    }
}

fn milliseconds(count: usize) -> Duration {
    Duration::from_millis(count as u64)
}

fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid.cast_signed()).unwrap(), signal).unwrap();
}

/// Takes every free block of a small disk, and perhaps every inode.
fn fill(folder: &Path, inodes: bool) {
    fs::create_dir(folder).unwrap();
    let disk = rustix::fs::statvfs(folder).unwrap();
    assert!(disk.f_blocks * disk.f_frsize <= 256 << 20, "{folder:?} is not on a disk of its own");
    let mut file = File::create(folder.join("blocks")).unwrap();
    std::io::copy(&mut std::io::repeat(0), &mut file).unwrap_err();
    _ = (0..disk.f_files)
        .all(|index| inodes && File::create(folder.join(index.to_string())).is_ok());
}

/// Every record that the node keeps on disk, and the image store's leases.
fn records(node: &Path, images: &Path) -> Vec<PathBuf> {
    let (node, images) = (node.display(), images.display());
    let found = sh(&format!(
        "find {node} -name '*.json' 2>/dev/null || true; find {images}/leases -type f || true"
    ));
    found.lines().map(PathBuf::from).collect()
}

/// strace, set to kill a process as it enters a system call for the so-manyth time.
struct Trap {
    strace: Injection,
    victim: u32,
}

impl Trap {
    fn set(victim: u32, threads: bool, steps: &[(&str, usize)], dice: &mut Dice) -> Self {
        let (calls, usual) = dice.pick(steps);
        let nth = 1 + dice.below(usual);
        println!("  at call {nth} of {calls}");
        let strace = Injection::new(victim, threads, calls, &format!("signal=KILL:when={nth}"));
        Self { strace, victim }
    }

    /// Whether it has sprung.
    fn remove(self) -> bool {
        drop(self.strace);
        fs::read(format!("/proc/{}/cmdline", self.victim)).unwrap_or_default().is_empty()
    }
}
