//! `berth vm`: annotates a pod with what is asked of its machine, and waits for its status to answer.

use std::time::Duration;

use anyhow::{Context as _, bail};
use berth_fault::{Code, Fault};
use berth_manifest::vm::{self, Action, Power};
use k8s_openapi::api::core::v1::{Pod, PodCondition};
use kube::api::{Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use crate::remote::Place;
use crate::{Context, local, pod_name, summary};

/// Asking again needs no right to list or watch.
const POLL: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Shut the guest down, and boot it again
    Reboot(Target),
    /// Freeze the guest, keeping its memory
    Pause(Target),
    /// Let a paused guest go on
    Resume(Target),
    /// Shut the guest down, keeping its disks and its address
    Stop(Target),
    /// Boot a stopped guest
    Start(Target),
    /// Save the guest's memory and disks
    Snapshot {
        #[command(flatten)]
        target: Target,
        /// [default: one made of the time]
        #[arg(value_parser = vm::snapshot_name)]
        name: Option<String>,
        /// Delete the snapshot instead
        #[arg(long, requires = "name")]
        delete: bool,
    },
    /// Take the guest's memory and disks back to a snapshot
    Restore {
        #[command(flatten)]
        target: Target,
        /// [default: the newest]
        #[arg(value_parser = vm::snapshot_name)]
        name: Option<String>,
    },
}

#[derive(clap::Args)]
pub struct Target {
    pod: String,
    /// How long to wait for the outcome; with 0, only ask
    #[arg(long, value_name = "SECONDS", default_value_t = 300)]
    timeout: u32,
    #[command(flatten)]
    pub place: Place,
}

enum Wish {
    Power(Power),
    Action(Action),
}

impl Command {
    pub fn target(&self) -> &Target {
        match self {
            Self::Reboot(target)
            | Self::Pause(target)
            | Self::Resume(target)
            | Self::Stop(target)
            | Self::Start(target)
            | Self::Snapshot { target, .. }
            | Self::Restore { target, .. } => target,
        }
    }

    /// What is asked, and the words for its being done.
    fn wish(&self) -> (Wish, String) {
        let power = |power, done: &str| (Wish::Power(power), done.into());
        match self {
            Self::Pause(_) => power(Power::Paused, "paused"),
            Self::Resume(_) => power(Power::Running, "resumed"),
            Self::Stop(_) => power(Power::Stopped, "stopped"),
            Self::Start(_) => power(Power::Running, "started"),
            Self::Reboot(_) => (Wish::Action(Action::Reboot), "rebooted".into()),
            Self::Snapshot { name: Some(name), delete: true, .. } => (
                Wish::Action(Action::DeleteSnapshot(name.clone())),
                format!("no longer has {name}"),
            ),
            Self::Snapshot { name, .. } => {
                let now = || jiff::Timestamp::now().strftime("at-%Y%m%d-%H%M%S").to_string();
                let name = name.clone().unwrap_or_else(now);
                (Wish::Action(Action::Snapshot(name.clone())), format!("saved as {name}"))
            }
            Self::Restore { name, .. } => {
                let done =
                    format!("restored to {}", name.as_deref().unwrap_or("its newest snapshot"));
                (Wish::Action(Action::Restore(name.clone())), done)
            }
        }
    }
}

pub async fn run(command: Command, context: &Context) -> anyhow::Result<()> {
    let (target, (wish, done)) = (command.target(), command.wish());
    let pods = target.place.client(context).await?.map(Api::default_namespaced);
    let subject = Subject { target, pods, context };
    let pod = subject.get().await?;
    let name = pod.name_any();
    check(&command, &wish, &pod)?;
    let (key, value) = match &wish {
        Wish::Power(power) => (vm::POWER, power.name().to_owned()),
        Wish::Action(action) => {
            (vm::ACTION, format!("{action} #{:08x}", u32::from_ne_bytes(berth_state::random())))
        }
    };
    subject.annotate(&pod, key, &value).await?;
    if target.timeout == 0 {
        println!("pod/{name} annotated");
        return Ok(());
    }

    let wait = async {
        loop {
            let now = subject.get().await?;
            if now.uid() != pod.uid() || is_over(&now) {
                bail!("the pod {name} has ended");
            }
            if is_granted(&wish, &value, &now)? {
                return Ok(());
            }
            if vm::annotation(&now.metadata, key) != Some(&value) {
                bail!("someone else has since changed {key} of {name}");
            }
            tokio::time::sleep(POLL).await;
        }
    };
    let waited = tokio::time::timeout(Duration::from_secs(target.timeout.into()), wait).await;
    waited.ok().with_context(|| {
        format!("{name} has not answered in {} s; the request stands", target.timeout)
    })??;
    println!("pod/{name} {done}");
    Ok(())
}

