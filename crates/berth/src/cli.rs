//! The commands, and what each of them needs before it can run.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::commands::{
    apply, check, cluster, controller, convert, doctor, exec, get, image, ingress, logs, machine,
    node, probe, run, tenant, vm,
};
use crate::{Context, block_on, local};

/// A whole Kubernetes node in one binary
#[derive(Parser)]
#[command(name = "berth", version)]
pub struct Cli {
    /// The folder that holds all state
    #[arg(
        long,
        global = true,
        env = "BERTH_STATE_DIR",
        default_value = "/var/lib/berth",
        value_name = "DIR"
    )]
    state_dir: PathBuf,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the pods in manifest files on this machine, with no control plane
    Run(run::Args),
    /// Create or update the objects in manifest files
    Apply(apply::Args),
    /// Delete the objects in manifest files
    Delete(apply::DeleteArgs),
    /// Print manifests with Arktos's virtual machines as plain pods
    Convert(apply::Files),
    /// List pods, Services, nodes or tenants
    Get(get::Args),
    /// Print a container's log
    Logs(logs::Args),
    /// Run a command in a container
    Exec(exec::Args),
    /// Reboot, pause, stop, save or restore a virtual machine
    #[command(subcommand)]
    Vm(vm::Command),
    /// Say why pods are stuck, from their cluster, their node or a log
    Doctor(doctor::Args),
    /// Pull, import, list and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Create and manage local Kubernetes clusters
    #[command(subcommand)]
    Cluster(cluster::Command),
    #[command(flatten)]
    Machine(machine::Command),
    /// Give tenants control planes and VPCs of their own, on shared nodes
    #[command(subcommand)]
    Tenant(tenant::Command),
    /// Prove the pod network with real pods
    Check(check::Args),
    /// Be a node of an existing cluster
    Node(Box<node::Args>),
    /// Give a cluster local volumes, metrics and load balancers
    Controller(controller::Args),
    /// Be the HTTP proxy behind the default IngressClass
    Ingress(ingress::Args),
    /// Print what a cluster that berth did not create needs for berth's nodes
    Manifests,
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// The program in the built-in image
    #[command(hide = true)]
    Probe(probe::Args),
    /// The process that keeps a node's containers
    #[command(hide = true)]
    Keeper { folder: PathBuf },
    /// The daemon behind `berth run`
    #[command(hide = true)]
    Daemon,
}

impl Cli {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let context = Context::new(&self.state_dir)?;
        if self.command.needs_root() {
            context.require_root()?;
        }
        match self.command {
            Command::Run(args) => return block_on(run::run(args, &context)),
            Command::Apply(args) => block_on(apply::apply(args, &context))?,
            Command::Delete(args) => return block_on(apply::delete(args, &context)),
            Command::Convert(files) => convert::run(&files)?,
            Command::Get(args) => return block_on(get::run(args, &context)),
            Command::Logs(args) => block_on(logs::run(args, &context))?,
            Command::Exec(args) => return block_on(exec::run(args, &context)),
            Command::Doctor(args) => return doctor::run(&args, &context),
            Command::Vm(command) => block_on(vm::run(command, &context))?,
            Command::Image(command) => block_on(image::run(command, &context))?,
            Command::Cluster(command) => return cluster::run(command, &context),
            Command::Machine(command) => machine::run(command, &context)?,
            Command::Tenant(command) => block_on(tenant::run(command, &context))?,
            Command::Check(args) => return block_on(check::run(args, &context)),
            Command::Node(args) => block_on(node::run(*args, &context))?,
            Command::Controller(args) => block_on(controller::run(args))?,
            Command::Ingress(args) => block_on(ingress::run(args))?,
            Command::Manifests => print!("{}", berth_cluster::MANIFESTS),
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "berth", &mut script);
                print!("{}", String::from_utf8_lossy(&script));
            }
            Command::Probe(args) => block_on(probe::run(args))?,
            Command::Keeper { folder } => {
                crate::logging::init_bounded(folder.join(berth_runtime::keeper::LOG));
                berth_runtime::keeper::run(&folder)?;
            }
            Command::Daemon => block_on(local::serve(&context))?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

impl Command {
    fn needs_root(&self) -> bool {
        match self {
            Self::Run(_) | Self::Image(_) | Self::Machine(_) | Self::Daemon => true,
            Self::Node(args) => args.elsewhere.provider.is_none(),
            Self::Apply(apply::Args { place, .. })
            | Self::Delete(apply::DeleteArgs { objects: apply::Args { place, .. }, .. })
            | Self::Check(check::Args { place, .. })
            | Self::Get(get::Args { place, .. })
            | Self::Logs(logs::Args { place, .. })
            | Self::Exec(exec::Args { place, .. }) => place.is_local(),
            Self::Vm(command) => command.target().place.is_local(),
            Self::Cluster(command) => command.needs_root(),
            Self::Controller(_)
            | Self::Tenant(_)
            | Self::Ingress(_)
            | Self::Doctor(_)
            | Self::Convert(_)
            | Self::Manifests
            | Self::Completions { .. }
            | Self::Probe(_)
            | Self::Keeper { .. } => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_arguments_are_consistent() {
        Cli::command().debug_assert();
    }
}
