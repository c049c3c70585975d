//! One container's steps: preparing it, launching it, checking on it, stopping it, clearing up.

mod action;
mod apparmor;
mod autopsy;
pub mod downward;
pub mod environment;
mod health;
pub mod image;
mod image_files;
mod mounts;
mod privileges;
mod seccomp;
mod signal;
mod spec;
mod tls;
mod user;
mod vigil;

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::log::{Reader, Selection};
use berth_runtime::{Bundle, Exit, Input, Started};

pub use self::apparmor::ANNOTATION as APPARMOR_ANNOTATION;
pub use self::autopsy::Autopsy;
pub use self::health::{at_launch as health_at_launch, check_health};
pub use self::image::Images;
pub use self::privileges::DEFAULT_CAPABILITIES;
pub use self::spec::namespaces;
pub use self::vigil::{Setback, await_repair};

use crate::blocking;
use crate::pod::{Ended, Hindrance, Isolation, Observed, PodContext, Run, support};
use crate::source::Event;
use crate::vm;
use crate::volume::Volumes;

/// The kubelet's limits on a termination message: from its file, and from the log's tail.
const MESSAGE_BYTES: u64 = 4096;
const LOG_MESSAGE_BYTES: usize = 2048;
const LOG_MESSAGE_LINES: usize = 80;

const CREATE_ERROR: &str = "CreateContainerError";
pub const CONFIG_ERROR: &str = "CreateContainerConfigError";

/// A container that can be launched with no more waiting on anything outside the node.
pub struct Prepared {
    pub run: Run,
    bundle: Bundle,
    sub_paths: Vec<mounts::SubPath>,
    /// The container whose PID namespace it joins.
    target: Option<Started>,
    machine: Option<Box<vm::Groundwork>>,
}

/// Fetches the image and works out the spec. It makes nothing that a sandbox's removal does not
/// also remove, so it may be given up at any point.
pub async fn prepare(
    pod: &PodContext,
    name: &str,
    volumes: &Volumes,
    observed: &Observed,
) -> Result<Prepared, Hindrance> {
    let gone = || Fault::new(Code::LaunchFailed, "the pod no longer has this container");
    let member = pod.desired.member(name).ok_or_else(gone)?;
    pod.check_rules(Some(member))?;
    let unoffered = crate::admission::unoffered(&member.spec, pod.tenant.offer.borrow().as_ref());
    let unsupported = match pod.desired.is_vm() {
        true => vm::support::in_member(member),
        false => support::in_container(&member.spec),
    };
    if let Some(mut unsupported) = unsupported.or(unoffered) {
        unsupported.field = format!("{}{{{name}}}.{}", member.list(), unsupported.field);
        return Err(unsupported.fault().into());
    }
    pod.node().ailments.check_start()?;
    spec::check_memory_limit(member)?;
    if pod.desired.is_vm() {
        let (run, bundle, groundwork) =
            Box::pin(vm::prepare(pod, member, volumes, observed)).await?;
        let machine = Some(Box::new(groundwork));
        return Ok(Prepared { run, bundle, sub_paths: Vec::new(), target: None, machine });
    }
    let (reference, image) = image::obtain(pod, member, observed).await?;
    let volumes = &volumes.with_images(pod, member).await?;

    let config_error = Hindrance::called(CONFIG_ERROR);
    let Isolation { ids, runtime } = Isolation::of(pod)?;
    let (user, confinement) = {
        let (pod, member, image) = (pod.clone(), member.clone(), image.clone());
        let resolve = move || {
            (
                user::resolve(&pod.desired, &member.spec, &image),
                spec::Confinement::of(&pod, &member),
            )
        };
        let (user, confinement) = blocking(resolve).await;
        (user.map_err(&config_error)?, confinement.map_err(Hindrance::called(CREATE_ERROR))?)
    };
    let environment = environment::resolve(pod, member).await.map_err(&config_error)?;
    let (mounts, sub_paths) =
        mounts::resolve(pod, member, volumes, &environment).map_err(&config_error)?;
    let target = member.target.as_ref().map(|target| {
        let started = observed.container(target).running().and_then(|run| run.started);
        started.ok_or_else(|| {
            Fault::new(Code::LaunchFailed, format!("its target, {target}, is not running"))
        })
    });
    let target = target.transpose()?;
    let parts = spec::Parts {
        image: &image,
        user: &user,
        environment: &environment,
        mounts,
        confinement,
        ids,
        target,
    };
    let spec = spec::build(pod, member, parts).map_err(Hindrance::called(CREATE_ERROR))?;

    let run = Run {
        number: observed.container(name).run.as_ref().map_or(0, |last| last.number + 1),
        image_name: reference.to_string(),
        image_id: image::id(&image),
        user: Some(user.status()),
        resources: member.spec.resources.clone(),
        stop_signal: signal::number(image.config.stop_signal().as_deref()),
        health: health::at_launch(&member.spec),
        ..Run::new(member.image())
    };
    let input = match (member.spec.stdin, member.spec.stdin_once) {
        (Some(true), Some(true)) => Input::Once,
        (Some(true), _) => Input::Open,
        _ => Input::Closed,
    };
    let (cgroup, log) = (pod.cgroup().child(run.id.as_str()), pod.folder.log(name, run.number));
    Ok(Prepared {
        run,
        bundle: Bundle { spec, layers: image.layers, cgroup, log, input, runtime },
        sub_paths,
        target,
        machine: None,
    })
}