/// The pod, in a cluster or under `berth run`.
struct Subject<'a> {
    target: &'a Target,
    pods: Option<Api<Pod>>,
    context: &'a Context,
}

impl Subject<'_> {
    async fn get(&self) -> anyhow::Result<Pod> {
        let Target { pod, place, .. } = self.target;
        match &self.pods {
            Some(pods) => pod_name::find_in(&pods.clone().into_client(), pod).await,
            None => pod_name::find_here(self.context, place.local_namespace(), pod).await,
        }
    }

    async fn annotate(&self, pod: &Pod, key: &str, value: &str) -> anyhow::Result<()> {
        let Some(pods) = &self.pods else {
            let daemon = local::Daemon::start(self.context).await?;
            return Ok(daemon.client.annotate(pod, key, value).await?);
        };
        let patch = json!({"metadata": {"uid": pod.uid(), "annotations": {key: value}}});
        pods.patch(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(())
    }
}

fn is_over(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some() || summary::is_finished(pod)
}

fn condition<'a>(pod: &'a Pod, name: &str) -> Option<&'a PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == name)
}

/// What came of the action written as `request`, once something has.
fn outcome<'a>(pod: &'a Pod, request: &str) -> Option<Result<(), &'a str>> {
    let answer = condition(pod, vm::ACTION_CONDITION).filter(|it| it.status != "Unknown")?;
    let words = answer.message.as_ref()?.strip_prefix(request)?.strip_prefix(": ")?;
    Some(if answer.status == "True" { Ok(()) } else { Err(words) })
}

/// Refuses what makes no sense as things stand.
fn check(command: &Command, wish: &Wish, pod: &Pod) -> Result<(), Fault> {
    let name = pod.name_any();
    let refuse = |why: &str, fix: String| {
        Err(Fault::new(Code::VmActionFailed, format!("the pod {name} {why}")).fix(fix))
    };
    let is_stopped = Power::of(&pod.metadata) == Ok(Power::Stopped);
    let is_busy = condition(pod, vm::ACTION_CONDITION).is_some_and(|it| it.status == "Unknown");
    match (command, wish) {
        _ if !vm::is_vm(pod) => {
            refuse("is not a virtual machine", "name one with runtimeClassName: vm".into())
        }
        _ if is_over(pod) => refuse("has ended", "create it again".into()),
        (Command::Stop(_) | Command::Start(_), _) => Ok(()),
        _ if is_stopped => refuse("is stopped", format!("berth vm start {name}")),
        (_, Wish::Action(_)) if is_busy => {
            refuse("is still at its last action", "try again when that is done".into())
        }
        _ => Ok(()),
    }
}

fn is_granted(wish: &Wish, request: &str, pod: &Pod) -> anyhow::Result<bool> {
    let granted = match wish {
        Wish::Power(power) => condition(pod, vm::RUNNING_CONDITION)
            .is_some_and(|condition| condition.reason.as_deref() == Some(power.name())),
        Wish::Action(action) => match outcome(pod, request) {
            Some(Err(why)) => {
                let summary = format!("cannot {action}: {why}");
                return Err(Fault::new(Code::VmActionFailed, summary).into());
            }
            outcome => outcome.is_some(),
        },
    };
    let hindrance = summary::statuses(pod).find_map(summary::hindrance);
    match hindrance.filter(|&(reason, _)| reason != vm::STOPPED) {
        Some((reason, message)) if !granted && !matches!(wish, Wish::Power(Power::Stopped)) => {
            bail!("the VM cannot start: {reason}: {message}")
        }
        _ => Ok(granted),
    }
}
