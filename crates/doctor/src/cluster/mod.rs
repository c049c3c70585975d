//! Findings from a cluster's API: one for each root cause, however many pods it holds up.
//!
//! [`gather`] reads a [`Snapshot`], and the rest is pure. Each stuck pod and each unready node is
//! diagnosed by itself, as a case. `blame` then links a case to the one that causes it, and the
//! cases with a like root become one finding.

mod blame;
mod chart;
mod events;
mod gather;
mod group;
mod nodes;
mod obstacles;
mod output;
mod own;
mod pod;
mod scheduling;
mod services;
mod symptoms;
#[cfg(test)]
mod tests;
mod trouble;

use std::collections::HashMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Event, Node, PersistentVolumeClaim, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;

pub use self::gather::{Unread, gather};
pub use self::output::{LOG_LINES, Log};
use self::pod::PodExt;
use crate::Finding;

/// The pods that the user asks about. Their causes may lie anywhere.
#[derive(Clone, Debug)]
pub enum Scope {
    Cluster,
    Namespace(String),
    Pod { namespace: String, name: String },
}

impl Scope {
    fn namespace(&self) -> Option<&str> {
        match self {
            Self::Cluster => None,
            Self::Namespace(namespace) | Self::Pod { namespace, .. } => Some(namespace),
        }
    }

    /// Whether the user asks about this very pod.
    fn names(&self, pod: &Pod) -> bool {
        matches!(self, Self::Pod { .. }) && self.covers(pod)
    }

    pub fn covers(&self, pod: &Pod) -> bool {
        self.namespace().is_none_or(|own| pod.metadata.namespace.as_deref() == Some(own))
            && !matches!(self, Self::Pod { name, .. } if pod.metadata.name.as_ref() != Some(name))
    }
}

/// What could be read of a cluster. `None` is not known, which is not the same as empty.
#[derive(Default)]
pub struct Snapshot {
    now: Timestamp,
    pods: Vec<Pod>,
    /// Whether `pods` has those of every namespace.
    has_every_pod: bool,
    /// By the uid of the object that they are about, oldest first.
    events: HashMap<String, Vec<Event>>,
    nodes: Option<Vec<Node>>,
    /// By namespace.
    claims: HashMap<String, Vec<PersistentVolumeClaim>>,
    services: Vec<Service>,
    slices: Option<Vec<EndpointSlice>>,
    logs: Vec<(Log, String)>,
    /// Whether the pods are those of `berth run`, which kubectl cannot reach.
    pub is_of_files: bool,
    /// What could not be read, and so was not checked.
    pub gaps: Vec<String>,
}

/// A stuck pod or an unready node, and what is wrong with it by its own account.
struct Case<'a> {
    subject: Subject<'a>,
    finding: Finding,
}

#[derive(Clone, Copy)]
enum Subject<'a> {
    Pod(&'a Pod),
    Node(&'a Node),
}

impl<'a> Case<'a> {
    fn pod(&self) -> Option<&'a Pod> {
        match self.subject {
            Subject::Pod(pod) => Some(pod),
            Subject::Node(_) => None,
        }
    }
}

impl Snapshot {
    pub fn new(pods: Vec<Pod>) -> Self {
        Self { now: Timestamp::now(), pods, ..Self::default() }
    }

    pub fn pods(&self) -> &[Pod] {
        &self.pods
    }

    pub fn findings(&self, scope: &Scope) -> Vec<Finding> {
        let nodes = self.nodes.iter().flatten().filter_map(|node| {
            Some(Case { subject: Subject::Node(node), finding: nodes::diagnose(node)? })
        });
        // A pod that has failed and been replaced is history, unless the user names it.
        let pods = self.pods.iter().filter(|pod| scope.names(pod) || !self.is_replaced(pod));
        // Each of these is checked against every node, and there may be thousands that are alike.
        let mut unscheduled = HashMap::new();
        let pods = pods.filter_map(|pod| {
            let diagnose = || symptoms::diagnose(self, pod);
            let owner = pod.controller().filter(|it| it.kind == "ReplicaSet" || it.kind == "Job");
            let said = pod.condition("PodScheduled").and_then(|it| it.message.as_ref());
            let finding = match owner.zip(said).filter(|_| pod.node().is_none()) {
                Some((owner, said)) => {
                    unscheduled.entry((&owner.uid, said)).or_insert_with(diagnose).clone()
                }
                None => diagnose(),
            };
            Some(Case { subject: Subject::Pod(pod), finding: finding? })
        });
        let mut cases: Vec<_> = nodes.chain(pods).collect();
        let roots = blame::roots(self, &mut cases);
        group::findings(&cases, &roots, scope)
    }

    fn is_replaced(&self, pod: &Pod) -> bool {
        let replaces = |other: &Pod| {
            other.controller().map(|it| &it.uid) == pod.controller().map(|it| &it.uid)
                && other.creation_timestamp() >= pod.creation_timestamp()
                && (other.phase() == "Succeeded" || other.is_ready())
        };
        pod.phase() == "Failed" && pod.controller().is_some() && self.pods.iter().any(replaces)
    }

    fn node(&self, name: &str) -> Option<&Node> {
        self.nodes.iter().flatten().find(|node| node.metadata.name.as_deref() == Some(name))
    }

    /// The pods that hold a share of the node.
    fn pods_on<'a>(&'a self, node: &'a str) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(move |pod| pod.node() == Some(node) && !pod.is_finished())
    }
}
