//! Stopping and starting a cluster. A stop ends what a reboot would, so one start serves for both.

use std::net::TcpListener;
use std::pin::pin;
use std::process::Command;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_state::Record;
use futures::future::join_all;
use rustix::process::Signal;
use tokio::io::unix::AsyncFd;

use crate::cluster::{Cluster, State};
use crate::create::fault_after;
use crate::process::Process;
use crate::ranges::{HostNetworks, RangeKind};
use crate::spec::{Spec, api_port};
use crate::supervisor::Launch;
use crate::{Interrupt, Progress, files, host, sockets};

/// How long pods get to end, unless the user says otherwise.
pub const STOP_GRACE: Duration = Duration::from_secs(10);

impl Cluster {
    /// Ends every process and frees the host's network, but keeps objects, volumes and addresses.
    /// Pods get their own grace periods, until `hurry` completes. Can be repeated.
    pub async fn stop(&self, progress: &dyn Fn(Progress), hurry: impl Future) -> Result<(), Fault> {
        let (_lock, spec) = self.lock()?;
        self.wind_down(&spec, progress, hurry).await
    }

    /// Returns when a pod can start, and says whether the cluster had to be started. After a
    /// failure it is stopped.
    pub async fn start(
        &self,
        supervisor: Command,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<bool, Fault> {
        let (_lock, spec) = self.lock()?;
        if self.summary()?.state == State::Running {
            return Ok(false);
        }
        host::check(self.state())?;
        spec.programs.check()?;
        let interrupted = pin!(self.interrupted(interrupt, "starting"));
        // A supervisor that was killed has left its programs running.
        self.wind_down(&spec, progress, tokio::time::sleep(STOP_GRACE)).await?;

        let networks = HostNetworks::read().await?;
        let ranges = [(RangeKind::PODS, spec.pod_range), (RangeKind::SERVICES, spec.service_range)];
        for fault in ranges.iter().filter_map(|(kind, range)| kind.collision(*range, &networks)) {
            progress(Progress::Warning(fault.to_string()));
        }
        let listener = sockets::listen(&api_port(spec.api_port))
            .map_err(|fault| fault.evidence("the cluster's kubeconfigs name that port"))?;
        match self.launch(supervisor, listener, progress, interrupted).await {
            Ok(()) => Ok(true),
            Err(fault) => Err(fault_after(fault, self.switch_off().await)),
        }
    }

    /// Starts a supervisor, and follows it until the cluster is ready.
    pub(crate) async fn launch(
        &self,
        supervisor: Command,
        api: TcpListener,
        progress: &dyn Fn(Progress),
        interrupted: impl Future<Output = Fault>,
    ) -> Result<(), Fault> {
        host::back_overlays(&self.hosts_folder(), progress)?;
        let mut launch = Launch::spawn(self, supervisor, api)?;
        let outcome = tokio::select! {
            outcome = launch.follow(progress) => outcome,
            fault = interrupted => Err(fault),
        };
        let Err(mut fault) = outcome else { return Ok(()) };
        launch.abort().await;
        let logs = self.home.logs_folder();
        fault.fix.get_or_insert_with(|| format!("read the logs in {}", logs.display()));
        Err(fault)
    }

    pub(crate) async fn interrupted(&self, interrupt: impl Interrupt, doing: &str) -> Fault {
        let summary = format!("{} while {doing} {}", interrupt.await, self.name());
        Fault::new(Code::ClusterStartFailed, summary)
    }

    async fn wind_down(
        &self,
        spec: &Spec,
        progress: &dyn Fn(Progress),
        hurry: impl Future,
    ) -> Result<(), Fault> {
        let hosts = self.end_supervisor();
        let mut exits = Vec::new();
        for node in &spec.nodes {
            let record = self.home.process_record(&self.name().node(node.index));
            let Some(Process(daemon)) = Process::load_live(&record) else { continue };
            exits.extend(daemon.open().and_then(|pidfd| berth_runtime::register(pidfd).ok()));
            // The daemon ends its pods as a deletion would, and exits.
            daemon.signal(Signal::USR1);
        }
        if !exits.is_empty() {
            progress(Progress::Phase("Ending the pods".into()));
            tokio::select! {
                _ = join_all(exits.iter().map(AsyncFd::readable)) => {}
                _ = hurry => {}
            }
        }
        let outcome = self.switch_off().await;
        drop(hosts);
        outcome
    }

    async fn switch_off(&self) -> Result<(), Fault> {
        let ended = self.end_processes();
        ended.and(self.remove_network().await)?;
        files::remove(&self.home.run_folder())
    }
}