/// Returns once the container's own program runs. A failure leaves nothing in the runtime.
pub async fn launch(pod: &PodContext, name: &str, prepared: Prepared) -> Result<Started, Fault> {
    let Prepared { run: Run { id, .. }, bundle, sub_paths, target, machine } = prepared;
    // The spec names it by pid, which a process of the host's may have taken during a long pull.
    if target.is_some_and(|target| target.process.open().is_none()) {
        return Err(Fault::new(Code::LaunchFailed, "its target container has exited"));
    }
    let (node, message) = (pod.tenant.node.clone(), pod.folder.termination_message(name));
    let create = {
        let (pod, id) = (pod.clone(), id.clone());
        blocking(move || {
            create_message_file(&message)
                .or_fault(Code::StateUnusable, || "cannot write the container's files")?;
            sub_paths.iter().try_for_each(mounts::SubPath::pin)?;
            share_processes(&pod)?;
            pod.node().runtime.create(&id, bundle)
        })
    };
    let start = async {
        create.await?;
        match node.runtime.start(&id).await {
            // The keeper may have died after the start, and before it could say so.
            Err(fault) if fault.code == Code::KeeperUnreachable => {
                node.runtime.find_now(&id).ok_or(fault)
            }
            started => started,
        }
    };
    let started = match machine {
        Some(machine) => Box::pin(machine.launch(pod, &id, start)).await,
        None => start.await,
    };
    if started.is_err() {
        _ = blocking(move || node.runtime.remove(&id)).await;
    }
    started
}

/// Starts the init of a pod that shares its PID namespace, unless it is running.
fn share_processes(pod: &PodContext) -> Result<(), Fault> {
    if pod.desired.spec().share_process_namespace != Some(true) {
        return Ok(());
    }
    (pod.folder.namespaces().share_processes(&pod.cgroup().child("init"), Isolation::of(pod)?.ids))
        .or_fault(Code::SandboxSetupFailed, || "cannot create the pod's PID namespace")
}

/// A new file for each run, which any user in the container may write.
fn create_message_file(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    _ = fs::remove_file(path);
    File::create_new(path)?.set_permissions(fs::Permissions::from_mode(0o666))
}

/// Waits for a run to end, and says how it did. It keeps nothing of `pod` alive meanwhile.
pub fn await_exit(pod: &PodContext, name: &str, run: &Run) -> impl Future<Output = Ended> + use<> {
    let (node, id) = (pod.tenant.node.clone(), run.id.clone());
    let (file, log) = (pod.folder.termination_message(name), pod.folder.log(name, run.number));
    let policy = pod
        .desired
        .member(name)
        .and_then(|member| member.spec.termination_message_policy.as_deref());
    let use_log = policy == Some("FallbackToLogsOnError");
    async move {
        let Exit { code, out_of_memory, at } = node.runtime.wait(&id).await;
        let Some(code) = code else { return Ended::unknown(at) };
        let reason = match code {
            0 => "Completed",
            _ if out_of_memory => "OOMKilled",
            _ => "Error",
        };
        let read = move || {
            read_message(&file).or_else(|| (use_log && code != 0).then(|| read_log_tail(&log))?)
        };
        Ended { code, reason: reason.into(), message: blocking(read).await, at }
    }
}

fn text(bytes: &[u8]) -> Option<String> {
    (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes).into_owned())
}

/// The end of the file, as the kubelet takes it.
fn read_message(path: &Path) -> Option<String> {
    let mut file = File::open(path).ok()?;
    let start = file.metadata().ok()?.len().saturating_sub(MESSAGE_BYTES);
    io::Seek::seek(&mut file, io::SeekFrom::Start(start)).ok()?;
    let mut bytes = Vec::new();
    file.take(MESSAGE_BYTES).read_to_end(&mut bytes).ok()?;
    text(&bytes)
}

pub fn read_log_tail(log: &Path) -> Option<String> {
    let mut reader =
        Reader::open(log, Selection { tail: Some(LOG_MESSAGE_LINES), since: None }).ok()?;
    let mut tail = Vec::new();
    while reader.read(|entry| tail.extend(entry.text)).ok()? {
        tail.drain(..tail.len().saturating_sub(LOG_MESSAGE_BYTES));
    }
    text(&tail)
}

/// Tells that the container is being stopped, and runs its preStop hook.
pub async fn before_stop(pod: PodContext, name: String, run: Run) {
    let member = pod.desired.member(&name);
    let has_changed = member.is_some_and(|member| crate::pod::is_outdated(member, &run));
    let message = match run.superseded && has_changed {
        true => format!("Container {name} definition changed, will be restarted"),
        false => format!("Stopping container {name}"),
    };
    // A check that has failed has said so itself.
    if !matches!(run.health, crate::pod::Health::Failed(_)) {
        pod.announce(Some(&name), Event::normal("Killing", message));
    }
    if let Some((member, hook)) =
        member.and_then(|member| Some((member, member.spec.lifecycle.as_ref()?.pre_stop.as_ref()?)))
    {
        let site = action::Site { pod: &pod, container: &member.spec, id: &run.id };
        if let Err(why) = site.run_hook(hook).await {
            pod.announce(
                Some(&name),
                Event::warning("FailedPreStopHook", format!("PreStopHook failed: {why}")),
            );
        }
    }
}

/// Removes an ended run from the runtime, and the log of the run before the one before it.
pub async fn collect(pod: PodContext, name: String, run: Run) {
    blocking(move || {
        let old_log = run.number.checked_sub(2).map(|number| pod.folder.log(&name, number));
        let removed = pod
            .node()
            .runtime
            .remove(&run.id)
            .and(old_log.as_deref().map_or(Ok(()), berth_runtime::log::remove));
        // The pod's own cgroup takes this one with it, and the next daemon sweeps the files.
        if let Err(error) = removed {
            tracing::warn!("{}: cannot clear up after {name}: {error}", pod.key);
        }
    })
    .await;
}
