//! A fleet's Node objects and their leases.

mod description;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use berth_daemon::{Mirror, Name, fault, patiently};
use berth_fault::{Code, Fault};
use berth_manifest::placement::PROVIDER_LABEL;
use berth_node::elsewhere::{self, LEASE_RENEWAL, amount};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::{Node, NodeCondition, ObjectReference, Taint};
use kube::api::{ListParams, Patch, PatchParams};
use kube::{Api, ResourceExt};
use serde_json::json;
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;
use tokio::time::Instant;

use self::description::conditions;
use crate::{Fleet, Provider, Share, TAINT, events};

/// Apart from the pods' calls, so that no burst of pods can make a node seem dead.
const NODES_AT_ONCE: usize = 32;
const RETRY: Duration = Duration::from_secs(1);

/// What a Node shows.
#[derive(PartialEq)]
pub struct Shown {
    uid: String,
    provider: Option<String>,
    has_reported: bool,
    taints: Vec<Taint>,
    conditions: Vec<NodeCondition>,
    allocatable: Share,
}

impl Shown {
    fn of(node: Node) -> Option<Arc<Self>> {
        let (uid, provider) = (node.uid()?, node.labels().get(PROVIDER_LABEL).cloned());
        let status = node.status.unwrap_or_default();
        let mut allocatable = Share::default();
        for ((name, _), shown) in Share::default().amounts().zip(&mut allocatable.0) {
            let quantity = status.allocatable.as_ref().and_then(|all| all.get(name));
            *shown = quantity.map_or(0, |quantity| amount(name, quantity));
        }
        Some(Arc::new(Self {
            uid,
            provider,
            has_reported: status.node_info.is_some_and(|info| !info.kubelet_version.is_empty()),
            taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
            conditions: status.conditions.unwrap_or_default(),
            allocatable,
        }))
    }

    /// To take over a machine's Node would be to report on its pods, and delete them.
    fn check_owner<P: Provider>(&self, name: &str) -> Result<(), Fault> {
        if !self.has_reported || self.provider.as_deref() == Some(P::NAME) {
            return Ok(());
        }
        let summary = format!("the Node {name} exists, and is no {} node", P::NAME);
        Err(Fault::new(Code::ObjectConflict, summary)
            .evidence(format!("it lacks the label {PROVIDER_LABEL}={}", P::NAME))
            .fix("choose another --node-name, or delete that Node"))
    }
}

/// Lists the Nodes, and fails if one of the fleet's is someone else's.
pub async fn survey<P: Provider>(fleet: &Fleet<P>) -> Result<Mirror<Arc<Shown>>, Fault> {
    let api = Api::<Node>::all(fleet.client.clone());
    // A watch would try for ever with credentials that are not enough.
    let (trial, mut known) = match fleet.only_node() {
        Some(name) => (format!("metadata.name={name}"), Mirror::one(api.clone(), name, Shown::of)),
        None => (String::new(), Mirror::all(api.clone(), Shown::of)),
    };
    let trial = ListParams::default().fields(&trial).limit(1);
    patiently(api.list_metadata(&trial))
        .await
        .map_err(|error| explain("list the Nodes", &error))?;
    known.listed().await;
    for (Name { name, .. }, shown) in known.objects() {
        if fleet.nodes.contains_key(name) {
            shown.check_owner::<P>(name)?;
        }
    }
    Ok(known)
}

/// `trouble` says why the provider cannot start pods.
pub async fn maintain<P: Provider>(
    fleet: &Arc<Fleet<P>>,
    mut known: Mirror<Arc<Shown>>,
    trouble: watch::Receiver<Option<Fault>>,
) -> Infallible {
    let (mut tasks, mut inboxes) = (JoinSet::new(), BTreeMap::new());
    let turns = Arc::new(Semaphore::new(NODES_AT_ONCE));
    for name in fleet.nodes.keys() {
        let key = Name::new("", name);
        let (inbox, shown) = watch::channel(known.objects().get(&key).cloned());
        let keeper = Keeper { fleet: fleet.clone(), name: name.clone(), reported: None, warned: 0 };
        tasks.spawn(keeper.keep(turns.clone(), shown, trouble.clone()));
        inboxes.insert(key, inbox);
    }
    loop {
        for (name, _) in known.changed().await {
            if let Some(inbox) = inboxes.get(&name) {
                inbox.send_replace(known.objects().get(&name).cloned());
            }
        }
    }
}

/// `kubectl describe` looks for a Node's events by its name in place of a uid.
fn reference(name: &str) -> ObjectReference {
    let (kind, name) = (Some("Node".into()), Some(name.to_owned()));
    ObjectReference { kind, uid: name.clone(), name, ..ObjectReference::default() }
}

struct Keeper<P> {
    fleet: Arc<Fleet<P>>,
    name: String,
    /// The uid of the Node to which this process has given its labels and its address.
    reported: Option<String>,
    /// How many of the fleet's warnings have their event.
    warned: usize,
}

