//! `berth run`: applies manifests here and, in the foreground, sees their pods through.

mod output;
mod report;

use std::io::IsTerminal;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use berth_image::{DiskCheck, PullOptions, Reference};
use berth_manifest::{Object, ObjectKey};
use berth_node::TenantName;
use berth_node::source::files::{Outcome, is_among};
use k8s_openapi::api::core::v1::Pod;

use self::output::Output;
use self::report::{Report, Standing};
use super::apply::{self, Files};
use crate::interrupts::Interrupts;
use crate::local::{self, Daemon};
use crate::{Context, Usage, progress, reach};

/// How long an interrupted run waits for a reader of its output that has stalled.
const LAST_WORDS: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    /// Leave the pods running, and return at once
    #[arg(short, long)]
    detach: bool,
    /// The namespace of objects that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    let objects = args.files.runnable(&args.namespace)?;
    if args.detach {
        return apply::apply_here(objects, context).await.map(|()| ExitCode::SUCCESS);
    }
    let pods: Vec<Pod> = objects.iter().flat_map(Object::pods).collect();
    if pods.is_empty() {
        return Err(Usage(
            "these files have no pod to run; to keep their objects for later pods, use berth apply"
                .into(),
        )
        .into());
    }
    fetch_images(&pods, context).await?;
    local::warn_of_firewall(context).await?;

    // From here on there is something to clean up, so a signal must not end this process.
    let mut interrupts = Interrupts::catch()?;
    let daemon = Daemon::start(context).await?;
    let mut report = Report::begin(pods.len());
    let applied = daemon.client.apply(objects, true).await;
    let mut output = Output::new(daemon.client.clone(), &pods);
    drop(daemon);
    if applied.is_err() {
        local::retire_if_idle(context).await?;
    }
    let applied = applied?;
    // A Namespace that was there already is not this run's to remove.
    let created = applied.iter().filter(|(_, outcome)| *outcome == Outcome::Created);
    let keys: Vec<ObjectKey> = created.map(|(key, _)| key.clone()).collect();
    let closed = output.closed();
    let followed = async {
        reach::tell(&applied, context).await?;
        follow(&keys, &mut report, &mut output, context).await
    };
    let succeeded = tokio::select! {
        () = closed => Ok(false),
        succeeded = followed => succeeded,
        () = interrupts.next() => {
            report::say("Stopping. Interrupt again to stop without waiting.");
            Ok(false)
        }
    };
    tokio::select! {
        deleted = apply::delete_here(keys.clone(), None, context) => deleted?,
        () = interrupts.next() => apply::delete_here(keys, Some(0), context).await?,
    };
    // What the containers said as they stopped.
    _ = tokio::time::timeout(LAST_WORDS, output.finish()).await;
    Ok(if succeeded? { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Follows the pods to their end, across any restart of the daemon. True if all succeeded.
async fn follow(
    keys: &[ObjectKey],
    report: &mut Report,
    output: &mut Output,
    context: &Context,
) -> anyhow::Result<bool> {
    loop {
        let Some(client) = local::existing(context).await? else { return Ok(false) };
        let mut stream = client.watch().await?;
        while let Ok(pods) = stream.next().await {
            let pods: Vec<&Pod> = pods.filter(|pod| is_among(pod, keys)).collect();
            let standing = report.update(&pods);
            output.update(&pods);
            if standing != Standing::Going {
                if standing != Standing::Stuck {
                    output.finish().await;
                }
                report.conclude(&pods);
                return Ok(standing == Standing::Succeeded);
            }
        }
    }
}

/// Does ahead of the node what would otherwise count as the pods' start: building the built-in
/// image and, where there is a terminal for progress bars, pulling.
async fn fetch_images(pods: &[Pod], context: &Context) -> anyhow::Result<()> {
    let (store, tenant) = (context.images()?, TenantName::system());
    let mut seen = std::collections::HashSet::new();
    for (pod, spec) in pods.iter().flat_map(|pod| Some(pod).zip(pod.spec.as_ref())) {
        let disks = berth_manifest::vm::is_vm(pod).then_some(berth_vm::disk::check as DiskCheck);
        for container in spec.init_containers.iter().flatten().chain(&spec.containers) {
            let reference =
                container.image.as_deref().and_then(|image| image.parse::<Reference>().ok());
            let Some(reference) = reference.filter(|reference| seen.insert(reference.clone()))
            else {
                continue;
            };
            let may_pull = container.image_pull_policy.as_deref() != Some("Never")
                && spec.image_pull_secrets.is_none();
            if reference.is_builtin() {
                store.builtin(Path::new("/proc/self/exe"))?;
            } else if may_pull
                && std::io::stderr().is_terminal()
                && store.find(tenant.as_str(), &reference)?.is_none()
            {
                eprintln!("Pulling {reference}");
                let progress = Some(progress::pull_bars());
                let options = PullOptions { disks, progress, ..context.pull_options()? };
                store.pull(tenant.as_str(), &reference, &options).await?;
            }
        }
    }
    Ok(())
}
