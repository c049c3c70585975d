//! `berth join`: becoming a worker or a further server, by Kubernetes' TLS bootstrap.

use std::net::SocketAddrV4;

use berth_fault::{Code, Fault};
use berth_state::Durability;
use k8s_openapi::api::authentication::v1::SelfSubjectReview;
use k8s_openapi::api::core::v1::{ConfigMap, Node};
use serde_json::{Map, json};

use super::discovery::{self, Discovery};
use super::settings::conflict;
use super::spec::{Own, Shared, Spec};
use super::{
    AuthorityHash, Machine, Outcome, Plan, ServerKey, ServiceProxy, Token, ask, checks,
    credentials, reset,
};
use crate::api::{Api, Caller, Signer, address_of, reason};
use crate::files::{self, PRIVATE};
use crate::pki::{self, Pki};
use crate::supervisor::API_PORT;
use crate::{Interrupt, Progress};

/// The way into a cluster.
pub struct Entry {
    /// `HOST[:PORT]`, or a URL.
    pub server: String,
    pub token: Token,
    pub authority: AuthorityHash,
    /// With this, the machine becomes a server.
    pub server_key: Option<ServerKey>,
}

impl Machine {
    /// Returns when the node is steadily ready. With `None`, it is for the cluster that the machine is in.
    pub async fn join(
        &self,
        plan: Plan<'_>,
        entry: Option<Entry>,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<Outcome, Fault> {
        let work = async {
            progress(Progress::Phase("Checking this machine".into()));
            let (mut spec, is_renewed) = match (self.stored()?, &entry) {
                (None, Some(entry)) => (self.enter(&plan, entry, progress).await?, true),
                _ => self.reenter(&plan, entry.as_ref()).await?,
            };
            if spec.is_server() || entry.as_ref().is_some_and(|entry| entry.server_key.is_some()) {
                spec.programs =
                    Some(plan.obtain(spec.programs.as_ref(), &spec.shared, progress).await?.0);
            } else if let Some(archive @ crate::Source::Archive(_)) = &plan.programs {
                // For its images.
                archive.obtain(progress).await?;
            }
            self.launch(&spec, is_renewed, progress).await
        };
        self.attempt(work, plan.release_leases, progress, interrupt).await
    }

    /// Writes the machine's credentials, and returns its record less any programs.
    async fn enter(
        &self,
        plan: &Plan<'_>,
        entry: &Entry,
        progress: &dyn Fn(Progress),
    ) -> Result<Spec, Fault> {
        let (server, authority, api) = entry.knock().await?;
        let theirs = ask("read the cluster's settings", Shared::read(&api)).await?;
        let (shared, mut faults) = settle(plan, theirs.as_ref(), &Shared::default());
        let spec = Spec {
            own: plan.wishes.own(None, Some(*server.ip())).await?,
            shared,
            programs: None,
            environment: Spec::environment(None),
            is_foreign: theirs.is_none(),
            entry: server,
            docker_config: plan.docker_config.clone(),
            owner: plan.owner,
            was_forwarding: reset::is_forwarding(),
        };
        faults.extend(self.check_host(&spec, entry.server_key.is_some()).await?);
        if entry.server_key.is_none() {
            faults.extend(spec.own.overreach(None));
        }
        if let Some(floating) = spec.shared.floating_address.filter(|_| entry.server_key.is_some())
        {
            faults.extend(checks::can_float(floating, spec.own.address).await.err());
        }
        checks::all_of(faults)?;
        if spec.is_foreign
            && spec.shared.service_proxy == ServiceProxy::Builtin
            && runs_kube_proxy(&api).await
        {
            let advice = "the cluster runs kube-proxy, which will serve Services here beside berth. \
                          To leave them to it, join again with --service-proxy kube-proxy";
            progress(Progress::Warning(advice.into()));
        }
        let authorities = match &entry.server_key {
            Some(key) => Some(key.fetch(&api, &entry.token).await?),
            None => None,
        };

        progress(Progress::Phase(format!("Getting a certificate for {}", spec.own.name)));
        files::make_folder(&self.home.pki_folder(), PRIVATE)?;
        files::write_secret(&self.pki().path("ca.crt"), &authority, Durability::Durable)?;
        self.keep_credential(
            Signer::Client,
            &credentials::request(&api, &spec.own, Signer::Client).await?,
        )?;
        let as_node = self.as_node()?.api(server)?;
        claim_name(&as_node, &spec.own).await?;
        match self.learn_servers(&as_node).await {
            Err(fault) if spec.is_foreign && fault.code == Code::ApiForbidden => {
                let advice = "pods here will have no Services, and no way to other nodes, until an \
                              administrator runs: berth manifests | kubectl apply -f -";
                progress(Progress::Warning(advice.into()));
            }
            learnt => learnt?,
        }
        match authorities {
            Some(authorities) => Pki::import(&self.home.pki_folder(), &authorities)?,
            None if spec.is_foreign => {}
            None => self.keep_credential(
                Signer::Serving,
                &credentials::request(&as_node, &spec.own, Signer::Serving).await?,
            )?,
        }
        Ok(spec)
    }

    /// Uses the token only if the node's certificate has expired, and says whether it did.
    async fn reenter(&self, plan: &Plan<'_>, entry: Option<&Entry>) -> Result<(Spec, bool), Fault> {
        let old = self.spec()?;
        let elsewhere =
            |summary| Fault::new(Code::MachineNotJoined, summary).fix("run `berth reset` first");
        if entry.is_some_and(|entry| {
            Some(entry.authority)
                != self.authority().ok().and_then(|pem| AuthorityHash::of_pem(&pem))
        }) {
            return Err(elsewhere("this machine is in another cluster"));
        }
        if entry.is_some_and(|entry| entry.server_key.is_some()) && !old.is_server() {
            return Err(elsewhere("this machine is a worker, and cannot become a server as it is"));
        }
        let (shared, mut faults) =
            settle(plan, Some(&old.shared).filter(|_| !old.is_foreign), &old.shared);
        let own = plan.wishes.own(Some(&old.own), None).await?;
        if !old.is_server() {
            faults.extend(own.overreach(Some(&old.own)));
        }
        checks::all_of(faults)?;
        let mut spec = Spec { own, shared, environment: Spec::environment(Some(&old)), ..old };
        if let Some(entry) = entry.filter(|_| !spec.is_server()) {
            spec.entry = entry.resolve().await?;
        }
        if spec.is_server()
            || self.life_of(Signer::Client).is_some_and(|(_, ends)| ends > pki::unix_time())
        {
            return Ok((spec, false));
        }
        let (.., api) = entry.ok_or_else(credentials::expired)?.knock().await?;
        self.keep_credential(
            Signer::Client,
            &credentials::request(&api, &spec.own, Signer::Client).await?,
        )?;
        Ok((spec, true))
    }
}

impl Entry {
    /// Returns the server's address, its authority, and a client with a token that it accepts.
    async fn knock(&self) -> Result<(SocketAddrV4, String, Api), Fault> {
        let server = self.resolve().await?;
        let Discovery { authority, skew } = discovery::discover(server, self.authority).await?;
        checks::clock(skew)?;
        let api = Caller::with_token(&authority, self.token.to_string()).api(server)?;
        let reviews = kube::Api::<SelfSubjectReview>::all(api.client());
        match berth_daemon::patiently(reviews.create(&<_>::default(), &<_>::default())).await {
            Ok(_) => Ok((server, authority, api)),
            Err(kube::Error::Api(status)) if status.code == 401 => {
                let summary = format!("the token {} is wrong, or has expired", self.token.id());
                Err(Fault::new(Code::TokenRefused, summary)
                    .fix("make a new one on a server: berth token"))
            }
            Err(error) if berth_fault::chain(&error).contains("invalid peer certificate") => {
                let summary =
                    format!("{server} has no good certificate of the cluster's authority");
                Err(Fault::new(Code::AuthorityMismatch, summary)
                    .caused_by(&error)
                    .fix("check what has that address"))
            }
            Err(error) => Err(berth_daemon::fault(&format!("show the token to {server}"), &error)),
        }
    }

