//! Writes a container as an OCI runtime spec.

use std::collections::BTreeMap;
use std::path::Path;

use berth_fault::{Code, Fault, OrFault};
use berth_image::Image;
use berth_runtime::{Cgroup, IdRange, Namespace, Started};
use oci_spec::runtime::{Capability, LinuxSeccomp, Mount, Spec};
use serde_json::{Value, json};

use super::environment::Environment;
use super::user::User;
use super::{apparmor, privileges, seccomp};
use crate::pod::{self, Member, PodContext};
use crate::resources::{self, Allowance};
use crate::source::Event;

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
    pub confinement: Confinement,
    pub ids: Option<IdRange>,
    /// The container whose processes this one is to see.
    pub target: Option<Started>,
}

/// What bounds a container's processes.
pub struct Confinement {
    capabilities: Vec<Capability>,
    seccomp: Option<LinuxSeccomp>,
    apparmor: Option<String>,
}

impl Confinement {
    /// Blocks on the disk.
    pub fn of(pod: &PodContext, member: &Member) -> Result<Self, Fault> {
        let own_users = pod.desired.spec().host_users == Some(false);
        let (capabilities, unknown) = privileges::capabilities(&member.spec, own_users);
        if !unknown.is_empty() {
            let message = format!(
                "Ignoring {} in securityContext.capabilities. Use the names of capabilities(7), \
                without CAP_",
                unknown.join(", ")
            );
            pod.announce(Some(member.name()), Event::warning("UnknownCapability", message));
        }
        Ok(Self {
            seccomp: seccomp::profile(&pod.desired, &member.spec, &capabilities)?,
            apparmor: apparmor::profile(&pod.desired, &member.spec)?,
            capabilities,
        })
    }
}

pub fn build(pod: &PodContext, member: &Member, parts: Parts<'_>) -> Result<Spec, Fault> {
    let Parts { image, user, environment, mounts, confinement, ids, target } = parts;
    let Confinement { capabilities, seccomp, apparmor } = confinement;
    let container = &member.spec;
    let security = container.security_context.clone().unwrap_or_default();
    let (masked, read_only) = privileges::restricted_paths(container, ids.is_some())?;
    let id_map = ids.map(|ids| id_map(ids, user)).transpose()?;
    // We may be unable to raise our own hard limit.
    let ours = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
    let open_files = OPEN_FILES.min(ours.unwrap_or(u64::MAX));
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
            "env": variables(pod, member, image, user, environment),
            "cwd": Path::new("/").join(working_folder.map_or("", String::as_str)),
            "capabilities": {"bounding": capabilities, "effective": capabilities, "permitted": capabilities},
            "rlimits": [{"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files}],
            "noNewPrivileges": security.allow_privilege_escalation == Some(false),
            "apparmorProfile": apparmor,
            "oomScoreAdj": pod.qos.oom_score(memory_request, pod.node().capacity.memory),
        },
        "linux": {
            "namespaces": namespaces(pod, target),
            "resources": resources,
            "devices": privileges::devices(container),
            "uidMappings": id_map,
            "gidMappings": id_map,
            "seccomp": seccomp,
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
        Some(environment.expand_all(words))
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
    member: &Member,
    image: &Image,
    user: &User,
    environment: &Environment,
) -> Vec<String> {
    let hostname = pod.hostname();
    let mut all =
        BTreeMap::from([("PATH", DEFAULT_PATH), ("HOSTNAME", &hostname), ("HOME", &user.home)]);
    all.extend((member.spec.tty == Some(true)).then_some(("TERM", "xterm")));
    all.extend(image.config.env().iter().flatten().filter_map(|entry| entry.split_once('=')));
    all.extend(environment.0.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    all.into_iter().map(|(name, value)| format!("{name}={value}")).collect()
}

pub fn namespaces(pod: &PodContext, target: Option<Started>) -> Vec<Value> {
    let spec = pod.desired.spec();
    let shares_processes = spec.share_process_namespace == Some(true);
    let mut pinned = pod::namespaces(&pod.desired);
    pinned.extend((spec.host_users == Some(false)).then_some(Namespace::User));
    pinned.extend(shares_processes.then_some(Namespace::Pid));

    let mut all = vec![json!({"type": "mount"}), json!({"type": "cgroup"})];
    for namespace in pinned {
        let kind = match namespace {
            Namespace::User => "user",
            Namespace::Network => "network",
            Namespace::Ipc => "ipc",
            Namespace::Uts => "uts",
            Namespace::Pid => "pid",
        };
        all.push(json!({"type": kind, "path": pod.folder.namespaces().path(namespace).to_string_lossy()}));
    }
    if spec.host_pid != Some(true) && !shares_processes {
        all.push(json!({"type": "pid", "path": target.map(|target| format!("/proc/{}/ns/pid", target.process.pid))}));
    }
    all
}

fn id_map(ids: IdRange, user: &User) -> Result<Value, Fault> {
    let mut used = [&user.uid, &user.gid].into_iter().chain(&user.groups);
    if let Some(id) = used.find(|&&id| id >= IdRange::LENGTH) {
        let summary = format!("the container's user or group {id} does not exist in the pod");
        return Err(Fault::new(Code::UserUnusable, summary)
            .evidence("with hostUsers: false, a pod has the ids from 0 to 65535")
            .fix("choose a lower runAsUser, runAsGroup, fsGroup or supplemental group"));
    }
    Ok(json!([{"containerID": 0, "hostID": ids.first, "size": IdRange::LENGTH}]))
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
