//! What `init` and `join` end with: write the record, start the agent, and wait until all is steady.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::Label;
use berth_state::{Durability, Record};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams};
use serde::{Deserialize, Serialize};
use serde_json::{Map, json};
use tokio::time::{Instant, sleep};

use super::service::AGENT;
use super::spec::{Shared, Spec};
use super::{Machine, RELAY, Wishes, ask};
use crate::api::{Api, ready_condition, reason};
use crate::create::fault_after;
use crate::files::{self, Owner, PRIVATE, bad_record};
use crate::process::Process;
use crate::programs::{Programs, Release, Source, Versions};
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
    /// A server's programs, which may be its `old` ones.
    pub(super) async fn obtain(
        &self,
        old: Option<&Programs>,
        shared: &Shared,
        progress: &dyn Fn(Progress),
    ) -> Result<(Programs, Versions), Fault> {
        let kept = old.filter(|kept| kept.check().is_ok());
        let programs = match (&self.programs, kept) {
            (None, Some(kept)) => kept.clone(),
            (Some(Source::Images(_)) | None, _) => {
                let release = Release::merge(self.wishes.release.as_ref(), shared.release.as_ref());
                (self.usual_programs)(release)?.obtain(progress).await?
            }
            (Some(source), _) => source.obtain(progress).await?,
        };
        let versions = programs.versions()?;
        let own = kept.filter(|&kept| *kept != programs).and_then(|kept| kept.versions().ok());
        // A server that is only started again may be one that an upgrade has yet to reach.
        let cluster = shared.versions.filter(|_| kept != Some(&programs));
        own.into_iter().chain(cluster).try_for_each(|before| versions.can_follow(before))?;
        Ok((programs, versions))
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
                Err(fault_after(fault, self.dismantle(false, release_leases, progress).await))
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
        // An administrator may have changed the others since.
        let is_new =
            |label: &&Label| !old.as_ref().is_some_and(|old| old.own.labels.contains(label));
        let role = Label::new("node-role.kubernetes.io/control-plane", "")
            .ok()
            .filter(|_| spec.is_server());
        let labels: Vec<_> = spec.own.labels.iter().filter(is_new).cloned().chain(role).collect();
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
            ready = self.await_steady(spec, stale, &labels) => ready,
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

    async fn await_steady(
        &self,
        spec: &Spec,
        since: Option<i64>,
        labels: &[Label],
    ) -> Result<(), Fault> {
        let (mut steady_since, mut told) = (None::<Instant>, String::new());
        while steady_since.is_none_or(|since| since.elapsed() < STEADY) {
            let probe =
                async { self.probe(spec, since, labels).await.map_err(|fault| fault.to_string()) };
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
    async fn probe(&self, spec: &Spec, since: Option<i64>, labels: &[Label]) -> Result<(), Fault> {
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
            label(&api, &node, labels).await?;
            api.ready_node(name, None, spec.shared.network).await
        };
        ask(&format!("find the node {name} ready"), reported).await?;
        if spec.is_server() {
            ask("find the default namespace filled", api.has_pod_defaults()).await?;
            ask("reach metrics.k8s.io", api.serves_metrics()).await?;
            ask("list the tenants", api.serves_tenants()).await?;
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
async fn label(api: &Api, node: &Node, labels: &[Label]) -> Result<(), String> {
    let missing = labels.iter().filter(|label| node.labels().get(&label.key) != Some(&label.value));
    let missing: Map<_, _> = missing.map(|label| (label.key.clone(), json!(label.value))).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let (nodes, patch) =
        (kube::Api::<Node>::all(api.client()), json!({"metadata": {"labels": missing}}));
    nodes
        .patch(&node.name_any(), &PatchParams::default(), &Patch::Merge(patch))
        .await
        .map(drop)
        .map_err(reason)
}
