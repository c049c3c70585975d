//! What a node refuses every tenant but `system`. Users match on the names, so none is renamed.

use std::fmt::Display;

use berth_fault::{Code, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    Privileged,
    HostNamespaces,
    HostPath,
    Capabilities,
    Sysctls,
    Confinement,
    ForgedSource,
    LinkLocal,
    NodeServices,
    OutsideVpc,
    NodePorts,
}

impl Rule {
    pub fn name(self) -> &'static str {
        self.words().0
    }

    /// `what` completes the sentence "the rule forbids ...".
    pub fn forbids(self, what: impl Display) -> Fault {
        let (name, reason, fix) = self.words();
        Fault::new(Code::TenantRuleBroken, format!("the tenant rule {name} forbids {what}"))
            .evidence(reason)
            .fix(fix)
    }

    fn words(self) -> (&'static str, &'static str, &'static str) {
        const REMOVE: &str = "remove the field, or have the operator run the pod in system";
        match self {
            Self::Privileged => ("privileged", "that would make the pod root on the node", REMOVE),
            Self::HostNamespaces => {
                ("host-namespaces", "a tenant's pod shares no namespace with the node", REMOVE)
            }
            Self::HostPath => (
                "host-path",
                "the node's files and devices are no tenant's",
                "use an emptyDir, or a claim of the StorageClass local",
            ),
            Self::Capabilities => {
                ("capabilities", "that capability opens too much of the shared kernel", REMOVE)
            }
            Self::Sysctls => ("sysctls", "that setting can affect other pods", REMOVE),
            Self::Confinement => (
                "confinement",
                "a tenant's pod has the default seccomp and AppArmor profiles, and a masked /proc",
                REMOVE,
            ),
            Self::ForgedSource => (
                "forged-source",
                "a pod may send only from its own IPv4 address",
                "send from the pod's address, or masquerade inside the pod",
            ),
            Self::LinkLocal => (
                "link-local",
                "such addresses lead to the node's own metadata",
                "give the pod what it needs in a Secret or a ConfigMap",
            ),
            Self::NodeServices => (
                "node-services",
                "a node's address leads only to the tenant's own node ports and host ports",
                "use a Service",
            ),
            Self::OutsideVpc => (
                "outside-vpc",
                "only pods may leave a VPC, and only for public addresses and granted networks",
                "check the address, or ask the operator to add its network to the Tenant's egress",
            ),
            Self::NodePorts => (
                "node-ports",
                "the nodes' ports are shared by all tenants",
                "choose another port, or ask the operator for this one",
            ),
        }
    }
}
