//! What `init` and `join` end with: write the record, start the agent, and wait until all is steady.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record};
use k8s_openapi::api::core::v1::Node;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};
use tokio::time::{Instant, sleep};

use super::service::AGENT;
use super::spec::Spec;
use super::{Machine, RELAY, Wishes, ask};
use crate::api::{Api, ready_condition, reason};
use crate::cluster::Process;
use crate::create::fault_after;
use crate::files::{self, Owner, PRIVATE, bad_record};
use crate::programs::{Programs, Release, Source};
use crate::supervisor::logs;
use crate::{Interrupt, Progress, ReleaseLeases};

/// An API server that has just started can be ready, and then not be.
const STEADY: Duration = Duration::from_secs(2);
const PAUSE: Duration = Duration::from_millis(100);

/// A program that has been started this often will not do better the next time.
const MOST_STARTS: usize = 5;

/// All that `init` and `join` are given.
pub struct Plan<'a> {
    pub wishes: Wishes,
    /// Where a server's programs come from, if the user has said.
    pub programs: Option<Source>,
    /// Where they come from otherwise, given the images that the cluster runs, if any.
    pub usual_programs: &'a dyn Fn(Option<Release>) -> Result<Source, Fault>,
    /// The Docker config that the node reads for each pull.
    pub docker_config: PathBuf,
    /// Who gets the kubeconfig.
    pub owner: Owner,
    pub release_leases: ReleaseLeases<'a>,
}

/// A machine that is ready.
pub struct Outcome {
    pub node: String,
    /// The administrator's, on a server.
    pub kubeconfig: Option<PathBuf>,
    pub kubectl: Option<PathBuf>,
    /// Its node stays NotReady until a network is installed.
    pub needs_network: bool,
    /// Nothing will start it after a reboot.
    pub lacks_systemd: bool,
}

/// Why the agent could not begin.
#[derive(Serialize, Deserialize)]
pub struct Failure(pub Fault);

impl Record for Failure {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Plan<'_> {
    pub(super) async fn obtain(
        &self,
        old: Option<&Spec>,
        release: Option<Release>,
        progress: &dyn Fn(Progress),
    ) -> Result<Programs, Fault> {
        let kept = old.and_then(|old| old.programs.clone()).filter(|kept| kept.check().is_ok());
        match (&self.programs, kept) {
            (Some(source), _) => source.obtain(progress).await,
            (None, Some(kept)) => Ok(kept),
            (None, None) => (self.usual_programs)(release)?.obtain(progress).await,
        }
    }
}

impl Machine {
    pub(super) fn failure_record(&self) -> PathBuf {
        self.home.run_folder().join("failure.json")
    }

