//! What confines QEMU: it is a container with no privilege, whose root holds only the host's
//! programs, read-only, and the machine's own disks.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::Cgroup;
use berth_vm::{Machine, Qemu};
use oci_spec::runtime::Spec;
use serde_json::{Value, json};

use crate::pod::{Member, PodContext};
use crate::resources::{self, Allowance};

/// QEMU's user and group. No distribution gives this id out, and persistent disks belong to it.
pub const USER: u32 = 65530;

/// Where QEMU puts its monitors.
pub const SOCKETS: &str = "/vm/sockets";

/// null, zero, random and urandom.
const USUAL_DEVICES: [u32; 4] = [3, 5, 8, 9];

/// Something of the node's that QEMU may use.
#[derive(Clone, Debug)]
pub struct Share {
    pub source: PathBuf,
    /// Where QEMU finds it.
    pub target: PathBuf,
    pub writable: bool,
    pub is_device: bool,
}

pub fn sockets(pod: &PodContext) -> PathBuf {
    pod.folder.machine_memory().join("sockets")
}

pub fn empty_root(pod: &PodContext) -> PathBuf {
    pod.folder.machine_disks().join("empty")
}

/// Makes the folders that the spec names.
pub fn furnish(pod: &PodContext) -> io::Result<()> {
    fs::create_dir_all(empty_root(pod))?;
    berth_state::remove_tree(&sockets(pod))?;
    fs::create_dir_all(sockets(pod))?;
    fs::set_permissions(sockets(pod), Permissions::from_mode(0o700))?;
    chown(sockets(pod), Some(USER), Some(USER))
}

pub fn spec(
    pod: &PodContext,
    member: &Member,
    qemu: &Qemu,
    machine: &Machine,
    shares: &[Share],
) -> Result<Spec, Fault> {
    let bind = |source: &Path, target: &Path, options: &[&str]| {
        let options = [&["rbind", "rprivate", "nosuid", "nodev"], options].concat();
        let (source, target) = (source.to_string_lossy(), target.to_string_lossy());
        json!({"type": "bind", "source": source, "destination": target, "options": options})
    };
    let mut mounts = vec![
        json!({"type": "proc", "destination": "/proc", "options": ["nosuid", "noexec", "nodev", "ro", "subset=pid"]}),
        json!({"type": "tmpfs", "destination": "/dev", "options": ["nosuid", "noexec", "mode=755"]}),
        bind(&sockets(pod), Path::new(SOCKETS), &["noexec"]),
    ];
    mounts.extend(qemu.installation().iter().map(|path| bind(path, path, &["rro"])));

    let character = |path: &str, major: u32, minor: u32| json!({"path": path, "type": "c", "major": major, "minor": minor, "access": "rwm"});
    let mut devices = vec![character("/dev/net/tun", 10, 200)];
    devices.extend(machine.kvm.then(|| character(berth_vm::KVM, 10, 232)));
    for Share { source, target, writable, is_device } in shares {
        if *is_device {
            let number = fs::metadata(source)
                .or_fault(Code::VolumeSetupFailed, || format!("cannot find {}", source.display()))?
                .rdev();
            let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
            let access = if *writable { "rwm" } else { "rm" };
            devices.push(json!({"path": target, "type": "b", "major": major, "minor": minor, "access": access}));
        } else {
            mounts.push(bind(source, target, &["noexec", if *writable { "rw" } else { "rro" }]));
        }
    }

    let program = qemu.program().to_string_lossy().into_owned();
    let memory_request = resources::request(member.spec.resources.as_ref(), "memory").unwrap_or(0);
    let groups = pod.desired.security();
    let groups = groups.fs_group.iter().chain(groups.supplemental_groups.iter().flatten());
    let spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": true},
        "mounts": mounts,
        "process": {
            "user": {"uid": USER, "gid": USER, "additionalGids": Vec::from_iter(groups)},
            "args": Vec::from_iter([program].into_iter().chain(machine.arguments())),
            "cwd": "/",
            "noNewPrivileges": true,
            "oomScoreAdj": pod.qos.oom_score(memory_request, pod.node().capacity.memory),
        },
        "linux": {
            "namespaces": crate::container::namespaces(pod, None),
            "resources": limits(pod, member, &devices),
            "devices": Vec::from_iter(devices.iter().map(|device| with(device, json!({"uid": USER, "gid": USER})))),
            "seccomp": berth_runtime::seccomp::default_profile(&[]),
        },
    });
    serde_json::from_value(spec).or_fault(Code::QemuUnusable, || "cannot write QEMU's spec")
}

/// The pod's cgroup bounds the memory, since only that has room for QEMU beside the guest.
fn limits(pod: &PodContext, member: &Member, devices: &[Value]) -> Value {
    let allowance = Allowance::of_container(member.spec.resources.as_ref());
    let mut limits = json!(Allowance { memory_limit: None, ..allowance }.to_oci());
    let usual =
        USUAL_DEVICES.map(|minor| json!({"type": "c", "major": 1, "minor": minor, "access": "rw"}));
    // The launcher makes the nodes from inside the cgroup.
    let making = [json!({"type": "c", "access": "m"})];
    let allowed = making.iter().chain(&usual).chain(devices);
    let allowed = allowed.map(|device| with(device, json!({"allow": true})));
    limits["devices"] =
        [json!({"allow": false, "access": "rwm"})].into_iter().chain(allowed).collect();
    if let Cgroup::V2(_) = pod.node().cgroup {
        limits["unified"] = json!({"memory.oom.group": "1"});
    }
    limits
}

/// The fields of both objects.
fn with(object: &Value, more: Value) -> Value {
    let fields = [object, &more].into_iter().filter_map(Value::as_object).flatten();
    fields.map(|(key, value)| (key.clone(), value.clone())).collect()
}
