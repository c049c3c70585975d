//! `berth cluster`: local clusters.

mod config;
mod options;

use std::ffi::OsString;
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use berth_cluster::{Cache, Cluster, ClusterName, CreateOptions, STOP_GRACE};
use berth_fault::{Code, Fault};
use berth_manifest::Label;
use berth_node::NodeFolder;
use berth_tenancy::SYSTEM;

use crate::interrupts::interrupt;
use crate::phases::showing;
use crate::programs::Downloads;
use crate::{Context, tenants};
use options::{NodeFlags, Options};
pub use options::{duration, pool};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Start an upstream control plane and berth nodes on this machine
    Create {
        name: ClusterName,
        /// Read settings from this YAML file; flags override it
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        #[command(flatten)]
        options: Box<Options>,
    },
    /// List the clusters
    List,
    /// Print a cluster's kubeconfig
    Kubeconfig {
        name: ClusterName,
        /// That of this tenant
        #[arg(long, value_name = "NAME", default_value = SYSTEM, value_parser = tenants::name)]
        tenant: String,
    },
    /// Run a command as a node's host
    Exec {
        name: ClusterName,
        /// The node's name, in full or as node-0
        node: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// End a cluster's processes, and keep its objects, volumes and addresses
    Stop {
        name: ClusterName,
        /// Kill the pods that have not ended after this long [default: 10s]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        timeout: Option<Duration>,
    },
    /// Run a cluster again, after a stop or a reboot
    Start {
        name: ClusterName,
        #[command(flatten)]
        limit: Limit,
    },
    /// Add a node to a running cluster
    AddNode {
        name: ClusterName,
        /// Its pool [default: pool-0, if the cluster has pools]
        #[arg(long, value_name = "NAME", value_parser = options::pool)]
        pool: Option<Label>,
        #[command(flatten)]
        node: NodeFlags,
        #[command(flatten)]
        limit: Limit,
    },
    /// Evict a node's pods, and remove it with its storage
    RemoveNode {
        name: ClusterName,
        /// The node's name, in full or as node-0
        node: String,
        /// Kill the pods at once, whatever their disruption budgets say
        #[arg(long)]
        force: bool,
        /// Keep the node, if its pods have not gone after this long
        #[arg(long, value_name = "DURATION", value_parser = duration, default_value = "5m")]
        timeout: Duration,
    },
    /// Copy a cluster's logs, objects and events into a folder
    Logs {
        name: ClusterName,
        #[arg(value_name = "DIR")]
        folder: PathBuf,
    },
    /// Remove a cluster, with all that ran on it
    Delete { name: ClusterName },
    /// Fetch the control plane and kubectl, and print their folder
    Download {
        #[command(flatten)]
        downloads: Downloads,
        #[command(flatten)]
        limit: Limit,
    },
    /// Run a cluster's processes; `create` and `start` run this
    #[command(hide = true)]
    Supervise { name: ClusterName },
}

#[derive(Debug, clap::Args)]
pub struct Limit {
    /// Give up after this long, such as 90s or 5m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    timeout: Option<Duration>,
}

impl Command {
    pub fn needs_root(&self) -> bool {
        !matches!(self, Self::Kubeconfig { .. } | Self::Download { .. })
    }
}

