//! A pod whose one container is a virtual machine.
//!
//! The keeper runs QEMU as it would any container, so logs, attach, restarts and recovery are a
//! container's. What differs is what is prepared (`disks`, `jail`), and that something must `tend`
//! the machine while it runs.

pub mod cloud_init;
mod disks;
pub mod guest;
mod image;
mod jail;
mod settings;
pub mod support;
mod tend;
mod volumes;

use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_manifest::vm::Power;
use berth_network::{Namespace, tap};
use berth_runtime::log::{Reader, Selection, Stream};
use berth_runtime::{Bundle, ContainerId, Input, Started};
use berth_vm::{Machine, Monitor, Qemu};

use self::disks::Disks;
use self::settings::Settings;
pub use self::tend::{carry_out, tend};
use crate::blocking;
use crate::host::find_program;
use crate::pod::{Hindrance, Member, Observed, PodContext, Run, is_own_doing};
use crate::source::Event;
use crate::volume::Volumes;

/// What `exec` says.
pub const NO_EXEC: &str = "this pod is a virtual machine, in which the node cannot run a command: \
    log in with ssh, or use `kubectl attach -it` for its serial console";

/// QEMU builds a machine in a tenth of a second, unless the node is starved.
const START_PATIENCE: Duration = Duration::from_secs(120);

pub fn qemu() -> Result<Qemu, Fault> {
    Qemu::find(find_program)
}

/// What must be made before QEMU starts. Unlike preparing, making it is never given up half way.
pub struct Groundwork {
    qemu: Qemu,
    disks: Disks,
    /// Why the machine is emulated, if it turns out to be.
    no_kvm: String,
    host_model: bool,
    log: PathBuf,
}

/// Fetches the boot disk and works out the machine.
pub async fn prepare(
    pod: &PodContext,
    member: &Member,
    volumes: &Volumes,
    observed: &Observed,
) -> Result<(Run, Bundle, Groundwork), Hindrance> {
    let settings = Settings::of(&pod.desired, member, pod.node().capacity.memory)?;
    for ignored in settings::ignored(&pod.desired) {
        let message = format!("berth cannot honour the annotation {ignored}");
        pod.announce(None, Event::warning("AnnotationIgnored", message));
    }
    let (qemu, kvm) = blocking(|| (qemu(), berth_vm::check_kvm())).await;
    let qemu = qemu?;
    let (disks, (image_name, image_id)) =
        Disks::plan(pod, member, &settings, volumes, observed).await?;
    let interface = tap::interface(&namespace(pod)?).await?;
    let machine = Machine {
        uuid: settings.uuid,
        cpus: settings.cpus,
        mebibytes: settings.mebibytes,
        kvm: kvm.is_ok(),
        host_model: settings.host_model,
        // Whoever tends it lets it go.
        paused: disks.root_size.is_some() || guest::power(&pod.desired) == Power::Paused,
        bus: settings.bus,
        drives: disks.drives.clone(),
        tap: tap::NAME.into(),
        mac: interface.mac,
        mtu: interface.mtu,
        sockets: jail::SOCKETS.into(),
    };
    let number = observed.container(member.name()).run.as_ref().map_or(0, |last| last.number + 1);
    let run = Run {
        number,
        image_name,
        image_id,
        resources: member.spec.resources.clone(),
        health: crate::container::health_at_launch(&member.spec),
        ..Run::new(member.image())
    };
    let log = pod.folder.log(member.name(), number);
    let bundle = Bundle {
        spec: jail::spec(pod, member, &qemu, &machine, &disks.shares)?,
        layers: vec![jail::empty_root(pod)],
        cgroup: pod.cgroup().child(run.id.as_str()),
        log: log.clone(),
        // Always, since only then does the log show a prompt that has no newline.
        input: Input::Open,
        runtime: None,
    };
    let no_kvm = kvm.err().unwrap_or_else(|| "QEMU could not use it: see the pod's log".into());
    Ok((run, bundle, Groundwork { qemu, disks, no_kvm, host_model: settings.host_model, log }))
}

