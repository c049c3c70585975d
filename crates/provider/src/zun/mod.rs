//! Pods as OpenStack Zun's capsules. Zun has no watch, so all pods share one listing each period.

mod api;
mod capsule;
mod http;
mod keystone;
mod listing;
mod ranges;
mod settings;
mod support;
mod template;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::Mutex;
use std::time::Duration;

use berth_daemon::{fault, patiently};
use berth_fault::Fault;
use berth_network::IpNet;
use berth_node::elsewhere::environments;
use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::{Client, ResourceExt};
use tokio::time::Instant;

use self::api::Api;
use self::capsule::{Capsule, OWNER_LABEL, reading};
use self::listing::Listing;
pub use self::settings::Settings;
use crate::report::{has_run, restart_policy};
use crate::{Provider, Report, Share, lock};

/// In periods. At the default of 5 s they are the kubelet's: from 10 s to 5 minutes, and anew
/// after 10 minutes.
const FIRST_BACK_OFF: u32 = 2;
const LONGEST_BACK_OFF: u32 = 60;
const FORGIVEN_AFTER: u32 = 120;
/// A deletion that Zun has accepted can still fail on its host.
const DELETE_AGAIN_AFTER: u32 = 12;

/// The virtual node, as its pods' variables describe it.
pub struct Place {
    pub client: Client,
    pub node: String,
    pub address: Ipv4Addr,
    pub capacity: Share,
}

pub struct Zun {
    api: Api,
    place: Place,
    /// The value of [`OWNER_LABEL`], which is also an annotation of the Node.
    owner: String,
    period: Duration,
    listing: Listing,
    /// By the pod's uid.
    histories: Mutex<HashMap<String, History>>,
}

/// What a restart may forget.
#[derive(Clone, Default)]
struct History {
    /// When a request last may have changed the pod's capsules.
    touched: Option<Instant>,
    /// The capsules that Zun has agreed to delete, and when.
    deleted: HashMap<String, Instant>,
    /// The pod's capsule, and when it was first listed.
    seen: Option<(String, Instant)>,
    failures: u32,
    /// When the present failure's back-off ends.
    next_try: Option<Instant>,
    /// Why the last capsule was not made.
    refusal: Option<Fault>,
}

impl Zun {
    pub async fn connect(
        settings: Settings,
        place: Place,
        period: Duration,
    ) -> Result<Self, Fault> {
        let api = Api::connect(settings).await?;
        let owner = owner(&place).await?;
        tracing::info!(
            "Zun is at microversion 1.{}; our capsules have {OWNER_LABEL}={owner}",
            api.microversion
        );
        let listing = Listing::new(owner.clone(), period);
        Ok(Self { api, place, owner, period, listing, histories: Mutex::default() })
    }

    /// Whatever will keep capsules and the cluster from reaching each other.
    pub async fn check_ranges(&self, pod_ranges: &[IpNet]) -> Vec<Fault> {
        ranges::check(&self.api.session, &self.place.client, pod_ranges).await
    }

    fn history<T>(&self, uid: &str, act: impl FnOnce(&mut History) -> T) -> T {
        act(lock(&self.histories).entry(uid.into()).or_default())
    }

    async fn capsules(&self, uid: &str) -> Result<Vec<Capsule>, Fault> {
        let listed = self.listing.since(&self.api, self.history(uid, |it| it.touched)).await?;
        Ok(listed.get(uid).cloned().unwrap_or_default())
    }

    async fn create(&self, pod: &Pod, uid: &str) -> Result<Report, Fault> {
        if has_run(pod) && restart_policy(pod) == "Never" {
            let fault = reading("the pod's capsule has gone".into(), "Zun no longer lists it");
            return Ok(Report::lost(pod, Some(fault.fix("create the pod again"))));
        }
        if let Some(fault) = support::refusal(pod, self.api.microversion) {
            return Ok(Report::held(fault, None));
        }
        let History { refusal, next_try, .. } = self.history(uid, |history| history.clone());
        if let Some(fault) = refusal.filter(|_| next_try > Some(Instant::now())) {
            return Ok(Report::held(fault, Some(self.period)));
        }
        let Place { client, address, capacity, .. } = &self.place;
        let variables = match environments(client, pod, *address, *capacity).await {
            Ok(variables) => variables,
            Err(fault) => return Ok(Report::held(fault, Some(self.period))),
        };
        let answer = self.api.create(&template::template(pod, &self.owner, &variables)).await;
        let refusal = match answer {
            Ok(answer) if answer.status.is_success() => None,
            Ok(answer) => {
                // Zun quotes what it refuses, and any variable may be from a Secret.
                let values = variables.values().flat_map(|all| all.0.values());
                let values = values.filter(|value| value.len() >= 6);
                let words =
                    values.fold(answer.complaint(), |words, value| words.replace(value, "***"));
                Some(reading("Zun did not accept the capsule".into(), &words))
            }
            Err(fault) => Some(fault),
        };
        self.history(uid, |history| {
            history.next_try = refusal.as_ref().map(|_| history.back_off(self.period));
            (history.touched, history.refusal) = (Some(Instant::now()), refusal.clone());
        });
        let recheck = Some(self.period.min(Duration::from_secs(1)));
        Ok(Report { fault: refusal, recheck, ..Report::default() })
    }

