//! The one process that runs a machine: a relay to the API servers, the node daemon, and on a
//! server the control plane.
//!
//! It keeps nothing in memory that matters. For new certificates or settings it executes itself
//! again, which restarts those programs and no container.

mod approver;
mod guests;
mod leader;
mod members;
mod server;
mod upkeep;

use std::convert::Infallible;
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use berth_runtime::Cgroup;
use berth_state::{ProcessId, Record};
use rustix::process::Signal;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use super::launch::Failure;
use super::service::{self, AGENT};

use super::spec::Spec;
use super::{Machine, RELAY, ServiceProxy};
use crate::api::{Caller, Signer};
use crate::files::{self, PRIVATE, bad_record};
use crate::process::{Process, own_executable, raise_file_limit};
use crate::sockets::Socket;
use crate::supervisor::logs;
use crate::supervisor::ports::{self, Destination};
use crate::supervisor::services::Services;

const NODE: &str = "node";

struct Agent<'a> {
    machine: &'a Machine,
    spec: Spec,
    cgroup: Cgroup,
}

impl Machine {
    /// Runs until SIGTERM, which leaves the containers running unless the machine is shutting down,
    /// or SIGUSR1, which ends them. `in_unit` says that systemd has delegated this process's cgroup.
    pub async fn serve(&self, in_unit: bool) -> Result<(), Fault> {
        let served = async { Agent::prepare(self, in_unit).await?.run().await }.await;
        served.inspect_err(|fault| drop(Failure(fault.clone()).save(&self.failure_record())))
    }
}

impl<'a> Agent<'a> {
    async fn prepare(machine: &'a Machine, in_unit: bool) -> Result<Self, Fault> {
        let (spec, home) = (machine.spec()?, &machine.home);
        let own =
            ProcessId::current().or_fault(Code::ClusterStartFailed, || "cannot read /proc")?;
        if machine.agent().is_some_and(|other| other != own) {
            return Err(Fault::new(Code::ObjectConflict, "berth's agent already runs"));
        }
        // Now, before an upgrade can replace the file.
        own_executable()?;
        raise_file_limit();
        files::make_folder(&home.run_folder(), PRIVATE)?;
        files::make_folder(&home.logs_folder(), PRIVATE)?;
        Process(own).save(&home.process_record(AGENT)).map_err(bad_record)?;
        files::remove(&machine.failure_record())?;
        machine.end_programs().await?;

        if in_unit && Cgroup::load_live(&home.cgroup_record()).is_none() {
            let unit = Cgroup::current()
                .or_fault(Code::CgroupUnusable, || "cannot find the unit's cgroup")?;
            unit.save(&home.cgroup_record()).map_err(bad_record)?;
        }
        let name = format!("berth-{}", berth_state::host_tag(&home.0));
        let cgroup = Cgroup::claim(&home.cgroup_record(), &name, AGENT)?;
        Ok(Self { machine, spec, cgroup })
    }

    async fn run(&self) -> Result<(), Fault> {
        let listen =
            |kind| signal(kind).or_fault(Code::ClusterStartFailed, || "cannot catch a signal");
        let (mut stop, mut halt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::user_defined1())?);
        let servers = watch::Sender::new(self.machine.servers(&self.spec));
        self.relay(servers.subscribe())?;
        tokio::spawn(logs::keep_rotating(self.machine.home.logs_folder()));
        if self.spec.is_server() {
            self.machine
                .sign_own_credentials(&self.spec.own, self.spec.shared.certificate_lifetime)?;
        }
        // Ahead of the control plane: static pods and the containers that run need no API server.
        let mut node = Services::new(self.machine.home.clone(), "");
        node.start(NODE, self.node_daemon()?)?;
        node.keep_running();

