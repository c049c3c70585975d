//! What the command line, the host of the tenants' control planes and the nodes agree on.
//!
//! An operator writes a [`Tenant`] in the `system` control plane. The host checks its [`Spec`],
//! runs its control plane, and gives each node a [`Charter`]. The node holds the tenant to the
//! [`Rule`]s, and believes nothing else about it.

mod charter;
mod id;
mod kubeconfig;
mod ports;
mod resource;
mod rule;
mod spec;

pub use charter::{Charter, Credentials, Grant, Standing};
pub use id::TenantId;
pub use kubeconfig::portable;
pub use ports::PortRange;
pub use resource::{Phase, Status, Tenant, check_name};
pub use rule::Rule;
pub use spec::{Quota, Spec, Subnet};

/// The tenant that owns the nodes, and whose network is the hosts' own.
pub const SYSTEM: &str = "system";

/// The user of `berth controller`, who alone may dial into a VPC through a node.
pub const CONTROLLER: &str = "berth:controller";

/// Holds the nodes' charters and the tenants' kubeconfigs, in `system`.
pub const NAMESPACE: &str = "berth-tenants";

/// The label of a Node in `system` that names its pool.
pub const POOL_LABEL: &str = "berth/pool";

/// The annotation of a Node in `system` that lists the tenants of which it has anything.
pub const GUESTS_ANNOTATION: &str = "berth/tenants";

/// The Tenant kind and the namespace, for `system`.
pub const DEFINITIONS: &str = include_str!("definitions.yaml");

/// The Tenant `system`, and what keeps it from being deleted.
pub const SYSTEM_MANIFESTS: &str = include_str!("system.yaml");

/// What nodes need in a tenant's control plane, beyond what they need in any.
pub const TENANT_MANIFESTS: &str = include_str!("tenant.yaml");

/// A Node of `system` with any labels that begin so serves only the tenants that they go on to name.
pub const RESERVED_PREFIX: &str = "tenant.berth/";
