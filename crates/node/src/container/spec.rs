//! Writes a container as an OCI runtime spec.

use std::collections::BTreeMap;
use std::path::Path;

use berth_fault::{Code, Fault, OrFault};
use berth_image::Image;
use berth_runtime::{Cgroup, Namespace, Started};
use oci_spec::runtime::{Mount, Spec};
use serde_json::{Value, json};

use super::environment::Environment;
use super::privileges;
use super::user::User;
use crate::pod::{self, Member, PodContext};
use crate::resources::{self, Allowance};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Stated, so that the daemon's own limit never leaks in: some programs size a table by it.
const OPEN_FILES: u64 = 1 << 20;

/// Less than this cannot hold the launcher's page tables and a program.
const SMALLEST_MEMORY_LIMIT: i64 = 1 << 20;

pub struct Parts<'a> {
    pub image: &'a Image,
    pub user: &'a User,
    pub environment: &'a Environment,
    pub mounts: Vec<Mount>,
    /// The container whose processes this one is to see.
    pub target: Option<Started>,
}

pub fn build(pod: &PodContext, member: &Member, parts: Parts<'_>) -> Result<Spec, Fault> {
    let Parts { image, user, environment, mounts, target } = parts;
    let container = &member.spec;
    let security = container.security_context.clone().unwrap_or_default();
    let capabilities = privileges::capabilities(container)?;
    let (masked, read_only) = privileges::restricted_paths(container);
    let working_folder = [&container.working_dir, image.config.working_dir()]
        .into_iter()
        .flatten()
        .find(|path| !path.is_empty());
    let memory_request = resources::request(container.resources.as_ref(), "memory").unwrap_or(0);

    let mut resources = json!(Allowance::of_container(container.resources.as_ref()).to_oci());
    resources["devices"] = privileges::device_rules(container).into();
    if let Cgroup::V2(_) = pod.node().cgroup {
        // As under the kubelet: when one process runs out of memory, the whole container goes.
        resources["unified"] = json!({"memory.oom.group": "1"});
    }
    let spec = json!({
        "ociVersion": "1.0.2",
        "root": {"path": "rootfs", "readonly": security.read_only_root_filesystem == Some(true)},
        "mounts": mounts,
        "process": {
            "terminal": container.tty == Some(true),
            "user": {"uid": user.uid, "gid": user.gid, "additionalGids": user.groups},
            "args": arguments(member, image, environment)?,
            "env": variables(pod, image, user, environment),
            "cwd": Path::new("/").join(working_folder.map_or("", String::as_str)),
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": OPEN_FILES, "hard": OPEN_FILES}],
            "noNewPrivileges": security.allow_privilege_escalation == Some(false),
            "oomScoreAdj": pod.qos.oom_score(memory_request, pod.node().capacity.memory),
        },
        "linux": {
            "namespaces": namespaces(pod, target),
            "resources": resources,
            "devices": privileges::devices(container),
            "sysctl": sysctls(pod),
            "maskedPaths": masked,
            "readonlyPaths": read_only,
        },
    });
    serde_json::from_value(spec)
        .or_fault(Code::LaunchFailed, || "cannot write the container's spec")
}

/// `command` replaces the image's entrypoint and its arguments; `args` replaces only the arguments.
fn arguments(
    member: &Member,
    image: &Image,
    environment: &Environment,
) -> Result<Vec<String>, Fault> {
    let own = |words: &Option<Vec<String>>| -> Option<Vec<String>> {
        let words = words.as_ref().filter(|words| !words.is_empty())?;
        Some(words.iter().map(|word| environment.expand(word)).collect())
    };
    let (command, args) = match (own(&member.spec.command), own(&member.spec.args)) {
        (Some(command), args) => (Some(command), args),
        (None, args) => (
            image.config.entrypoint().clone().filter(|words| *words != [""]),
            args.or(image.config.cmd().clone()),
        ),
    };
    let all: Vec<String> = command.into_iter().chain(args).flatten().collect();
    if all.is_empty() {
        return Err(Fault::new(Code::CommandNotFound, "no command specified")
            .evidence("the image has no entrypoint and no cmd")
            .fix("give the container a command"));
    }
    Ok(all)
}

fn variables(
    pod: &PodContext,
    image: &Image,
    user: &User,
    environment: &Environment,
) -> Vec<String> {
    let hostname = pod::hostname(&pod.desired);
    let mut all =
        BTreeMap::from([("PATH", DEFAULT_PATH), ("HOSTNAME", &hostname), ("HOME", &user.home)]);
    all.extend(image.config.env().iter().flatten().filter_map(|entry| entry.split_once('=')));
    all.extend(environment.0.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    all.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
}

fn namespaces(pod: &PodContext, target: Option<Started>) -> Vec<Value> {
    let mut all = vec![json!({"type": "mount"}), json!({"type": "cgroup"})];
    for namespace in pod::namespaces(&pod.desired) {
        let kind = match namespace {
            Namespace::Network => "network",
            Namespace::Ipc => "ipc",
            Namespace::Uts => "uts",
        };
        all.push(json!({"type": kind, "path": pod.folder.namespaces().path(namespace).to_string_lossy()}));
    }
    if pod.desired.spec().host_pid != Some(true) {
        all.push(json!({"type": "pid", "path": target.map(|target| format!("/proc/{}/ns/pid", target.process.pid))}));
    }
    all
}

/// In a network of its own, any user may listen on a low port and ping, as under containerd 2.
fn sysctls(pod: &PodContext) -> BTreeMap<&str, &str> {
    let defaults = [
        ("net.ipv4.ip_unprivileged_port_start", "0"),
        ("net.ipv4.ping_group_range", "0 2147483647"),
    ];
    defaults.into_iter().filter(|_| !pod.desired.host_network()).collect()
}

pub fn check_memory_limit(member: &Member) -> Result<(), Fault> {
    let requirements = member.spec.resources.as_ref();
    let Some(bytes) =
        resources::limit(requirements, "memory").filter(|&bytes| bytes < SMALLEST_MEMORY_LIMIT)
    else {
        return Ok(());
    };
    let written = requirements
        .and_then(|all| all.limits.as_ref()?.get("memory"))
        .map_or("", |limit| &limit.0);
    let number = written.trim_end_matches(char::is_alphabetic);
    Err(Fault::new(
        Code::MemoryLimitInMillibytes,
        format!("the memory limit {written} is {bytes} bytes, too few to run anything"),
    )
    .fix(format!("for mebibytes, write {number}Mi")))
}