    async fn resolve(&self) -> Result<SocketAddrV4, Fault> {
        let text = self.server.trim().trim_start_matches("https://").trim_end_matches('/');
        let place = if text.contains(':') { text.into() } else { format!("{text}:{API_PORT}") };
        let found = tokio::net::lookup_host(&place)
            .await
            .into_iter()
            .flatten()
            .find_map(crate::sockets::ipv4);
        found.ok_or_else(|| {
            Fault::new(
                Code::ApiUnreachable,
                format!("{} leads to no IPv4 address", berth_manifest::quoted(&self.server)),
            )
            .fix("write the server as HOST or HOST:PORT")
        })
    }
}

/// The settings to run with: the cluster's own, which no wish may contradict, or else the wishes over `base`.
fn settle(plan: &Plan, cluster: Option<&Shared>, base: &Shared) -> (Shared, Vec<Fault>) {
    let wished = plan.wishes.shared(cluster.unwrap_or(base));
    let mut faults = plan.wishes.contradictions(&wished);
    let Some(cluster) = cluster else { return (wished, faults) };
    faults.extend(cluster.differences(&wished).into_iter().map(|(key, value)| {
        conflict(format!("the cluster's {key} is {value}"))
            .fix("leave it out here: only `berth init` on a server sets it")
    }));
    (cluster.clone(), faults)
}

/// kubeadm lets a token see this much of it.
async fn runs_kube_proxy(api: &Api) -> bool {
    let maps = kube::Api::<ConfigMap>::namespaced(api.client(), "kube-system");
    berth_daemon::patiently(maps.get("kube-proxy")).await.is_ok()
}

/// Boards from one image all have the same host name. Whichever makes the Node first has it.
async fn claim_name(api: &Api, own: &Own) -> Result<(), Fault> {
    let labels = own.labels.iter().filter(|label| label.is_open_to_nodes());
    let labels: Map<_, _> = labels.map(|label| (label.key.clone(), json!(label.value))).collect();
    let node = json!({
        "metadata": {"name": own.name, "labels": labels},
        "spec": {"taints": own.taints},
        "status": {"addresses": [{"type": "InternalIP", "address": own.address}]},
    });
    let nodes = kube::Api::<Node>::all(api.client());
    let claim = async {
        let node = serde_json::from_value(node).map_err(|error| error.to_string())?;
        match nodes.create(&<_>::default(), &node).await {
            Err(kube::Error::Api(status)) if status.code == 409 => nodes.get(&own.name).await,
            made => made,
        }
        .map_err(reason)
    };
    match address_of(&ask("make the Node", claim).await?).filter(|&address| address != own.address)
    {
        Some(address) => {
            Err(conflict(format!("another machine, {address}, is in the cluster as {}", own.name))
                .fix(format!(
                    "set --node-name, or if that machine is gone: kubectl delete node {}",
                    own.name
                )))
        }
        None => Ok(()),
    }
}
