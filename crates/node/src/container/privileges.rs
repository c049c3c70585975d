//! What a container may do: its capabilities, its devices, and what it may see of the kernel.
//! The defaults are containerd's, so that an image that runs there runs here.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::Container;
use oci_spec::runtime::Capability;
use rustix::thread::CapabilitySet;
use serde_json::{Value, json};

pub const DEFAULT_CAPABILITIES: &str = "CHOWN DAC_OVERRIDE FSETID FOWNER MKNOD NET_RAW SETGID \
    SETUID SETFCAP SETPCAP NET_BIND_SERVICE SYS_CHROOT KILL AUDIT_WRITE";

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

/// The container's capabilities, and the names in its lists that stand for none. The stock node
/// ignores those, so manifests have them.
pub fn capabilities(container: &Container, own_users: bool) -> (Vec<Capability>, Vec<String>) {
    let security = container.security_context.as_ref();
    let asked = security.and_then(|security| security.capabilities.clone()).unwrap_or_default();
    let names = |list: Option<Vec<String>>| list.into_iter().flatten().map(|it| it.to_uppercase());
    // `CAP_NET_RAW` is no name to the stock node. It must add nothing, or it would pass a policy
    // that forbids `NET_RAW`. But one who drops it means it.
    let add: Vec<String> = names(asked.add).collect();
    let drop: Vec<String> =
        names(asked.drop).map(|name| name.trim_start_matches("CAP_").into()).collect();
    let has = |list: &[String], name: &str| list.iter().any(|each| each == name);
    let is_kept = |name: &str| {
        let by_default = has(&add, "ALL") || DEFAULT_CAPABILITIES.split(' ').any(|it| it == name);
        is_privileged(container)
            || !has(&drop, name) && (has(&add, name) || by_default && !has(&drop, "ALL"))
    };

    // Those that we lack ourselves cannot be passed on. A user namespace starts with them all.
    let held = match own_users {
        true => CapabilitySet::all(),
        false => {
            rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.permitted)
        }
    };
    let kept = held.iter_names().filter(|(name, _)| is_kept(name));
    let kept =
        kept.filter_map(|(name, _)| serde_json::from_value(json!(format!("CAP_{name}"))).ok());
    let is_unknown = |name: &&String| *name != "ALL" && CapabilitySet::from_name(name).is_none();
    (kept.collect(), add.iter().chain(&drop).filter(is_unknown).cloned().collect())
}

/// The paths that are hidden, and those that are read-only.
pub fn restricted_paths(
    container: &Container,
    own_users: bool,
) -> Result<(&'static [&'static str], &'static [&'static str]), Fault> {
    let proc_mount =
        container.security_context.as_ref().and_then(|security| security.proc_mount.as_deref());
    match proc_mount == Some("Unmasked") {
        // The host's root could write to /proc/sys.
        true if !own_users => Err(Fault::new(
            Code::UnsupportedPodField,
            "securityContext.procMount: Unmasked needs hostUsers: false",
        )
        .fix("set spec.hostUsers to false, or remove procMount")),
        unmasked if unmasked || is_privileged(container) => Ok((&[], &[])),
        _ => Ok((&MASKED, &READ_ONLY)),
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