    async fn delete(&self, uid: &str, capsule: &Capsule) -> Result<(), Fault> {
        let asked = self.history(uid, |history| history.deleted.get(&capsule.uuid).copied());
        if asked.is_none_or(|asked| asked.elapsed() > self.period * DELETE_AGAIN_AFTER) {
            self.api.delete(&capsule.uuid).await?;
            self.history(uid, |history| {
                history.deleted.insert(capsule.uuid.clone(), Instant::now())
            });
        }
        Ok(())
    }
}

/// What the Node records, or else a new one.
async fn owner(place: &Place) -> Result<String, Fault> {
    let node = patiently(kube::Api::<Node>::all(place.client.clone()).get_opt(&place.node)).await;
    let node = node.map_err(|error| fault("read the Node", &error))?;
    if let Some(owner) = node.as_ref().and_then(recorded_owner) {
        return Ok(owner.into());
    }
    // Of all that a node may read, this best tells one cluster from another.
    let services = kube::Api::<Service>::namespaced(place.client.clone(), "default");
    let cluster = patiently(services.get("kubernetes")).await;
    let cluster = cluster.map_err(|error| fault("read the Service default/kubernetes", &error))?;
    Ok(format!("{}/{}", cluster.uid().unwrap_or_default(), place.node))
}

/// A copy of another Node must not take that one's capsules for its own orphans.
fn recorded_owner(node: &Node) -> Option<&str> {
    let owner = node.annotations().get(OWNER_LABEL)?;
    (owner.split_once('/')?.1 == node.name_any()).then_some(owner.as_str())
}

/// Of a pod's capsules, which are oldest first.
fn to_keep<'a>(pod: &Pod, capsules: &'a [Capsule]) -> Option<&'a Capsule> {
    capsules.iter().find(|capsule| capsule.is_shown_by(pod)).or(capsules.first())
}

impl History {
    /// How the pod stands `now`. If its capsule is spent, `next_try` says when to replace it.
    fn observe(&mut self, pod: &Pod, capsule: &Capsule, period: Duration, now: Instant) -> Report {
        if self.seen.as_ref().is_some_and(|(uuid, _)| *uuid != capsule.uuid) {
            self.seen = None;
        }
        if self.seen.is_none() {
            self.next_try = None;
        }
        let since = self.seen.get_or_insert_with(|| (capsule.uuid.clone(), now)).1;
        let (report, is_spent) = capsule.report_at(pod, now - since);
        // A request that fails halfway leaves a capsule that no host will hear of.
        self.refusal.take_if(|_| !capsule.is_only_stored());
        let known = self.next_try;
        self.next_try = is_spent.then(|| known.unwrap_or_else(|| self.back_off(period)));
        Report { fault: report.fault.or(self.refusal.clone()), ..report }
    }

    /// Counts a failure, and says when to try again.
    fn back_off(&mut self, period: Duration) -> Instant {
        if self.touched.is_some_and(|made| made.elapsed() > period * FORGIVEN_AFTER) {
            self.failures = 0;
        }
        let periods = (FIRST_BACK_OFF << self.failures.min(16)).min(LONGEST_BACK_OFF);
        self.failures += 1;
        Instant::now() + period * periods
    }
}

impl Provider for Zun {
    const NAME: &str = "zun";
    const TAINT_VALUE: &str = "openstack";

    fn period(&self) -> Duration {
        self.period
    }

    fn annotations(&self) -> BTreeMap<&str, &str> {
        BTreeMap::from([(OWNER_LABEL, self.owner.as_str())])
    }

    async fn run(&self, pod: &Pod) -> Result<Report, Fault> {
        let uid = pod.uid().unwrap_or_default();
        let capsules = self.capsules(&uid).await?;
        let deleted = self.history(&uid, |history| {
            history.deleted.retain(|uuid, _| capsules.iter().any(|it| it.uuid == *uuid));
            history.deleted.clone()
        });
        let Some(capsule) = to_keep(pod, &capsules) else {
            return self.create(pod, &uid).await;
        };
        // From a request that seemed to have failed, and was only slow.
        for twin in capsules.iter().filter(|it| it.uuid != capsule.uuid) {
            self.delete(&uid, twin).await?;
        }
        let (mut report, next_try) = self.history(&uid, |history| {
            (history.observe(pod, capsule, self.period, Instant::now()), history.next_try)
        });
        report.notices.extend(support::notices(pod));
        if next_try.is_some_and(|due| due <= Instant::now()) || deleted.contains_key(&capsule.uuid)
        {
            self.delete(&uid, capsule).await?;
        }
        Ok(Report { recheck: Some(self.period), ..report })
    }

    async fn remove(&self, uid: &str) -> Result<bool, Fault> {
        let capsules = self.capsules(uid).await?;
        for capsule in &capsules {
            self.delete(uid, capsule).await?;
        }
        if capsules.is_empty() {
            lock(&self.histories).remove(uid);
        }
        Ok(capsules.is_empty())
    }

    async fn holdings(&self) -> Result<Vec<String>, Fault> {
        Ok(self.listing.since(&self.api, None).await?.keys().cloned().collect())
    }
}
