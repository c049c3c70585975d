//! A cluster that is up: starting its nodes, and changing them on request.

use std::convert::Infallible;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use tokio::net::UnixListener;
use tokio::sync::watch;

use super::control::{Line, Request};
use super::node::Node;
use super::routes::Routes;
use super::services::Services;
use super::{Supervisor, record};
use crate::api::Api;
use crate::create::fault_after;
use crate::files;
use crate::name::short_node_name;
use crate::programs::API_SERVER;
use crate::spec::NodeSpec;

pub struct Running {
    pub services: Services,
    pub api: Api,
    pub nodes: Vec<Node>,
    pub routes: watch::Receiver<Routes>,
}

impl Supervisor<'_> {
    /// Makes the Node before its daemon can, so that it never exists without its taints, or the
    /// labels that only an administrator may give.
    pub(super) async fn start_node(
        &self,
        services: &mut Services,
        api: &Api,
        node: &mut Node,
    ) -> Result<(), Fault> {
        let register = || api.register_node(&node.name, &node.settings, self.spec.pod_range);
        node.stale_report = services.wait_for(API_SERVER, "accept a Node", register).await?;
        services.start(&node.name, self.node_daemon(node)?)
    }

    pub(super) async fn await_node(
        &self,
        services: &mut Services,
        api: &Api,
        routes: &watch::Receiver<Routes>,
        node: &Node,
    ) -> Result<(), Fault> {
        let usable = || async {
            let (stale, network) = (node.stale_report.as_ref(), self.spec.network.kind);
            let pods = api.ready_node(&node.name, stale, network).await?;
            let is_routed = routes.borrow().via.get(&pods) == Some(&node.address);
            is_routed.then_some(()).ok_or_else(|| format!("there is no route to {pods}"))
        };
        services.wait_for(&node.name, "become ready", usable).await
    }

    /// Serves requests, one at a time.
    pub(super) async fn serve(mut self, mut running: Running, control: UnixListener) -> Infallible {
        loop {
            running.services.keep_running();
            let Ok((caller, _)) = control.accept().await else {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            };
            let mut caller = Line::new(caller);
            let Ok(request) = caller.read().await else { continue };
            tracing::info!("asked to {request:?}");
            let outcome = match request {
                Request::RemoveNode(index) => self.remove_node(&mut running, index).await,
                Request::AddNode(node) => {
                    let index = node.index;
                    let added = tokio::select! {
                        added = self.add_node(&mut running, node) => added,
                        () = caller.hung_up() => {
                            Err(Fault::new(Code::ClusterStartFailed, "the caller hung up"))
                        }
                    };
                    match added {
                        Ok(()) => Ok(()),
                        Err(fault) => {
                            Err(fault_after(fault, self.remove_node(&mut running, index).await))
                        }
                    }
                }
            };
            if let Err(fault) = &outcome {
                tracing::warn!("{fault}");
            }
            _ = caller.write(&outcome).await;
        }
    }

    async fn add_node(&mut self, running: &mut Running, spec: NodeSpec) -> Result<(), Fault> {
        let Running { services, api, nodes, routes } = running;
        // Recorded first and forgotten last, so that a crash never leaves a node unaccounted for.
        self.spec.nodes.push(spec.clone());
        self.save_spec()?;
        let mut node = self.prepare_node(&spec).await?;
        self.start_node(services, api, &mut node).await?;
        self.await_node(services, api, routes, &node).await?;
        nodes.push(node);
        record(self.cluster, nodes, true)
    }

    async fn remove_node(&mut self, running: &mut Running, index: u8) -> Result<(), Fault> {
        let Running { services, api, nodes, .. } = running;
        let name = self.cluster.name().node(index);
        services.end(&name).await;
        let cgroup = self.cgroup.child(&short_node_name(index));
        (blocking(move || cgroup.destroy()).await)
            .or_fault(Code::CgroupUnusable, || format!("cannot end the processes of {name}"))?;
        services.wait_for(API_SERVER, "delete a Node", || api.forget_node(&name)).await?;
        self.lan.remove_host(index).await?;
        nodes.retain(|node| node.name != name);
        record(self.cluster, nodes, true)?;

        let mut paths = vec![self.cluster.hosts_folder(), self.cluster.nodes_folder()];
        paths.iter_mut().for_each(|folder| folder.push(&name));
        paths.extend(
            ["kubeconfig", "crt", "key"].map(|end| self.pki.path(&format!("{name}.{end}"))),
        );
        paths.push(self.cluster.home.process_record(&name));
        blocking(move || paths.iter().try_for_each(|path| files::remove(path))).await?;
        self.spec.nodes.retain(|node| node.index != index);
        self.save_spec()
    }
}

/// Off the thread that also carries kubectl's connections.
pub(super) async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.expect("a removal does not panic")
}
