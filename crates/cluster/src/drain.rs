//! Emptying a node by eviction, so that PodDisruptionBudgets and grace periods are honoured.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_fault::{Code, Fault};
use futures::future::join_all;
use k8s_openapi::api::core::v1::{Node, PersistentVolume, Pod};
use kube::api::{EvictParams, ListParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{sleep, timeout};

use crate::api::{on_node, reason};

/// A refused eviction can only be tried again: no event says that it would now be allowed.
const PAUSE: Duration = Duration::from_millis(200);
/// For calls that must not hold up a removal, or the report of a failure.
const CALL_LIMIT: Duration = Duration::from_secs(10);

pub struct Drain<'a> {
    client: Client,
    node: &'a str,
    /// Whether it was this drain that cordoned the node.
    cordoned: bool,
    /// Why each pod is still there.
    remaining: BTreeMap<String, String>,
}

impl<'a> Drain<'a> {
    pub fn new(client: Client, node: &'a str) -> Self {
        Self { client, node, cordoned: false, remaining: BTreeMap::new() }
    }

    /// Returns once only the pods that belong to the node itself are left.
    pub async fn run(&mut self) -> Result<(), Fault> {
        let name = self.node;
        let failed = |error| {
            Fault::new(Code::NodeNotDrained, format!("cannot drain {name}")).evidence(reason(error))
        };
        let node = self.nodes().get_opt(name).await.map_err(failed)?;
        if node.is_some_and(|node| node.spec.unwrap_or_default().unschedulable != Some(true)) {
            self.cordoned = true;
            self.nodes().cordon(name).await.map_err(failed)?;
        }
        let pods = Api::<Pod>::all(self.client.clone());
        loop {
            let listed = pods.list(&on_node(name)).await.map_err(failed)?;
            let evictions = listed.iter().filter(|pod| must_move(pod)).map(|pod| self.evict(pod));
            self.remaining = join_all(evictions).await.into_iter().collect();
            if self.remaining.is_empty() {
                return Ok(());
            }
            sleep(PAUSE).await;
        }
    }

    /// Returns the pod's name, and why it has not gone yet.
    async fn evict(&self, pod: &Pod) -> (String, String) {
        let (namespace, name) = (pod.namespace().unwrap_or_default(), pod.name_any());
        let mut why = "it is still ending".to_owned();
        if pod.metadata.deletion_timestamp.is_none() {
            let pods = Api::<Pod>::namespaced(self.client.clone(), &namespace);
            if let Err(error) = pods.evict(&name, &EvictParams::default()).await {
                why = reason(error);
            }
        }
        (format!("{namespace}/{name}"), why)
    }

    pub fn obstacles(&self) -> impl Iterator<Item = String> {
        self.remaining.iter().map(|(pod, why)| format!("pod {pod}: {why}"))
    }

    /// Lets pods be scheduled to the node again.
    pub async fn undo(&self) -> Result<(), Fault> {
        if !self.cordoned {
            return Ok(());
        }
        match timeout(CALL_LIMIT, self.nodes().uncordon(self.node)).await {
            Ok(Ok(_)) => Ok(()),
            _ => Err(Fault::new(Code::ApiUnreachable, format!("{} is still cordoned", self.node))),
        }
    }

    /// The claims whose volumes are on this node alone, as far as the API server will say.
    pub async fn local_claims(&self) -> Vec<String> {
        let volumes = Api::<PersistentVolume>::all(self.client.clone());
        let listed = timeout(CALL_LIMIT, volumes.list(&ListParams::default())).await;
        let claim = |volume: PersistentVolume| {
            let spec = volume.spec?;
            let terms = spec.node_affinity?.required?.node_selector_terms;
            let mut rules = terms.into_iter().flat_map(|term| term.match_expressions).flatten();
            let is_here = rules.any(|rule| rule.values.is_some_and(|names| names == [self.node]));
            let claim = spec.claim_ref.filter(|_| is_here)?;
            Some(format!("{}/{}", claim.namespace?, claim.name?))
        };
        listed.into_iter().flatten().flatten().filter_map(claim).collect()
    }

    fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }
}

/// A DaemonSet's pod or a static one would only come back, and a finished one has nothing to lose.
fn must_move(pod: &Pod) -> bool {
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    !matches!(phase, Some("Succeeded" | "Failed"))
        && !pod.annotations().contains_key("kubernetes.io/config.mirror")
        && !pod.owner_references().iter().any(|owner| owner.kind == "DaemonSet")
}
