//! Adding a node to a running cluster, and taking one away.

use std::pin::pin;

use berth_fault::{Code, Fault};
use berth_state::host_tag;

use crate::cluster::{Cluster, State};
use crate::create::fault_after;
use crate::delete::ReleaseLeases;
use crate::drain::Drain;
use crate::files::FolderLock;
use crate::settings::NodeSettings;
use crate::spec::{NodeSpec, Spec};
use crate::supervisor::Request;
use crate::{Interrupt, Progress, ranges};

impl Cluster {
    /// Returns the new node's name once a pod can start on it. A failure leaves no new node.
    pub async fn add_node(
        &self,
        settings: NodeSettings,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<String, Fault> {
        let (_lock, spec) = self.lock_running()?;
        let full = |reason| {
            Fault::new(Code::AddressRangeFull, format!("{} has no room for a node", self.name()))
                .evidence(reason)
        };
        ranges::check_room(spec.pod_range, spec.nodes.len() + 1).map_err(full)?;
        let index =
            spec.free_index().ok_or_else(|| full(format!("it has {}", spec.nodes.len())))?;
        let name = self.name().node(index);
        progress(Progress::Phase(format!("Starting {name}")));
        let request =
            Request::AddNode(NodeSpec { index, settings: spec.later_nodes.with(settings) });
        let interrupted = tokio::select! {
            added = request.send(self) => return added.map(|()| name),
            fault = self.interrupted(interrupt, "adding a node to") => fault,
        };
        Err(fault_after(interrupted, Request::RemoveNode(index).send(self).await))
    }

    /// Evicts the pods of `node`, unless `force` is set, and removes it with its storage. Returns
    /// its full name. If `interrupt` completes during the eviction, the node stays in service.
    pub async fn remove_node(
        &self,
        node: &str,
        force: bool,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<String, Fault> {
        let (_lock, spec) = self.lock_running()?;
        let index = self.find_node(&spec, node)?;
        let (cluster, name) = (self.name(), self.name().node(index));
        if spec.nodes.len() == 1 {
            return Err(Fault::new(Code::ObjectConflict, format!("{name} is the only node"))
                .fix(format!("add another first, or run: berth cluster delete {cluster}")));
        }
        let mut drain = Drain::new(self.api(&spec).await?.client(), &name);
        if !force {
            progress(Progress::Phase(format!("Draining {name}")));
            let interrupt = pin!(interrupt);
            let drained = tokio::select! {
                drained = drain.run() => drained,
                why = interrupt => {
                    Err(Fault::new(Code::NodeNotDrained, format!("{why} while draining {name}")))
                }
            };
            if let Err(fault) = drained {
                let fix = "let those pods go, raise --timeout, or end them at once with --force";
                let fault = drain.obstacles().fold(fault, Fault::evidence).fix(fix);
                return Err(fault_after(fault, drain.undo().await));
            }
        }
        for claim in drain.local_claims().await {
            progress(Progress::Warning(format!("the data of the claim {claim} goes with {name}")));
        }
        progress(Progress::Phase(format!("Removing {name}")));
        Request::RemoveNode(index).send(self).await?;
        release_leases(&host_tag(&self.nodes_folder().join(&name)))?;
        Ok(name)
    }

    fn lock_running(&self) -> Result<(FolderLock, Spec), Fault> {
        let locked = self.lock()?;
        match self.summary()?.state {
            State::Running => Ok(locked),
            _ => Err(self.not_running(&format!("cluster {}", self.name()))),
        }
    }
}
