//! Looks after a running machine: answers its DHCP, keeps it paused or running as its pod asks,
//! presses its power button, and ends it if the guest has crashed.
//!
//! It acts only on how things stand, so a new daemon carries on where the last one stopped.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::error::Error;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::vm::{Action, Power};
use berth_network::tap;
use berth_runtime::Started;
use berth_vm::{Lease, State};
use rustix::process::Signal;
use tokio::time::{Instant, sleep, sleep_until};

use super::guest::{self, Activity, Sighting};
use super::{connect, namespace};
use crate::blocking;
use crate::network::dns::ResolvConf;
use crate::pod::{Observed, PodContext, Run};
use crate::source::Event;

/// A guest that is still booting misses its power button, and a full disk sends no word of room.
const AGAIN: Duration = Duration::from_secs(2);

/// The least time between two looks, since a guest can make news as fast as it likes.
const PACE: Duration = Duration::from_millis(20);

/// So many resets in so short a time are a guest that cannot boot. A reboot can count as two.
const RESET_LOOP: (usize, Duration) = (12, Duration::from_secs(30));

type Failure = Box<dyn Error + Send + Sync>;

/// Never returns. It is dropped when the run ends.
pub async fn tend(pod: PodContext, name: String, run: Run, tell: impl Fn(Sighting) + Sync) {
    let Some(started) = run.started else { return };
    tokio::join!(
        persist(&pod, || serve_dhcp(&pod)),
        persist(&pod, || watch(&pod, &name, started, &tell)),
    );
}

async fn persist<F: Future<Output = Result<Infallible, Failure>>>(
    pod: &PodContext,
    work: impl Fn() -> F,
) {
    loop {
        let Err(error) = work().await;
        // Usually QEMU has exited, and then nothing is said.
        sleep(AGAIN).await;
        tracing::warn!("{}: cannot look after the VM: {error}", pod.key);
    }
}

async fn serve_dhcp(pod: &PodContext) -> Result<Infallible, Failure> {
    let (namespace, file) = (namespace(pod)?, pod.folder.etc("resolv.conf"));
    let tap::Interface { mac, mtu, address, routes } = tap::interface(&namespace).await?;
    let open = move || (tap::dhcp_socket(&namespace), std::fs::read_to_string(file));
    let (socket, resolver) = blocking(open).await;
    let ResolvConf { servers, search, .. } = ResolvConf::parse(&resolver?);
    let name_servers = servers.iter().filter_map(|server| server.parse().ok()).collect();
    let (server, hostname) = (tap::SERVER, pod.hostname());
    let lease = Lease { server, mac, address, routes, mtu, hostname, name_servers, search };
    Ok(lease.serve(socket?).await?)
}

async fn watch(
    pod: &PodContext,
    name: &str,
    started: Started,
    tell: &(impl Fn(Sighting) + Sync),
) -> Result<Infallible, Failure> {
    let mut entry = pod.node().pods.get(&pod.key).ok_or("the pod is gone")?;
    let mut desired = entry.desired.subscribe();
    let is_signalled =
        |pod: &Observed| pod.container(name).running().is_some_and(Run::is_signalled);
    let mut monitor = connect(pod, berth_vm::WATCH_SOCKET, started).await?;
    let kvm = monitor.uses_kvm().await?;
    let (mut resets, mut told, mut due) = (VecDeque::new(), None, Instant::now());
    loop {
        let stopping = is_signalled(&entry.observed.borrow());
        let power = guest::power(&desired.borrow_and_update());
        // A paused guest cannot shut down, but it stays paused until it is asked to.
        let may_run = stopping || power == Power::Running;
        let (state, now) = (monitor.state().await?, Instant::now());
        resets.extend((0..monitor.take_resets()).map(|_| now));
        resets.retain(|&at| now - at < RESET_LOOP.1);
        if let Some(fault) = crash(state, resets.len()) {
            return end(pod, name, started, fault).await;
        }
        let activity = match state {
            State::Running if !stopping && power == Power::Paused => {
                monitor.pause().await.map(|()| None)?
            }
            State::Paused if may_run => monitor.resume().await.map(|()| None)?,
            State::Running => Some(Activity::Running),
            State::Paused => Some(Activity::Paused),
            State::IoError => Some(Activity::DiskFull),
            _ => None,
        };
        if let Some(activity) = activity {
            let seen = Sighting { activity, kvm, snapshots: monitor.snapshots().await? };
            if told.replace(seen.clone()).as_ref() != Some(&seen) {
                tell(seen);
            }
        }
        let is_stalled = state == State::IoError && may_run;
        let is_insisting = is_stalled || (stopping && state == State::Running);
        if is_insisting && now >= due {
            due = now + AGAIN;
            if is_stalled { monitor.resume().await } else { monitor.press_power_button().await }?;
        }
        tokio::select! {
            news = monitor.news() => news?,
            changed = desired.changed() => changed?,
            gone = async { entry.observed.wait_for(is_signalled).await.map(drop) }, if !stopping => gone?,
            () = sleep_until(due), if is_insisting => {}
        }
        sleep_until(now + PACE).await;
    }
}

fn crash(state: State, resets: usize) -> Option<Fault> {
    let (summary, fix) = match state {
        State::GuestPanicked => ("the guest's kernel panicked", "read the end of its log"),
        State::InternalError => ("KVM cannot go on with the guest", "read the end of its log"),
        _ if resets >= RESET_LOOP.0 => (
            "the guest resets over and over, and never boots",
            "give it more memory, and check that its disk boots by BIOS, and not only by UEFI",
        ),
        _ => return None,
    };
    Some(Fault::new(Code::VmGuestCrashed, summary).fix(fix))
}

/// Kills QEMU, and leaves `fault` as the run's termination message.
async fn end(
    pod: &PodContext,
    name: &str,
    started: Started,
    fault: Fault,
) -> Result<Infallible, Failure> {
    pod.announce(Some(name), Event::fault(&fault));
    let file = pod.folder.termination_message(name);
    _ = blocking(move || std::fs::write(file, fault.to_string())).await;
    started.process.signal(Signal::KILL);
    std::future::pending().await
}

/// Has QEMU do all but a reboot, which is the planner's.
pub async fn carry_out(pod: PodContext, started: Started, action: Action) -> Result<(), String> {
    let ask = async {
        let mut monitor = connect(&pod, berth_vm::COMMAND_SOCKET, started).await?;
        match &action {
            Action::Snapshot(name) => monitor.snapshot(name).await,
            Action::Restore(name) => monitor.restore(name.as_deref()).await,
            Action::DeleteSnapshot(name) => monitor.delete_snapshot(name).await,
            Action::Reboot => Ok(()),
        }
    };
    ask.await.map_err(|error| error.to_string())
}
