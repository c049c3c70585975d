//! Keeps the control plane's routes to pods and Services in step with the Nodes.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::Fault;
use berth_network::Lan;
use futures::StreamExt;
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::Node;
use kube::runtime::{WatchStreamExt, reflector, watcher};
use tokio::sync::watch;

use crate::api::{is_node_ready, pod_range_of};

const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Routes {
    /// Each node's pod range, and the service range.
    pub via: BTreeMap<Ipv4Net, Ipv4Addr>,
    /// The nodes' addresses, those most likely to answer first.
    pub nodes: Vec<Ipv4Addr>,
}

impl Routes {
    /// Nodes that are virtual, or not on `lan`, lead nowhere and are left out.
    fn of<'a>(nodes: impl Iterator<Item = &'a Node>, lan: Ipv4Net, services: Ipv4Net) -> Self {
        let (mut via, mut ranked) = (BTreeMap::new(), Vec::new());
        for node in nodes.filter(|node| !berth_manifest::placement::is_virtual(node)) {
            let addresses = node.status.iter().flat_map(|status| &status.addresses).flatten();
            let mut addresses = addresses.filter_map(|each| each.address.parse().ok());
            let Some(address) = addresses.find(|address: &Ipv4Addr| lan.contains(address)) else {
                continue;
            };
            via.extend(pod_range_of(node).map(|pods| (pods, address)));
            let is_down = !is_node_ready(node);
            // A cordoned node may be about to go.
            let is_cordoned =
                node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true));
            ranked.push((is_down, is_cordoned, address));
        }
        ranked.sort_unstable();
        let nodes: Vec<_> = ranked.into_iter().map(|(.., address)| address).collect();
        via.extend(nodes.first().map(|&best| (services, best)));
        Self { via, nodes }
    }

    async fn apply(&self, old: &Self, lan: &Lan) -> Result<(), Fault> {
        for (&range, &node) in &self.via {
            lan.route(range, node).await?;
        }
        for &range in old.via.keys().filter(|range| !self.via.contains_key(range)) {
            lan.unroute(range).await?;
        }
        Ok(())
    }
}

/// Runs for ever. `applied` shows the routes once they are in force.
pub async fn follow(
    client: kube::Client,
    lan: Arc<Lan>,
    services: Ipv4Net,
    applied: watch::Sender<Routes>,
) {
    let (nodes, writer) = reflector::store::<Node>();
    let events = watcher(kube::Api::all(client), watcher::Config::default());
    let mut events = pin!(events.default_backoff().reflect(writer));
    while events.next().await.is_some() {
        let wanted = Routes::of(nodes.state().iter().map(Arc::as_ref), lan.range(), services);
        let old = applied.borrow().clone();
        if wanted != old {
            while let Err(fault) = wanted.apply(&old, &lan).await {
                tracing::warn!("{fault}");
                tokio::time::sleep(RETRY).await;
            }
            applied.send_replace(wanted);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn services_go_to_the_best_node_and_pods_to_their_own() {
        let node = |address: &str, pods: &str, ready: &str, cordoned: bool| -> Node {
            let status = json!({
                "addresses": [{"type": "InternalIP", "address": address}],
                "conditions": [{"type": "Ready", "status": ready}],
            });
            let spec = json!({"podCIDR": pods, "unschedulable": cordoned});
            serde_json::from_value(json!({"spec": spec, "status": status})).unwrap()
        };
        let nodes = [
            node("10.248.0.2", "10.244.0.0/24", "Unknown", false),
            node("10.248.0.3", "10.244.1.0/24", "True", true),
            node("10.248.0.4", "", "True", false),
            node("192.0.2.1", "10.244.3.0/24", "True", false),
        ];
        let [lan, services] = ["10.248.0.0/23", "10.96.0.0/16"].map(|net| net.parse().unwrap());
        let routes = Routes::of(nodes.iter(), lan, services);
        assert_eq!(format!("{:?}", routes.nodes), "[10.248.0.4, 10.248.0.3, 10.248.0.2]");
        assert_eq!(
            format!("{:?}", routes.via),
            "{10.96.0.0/16: 10.248.0.4, 10.244.0.0/24: 10.248.0.2, 10.244.1.0/24: 10.248.0.3}"
        );
    }
}
