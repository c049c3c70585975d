//! A pod's fields, without the API's layers of options.

use k8s_openapi::api::core::v1::{Container, ContainerStatus, Pod, PodCondition};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;

pub trait PodExt {
    /// `NAMESPACE/NAME`.
    fn label(&self) -> String;
    /// `-n NAMESPACE NAME`, for a command.
    fn arguments(&self) -> String;
    fn node(&self) -> Option<&str>;
    fn phase(&self) -> &str;
    fn condition(&self, name: &str) -> Option<&PodCondition>;
    fn controller(&self) -> Option<&OwnerReference>;
    fn uses_host_network(&self) -> bool;
    /// Init containers first.
    fn containers(&self) -> impl Iterator<Item = &Container>;
    fn statuses(&self) -> impl Iterator<Item = &ContainerStatus>;

    fn container(&self, name: &str) -> Option<&Container> {
        self.containers().find(|container| container.name == name)
    }

    fn is_finished(&self) -> bool {
        matches!(self.phase(), "Succeeded" | "Failed")
    }

    fn is_ready(&self) -> bool {
        self.condition("Ready").is_some_and(|ready| ready.status == "True")
    }

    /// Whether its volumes and its network have been set up.
    fn has_sandbox(&self) -> bool {
        // Before Kubernetes 1.29 only the containers show it.
        let is_past_it = |status: &ContainerStatus| {
            let reason = status.state.as_ref().and_then(|it| it.waiting.as_ref()?.reason.as_ref());
            !reason.is_some_and(|it| matches!(&**it, "ContainerCreating" | "PodInitializing"))
        };
        match self.condition("PodReadyToStartContainers") {
            Some(condition) => condition.status == "True",
            None => self.statuses().any(is_past_it),
        }
    }

    /// What made it, if anything did, or else the pod itself.
    fn workload(&self) -> String;
}

impl PodExt for Pod {
    fn label(&self) -> String {
        format!("{}/{}", self.namespace().unwrap_or_default(), self.name_any())
    }

    fn arguments(&self) -> String {
        format!("-n {} {}", self.namespace().unwrap_or_default(), self.name_any())
    }

    fn node(&self) -> Option<&str> {
        self.spec.as_ref()?.node_name.as_deref()
    }

    fn phase(&self) -> &str {
        self.status.as_ref().and_then(|status| status.phase.as_deref()).unwrap_or("Pending")
    }

    fn condition(&self, name: &str) -> Option<&PodCondition> {
        self.status.as_ref()?.conditions.as_ref()?.iter().find(|each| each.type_ == name)
    }

    fn controller(&self) -> Option<&OwnerReference> {
        // A static pod's is its node, which has other pods that are nothing like it.
        let mut owners = self.owner_references().iter();
        owners.find(|owner| owner.controller == Some(true) && owner.kind != "Node")
    }

    fn uses_host_network(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.host_network == Some(true))
    }

    fn containers(&self) -> impl Iterator<Item = &Container> {
        let specs = self.spec.iter();
        specs.flat_map(|spec| spec.init_containers.iter().flatten().chain(&spec.containers))
    }

    fn statuses(&self) -> impl Iterator<Item = &ContainerStatus> {
        let lists = self.status.iter();
        let lists = lists.flat_map(|it| [&it.init_container_statuses, &it.container_statuses]);
        lists.flatten().flatten()
    }

    fn workload(&self) -> String {
        let namespace = self.namespace().unwrap_or_default();
        match self.controller() {
            Some(owner) => format!("the {} {namespace}/{}", owner.kind, owner.name),
            None => format!("the pod {}", self.label()),
        }
    }
}
