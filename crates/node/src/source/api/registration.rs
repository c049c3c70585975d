//! This node's Node object.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_image::Listed;
use berth_manifest::{Label, Taint};
use berth_network::Ipv4Net;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, NodeCondition};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::Instant;

use super::fitness::{Fitness, condition};
use super::{ApiSource, Change, fault};
use crate::admission::Offer;
use crate::host;
use crate::pressure::{self, Pressure};
use crate::share::Share;
use crate::source::Event;
use crate::tenant::Tenant;
use crate::view::REACH_ANNOTATION;

/// The Kubernetes release whose kubelet berth matches.
pub const KUBELET_VERSION: &str = "v1.34.3+berth";

/// The kubelet's period.
const STATUS_REPORT: Duration = Duration::from_secs(300);

/// How often the image store is checked for a change, and how many images the kubelet lists.
const IMAGE_CHECK: Duration = Duration::from_secs(10);
const IMAGES_LISTED: usize = 50;

const RETRY: Duration = Duration::from_secs(1);

/// Other tenants' pods change what is allocatable. Changes within this time make one report.
const COALESCING: Duration = Duration::from_millis(500);

/// Keeps the node registered and its status true, for ever.
pub async fn maintain(
    source: &ApiSource,
    tenant: &Tenant,
    fallback_range: Option<Ipv4Net>,
    kubelet_port: u16,
    labels: &[Label],
    taints: &[Taint],
) {
    let registration = Registration {
        room: watch::Sender::new(Share::open_to(tenant)),
        source,
        tenant,
        nodes: Api::all(source.calls.client.clone()),
        kubelet_port,
        labels,
        taints,
    };
    let (uid, uids) = watch::channel(None);
    let keep_status = async {
        let mut changes = source
            .calls
            .changes(registration.nodes.clone(), &format!("metadata.name={}", tenant.node.name));
        // The Node, once it is known whether there is one.
        let (mut known, mut due, mut labelled) = (None, Instant::now(), false);
        let (mut pressures, store) = (tenant.node.pressures.subscribe(), &tenant.node.images.store);
        let (mut image_check, mut images) =
            (tokio::time::interval(IMAGE_CHECK), store.last_change());
        let mut room = registration.room.subscribe();
        let mut ailments = tenant.node.ailments.watch();
        let mut recheck = tokio::time::interval(crate::ailments::RECHECK);
        recheck.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            let is_fit = Fitness::of(tenant).is_fit();
            let overdue = tokio::select! {
                Some(change) = changes.next() => {
                    match change {
                        Change::All(mut all) => known = Some(all.pop()),
                        Change::Put(node) => known = Some(Some(node)),
                        Change::Gone(_) => known = Some(None),
                        Change::Failed(fault) => tracing::warn!("{}", registration.explain(fault)),
                    }
                    if let Some(Some(node)) = &known {
                        tenant.offer.send_replace(Some(Offer::of(node)));
                    }
                    false
                }
                Ok(()) = pressures.changed() => false,
                Ok(()) = ailments.changed() => false,
                Ok(()) = room.changed() => false,
                // A network that failed is tried again, and the last working pod may have gone.
                _ = recheck.tick(), if !is_fit && matches!(known, Some(Some(_))) => false,
                _ = image_check.tick() => {
                    if std::mem::replace(&mut images, store.last_change()) == images {
                        continue;
                    }
                    true
                }
                () = tokio::time::sleep_until(due), if known.is_some() => true,
            };
            let outcome = match &known {
                None => continue,
                Some(None) => registration.create().await.map(|()| true),
                Some(Some(node)) => {
                    uid.send_if_modified(|uid| {
                        std::mem::replace(uid, node.metadata.uid.clone()) != *uid
                    });
                    let overdue = overdue || due <= Instant::now();
                    async {
                        // Once, and before the node is Ready: a label may be taken off later.
                        if !labelled {
                            registration.label(node).await?;
                            labelled = true;
                            source.events.about_node(Event::normal("Starting", "Starting berth."));
                        }
                        registration.update(node, fallback_range, overdue).await
                    }
                    .await
                }
            };
            match outcome {
                Ok(true) => due = Instant::now() + STATUS_REPORT,
                Ok(false) => {}
                Err(fault) => {
                    tracing::warn!("{}", registration.explain(fault));
                    due = Instant::now() + RETRY;
                }
            }
        }
    };
    let keep_lease = super::lease::keep(&source.calls, &tenant.node.name, uids);
    tokio::join!(keep_status, keep_lease, registration.keep_room());
}

