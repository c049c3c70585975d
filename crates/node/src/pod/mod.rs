//! One pod's life: what is wanted (`desired`), what is so (`observed`), what to do about the
//! difference (`plan`), doing it (`worker`), and saying so (`status`).

mod desired;
mod folder;
mod inputs;
mod isolation;
mod machine;
mod names;
mod observed;
mod plan;
mod progress;
mod recorder;
mod reporter;
mod resize;
mod resolver;
pub mod runtime_class;
mod sandbox;
mod status;
mod steps;
pub mod support;
pub mod sysctls;
#[cfg(test)]
pub mod tests;
pub mod worker;

use std::net::Ipv4Addr;
use std::sync::Arc;

use berth_fault::Fault;
use berth_runtime::Cgroup;

pub use self::desired::{Desired, Member, PendingResize, Role};
pub use self::folder::PodFolder;
pub use self::inputs::Inputs;
pub use self::isolation::Isolation;
pub use self::observed::{Ended, Health, Hindrance, Observed, Run, Sandbox, Verdict};
pub use self::plan::{is_outdated, wants_to_run};
pub use self::sandbox::namespaces;
pub use self::status::{RESIZE_CONDITIONS, held_status, is_ready, waiting_reason};
pub use self::steps::is_own_doing;
use crate::key::PodKey;
use crate::node::Node;
use crate::resources::Qos;
use crate::source::Event;
use crate::tenancy::rules;
use crate::tenant::Tenant;

/// A pod as one of its steps sees it: fixed when the step begins.
#[derive(Clone)]
pub struct PodContext {
    pub tenant: Arc<Tenant>,
    pub key: PodKey,
    pub folder: PodFolder,
    pub desired: Arc<Desired>,
    pub inputs: Inputs,
    pub qos: Qos,
    pub address: Option<Ipv4Addr>,
}

impl PodContext {
    pub fn node(&self) -> &Node {
        &self.tenant.node
    }

    /// The planner holds a pod that breaks a tenant rule, but lets one that runs go on. So whatever
    /// takes a container or a volume from the spec asks again.
    pub fn check_rules(&self, member: Option<&Member>) -> Result<(), Fault> {
        let breach = || self.desired.unsupported.clone().or_else(|| rules::in_member(member?));
        self.desired.is_confined.then(breach).flatten().map_or(Ok(()), Err)
    }

    pub fn cgroup(&self) -> Cgroup {
        self.qos.pod_cgroup(&self.node().cgroup, &self.key)
    }

    pub fn hostname(&self) -> String {
        names::hostname(&self.desired, &self.node().dns.domain)
    }

    /// The pod's own address, or the node's if it has none.
    pub fn ip(&self) -> Ipv4Addr {
        self.address.unwrap_or(self.node().address)
    }

    pub fn announce(&self, container: Option<&str>, event: Event) {
        let field = container.and_then(|name| self.desired.member(name)).map(Member::field_path);
        self.tenant.source.announce(&self.key, Event { field, ..event });
    }
}