pub fn run(command: Command, context: &Context) -> anyhow::Result<ExitCode> {
    let cluster = |name: &ClusterName| Cluster::at(context.state_dir(), name.clone());
    let release_leases = |prefix: &str| context.images()?.release_prefix(prefix);
    match command {
        Command::Create { name, config, options } => {
            let (cluster, began) = (cluster(&name)?, Instant::now());
            let mut options = *options;
            if let Some(path) = config {
                options = config::read(&path, &options).map(|file| options.or(file))?;
            }
            let create = CreateOptions {
                settings: options.settings()?,
                programs: options.programs.source(context)?,
                docker_config: context.docker_config(),
                owner: context.invoker(),
                merge_into: options.merge_kubeconfig.then(|| context.home().join(".kube/config")),
                supervisor: supervisor(&name, context)?,
                release_leases: &release_leases,
            };
            showing(async |show| cluster.create(create, show, interrupt(options.timeout)).await)?;
            let left = options.timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
            start_tenants(&cluster, &options.tenants, left)?;
            announce(&cluster, began, options.merge_kubeconfig)?;
            if options.network == Some(berth_network::NetworkKind::Cni) {
                println!("\nIts nodes stay NotReady until you install a pod network.");
            }
        }
        Command::List => list(context)?,
        Command::Kubeconfig { name, tenant } => {
            let path = cluster(&name)?.tenant_kubeconfig(&tenant)?;
            let text =
                std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
            std::io::stdout().write_all(&text?)?;
        }
        Command::Exec { name, node, command } => {
            return Err(exec(&cluster(&name)?, &node, &command));
        }
        Command::Stop { name, timeout } => {
            let grace = timeout.or(Some(STOP_GRACE));
            showing(async |show| cluster(&name)?.stop(show, interrupt(grace)).await)?;
            println!("Stopped cluster {name}");
        }
        Command::Start { name, limit: Limit { timeout } } => {
            let (cluster, began) = (cluster(&name)?, Instant::now());
            let supervisor = supervisor(&name, context)?;
            match showing(async |show| cluster.start(supervisor, show, interrupt(timeout)).await)? {
                true => {
                    // One tenant's trouble is no reason to call the cluster's start a failure.
                    let left = timeout.map(|timeout| timeout.saturating_sub(began.elapsed()));
                    if let Err(error) = start_tenants(&cluster, &[], left) {
                        eprintln!("warning: {error}");
                    }
                    announce(&cluster, began, false)?;
                }
                false => println!("Cluster {name} is already running"),
            }
        }
        Command::AddNode { name, pool, node, limit: Limit { timeout } } => {
            let (cluster, mut node) = (cluster(&name)?, node.for_new_node()?);
            node.labels.extend(pool);
            let node = showing(async |show| cluster.add_node(node, show, interrupt(timeout)).await);
            println!("Added node {}", node?);
        }
        Command::RemoveNode { name, node, force, timeout } => {
            let node = showing(async |show| {
                let interrupt = interrupt(Some(timeout));
                cluster(&name)?.remove_node(&node, force, &release_leases, show, interrupt).await
            })?;
            println!("Removed node {node}");
        }
        Command::Logs { name, folder } => {
            let (cluster, owner) = (cluster(&name)?, context.invoker());
            let logs = |node| NodeFolder::new(node).container_logs();
            showing(async |show| cluster.export_logs(&folder, owner, &logs, show).await)?;
            println!("Copied the logs of {name} to {}", folder.display());
        }
        Command::Delete { name } => {
            let cluster = cluster(&name)?;
            let existed = cluster.exists();
            showing(async |show| cluster.delete(&release_leases, show).await)?;
            match existed {
                true => println!("Deleted cluster {name}"),
                false => println!("There is no cluster named {name}"),
            }
        }
        Command::Download { downloads, limit } => download(&downloads.cache(context), &limit)?,
        Command::Supervise { name } => {
            crate::logging::init();
            match crate::block_on(cluster(&name)?.supervise())? {}
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn supervisor(name: &ClusterName, context: &Context) -> std::io::Result<std::process::Command> {
    let mut supervisor = std::process::Command::new(std::env::current_exe()?);
    supervisor.arg("--state-dir").arg(context.state_dir());
    supervisor.args(["cluster", "supervise", name.as_str()]);
    Ok(supervisor)
}

/// Creates the tenants `new`, and waits for every tenant.
fn start_tenants(
    cluster: &Cluster,
    new: &[String],
    timeout: Option<Duration>,
) -> anyhow::Result<()> {
    let fix = format!("the cluster runs on; see: berth tenant list --cluster {}", cluster.name());
    super::tenant::start_all(&cluster.kubeconfig()?, new, timeout, &fix)
}

/// Ends with the next command to type.
fn announce(cluster: &Cluster, began: Instant, merged: bool) -> Result<(), Fault> {
    let (name, seconds) = (cluster.name(), began.elapsed().as_secs_f32());
    println!("Cluster {name} is ready after {seconds:.1} s. Try:\n");
    match merged {
        true => println!("  {} --context berth-{name} get nodes", kubectl(cluster)),
        false => println!("  {}", first_command(cluster, SYSTEM)?),
    }
    Ok(())
}

pub fn first_command(cluster: &Cluster, tenant: &str) -> Result<String, Fault> {
    let kubeconfig = quote(&cluster.tenant_kubeconfig(tenant)?);
    Ok(format!("{} --kubeconfig {kubeconfig} get nodes", kubectl(cluster)))
}

fn kubectl(cluster: &Cluster) -> String {
    cluster.kubectl().as_deref().map_or_else(|| "kubectl".into(), quote)
}

fn list(context: &Context) -> anyhow::Result<()> {
    let row = |cluster: Cluster| {
        let name = cluster.name().to_string();
        match cluster.summary() {
            Ok(summary) => {
                let api = format!("https://{}", summary.api_address);
                vec![name, summary.nodes.to_string(), summary.state.to_string(), api]
            }
            // One damaged record must not hide the other clusters.
            Err(fault) => {
                eprintln!("{fault:#}");
                vec![name, "-".into(), "unreadable".into(), "-".into()]
            }
        }
    };
    let rows = Cluster::list(context.state_dir())?.into_iter().map(row).collect();
    crate::table::print(&["NAME", "NODES", "STATE", "API"], rows);
    Ok(())
}

/// Becomes the command, so that its signals and its exit status are the caller's own.
fn exec(cluster: &Cluster, node: &str, words: &[OsString]) -> anyhow::Error {
    let mut command = std::process::Command::new(&words[0]);
    if let Err(fault) = cluster.enter(node, command.args(&words[1..])) {
        return fault.into();
    }
    let summary = format!("cannot run {} on {node}", words[0].display());
    Fault::new(Code::CommandNotFound, summary).caused_by(&command.exec()).into()
}

fn download(cache: &Cache, &Limit { timeout }: &Limit) -> Result<(), Fault> {
    let programs = showing(async |show| {
        tokio::select! {
            why = interrupt(timeout) => {
                Err(Fault::new(Code::ControlPlaneMissing, format!("{why} while downloading")))
            }
            programs = cache.fetch(show) => programs,
        }
    })?;
    println!("{}", programs.folder().display());
    Ok(())
}

/// `path` as one word of a POSIX shell.
pub fn quote(path: &Path) -> String {
    let text = path.to_string_lossy();
    if text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-".contains(letter)) {
        return text.into();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_only_what_a_shell_would_change() {
        assert_eq!(
            quote(Path::new("/var/lib/berth/k-1.34/kubectl")),
            "/var/lib/berth/k-1.34/kubectl"
        );
        assert_eq!(quote(Path::new("/ada's $HOME")), r"'/ada'\''s $HOME'");
    }
}
