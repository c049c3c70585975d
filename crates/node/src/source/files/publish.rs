//! Fills the view with what a control plane would make of the applied objects.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_manifest::{NAMESPACE_NAME_LABEL, Object};
use berth_network::Ipv4Net;
use k8s_openapi::api::core::v1::{
    LoadBalancerIngress, LoadBalancerStatus, Namespace, Node, NodeAddress, NodeSpec, NodeStatus,
    Pod, Service, ServiceStatus,
};
use k8s_openapi::api::networking::v1::{ServiceCIDR, ServiceCIDRSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::store::{PodName, Store};
use super::{allocate, endpoints};
use crate::view::View;

/// To a policy, the DNS server is a pod of this namespace.
const DNS_NAMESPACE: &str = "kube-system";

fn named(name: &str) -> ObjectMeta {
    ObjectMeta { name: Some(name.into()), ..ObjectMeta::default() }
}

/// What does not change while the daemon runs.
pub fn machine(view: &View, name: &str, address: Ipv4Addr, pods: Ipv4Net, services: Ipv4Net) {
    let address = NodeAddress { type_: "InternalIP".into(), address: address.to_string() };
    view.nodes.replace([Node {
        metadata: named(name),
        spec: Some(NodeSpec { pod_cidrs: Some(vec![pods.to_string()]), ..NodeSpec::default() }),
        status: Some(NodeStatus { addresses: Some(vec![address]), ..NodeStatus::default() }),
    }]);
    view.service_ranges.replace([ServiceCIDR {
        metadata: named("kubernetes"),
        spec: Some(ServiceCIDRSpec { cidrs: Some(vec![services.to_string()]) }),
        status: None,
    }]);
}

/// What follows from the objects alone, and from the namespaces of pods that are still stopping.
pub fn objects(view: &View, store: &Store, pods: &BTreeMap<PodName, Arc<Pod>>, host: Ipv4Addr) {
    let in_use = store.objects().filter_map(|object| object.metadata().namespace.as_deref());
    let stopping = pods.keys().map(|(namespace, _)| namespace.as_str());
    let implied = in_use.chain(stopping).chain([DNS_NAMESPACE]).map(|name| {
        let labels = Some([(NAMESPACE_NAME_LABEL.into(), name.into())].into());
        Namespace { metadata: ObjectMeta { labels, ..named(name) }, ..Namespace::default() }
    });
    let declared = store.objects().filter_map(|object| match object {
        Object::Namespace(namespace) => Some(Namespace::clone(namespace)),
        _ => None,
    });
    // Of two with one name, the later stays.
    view.namespaces.replace(implied.chain(declared));
    view.policies.replace(store.objects().filter_map(|object| match object {
        Object::NetworkPolicy(policy) => Some((**policy).clone()),
        _ => None,
    }));
    view.services.replace(store.services().map(|service| with_status(service, host)));
}

/// What follows from the pods' statuses too.
pub fn pods(view: &View, store: &Store, pods: &BTreeMap<PodName, Arc<Pod>>) {
    let pods = || pods.values().map(Arc::as_ref);
    let given = store.objects().filter_map(|object| match object {
        Object::EndpointSlice(slice) => Some((**slice).clone()),
        _ => None,
    });
    let made = store.services().flat_map(|service| endpoints::slices(service, pods()));
    view.slices.replace(given.chain(made));
    view.pods.replace(pods().cloned());
}

/// A LoadBalancer is at `host`. That is not stored, since the host's address can change.
pub fn with_status(service: &Service, host: Ipv4Addr) -> Service {
    let ingress = service.spec.as_ref().is_some_and(allocate::is_balanced_here).then(|| {
        let (ip, ip_mode) = (Some(host.to_string()), Some("VIP".into()));
        vec![LoadBalancerIngress { ip, ip_mode, ..LoadBalancerIngress::default() }]
    });
    let load_balancer = Some(LoadBalancerStatus { ingress });
    Service { status: Some(ServiceStatus { load_balancer, conditions: None }), ..service.clone() }
}
