//! `berth init`, `token`, `join`, `reset`, `snapshot` and `archive`: clusters of real machines.

mod options;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_cluster::{
    Archive, AuthorityHash, Entry, Machine, Outcome, Plan, ServerKey, Token, Wishes,
};

use super::cluster::{duration, quote};
use crate::interrupts::interrupt;
use crate::phases::{confirm, showing};
use crate::programs::ProgramFlags;
use crate::{Context, Usage, block_on};
use options::Options;

const TIMEOUT: Duration = Duration::from_secs(600);

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make this machine the first server of a cluster, or change that cluster's settings
    Init(Box<Options>),
    /// Print the command by which another machine joins
    Token {
        /// As a further server, in place of a worker
        #[arg(long)]
        server: bool,
        /// How long the command works [default: 24h, or 2h for a server]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        ttl: Option<Duration>,
    },
    /// Make this machine a worker or a server of a cluster that berth or kubeadm made
    Join(Box<Join>),
    /// Take this machine out of its cluster, with its pods and their volumes
    Reset {
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        /// Even if the cluster then loses its majority, or its tenants
        #[arg(long)]
        force: bool,
    },
    /// Save the cluster of this server to a file, or bring it back from one
    #[command(subcommand)]
    Snapshot(Snapshot),
    /// Pack berth and a control plane into one file, for machines with no network
    Archive {
        file: PathBuf,
        /// Also pack this image archive, for the pods
        #[arg(long = "image", value_name = "FILE")]
        images: Vec<PathBuf>,
        #[command(flatten)]
        programs: Box<ProgramFlags>,
    },
    /// The process that runs a machine; `init` and `join` start it
    #[command(hide = true)]
    Agent {
        #[arg(long)]
        in_unit: bool,
    },
}

#[derive(clap::Args)]
pub struct Join {
    /// Any server, or the floating address. A machine that has joined needs none
    #[arg(value_name = "HOST[:PORT]", requires_all = ["token", "ca_hash"])]
    server: Option<String>,
    /// From `berth token`, or `kubeadm token create`
    #[arg(long, env = "BERTH_TOKEN", hide_env_values = true)]
    token: Option<Token>,
    /// The key of the cluster's authority, the only one that will be trusted
    #[arg(long, alias = "discovery-token-ca-cert-hash", value_name = "sha256:HEX")]
    ca_hash: Option<AuthorityHash>,
    /// From `berth token --server`: become a server
    #[arg(long, env = "BERTH_SERVER_KEY", hide_env_values = true, value_name = "HEX")]
    server_key: Option<ServerKey>,
    #[command(flatten)]
    options: Options,
}

#[derive(clap::Subcommand)]
pub enum Snapshot {
    /// Write the cluster's objects, authorities and settings. Keep the file secret
    Save { file: PathBuf },
    /// Make this machine the only server of the cluster as it was saved
    Restore {
        file: PathBuf,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        options: Box<Options>,
    },
}

pub fn run(command: Command, context: &Context) -> anyhow::Result<()> {
    let machine = Machine::at(context.state_dir())?;
    match command {
        Command::Init(options) => init(&machine, options.with_file()?, None, context)?,
        Command::Token { server, ttl } => {
            let ttl = ttl.unwrap_or(Duration::from_hours(if server { 2 } else { 24 }));
            if ttl.is_zero() {
                return Err(Usage(
                    "every token expires: give --ttl a length of time, such as 24h".into(),
                )
                .into());
            }
            let invitation = block_on(machine.invite(ttl, server))?;
            eprintln!("Until {:.0}, run this as root on the new machine:", invitation.expires);
            println!("{invitation}");
        }
        Command::Join(arguments) => join(&machine, *arguments, context)?,
        Command::Reset { yes, force } => {
            let was_joined = machine.is_joined();
            if was_joined && !yes {
                confirm(
                    "this deletes this machine's pods, their volumes, and any copy of the cluster's objects",
                    "reset",
                )?;
            }
            let release_leases = |prefix: &str| context.images()?.release_prefix(prefix);
            showing(async |show| machine.reset(force, &release_leases, show).await)?;
            match was_joined {
                true => println!(
                    "This machine is reset. Images and downloads stay in {}",
                    context.state_dir().display()
                ),
                false => println!("This machine is in no cluster"),
            }
        }
        Command::Snapshot(Snapshot::Save { file }) => {
            showing(async |show| machine.save_snapshot(&file, context.invoker(), show).await)?;
            println!("Saved the cluster to {}", file.display());
        }
        Command::Snapshot(Snapshot::Restore { file, yes, options }) => {
            if machine.is_joined() && !yes {
                confirm("this undoes every change to the cluster since the snapshot", "restore")?;
            }
            init(&machine, options.with_file()?, Some(&file), context)?;
        }
        Command::Archive { file, images, programs } => {
            let source = programs.source(context)?;
            let programs = showing(async |show| source.obtain(show).await)?;
            Archive::write(&file, &programs, &images)?;
            let name = quote(Path::new(file.file_name().unwrap_or_default()));
            println!("Wrote {}. On each machine, as root:\n", file.display());
            println!(
                "  tar -xf {name} -C /usr/local/bin berth\n  berth init --archive {name}    # or join"
            );
        }
        Command::Agent { in_unit } => {
            crate::logging::init();
            block_on(machine.serve(in_unit))?;
        }
    }
    Ok(())
}

