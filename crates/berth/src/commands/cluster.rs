//! `berth cluster`: local clusters.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io::{IsTerminal, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use berth_cluster::{Cache, Cluster, ClusterName, CreateOptions, Created, Progress, Source};
use berth_fault::{Code, Fault};
use indicatif::{ProgressBar, ProgressStyle};
use tokio::signal::unix::{SignalKind, signal};

use crate::Context;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Start an upstream control plane and berth nodes on this machine
    Create {
        name: ClusterName,
        /// How many nodes
        #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=253))]
        nodes: u8,
        /// Leave out the default IngressClass
        #[arg(long)]
        no_ingress: bool,
        /// Use the etcd and Kubernetes programs in this folder, or in its bin, and download nothing
        #[arg(long, env = "BERTH_CONTROL_PLANE_DIR", value_name = "DIR")]
        control_plane_dir: Option<PathBuf>,
        #[command(flatten)]
        downloads: Downloads,
    },
    /// List the clusters
    List,
    /// Print a cluster's kubeconfig
    Kubeconfig { name: ClusterName },
    /// Run a command as a node's host
    Exec {
        name: ClusterName,
        /// The node's name, in full or as node-0
        node: String,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
    /// Remove a cluster, with all that ran on it
    Delete { name: ClusterName },
    /// Fetch the control plane and kubectl, and print their folder
    Download(Downloads),
    /// Run a cluster's processes; `create` starts this
    #[command(hide = true)]
    Supervise { name: ClusterName },
}

#[derive(Debug, clap::Args)]
pub struct Downloads {
    /// Keep downloads here, instead of in the state folder
    #[arg(long, env = "BERTH_CACHE_DIR", value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// Download from this mirror of the conda-forge channel
    #[arg(long, env = "BERTH_CONDA_CHANNEL", value_name = "URL", hide_env_values = true)]
    conda_channel: Option<String>,
}

impl Downloads {
    fn cache(self, context: &Context) -> Cache {
        let folder = self.cache_dir.unwrap_or_else(|| context.state_dir().join("programs"));
        Cache { folder, mirror: self.conda_channel }
    }
}

impl Command {
    pub fn needs_root(&self) -> bool {
        !matches!(self, Self::Kubeconfig { .. } | Self::Download(_))
    }
}

pub fn run(command: Command, context: &Context) -> anyhow::Result<ExitCode> {
    let cluster = |name| Cluster::at(context.state_dir(), name);
    match command {
        Command::Create { name, nodes, no_ingress, control_plane_dir, downloads } => {
            let cache = || Source::Cache(downloads.cache(context));
            let programs = control_plane_dir.map_or_else(cache, Source::Folder);
            crate::block_on(create(&cluster(name)?, programs, nodes, no_ingress, context))?;
        }
        Command::List => list(context)?,
        Command::Kubeconfig { name } => {
            let path = cluster(name)?.kubeconfig()?;
            let text =
                std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()));
            std::io::stdout().write_all(&text?)?;
        }
        Command::Exec { name, node, command } => {
            return Err(exec(&cluster(name)?, &node, &command));
        }
        Command::Delete { name } => crate::block_on(delete(&cluster(name)?, context))?,
        Command::Download(downloads) => crate::block_on(download(&downloads.cache(context)))?,
        Command::Supervise { name } => {
            crate::init_logging();
            match crate::block_on(cluster(name)?.supervise())? {}
        }
    }
    Ok(ExitCode::SUCCESS)
}

async fn create(
    cluster: &Cluster,
    programs: Source,
    nodes: u8,
    no_ingress: bool,
    context: &Context,
) -> anyhow::Result<()> {
    let (name, began) = (cluster.name(), Instant::now());
    let mut supervisor = std::process::Command::new(std::env::current_exe()?);
    supervisor.arg("--state-dir").arg(context.state_dir());
    supervisor.args(["cluster", "supervise", name.as_str()]);
    let options = CreateOptions {
        programs,
        nodes,
        no_ingress,
        docker_config: context.docker_config(),
        owner: context.invoker(),
        supervisor,
        release_leases: &|prefix| release_leases(context, prefix),
    };
    let phases = Phases::default();
    let created = cluster.create(options, &|step| phases.show(step), interrupt()?).await;
    phases.end(created.is_ok());
    let Created { kubeconfig, kubectl } = created?;

    let kubectl = kubectl.as_deref().map_or_else(|| "kubectl".into(), quote);
    println!("Cluster {name} is ready after {:.1} s. Try:\n", began.elapsed().as_secs_f32());
    println!("  {kubectl} --kubeconfig {} get nodes", quote(&kubeconfig));
    Ok(())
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

async fn delete(cluster: &Cluster, context: &Context) -> anyhow::Result<()> {
    let existed = cluster.exists();
    cluster.delete(&|prefix| release_leases(context, prefix)).await?;
    match existed {
        true => println!("Deleted cluster {}", cluster.name()),
        false => println!("There is no cluster named {}", cluster.name()),
    }
    Ok(())
}

async fn download(cache: &Cache) -> anyhow::Result<()> {
    let phases = Phases::default();
    let show = |step| phases.show(step);
    let interrupt = interrupt()?;
    let programs = tokio::select! {
        programs = cache.fetch(&show) => programs,
        () = interrupt => Err(Fault::new(Code::ControlPlaneMissing, "interrupted while downloading")),
    };
    phases.end(programs.is_ok());
    println!("{}", programs?.folder().display());
    Ok(())
}

fn release_leases(context: &Context, prefix: &str) -> Result<(), Fault> {
    context.images()?.release_prefix(prefix)
}

/// Completes on Ctrl-C, a hang-up or SIGTERM. From this call on, none of them ends the process.
fn interrupt() -> std::io::Result<impl Future<Output = ()>> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut terminate = signal(SignalKind::terminate())?;
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = hang_up.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// A line for each phase on standard error: a spinner on a terminal, plain text otherwise.
#[derive(Default)]
struct Phases(RefCell<Option<ProgressBar>>);

impl Phases {
    fn show(&self, step: Progress) {
        match step {
            Progress::Phase(name) if std::io::stderr().is_terminal() => {
                self.end(true);
                let spinner = ProgressBar::new_spinner().with_message(name);
                spinner.set_style(style("{spinner} {msg}"));
                spinner.enable_steady_tick(Duration::from_millis(100));
                self.0.replace(Some(spinner));
            }
            Progress::Phase(name) => note(&name),
            Progress::Bytes { done, total } => {
                let Some(bar) = &*self.0.borrow() else { return };
                if bar.length().is_none() {
                    bar.set_length(total);
                    bar.set_style(style("{spinner} {msg}  {bytes}/{total_bytes}, {bytes_per_sec}"));
                }
                bar.set_position(done);
            }
        }
    }

    fn end(&self, succeeded: bool) {
        if let Some(spinner) = self.0.take() {
            spinner.finish_and_clear();
            note(&format!("{} {}", if succeeded { '✓' } else { '✗' }, spinner.message()));
        }
    }
}

/// Unlike `eprintln!` this survives a closed terminal, which must not stop a clean-up.
fn note(line: &str) {
    _ = writeln!(std::io::stderr(), "{line}");
}

fn style(template: &str) -> ProgressStyle {
    ProgressStyle::with_template(template).expect("the template is valid")
}

/// `path` as one word of a POSIX shell.
fn quote(path: &Path) -> String {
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