        let mut control_plane = std::pin::pin!(self.run_control_plane());
        let ends_pods = tokio::select! {
            failed = &mut control_plane => match failed? {},
            why = self.upkeep(&servers) => match self.start_again(&why?)? {},
            _ = stop.recv() => service::is_shutting_down(),
            _ = halt.recv() => true,
        };
        if ends_pods {
            // The control plane stays up, to hear of it.
            tokio::select! {
                _ = control_plane => {}
                () = self.end_pods(&mut node) => {}
            }
        }
        self.release_floating_address().await;
        Ok(())
    }

    fn relay(&self, servers: watch::Receiver<Vec<std::net::SocketAddr>>) -> Result<(), Fault> {
        let listener = TcpListener::bind(RELAY)
            .or_fault(Code::HostPortTaken, || format!("cannot listen on {RELAY}"))?;
        let hosts = ports::healthy(Caller::anonymous(&self.machine.authority()?), servers);
        let to = Destination { network: Namespace::current()?, hosts, port: RELAY.port() };
        ports::forward(Socket::Tcp(listener), to)?.detach();
        Ok(())
    }

    fn node_daemon(&self) -> Result<Command, Fault> {
        let (Spec { own, shared, .. }, machine) = (&self.spec, self.machine);
        // Under systemd the daemon asks for a scope, which a restart of the unit does not touch.
        if !service::has_systemd() {
            let cgroup = self.cgroup.child(NODE);
            cgroup
                .create()
                .or_fault(Code::CgroupUnusable, || "cannot make a cgroup for the node")?;
            files::make_folder(&machine.node_folder(), PRIVATE)?;
            cgroup.save(&machine.node_folder().join("cgroup.json")).map_err(bad_record)?;
        }
        let mut command = Command::new(own_executable()?);
        command.envs(&self.spec.environment).arg("--state-dir").arg(&machine.state);
        command.args([NODE, "--announce-shutdown"]);
        command.arg("--kubeconfig").arg(machine.write_node_kubeconfig()?);
        command.arg("--docker-config").arg(&self.spec.docker_config);
        command.args(["--node-name", &own.name, "--node-ip", &own.address.to_string()]);
        command.args([
            "--network",
            &shared.network.to_string(),
            "--routing",
            &shared.routing.to_string(),
        ]);
        command.args(shared.pod_range.map(|range| format!("--cluster-cidr={range}")));
        command.args((shared.service_proxy != ServiceProxy::Builtin).then_some("--no-services"));
        command.args(shared.no_dns.then_some("--no-dns"));
        let labels = own.labels.iter().filter(|label| label.is_open_to_nodes());
        command.args(labels.map(|label| format!("--node-labels={label}")));
        command.args(own.taints.iter().map(|taint| format!("--register-with-taints={taint}")));
        // Nothing in a foreign cluster would approve a serving certificate, so the daemon signs its own.
        if !self.spec.is_foreign {
            let serving = machine.credential(Signer::Serving);
            command.arg("--tls-cert-file").arg(&serving).arg("--tls-private-key-file").arg(serving);
            command.arg("--serve-tenants");
        }
        Ok(command)
    }

    /// As a deletion would, each with its hooks and its grace period.
    async fn end_pods(&self, node: &mut Services) {
        tracing::info!("ending the pods, for a shutdown");
        node.let_end(NODE);
        let Some(Process(daemon)) = Process::load_live(&self.machine.home.process_record(NODE))
        else {
            return;
        };
        daemon.signal(Signal::USR1);
        _ = tokio::time::timeout(self.spec.own.shutdown_grace, service::exits(&[daemon])).await;
    }

    fn start_again(&self, why: &str) -> Result<Infallible, Fault> {
        tracing::info!("starting again: {why}");
        let error = Command::new(own_executable()?).args(std::env::args_os().skip(1)).exec();
        Err(Fault::new(Code::ClusterStartFailed, "cannot start the agent again").caused_by(&error))
    }
}

/// Repeats `step` until it succeeds. A failure is logged once it has lasted.
async fn insist<T, F: Future<Output = Result<T, Fault>>>(step: impl Fn() -> F) -> T {
    let mut failures = 0_u32;
    loop {
        match step().await {
            Ok(done) => return done,
            Err(fault) if failures >= 64 && failures.is_power_of_two() => tracing::warn!("{fault}"),
            Err(_) => {}
        }
        failures = failures.saturating_add(1);
        tokio::time::sleep(Duration::from_millis((50 + 2 * u64::from(failures)).min(1000))).await;
    }
}
