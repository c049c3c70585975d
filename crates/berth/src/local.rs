//! The daemon behind `berth run`. The first command that needs it starts it, any command restarts
//! it if it has died, and the command that deletes the last object ends it.

use std::fs::File;
use std::net::Ipv4Addr;
use std::process::Stdio;

use anyhow::Context as _;
use berth_fault::{Code, Fault};
use berth_network::Namespace;
use berth_node::source::files::{self, Client, Services};
use berth_node::{Node, NodeFolder, Settings};
use berth_state::Lock;
use k8s_openapi::api::core::v1::Pod;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::Context;

const READY: &str = "ready";

pub fn folder(context: &Context) -> NodeFolder {
    NodeFolder::new(context.state_dir().join("run"))
}

/// The daemon's `main`. It tells the command that started it `ready`, or a fault as JSON.
pub async fn serve(context: &Context) -> anyhow::Result<()> {
    crate::logging::init_bounded(log(context));
    let serve = async {
        let address = berth_network::default_address(&Namespace::current()?, None).await?;
        let settings = Settings {
            folder: folder(context),
            name: None,
            address: address.unwrap_or(Ipv4Addr::LOCALHOST),
            max_pods: 1000,
            pod_max_pids: None,
            dns: <_>::default(),
            // There is no other node for an evicted pod to go to.
            eviction: None,
            store: context.images()?,
            registries: context.registries_file(),
            docker_config: context.docker_config(),
            pull_namespace: None,
        };
        files::serve(Node::open(settings).await?, || tell_starter(READY)).await
    };
    Ok(serve.await.inspect_err(|fault| tell_starter(&serde_json::json!(fault).to_string()))?)
}

fn tell_starter(line: &str) {
    _ = rustix::io::write(rustix::stdio::stdout(), format!("{line}\n").as_bytes());
}

/// A daemon that cannot be ended by another command while this lives.
pub struct Daemon {
    pub client: Client,
    _turn: Lock,
}

impl Daemon {
    pub async fn start(context: &Context) -> anyhow::Result<Self> {
        let daemon = Self::take_turn(context).await?;
        if !daemon.client.is_up().await {
            spawn(context).await?;
        }
        Ok(daemon)
    }

    async fn take_turn(context: &Context) -> anyhow::Result<Self> {
        let folder = folder(context);
        folder.create()?;
        let path = folder.path().join("command.lock");
        let turn = tokio::task::spawn_blocking(move || Lock::exclusive(&path)).await?;
        Ok(Self {
            client: Client::new(folder),
            _turn: turn.context("cannot lock the state folder")?,
        })
    }
}

/// Says so if the pods will start and then reach nothing.
pub async fn warn_of_firewall(context: &Context) -> anyhow::Result<()> {
    for fault in berth_network::obstacles(&Namespace::current()?, &folder(context).tag()).await {
        eprintln!("warning: {fault:#}");
    }
    Ok(())
}

/// The daemon, unless there is nothing for one to know.
pub async fn existing(context: &Context) -> anyhow::Result<Option<Client>> {
    let client = Client::new(folder(context));
    match client.has_work() {
        true => Ok(Some(Daemon::start(context).await?.client)),
        false => Ok(None),
    }
}

/// Ends the daemon if it has nothing to run, and waits until it has cleaned up.
pub async fn retire_if_idle(context: &Context) -> anyhow::Result<()> {
    let Daemon { client, _turn } = Daemon::take_turn(context).await?;
    if client.is_up().await && client.retire().await {
        let folder = folder(context);
        tokio::task::spawn_blocking(move || folder.await_release()).await??;
        anyhow::ensure!(
            !client.has_work(),
            "the daemon could not clean up: read {}",
            log(context).display()
        );
    }
    Ok(())
}

fn log(context: &Context) -> std::path::PathBuf {
    folder(context).path().join("daemon.log")
}

async fn spawn(context: &Context) -> anyhow::Result<()> {
    // One that was killed a moment ago may still hold its lock.
    let folder = folder(context);
    tokio::task::spawn_blocking(move || folder.await_release()).await??;

    let mut command = std::process::Command::new(std::env::current_exe()?);
    command.arg("--state-dir").arg(context.state_dir()).arg("daemon").current_dir("/");
    command.env("DOCKER_CONFIG", context.docker_config().with_file_name(""));
    command.stdin(Stdio::null()).stdout(Stdio::piped());
    command.stderr(File::options().create(true).append(true).open(log(context))?);
    berth_runtime::detach(&mut command);
    let mut daemon =
        tokio::process::Command::from(command).spawn().context("cannot start berth's daemon")?;
    let output = daemon.stdout.take().context("the daemon has no output")?;
    match BufReader::new(output).lines().next_line().await?.unwrap_or_default().as_str() {
        READY => Ok(()),
        said => Err(serde_json::from_str(said)
            .unwrap_or_else(|_| {
                Fault::new(Code::NodeUnreachable, "berth's daemon ended as it started")
                    .fix(format!("read {}", log(context).display()))
            })
            .into()),
    }
}

/// Every pod, by namespace and name.
pub async fn pods(context: &Context) -> anyhow::Result<Vec<Pod>> {
    let Some(client) = existing(context).await? else { return Ok(Vec::new()) };
    let mut pods: Vec<Pod> = client.watch().await?.next().await?.cloned().collect();
    if pods.is_empty() {
        // It may have been started only to clear up after a crash.
        retire_if_idle(context).await?;
    }
    pods.sort_by_key(|pod| (pod.metadata.namespace.clone(), pod.metadata.name.clone()));
    Ok(pods)
}

/// `None` if nothing is applied.
pub async fn services(context: &Context) -> anyhow::Result<Option<Services>> {
    let Some(client) = existing(context).await? else { return Ok(None) };
    let services = client.services().await?;
    if services.all.is_empty() {
        retire_if_idle(context).await?;
    }
    Ok(Some(services))
}
