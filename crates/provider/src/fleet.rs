//! Some virtual nodes of one API server. They share one watch of the pods, and one of the Nodes.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::convert::Infallible;
use std::net::SocketAddrV4;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_daemon::Change;
use berth_fault::Fault;
use berth_manifest::{Label, Taint};
use futures::StreamExt;
use kube::{Api, Client};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

use crate::bound::Bound;
use crate::{Provider, Room, nodes, worker};

/// How many pods are being seen to at any time.
const PODS_AT_ONCE: usize = 32;

pub struct Fleet<P> {
    pub client: Client,
    pub provider: P,
    pub nodes: BTreeMap<String, VirtualNode>,
    /// Besides the provider's own.
    pub taints: Vec<Taint>,
    /// Where the nodes' [`Kubelet`](crate::Kubelet) listens.
    pub kubelet: SocketAddrV4,
    pub room: Room,
    /// What a check at the start found. Each becomes an event on the nodes.
    pub warnings: Vec<Fault>,
}

#[derive(Clone)]
pub struct VirtualNode {
    pub labels: Vec<Label>,
}

impl<P: Provider> Fleet<P> {
    /// Registers the nodes, and sees to their pods. Returns only if it cannot begin.
    pub async fn serve(self) -> Result<Infallible, Fault> {
        let (fleet, trouble) = (Arc::new(self), watch::Sender::new(None));
        let known = nodes::survey(&fleet).await?;
        tracing::info!("serving {} {} node(s)", fleet.nodes.len(), P::NAME);
        tokio::select! {
            never = nodes::maintain(&fleet, known, trouble.subscribe()) => Ok(never),
            never = follow_pods(&fleet, &trouble) => Ok(never),
        }
    }

    /// The only node, whose own identity is then enough.
    pub(crate) fn only_node(&self) -> Option<&str> {
        self.nodes.keys().next().filter(|_| self.nodes.len() == 1).map(String::as_str)
    }
}

/// `trouble` is told why the provider cannot be reached, while that lasts.
async fn follow_pods<P: Provider>(
    fleet: &Arc<Fleet<P>>,
    trouble: &watch::Sender<Option<Fault>>,
) -> Infallible {
    let fields = match fleet.only_node() {
        Some(node) => format!("spec.nodeName={node}"),
        None => "spec.nodeName!=".into(),
    };
    let mut changes = pin!(berth_daemon::changes(Api::<Bound>::all(fleet.client.clone()), &fields));
    let mut sweeps = pin!(futures::stream::unfold(Duration::ZERO, |pause| async move {
        tokio::time::sleep(pause).await;
        Some((fleet.provider.holdings().await, fleet.provider.period()))
    }));
    let mut crew = Crew {
        fleet: fleet.clone(),
        turns: Arc::new(Semaphore::new(PODS_AT_ONCE)),
        pods: HashMap::new(),
        tasks: JoinSet::new(),
    };
    let mut is_listed = false;
    loop {
        tokio::select! {
            Some(change) = changes.next() => match change {
                Change::All(all) => {
                    crew.replace_all(all);
                    is_listed = true;
                }
                Change::Put(pod) => crew.put(pod),
                Change::Gone(pod) => crew.withdraw(pod.uid()),
                Change::Failed(fault) => tracing::warn!("{fault}"),
            },
            Some(ended) = crew.tasks.join_next() => match ended {
                Ok(uid) => drop(crew.pods.remove(&uid)),
                Err(error) => tracing::error!("a pod's task failed: {error}"),
            },
            // Before the pods are listed, everything would look like an orphan.
            Some(holdings) = sweeps.next(), if is_listed => {
                let fault = holdings.as_ref().err().cloned();
                if *trouble.borrow() != fault {
                    fault.iter().for_each(|fault| tracing::warn!("{fault}"));
                    trouble.send_replace(fault);
                }
                for uid in holdings.into_iter().flatten() {
                    if !crew.pods.contains_key(&uid) {
                        tracing::info!("removing what the deleted pod {uid} left behind");
                        crew.start(uid, None);
                    }
                }
            }
        }
    }
}

/// The pods' tasks. Each lasts until its pod has gone from both the API server and the provider.
struct Crew<P> {
    fleet: Arc<Fleet<P>>,
    turns: Arc<Semaphore>,
    pods: HashMap<String, watch::Sender<Option<Arc<Bound>>>>,
    tasks: JoinSet<String>,
}

impl<P: Provider> Crew<P> {
    /// No task runs before this returns, so the provider hears of every address first.
    fn replace_all(&mut self, all: Vec<Bound>) {
        let listed: HashSet<&str> = all.iter().map(Bound::uid).collect();
        let gone = self.pods.keys().filter(|uid| !listed.contains(uid.as_str()));
        gone.for_each(|uid| self.withdraw(uid));
        all.into_iter().for_each(|pod| self.put(pod));
    }

    fn put(&mut self, pod: Bound) {
        if let Some(task) = self.pods.get(pod.uid()) {
            task.send_replace(Some(Arc::new(pod)));
        } else if pod.node().is_some_and(|node| self.fleet.nodes.contains_key(&node)) {
            if let Some(address) = pod.address() {
                self.fleet.provider.adopt(pod.uid(), address);
            }
            self.start(pod.uid().into(), Some(Arc::new(pod)));
        }
    }

    fn withdraw(&self, uid: &str) {
        if let Some(task) = self.pods.get(uid) {
            task.send_replace(None);
        }
    }

    fn start(&mut self, uid: String, pod: Option<Arc<Bound>>) {
        let (sender, versions) = watch::channel(pod);
        self.pods.insert(uid.clone(), sender);
        self.tasks.spawn(worker::work(self.fleet.clone(), self.turns.clone(), uid, versions));
    }
}