fn init(
    machine: &Machine,
    options: Options,
    snapshot: Option<&Path>,
    context: &Context,
) -> anyhow::Result<()> {
    let (began, timeout) = (Instant::now(), options.timeout.unwrap_or(TIMEOUT));
    let outcome = with_plan(&options, options.wishes(), context, |plan| {
        showing(async |show| machine.init(plan, snapshot, show, interrupt(Some(timeout))).await)
    })?;
    if let Some(kubeconfig) = outcome.kubeconfig.as_ref().filter(|_| !options.tenants.is_empty()) {
        let fix = format!(
            "the cluster runs on; see: berth tenant list --kubeconfig {}",
            quote(kubeconfig)
        );
        super::tenant::start_all(
            kubeconfig,
            &options.tenants,
            Some(timeout.saturating_sub(began.elapsed())),
            &fix,
        )?;
    }
    announce(&outcome, began);
    println!("  sudo berth token    # prints the command that joins another machine");
    Ok(())
}

fn join(machine: &Machine, arguments: Join, context: &Context) -> anyhow::Result<()> {
    let Join { server, token, ca_hash, server_key, options } = arguments;
    let (began, options) = (Instant::now(), options.with_file()?);
    let entry = server.zip(token).zip(ca_hash).map(|((server, token), authority)| Entry {
        server,
        token,
        authority,
        server_key,
    });
    let wishes = Wishes { reserved_for: options.only_tenants.clone(), ..options.wishes() };
    let outcome = with_plan(&options, wishes, context, |plan| {
        showing(async |show| {
            machine.join(plan, entry, show, interrupt(options.timeout.or(Some(TIMEOUT)))).await
        })
    })?;
    announce(&outcome, began);
    Ok(())
}

fn with_plan(
    options: &Options,
    wishes: Wishes,
    context: &Context,
    act: impl FnOnce(Plan) -> Result<Outcome, berth_fault::Fault>,
) -> anyhow::Result<Outcome> {
    Ok(act(Plan {
        wishes,
        programs: options.programs.chosen(context)?,
        usual_programs: &|release| options.programs.usual(release, context),
        docker_config: context.docker_config(),
        owner: context.invoker(),
        release_leases: &|prefix| context.images()?.release_prefix(prefix),
    })?)
}

/// On a server it ends with the next command to type.
fn announce(outcome: &Outcome, began: Instant) {
    if outcome.lacks_systemd {
        eprintln!(
            "warning: systemd does not run here, so after a reboot, run `berth join` with no arguments"
        );
    }
    if outcome.needs_network {
        eprintln!("The node stays NotReady until a pod network is installed.");
    }
    let ready = format!("{} is ready after {:.1} s", outcome.node, began.elapsed().as_secs_f32());
    match &outcome.kubeconfig {
        None => println!("The node {ready}"),
        Some(kubeconfig) => {
            let kubectl = outcome.kubectl.as_deref().map_or_else(|| "kubectl".into(), quote);
            println!(
                "The server {ready}. Try:\n\n  {kubectl} --kubeconfig {} get nodes",
                quote(kubeconfig)
            );
        }
    }
}
