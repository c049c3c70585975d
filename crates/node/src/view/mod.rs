//! The cluster beyond this node's pods, as the network needs to know it.
//!
//! A source fills the tables, and each part of the network follows those that it needs. A table
//! that nobody follows is not watched, so a cluster without policies pays nothing for its pods.

mod slim;
mod table;

use k8s_openapi::api::core::v1::{Namespace, Node, Pod, Service};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::networking::v1::{IPAddress, NetworkPolicy, ServiceCIDR};

pub use self::slim::{REACH_ANNOTATION, Viewed};
pub use self::table::{Change, Follower, Listing, Name, Table};

#[derive(Default)]
pub struct View {
    pub services: Table<Service>,
    pub slices: Table<EndpointSlice>,
    pub service_ranges: Table<ServiceCIDR>,
    pub nodes: Table<Node>,
    pub policies: Table<NetworkPolicy>,
    pub namespaces: Table<Namespace>,
    pub pods: Table<Pod>,
    /// Those that pods have in a tenant's subnets, among others.
    pub addresses: Table<IPAddress>,
    /// Whether a pod's `/etc/hosts` names the other pods of its namespace.
    pub names_pods: bool,
}