impl<P: Provider> Keeper<P> {
    async fn keep(
        mut self,
        turns: Arc<Semaphore>,
        mut shown: watch::Receiver<Option<Arc<Shown>>>,
        mut trouble: watch::Receiver<Option<Fault>>,
    ) {
        let mut renewal = Instant::now();
        loop {
            let turn = turns.acquire().await;
            let (node, fault) =
                (shown.borrow_and_update().clone(), trouble.borrow_and_update().clone());
            let step = async {
                let Some(node) = node else { return self.create(fault).await };
                node.check_owner::<P>(&self.name)?;
                if renewal <= Instant::now() {
                    self.renew(&node).await?;
                    renewal = Instant::now() + LEASE_RENEWAL;
                }
                self.update(&node, fault).await?;
                while let Some(warning) = self.fleet.warnings.get(self.warned) {
                    events::warn(&self.fleet.client, reference(&self.name), warning).await?;
                    self.warned += 1;
                }
                Ok(())
            };
            let due = match Box::pin(step).await {
                Ok(()) => renewal.max(Instant::now() + RETRY),
                Err(fault) => {
                    tracing::warn!("node {}: {fault}", self.name);
                    Instant::now() + RETRY
                }
            };
            drop(turn);
            tokio::select! {
                Ok(()) = shown.changed() => {}
                Ok(()) = trouble.changed() => {}
                () = tokio::time::sleep_until(due) => {}
            }
        }
    }

    async fn create(&mut self, trouble: Option<Fault>) -> Result<(), Fault> {
        let annotations = self.fleet.provider.annotations();
        let node = json!({
            "metadata": {"name": self.name, "labels": self.labels(), "annotations": annotations},
            "spec": {"taints": self.taints()},
            "status": self.status(conditions(&[], trouble)),
        });
        let created = async {
            let node = serde_json::from_value(node).map_err(kube::Error::SerdeError)?;
            self.api().create(&<_>::default(), &node).await
        };
        match patiently(created).await {
            Ok(node) => self.reported = node.uid(),
            Err(kube::Error::Api(status)) if status.code == 409 => {}
            Err(error) => return Err(explain("register the node", &error)),
        }
        Ok(())
    }

    async fn update(&mut self, node: &Shown, trouble: Option<Fault>) -> Result<(), Fault> {
        let (api, params) = (self.api(), PatchParams::default());
        let conditions = conditions(&node.conditions, trouble);
        let is_shown = |ours: &NodeCondition| {
            let words =
                |it: &NodeCondition| (it.type_.clone(), it.status.clone(), it.message.clone());
            node.conditions.iter().any(|theirs| words(theirs) == words(ours))
        };
        if self.reported.as_ref() != Some(&node.uid) {
            let annotations = self.fleet.provider.annotations();
            let mut patch =
                json!({"metadata": {"labels": self.labels(), "annotations": annotations}});
            // An administrator made it. If it has ever reported, its taints are theirs to edit.
            if !node.has_reported && !node.taints.iter().any(|taint| taint.key == TAINT) {
                let theirs = node.taints.iter().map(|taint| json!(taint));
                patch["spec"] = json!({"taints": Vec::from_iter(theirs.chain(self.taints()))});
            }
            let patched = patiently(api.patch(&self.name, &params, &Patch::Merge(patch))).await;
            patched.map_err(|error| explain("label and taint the node", &error))?;
        } else if conditions.iter().all(is_shown)
            && node.allocatable.quantities().eq(self
                .fleet
                .room
                .allocatable(&self.name)
                .quantities())
        {
            return Ok(());
        }
        let mut status = self.status(conditions);
        status["addresses"].as_array_mut().into_iter().for_each(|list| {
            list.push(json!({"$patch": "replace"}));
        });
        let patch = Patch::Strategic(json!({"status": status}));
        let patched = patiently(api.patch_status(&self.name, &params, &patch)).await;
        patched.map_err(|error| explain("report the node's status", &error))?;
        self.reported = Some(node.uid.clone());
        Ok(())
    }

    async fn renew(&self, node: &Shown) -> Result<(), Fault> {
        let leases = Api::<Lease>::namespaced(self.fleet.client.clone(), "kube-node-lease");
        let lease = Patch::Apply(elsewhere::lease(&self.name, &node.uid));
        let renewed =
            patiently(leases.patch(&self.name, &PatchParams::apply("berth").force(), &lease)).await;
        renewed.map(drop).map_err(|error| explain("renew the node's lease", &error))
    }

    fn api(&self) -> Api<Node> {
        Api::all(self.fleet.client.clone())
    }
}

fn explain(what: &str, error: &kube::Error) -> Fault {
    match fault(what, error) {
        fault if fault.code == Code::ApiForbidden => fault.fix(
            "use the kubeconfig of system:node:NAME for one node that it may register, or an administrator's",
        ),
        fault => fault,
    }
}
