//! What a container may do: its capabilities, its devices, and what it may see of the kernel.
//! The defaults are containerd's, so that an image that runs there runs here.

use std::collections::BTreeSet;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::Container;
use oci_spec::runtime::Capability;
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

const DEFAULT_CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID SETUID \
    SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";

const MASKED: [&str; 12] = [
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];

const READ_ONLY: [&str; 5] =
    ["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// null, zero, full, random, urandom, tty, ptmx and the terminals.
const USABLE_DEVICES: [(u32, Option<u32>); 8] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
];

pub fn is_privileged(container: &Container) -> bool {
    container.security_context.as_ref().is_some_and(|security| security.privileged == Some(true))
}

pub fn capabilities(container: &Container) -> Result<Vec<Capability>, Fault> {
    let asked = container
        .security_context
        .as_ref()
        .and_then(|security| security.capabilities.clone())
        .unwrap_or_default();
    let names = |list: Option<Vec<String>>| -> Vec<String> {
        list.into_iter()
            .flatten()
            .map(|name| name.to_uppercase().trim_start_matches("CAP_").into())
            .collect()
    };
    let (add, drop) = (names(asked.add), names(asked.drop));
    let has_all = |list: &[String]| list.iter().any(|name| name == "ALL");
    // Those that we lack ourselves cannot be passed on.
    let held =
        rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted);
    let everything = || held.iter_names().map(|(name, _)| name).collect();

    let mut kept: BTreeSet<&str> = match () {
        () if is_privileged(container) => everything(),
        () if has_all(&drop) => BTreeSet::new(),
        () if has_all(&add) => everything(),
        () => DEFAULT_CAPABILITIES.split(' ').collect(),
    };
    if !is_privileged(container) {
        kept.extend(add.iter().map(String::as_str).filter(|&name| name != "ALL"));
        kept.retain(|&name| !drop.iter().any(|dropped| dropped == name));
    }
    let parse = |name: &str| {
        serde_json::from_value(json!(format!("CAP_{name}"))).map_err(|_| {
            Fault::new(
                Code::UnsupportedPodField,
                format!("securityContext.capabilities names {name}, which Linux does not have"),
            )
            .fix("correct the name; capabilities(7) lists them")
        })
    };
    kept.into_iter().map(parse).collect()
}

/// The paths that are hidden, and those that are read-only.
pub fn restricted_paths(
    container: &Container,
) -> (&'static [&'static str], &'static [&'static str]) {
    let proc_mount =
        container.security_context.as_ref().and_then(|security| security.proc_mount.as_deref());
    match is_privileged(container) || proc_mount == Some("Unmasked") {
        true => (&[], &[]),
        false => (&MASKED, &READ_ONLY),
    }
}

pub fn device_rules(container: &Container) -> Vec<Value> {
    if is_privileged(container) {
        return vec![json!({"allow": true, "access": "rwm"})];
    }
    let mut rules = vec![json!({"allow": false, "access": "rwm"})];
    // Making a node is harmless while it cannot be opened, and package managers do it.
    rules.extend(["c", "b"].map(|kind| json!({"allow": true, "type": kind, "access": "m"})));
    rules.extend(USABLE_DEVICES.map(|(major, minor)| json!({"allow": true, "type": "c", "major": major, "minor": minor, "access": "rwm"})));
    rules
}

/// The host's devices, for a privileged container.
pub fn devices(container: &Container) -> Vec<Value> {
    let mut devices = Vec::new();
    if is_privileged(container) {
        collect_devices(Path::new("/dev"), &mut devices);
    }
    devices
}

fn collect_devices(folder: &Path, devices: &mut Vec<Value>) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let own = ["pts", "shm", "fd", "mqueue", "console", "ptmx"]
            .iter()
            .any(|name| entry.file_name() == *name);
        let Some(found) = entry.metadata().ok().filter(|_| !own) else { continue };
        let kind = found.file_type();
        if kind.is_dir() {
            collect_devices(&entry.path(), devices);
        } else if kind.is_char_device() || kind.is_block_device() {
            devices.push(json!({
                "path": entry.path().to_string_lossy(),
                "type": if kind.is_block_device() { "b" } else { "c" },
                "major": rustix::fs::major(found.rdev()),
                "minor": rustix::fs::minor(found.rdev()),
                "fileMode": found.mode() & 0o777,
                "uid": found.uid(),
                "gid": found.gid(),
            }));
        }
    }
}