fn namespace(pod: &PodContext) -> Result<Namespace, Fault> {
    Namespace::open(pod.folder.namespaces().path(berth_runtime::Namespace::Network))
}

impl Groundwork {
    /// Makes the disks and the tap, awaits `start`, and returns once QEMU has built the machine.
    pub async fn launch(
        self,
        pod: &PodContext,
        id: &ContainerId,
        start: impl Future<Output = Result<Started, Fault>>,
    ) -> Result<Started, Fault> {
        let Self { qemu, disks, no_kvm, host_model, log } = self;
        let (here, root_size) = (pod.clone(), disks.root_size);
        let files = blocking(move || {
            jail::furnish(&here).or_fault(Code::StateUnusable, || "cannot write the VM's files")?;
            disks.make()
        });
        let link = async { tap::create(&namespace(pod)?, jail::USER).await };
        let (files, link) = tokio::join!(files, link);
        files.and(link)?;

        let started = match start.await {
            // It would count as a run of the guest's, and it is the node's fault.
            Err(fault) if is_own_doing(&fault) => {
                return Err(blocking(move || qemu.explain(&fault.to_string())).await);
            }
            started => started?,
        };
        let uses_kvm = tokio::select! {
            uses_kvm = await_machine(pod, started, root_size) => uses_kvm?,
            exit = pod.node().runtime.wait(id) => {
                let code = exit.code.map_or("an unknown status".into(), |code| code.to_string());
                let said = move || take_complaints(&log).unwrap_or(format!("it ended with {code}"));
                return Err(blocking(move || qemu.explain(&said())).await);
            }
            () = tokio::time::sleep(START_PATIENCE) => {
                return Err(qemu.explain(&format!("it did not answer in {START_PATIENCE:?}")));
            }
        };
        if !uses_kvm {
            let model = if host_model { ", with QEMU's fullest CPU for host-model" } else { "" };
            let message = format!(
                "The VM runs under software emulation{model}. It has no KVM because {no_kvm}"
            );
            pod.announce(None, Event::warning("SoftwareEmulation", message));
        }
        Ok(started)
    }
}

/// Grows its root, and returns whether it runs on KVM.
async fn await_machine(
    pod: &PodContext,
    started: Started,
    root_size: Option<u64>,
) -> Result<bool, Fault> {
    let mut monitor = loop {
        // Nothing tells when QEMU begins to listen.
        tokio::time::sleep(Duration::from_millis(20)).await;
        if let Ok(monitor) = connect(pod, berth_vm::COMMAND_SOCKET, started).await {
            break monitor;
        }
    };
    if let Some(size) = root_size {
        (monitor.grow_root(size).await).or_fault(Code::VmDiskUnusable, || {
            format!("cannot grow the root disk to {size} bytes")
        })?;
    }
    monitor.uses_kvm().await.or_fault(Code::QemuUnusable, || "QEMU ended as it started")
}

async fn connect(pod: &PodContext, socket: &str, started: Started) -> std::io::Result<Monitor> {
    Monitor::connect(&jail::sockets(pod), socket, started.process.pid).await
}

/// What a QEMU that never ran a guest said. Its log goes, since the next try has the same one.
fn take_complaints(log: &Path) -> Option<String> {
    let mut reader = Reader::open(log, Selection { tail: Some(5), since: None }).ok()?;
    let mut said = Vec::new();
    let mut keep = |entry: berth_runtime::log::Entry<'_>| {
        said.extend(entry.text.iter().filter(|_| entry.stream == Stream::Stderr));
    };
    while reader.read(&mut keep).ok()? {}
    _ = berth_runtime::log::remove(log);
    let said = String::from_utf8_lossy(&said).trim().replace('\n', "; ");
    (!said.is_empty()).then_some(said)
}
