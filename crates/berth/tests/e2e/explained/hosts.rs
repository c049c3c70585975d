//! Hosts on which no pod can start.

use std::path::Path;

use berth_rig::{require, run, scratch, sh};
use berth_runtime::seccomp::Filter;
use rustix::io::Errno;
use serde_json::{Value, json};

use super::{Daemon, READY, Site, idle, on_host};

const NODE: &str = "node/worker";

fn mount_overlay(point: &Path) {
    sh(&format!(
        "cd {}; mkdir lower upper work
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work overlay {}",
        scratch().display(),
        point.display()
    ));
}

pub fn a_folder_that_cannot_back_an_overlay(site: &Site) {
    const REASON: &str = "OverlayUnsupportedOnDataDir";
    let words = ["cannot back the overlay", "runtime/containers is on overlay", "ext4"];
    let (state, disk) = (&site.host.state, scratch());
    sh(&format!("mount --bind --make-private {} {}", state.display(), disk.display()));
    mount_overlay(state);
    let _daemon = site.start();
    site.await_conditions(&format!("Ready=False {REASON}"));
    site.describes(NODE, &words);
    site.apply(&[idle("first", json!({})), idle("unwanted", json!({}))]);
    site.explains("first", REASON, &words);
    site.kube.run("delete pod unwanted --timeout=60s");
    sh(&format!("mount --bind {} {}", disk.display(), state.display()));
    site.await_running("first");
    site.await_conditions(READY);

    // Now there is a pod to spare from eviction.
    let containers = state.join("node/runtime/containers");
    mount_overlay(&containers);
    site.apply(&[idle("second", json!({}))]);
    site.explains("second", REASON, &words);
    site.await_conditions(&format!("NetworkUnavailable=True {REASON}, {READY}"));
    sh(&format!("umount --lazy {}", containers.display()));
    site.await_running("second");
    site.await_conditions(READY);
    site.kube.run("delete pod first second");
}

pub fn a_missing_cgroup_controller(site: &Site) {
    // Under v2 a controller has no mount of its own to take away.
    let (hide, restore) = match Path::new("/sys/fs/cgroup/memory").exists() {
        true => (
            "mkdir /run/kept; mount --bind /sys/fs/cgroup/memory /run/kept; umount -l /sys/fs/cgroup/memory",
            "mount --bind /run/kept /sys/fs/cgroup/memory",
        ),
        false => (
            "echo cpu pids >/run/fewer; mount --bind /run/fewer /sys/fs/cgroup/cgroup.controllers",
            "umount --lazy /sys/fs/cgroup/cgroup.controllers",
        ),
    };
    sh(hide);
    let _daemon = site.start();
    site.await_conditions("Ready=False CgroupUnusable");
    site.apply(&[idle("limited", json!({}))]);
    site.explains("limited", "CgroupUnusable", &["no memory cgroup", "cgroup_enable=memory"]);
    sh(restore);
    site.await_running("limited");
    site.await_conditions(READY);
    site.kube.run("delete pod limited");
}

/// A seccomp filter gives the daemon the answers of a kernel that lacks each part.
pub fn missing_parts_of_the_kernel(site: &Site) {
    let equals =
        |index: u8, value: u8| json!({"index": index, "value": value, "op": "SCMP_CMP_EQ"});
    // AF_NETLINK and NETLINK_NETFILTER.
    let netfilter = [equals(0, 16), equals(2, 12)];
    let cases: [(&str, &[Value], Errno, [&str; 2]); 3] = [
        ("mount_setattr", &[], Errno::NOSYS, ["lacks the system call mount_setattr", "Linux 5.12"]),
        ("fsopen", &[], Errno::NODEV, ["the kernel has no overlay filesystem", "modprobe overlay"]),
        (
            "socket",
            &netfilter,
            Errno::PROTONOSUPPORT,
            ["the kernel has no nftables", "modprobe nf_tables"],
        ),
    ];
    site.apply(&[idle("patient", json!({}))]);
    for (call, args, error, words) in cases {
        let rule = json!({"names": [call], "args": args, "action": "SCMP_ACT_ERRNO", "errnoRet": error.raw_os_error()});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        let filter = Filter::compile(&serde_json::from_value(profile).unwrap()).unwrap();
        // A filter binds one thread, and what that starts.
        let start = || filter.install().map(|()| site.start()).unwrap();
        let _daemon = std::thread::scope(|scope| scope.spawn(start).join().unwrap());
        site.describes(NODE, &words);
        site.await_conditions("Ready=False KernelFeatureMissing");
        site.explains("patient", "KernelFeatureMissing", &words);
    }
    let _daemon = site.start();
    site.await_running("patient");
    site.kube.run("delete pod patient");
}

/// While /run/absent names a kind of link, misspells it in each request. The kernel then answers as
/// it does when it has no module for that kind.
const MISSPELL: &str = r#"
#define _GNU_SOURCE
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

ssize_t send(int socket, const void *bytes, size_t length, int flags) {
    char kind[16], copy[4096], *found;
    ssize_t letters = readlink("/run/absent", kind, sizeof kind);
    if (letters > 0 && length <= sizeof copy) {
        bytes = memcpy(copy, bytes, length);
        if ((found = memmem(copy, length, kind, letters))) *found = 'x';
    }
    return sendto(socket, bytes, length, flags, NULL, 0);
}
"#;

pub fn missing_kinds_of_link(site: &Site) {
    let (source, library) = (site.folder.join("misspell.c"), site.folder.join("misspell.so"));
    std::fs::write(&source, MISSPELL).unwrap();
    run(require("gcc", "gcc").args(["-shared", "-fPIC", "-o"]).args([&library, &source]));
    sh("ln -s veth /run/absent");
    let mut daemon = site.daemon();
    let _daemon =
        Daemon(daemon.args(["--routing", "vxlan"]).env("LD_PRELOAD", library).spawn().unwrap());
    let words = ["the kernel has no veth links", "modprobe veth"];
    site.describes(NODE, &words);
    site.apply(&[idle("linked", json!({})), on_host("unlinked", json!({}))]);
    site.explains("linked", "KernelFeatureMissing", &words);
    site.await_running("unlinked");
    site.await_conditions("Ready=False KernelFeatureMissing");

    sh("ln -sfT vxlan /run/absent");
    site.await_conditions("Ready=False VxlanModuleMissing");
    site.explains("linked", "VxlanModuleMissing", &["the kernel has no VXLAN", "modprobe vxlan"]);
    sh("rm /run/absent");
    site.await_running("linked");
    site.await_conditions(READY);
}
