//! What the view keeps of each kind. An edit to anything else wakes nobody.

use k8s_openapi::api::core::v1::{
    Container, Namespace, Node, NodeSpec, NodeStatus, Pod, PodSpec, PodStatus, Service,
};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{IPAddress, NetworkPolicy, ServiceCIDR};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::Resource;

/// Where a Node publishes its [`Reach`](berth_network::Reach).
pub const REACH_ANNOTATION: &str = "berth/routing";

/// A kind that has a table. Of its metadata, only the names, the uid, the labels and that
/// annotation are kept.
pub trait Viewed: Resource<DynamicType = ()> + PartialEq + Sized {
    /// Drops what the network has no use for.
    fn slim(self) -> Self {
        self
    }
}

pub(super) fn slim<K: Viewed>(object: K) -> K {
    let mut object = object.slim();
    let ObjectMeta { name, namespace, uid, labels, annotations, .. } =
        std::mem::take(object.meta_mut());
    let reach = annotations.and_then(|mut all| all.remove_entry(REACH_ANNOTATION));
    let annotations = reach.map(|reach| [reach].into());
    *object.meta_mut() =
        ObjectMeta { name, namespace, uid, labels, annotations, ..ObjectMeta::default() };
    object
}

impl Viewed for Service {}
impl Viewed for EndpointSlice {}
impl Viewed for ServiceCIDR {}
impl Viewed for IPAddress {}
impl Viewed for NetworkPolicy {}
impl Viewed for Namespace {}

impl Viewed for Node {
    fn slim(self) -> Self {
        let Self { metadata, spec, status } = self;
        let (pod_cidrs, addresses) =
            (spec.and_then(|spec| spec.pod_cidrs), status.and_then(|status| status.addresses));
        Self {
            metadata,
            spec: Some(NodeSpec { pod_cidrs, ..NodeSpec::default() }),
            status: Some(NodeStatus { addresses, ..NodeStatus::default() }),
        }
    }
}

impl Viewed for Pod {
    fn slim(self) -> Self {
        let PodSpec { node_name, host_network, containers, init_containers, .. } =
            self.spec.unwrap_or_default();
        let PodStatus { phase, pod_ip, pod_ips, .. } = self.status.unwrap_or_default();
        let sidecars = (init_containers.into_iter().flatten())
            .filter(|container| container.restart_policy.as_deref() == Some("Always"));
        // One container stands for them all, since only their ports matter.
        let ports = containers.into_iter().chain(sidecars).filter_map(|container| container.ports);
        let containers =
            vec![Container { ports: Some(ports.flatten().collect()), ..Container::default() }];
        Self {
            metadata: self.metadata,
            spec: Some(PodSpec { node_name, host_network, containers, ..PodSpec::default() }),
            status: Some(PodStatus { phase, pod_ip, pod_ips, ..PodStatus::default() }),
        }
    }
}
