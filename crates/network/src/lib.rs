//! Addresses, links and firewall rules for pods.
//!
//! A [`Vpc`] is one node's pod network: a routed veth for each pod, and one nftables table. A
//! [`Lan`] is the wire between the nodes of a local cluster. Both are made over netlink, in a
//! [`Namespace`] that the caller names. [`services`] and [`policy`] each add a table of their own,
//! [`tenant`] puts a `Vpc` in a router, and [`tap`] hands a pod's link to a virtual machine.
//!
//! This crate keeps no records and knows nothing of Kubernetes. Each link, route and table that it
//! makes on a host carries its owner's tag, so the kernel alone shows what there is to undo.

mod addresses;
mod bandwidth;
mod cluster;
mod egress;
mod fabric;
mod features;
mod firewall;
mod floating;
mod lan;
mod namespace;
mod netlink;
mod nftables;
mod obstacle;
pub mod policy;
mod ranges;
mod repair;
pub mod services;
mod sweep;
mod tag;
pub mod tap;
pub mod tenant;
mod veth;
mod vpc;
mod worker;

pub use addresses::Addresses;
pub use bandwidth::Bandwidth;
pub use cluster::{Cluster, NetworkKind, Peer, Reach, Routing};
pub use egress::{Uplink, default_address};
pub use features::features;
pub use floating::{FloatingAddress, subnet_of};
pub use ipnet::{IpNet, Ipv4Net};
pub use lan::Lan;
pub use namespace::Namespace;
pub use obstacle::{PluginLinks, host_obstacles, obstacles};
pub use ranges::{RangeChoice, claim_range, overlap, reclaim_range, routed_ranges};
pub use repair::{Repair, Watchdog};
pub use vpc::Vpc;