    /// Runs `work`. If that fails on a machine that was in no cluster, only the logs remain.
    pub(super) async fn attempt(
        &self,
        work: impl Future<Output = Result<Outcome, Fault>>,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<Outcome, Fault> {
        let (_lock, was_joined) = (self.lock()?, self.is_joined());
        let fault = tokio::select! {
            outcome = work => match outcome {
                Ok(outcome) => return Ok(outcome),
                Err(fault) => fault,
            },
            why = interrupt => self.interrupted(&why),
        };
        match (was_joined, self.is_joined()) {
            (true, _) => Err(fault),
            (false, true) => {
                Err(fault_after(fault, self.dismantle(release_leases, progress).await))
            }
            (false, false) => Err(fault_after(fault, files::remove(&self.home.0))),
        }
    }

    fn interrupted(&self, why: &str) -> Fault {
        let fault =
            Fault::new(Code::ClusterStartFailed, format!("{why} before this machine was ready"));
        match std::fs::read_to_string(self.waiting_note()) {
            Ok(note) => fault.evidence(note).fix(format!(
                "read {}, and the logs in {}",
                self.agent_log(),
                self.home.logs_folder().display()
            )),
            Err(_) => fault,
        }
    }

    fn waiting_note(&self) -> PathBuf {
        self.home.run_folder().join("waiting")
    }

    /// Makes `spec` the machine's own. An agent that already runs it is left alone, unless `restart`.
    pub(super) async fn launch(
        &self,
        spec: &Spec,
        restart: bool,
        progress: &dyn Fn(Progress),
    ) -> Result<Outcome, Fault> {
        let old = self.stored()?;
        if old.is_none() {
            files::remove(&self.home.logs_folder())?;
        }
        files::make_folder(&self.home.logs_folder(), PRIVATE)?;
        files::make_folder(&self.home.run_folder(), PRIVATE)?;
        let mut stale = None;
        if restart || old.as_ref() != Some(spec) || self.agent().is_none() {
            progress(Progress::Phase(format!(
                "Starting the {}",
                if spec.is_server() { "server" } else { "node" }
            )));
            self.stop_agent().await?;
            stale = Some(crate::pki::unix_time());
            spec.save(&self.record()).map_err(bad_record)?;
            files::remove(&self.failure_record())?;
            self.start_agent(spec).await?;
        }
        progress(Progress::Phase("Waiting until it is steadily ready".into()));
        let outcome = tokio::select! {
            fault = self.trouble() => Err(fault),
            ready = self.await_steady(spec, stale) => ready,
        };
        files::remove(&self.waiting_note())?;
        outcome.map(|()| Outcome {
            node: spec.own.name.clone(),
            kubeconfig: spec.is_server().then(|| self.home.kubeconfig_file()),
            kubectl: spec.programs.as_ref().and_then(Programs::kubectl),
            needs_network: spec.shared.network == berth_network::NetworkKind::Cni,
            lacks_systemd: !super::service::has_systemd(),
        })
    }

    async fn await_steady(&self, spec: &Spec, since: Option<i64>) -> Result<(), Fault> {
        let (mut steady_since, mut told) = (None::<Instant>, String::new());
        while steady_since.is_none_or(|since| since.elapsed() < STEADY) {
            let probe = async { self.probe(spec, since).await.map_err(|fault| fault.to_string()) };
            match ask("wait", probe).await {
                Ok(()) => _ = steady_since.get_or_insert_with(Instant::now),
                Err(fault) => {
                    steady_since = None;
                    let why = fault.evidence.concat();
                    if why != told {
                        files::write_secret(&self.waiting_note(), &why, Durability::Volatile)?;
                        told = why;
                    }
                }
            }
            sleep(PAUSE).await;
        }
        Ok(())
    }

    /// The node's report counts only if it was made `since` that time.
    async fn probe(&self, spec: &Spec, since: Option<i64>) -> Result<(), Fault> {
        let (name, api) = (
            &spec.own.name,
            match spec.is_server() {
                true => self.administrator(spec.api())?,
                false => self.as_node()?.api(RELAY)?,
            },
        );
        ask("find the API server ready", api.is_ready()).await?;
        let reported = async {
            let node = kube::Api::<Node>::all(api.client()).get(name).await.map_err(reason)?;
            let time = ready_condition(&node).and_then(|ready| ready.last_heartbeat_time.as_ref());
            if time.map(|Time(time)| time.as_second()) < since {
                return Err("it has not reported yet".into());
            }
            label(&api, spec, &node).await?;
            api.ready_node(name, None, spec.shared.network).await
        };
        ask(&format!("find the node {name} ready"), reported).await?;
        if spec.is_server() {
            ask("find the default namespace filled", api.has_pod_defaults()).await?;
            ask("reach metrics.k8s.io", api.serves_metrics()).await?;
            ask(&format!("reach {}", spec.front()), self.administrator(spec.front())?.is_ready())
                .await?;
        }
        Ok(())
    }

    /// Completes when it is clear that waiting will not help.
    async fn trouble(&self) -> Fault {
        let (began, mut starts) = (Instant::now(), BTreeMap::<String, BTreeSet<String>>::new());
        loop {
            sleep(PAUSE / 2).await;
            if let Some(Failure(fault)) = Failure::load_live(&self.failure_record()) {
                return fault;
            }
            if self.agent().is_none() && began.elapsed() > Duration::from_secs(30) {
                return Fault::new(Code::ClusterStartFailed, "berth's agent does not run")
                    .fix(format!("read {}", self.agent_log()));
            }
            for record in files::names_in(&self.home.run_folder()).unwrap_or_default() {
                let Some(program) =
                    record.strip_suffix(".process.json").filter(|&name| name != AGENT)
                else {
                    continue;
                };
                let seen = starts.entry(program.into()).or_default();
                seen.extend(
                    Process::load_live(&self.home.process_record(program))
                        .map(|id| format!("{id:?}")),
                );
                if seen.len() >= MOST_STARTS {
                    let log = logs::path(&self.home.logs_folder(), program);
                    let fault =
                        Fault::new(Code::ClusterStartFailed, format!("{program} keeps exiting"));
                    return logs::quote(fault, &log)
                        .fix(format!("read the rest of {}", log.display()));
                }
            }
        }
    }
}

/// The daemon adds only labels that the Node lacks, and a server's role is not its to give.
async fn label(api: &Api, spec: &Spec, node: &Node) -> Result<(), String> {
    let own = spec.own.labels.iter().map(|label| (label.key.as_str(), label.value.as_str()));
    let role = spec.is_server().then_some(("node-role.kubernetes.io/control-plane", ""));
    let shown = kube::ResourceExt::labels(node);
    let missing =
        own.chain(role).filter(|&(key, value)| shown.get(key).is_none_or(|old| old != value));
    let missing: Map<_, _> = missing.map(|(key, value)| (key.into(), json!(value))).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let patch = Patch::Merge(json!({"metadata": {"labels": missing}}));
    kube::Api::<Node>::all(api.client())
        .patch(&spec.own.name, &PatchParams::default(), &patch)
        .await
        .map(drop)
        .map_err(reason)
}
