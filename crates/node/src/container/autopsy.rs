//! Finds the cause of a failed run, where that is not the program's own doing.

use std::time::Duration;

use berth_fault::Fault;
use berth_runtime::ContainerId;

use crate::blocking;
use crate::network::HostPort;
use crate::node::Node;
use crate::pod::{Ended, PodContext, Run};

/// The container's volumes are read, and one of them may be a network mount that has hung.
const PATIENCE: Duration = Duration::from_secs(10);

/// All that it takes to explain a run's exit, with nothing else of the pod kept alive.
pub struct Autopsy {
    node: std::sync::Arc<Node>,
    id: ContainerId,
    log: std::path::PathBuf,
    /// Those that it was to listen on itself, on the host's network.
    ports: Vec<HostPort>,
}

impl Autopsy {
    pub fn of(pod: &PodContext, name: &str, run: &Run) -> Self {
        let member = pod.desired.member(name).filter(|_| pod.desired.host_network());
        Self {
            node: pod.tenant.node.clone(),
            id: run.id.clone(),
            log: pod.folder.log(name, run.number),
            ports: member.map(HostPort::of).unwrap_or_default(),
        }
    }

    pub async fn explain(self, ended: &Ended) -> Option<Fault> {
        let code = (ended.reason == "Error").then_some(ended.code)?;
        let examine =
            move || self.node.runtime.explain_exit(&self.id, code).or_else(|| self.taken_port());
        tokio::time::timeout(PATIENCE, blocking(examine)).await.ok()?
    }

    /// Only if the program says so too: it may share the port, or never have wanted it.
    fn taken_port(&self) -> Option<Fault> {
        let fault = HostPort::check_listeners(&self.ports).err()?;
        let tail = super::read_log_tail(&self.log)?.to_lowercase();
        let said = ["address already in use", "address in use"]
            .into_iter()
            .find(|it| tail.contains(it))?;
        Some(fault.evidence(format!("the container exited after {said:?}")))
    }
}