/// An operator gives a node an extended resource by editing its capacity, and the node makes it
/// allocatable. These are the changes that are due; `None` withdraws a resource.
fn unshared_resources(node: &Node) -> BTreeMap<&String, Option<&Quantity>> {
    let Some(status) = &node.status else { return BTreeMap::new() };
    let (capacity, allocatable) = (status.capacity.as_ref(), status.allocatable.as_ref());
    let names = capacity.into_iter().chain(allocatable).flat_map(BTreeMap::keys);
    (names.filter(|name| crate::resources::is_extended(name)))
        .map(|name| (name, capacity.and_then(|all| all.get(name))))
        .filter(|&(name, amount)| allocatable.and_then(|all| all.get(name)) != amount)
        .collect()
}

struct Registration<'a> {
    source: &'a ApiSource,
    tenant: &'a Tenant,
    nodes: Api<Node>,
    kubelet_port: u16,
    labels: &'a [Label],
    taints: &'a [Taint],
    /// What is to be shown as allocatable.
    room: watch::Sender<Share>,
}

impl Registration<'_> {
    fn name(&self) -> &str {
        &self.tenant.node.name
    }

    fn explain(&self, fault: Fault) -> Fault {
        match fault.code {
            Code::ApiForbidden => fault.fix(format!("use the kubeconfig of system:node:{}, or set --node-name to the one that it is for", self.name())),
            _ => fault,
        }
    }

    fn labels(&self) -> BTreeMap<&str, &str> {
        let mut labels = BTreeMap::from([
            ("kubernetes.io/hostname", self.name()),
            ("kubernetes.io/os", "linux"),
            ("kubernetes.io/arch", host::architecture()),
            ("beta.kubernetes.io/os", "linux"),
            ("beta.kubernetes.io/arch", host::architecture()),
        ]);
        // Virtlet's manifests select their nodes by this.
        labels.extend(crate::vm::qemu().is_ok().then_some(("extraRuntime", "virtlet")));
        labels.extend(self.labels.iter().map(|Label { key, value }| (&**key, &**value)));
        labels
    }

    /// Completes a Node that an administrator made, or an earlier daemon with other flags.
    async fn label(&self, node: &Node) -> Result<(), Fault> {
        let mut missing = self.labels();
        missing.retain(|key, _| !node.labels().contains_key(*key));
        if missing.is_empty() {
            return Ok(());
        }
        let patch = Patch::Merge(json!({"metadata": {"labels": missing}}));
        let params = PatchParams::default();
        let patched = self.source.calls.make(self.nodes.patch(self.name(), &params, &patch)).await;
        match patched {
            // By a rule of the administrator's, which is no reason to stay unready.
            Err(kube::Error::Api(refusal)) if refusal.code == 422 => {
                tracing::warn!("the Node keeps its labels: {}", refusal.message);
                Ok(())
            }
            patched => patched.map(drop).map_err(|error| fault("label the node", &error)),
        }
    }

    async fn create(&self) -> Result<(), Fault> {
        let node = json!({
            "metadata": {
                "name": self.name(),
                "labels": self.labels(),
                "annotations": self.annotations(),
            },
            "spec": {"taints": self.taints},
            "status": self.status(&[]),
        });
        let node = serde_json::from_value(node)
            .map_err(|error| fault("register", &kube::Error::SerdeError(error)))?;
        match self.source.calls.make(self.nodes.create(&PostParams::default(), &node)).await {
            Err(error) if super::status_code(&error) != Some(409) => {
                Err(fault("register the node", &error))
            }
            _ => Ok(()),
        }
    }

    /// Reports the status if the Node shows another, or if `overdue`. True if it did.
    async fn update(
        &self,
        node: &Node,
        fallback_range: Option<Ipv4Net>,
        overdue: bool,
    ) -> Result<bool, Fault> {
        let given = node
            .spec
            .iter()
            .flat_map(|spec| spec.pod_cidrs.iter().flatten())
            .find_map(|range| range.parse().ok());
        if let Some(range) = given.or(fallback_range) {
            // A failure becomes the Ready condition's message.
            crate::network::take_range(self.tenant, range).await;
        }
        let shown = node
            .status
            .as_ref()
            .and_then(|status| status.conditions.as_deref())
            .unwrap_or_default();
        let differs = |ours: &NodeCondition| {
            !shown.iter().any(|theirs| {
                (&theirs.type_, &theirs.status, &theirs.message)
                    == (&ours.type_, &ours.status, &ours.message)
            })
        };
        let extended = unshared_resources(node);
        if !overdue
            && extended.is_empty()
            && self.shows_place(node)
            && !self.conditions(shown).iter().any(differs)
        {
            return Ok(false);
        }
        let mut status = self.status(shown);
        for (name, amount) in extended {
            status["allocatable"][name] = json!(amount);
        }
        status["images"] = self.images().await;
        status["addresses"]
            .as_array_mut()
            .into_iter()
            .for_each(|list| list.push(json!({"$patch": "replace"})));
        let (patch, params) = (
            Patch::Strategic(
                json!({"metadata": {"annotations": self.annotations()}, "status": status}),
            ),
            PatchParams::default(),
        );
        let patched =
            self.source.calls.make(self.nodes.patch_status(self.name(), &params, &patch)).await;
        patched.map(|_| true).map_err(|error| fault("report the node's status", &error))
    }

    /// Whether `node` has the right room, and to a tenant, the right address and port.
    fn shows_place(&self, node: &Node) -> bool {
        let Some(status) = &node.status else { return false };
        let amount = crate::resources::amount;
        let shows = |(name, ours): (&str, String)| {
            let shown = status.allocatable.as_ref().and_then(|all| all.get(name));
            shown.is_some_and(|shown| amount(name, shown) == amount(name, &Quantity(ours)))
        };
        let is_reached = || {
            let (ours, theirs) = (self.status(&[]), json!(status));
            ["addresses", "daemonEndpoints"].iter().all(|field| ours[field] == theirs[field])
        };
        let room = *self.room.borrow();
        room.quantities().all(shows) && (self.tenant.name.is_system() || is_reached())
    }

    async fn keep_room(&self) {
        let (tenant, mut turnover) = (self.tenant, self.tenant.node.pods.watch_turnover());
        loop {
            let coalesced = async {
                _ = turnover.changed().await;
                tokio::time::sleep(COALESCING).await;
            };
            tokio::select! {
                () = coalesced => {}
                () = tenant.shortage.notified() => {}
            }
            turnover.mark_unchanged();
            let room = Share::open_to(tenant);
            if self.room.send_if_modified(|old| std::mem::replace(old, room) != room) {
                tenant.share_out();
            }
        }
    }

    /// They go with the status, so that no node sees a new address with an old subnet.
    fn annotations(&self) -> Value {
        let site = self.tenant.network.site.as_ref();
        let site = site.filter(|site| site.delegation.pods.is_none());
        json!({REACH_ANNOTATION: site.map(|site| site.uplink.reach().to_string())})
    }

    fn status(&self, shown: &[NodeCondition]) -> Value {
        let node = &self.tenant.node;
        let quantities = |share: Share| BTreeMap::from_iter(share.quantities());
        json!({
            "capacity": quantities(Share::whole(node.capacity)),
            "allocatable": quantities(*self.room.borrow()),
            "conditions": self.conditions(shown),
            "addresses": [{"type": "InternalIP", "address": node.address}, {"type": "Hostname", "address": node.name}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.kubelet_port}},
            "nodeInfo": {
                "architecture": host::architecture(),
                "operatingSystem": "linux",
                "osImage": host::distribution(),
                "kernelVersion": host::kernel(),
                "bootID": berth_state::boot_id(),
                "machineID": host::machine_id(),
                "systemUUID": "",
                "kubeletVersion": KUBELET_VERSION,
                "kubeProxyVersion": "",
                "containerRuntimeVersion": concat!("berth://", env!("CARGO_PKG_VERSION")),
            },
        })
    }

    /// The largest images that this tenant may use, by which the scheduler prefers a node.
    async fn images(&self) -> Value {
        let (store, owner) = (self.tenant.node.images.store.clone(), self.tenant.image_owner());
        let mut images = BTreeMap::<_, BTreeSet<String>>::new();
        for listed in crate::blocking(move || store.list()).await.unwrap_or_default() {
            let Listed { reference, tenant, image, .. } = listed;
            if tenant.is_none_or(|tenant| tenant == owner) {
                let names = images.entry((image.size, image.id.to_string())).or_default();
                names.extend(image.repo_digest.into_iter().chain([reference.to_string()]));
            }
        }
        let largest = images.into_iter().rev().take(IMAGES_LISTED);
        largest.map(|((size, _), names)| json!({"names": names, "sizeBytes": size})).collect()
    }

    fn conditions(&self, shown: &[NodeCondition]) -> Vec<NodeCondition> {
        let present = pressure::present(&self.tenant.node);
        let mut conditions = Vec::from(Pressure::ALL.map(|pressure| {
            let holds = present.contains(&pressure);
            let (reason, message) = pressure.words(holds);
            condition(shown, pressure.condition(), holds, reason, message)
        }));
        conditions.extend(Fitness::of(self.tenant).conditions(shown));
        conditions
    }
}
