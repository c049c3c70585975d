//! A pod as its source wants it.

use std::sync::LazyLock;

use berth_fault::Fault;
use berth_manifest::vm;
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::{
    Container, Pod, PodSecurityContext, PodSpec, ResourceRequirements,
};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

use super::observed::{Observed, Verdict};
use super::support;
use crate::key::{Origin, PodKey};
use crate::tenancy::rules;

#[derive(Clone, Debug)]
pub struct Desired {
    /// Its spec's containers have moved to `members`.
    pub pod: Pod,
    /// Init containers and sidecars, then app containers, then ephemeral ones, each in order.
    pub members: Vec<Member>,
    /// Why this pod cannot run here, whatever else happens.
    pub unsupported: Option<Fault>,
    /// It is not `system`'s, and so the tenant rules bind it and every later version of it.
    pub is_confined: bool,
    pub deletion: Option<Deletion>,
    /// The node's own decision to turn the pod down, or to evict it.
    pub sentence: Option<Verdict>,
    /// The node is about to go down: the containers end, and run again when it is back.
    pub halted: bool,
    /// While this is set, `members` have the resources that they were last allocated.
    pub pending_resize: Option<PendingResize>,
}

/// Resources that the pod asks for, and that the node has no room for.
#[derive(Clone, Debug)]
pub struct PendingResize {
    pub reason: &'static str,
    pub message: String,
    /// For each member.
    pub asked: Vec<Option<ResourceRequirements>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deletion {
    pub grace: SignedDuration,
    /// The source has already dropped the pod, so there is no one to report to.
    pub withdrawn: bool,
}

#[derive(Clone, Debug)]
pub struct Member {
    pub spec: Container,
    pub role: Role,
    /// The container whose processes an ephemeral one sees.
    pub target: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Init,
    /// An init container that keeps running.
    Sidecar,
    App,
    Ephemeral,
}

impl Member {
    pub fn name(&self) -> &str {
        &self.spec.name
    }

    pub fn image(&self) -> &str {
        self.spec.image.as_deref().unwrap_or_default()
    }

    pub fn list(&self) -> &'static str {
        match self.role {
            Role::Init | Role::Sidecar => "initContainers",
            Role::App => "containers",
            Role::Ephemeral => "ephemeralContainers",
        }
    }

    /// As an event's `fieldPath` has it.
    pub fn field_path(&self) -> String {
        format!("spec.{}{{{}}}", self.list(), self.name())
    }
}

impl Desired {
    pub fn new(mut pod: Pod) -> Self {
        pod.metadata.managed_fields = None;
        let spec = pod.spec.get_or_insert_default();
        vm::normalize(&pod.metadata, spec);
        let unsupported = support::unsupported_field(spec).map(|field| field.fault());
        let member = |role| move |spec| Member { spec, role, target: None };
        let init = spec.init_containers.take().into_iter().flatten().map(|spec| {
            match spec.restart_policy.as_deref() {
                Some("Always") => member(Role::Sidecar)(spec),
                _ => member(Role::Init)(spec),
            }
        });
        let app = std::mem::take(&mut spec.containers).into_iter().map(member(Role::App));
        // An ephemeral container has a container's fields, and one more.
        let ephemeral = spec.ephemeral_containers.take().into_iter().flatten().filter_map(|each| {
            let spec = serde_json::from_value(serde_json::to_value(&each).ok()?).ok()?;
            Some(Member { spec, role: Role::Ephemeral, target: each.target_container_name })
        });
        let members = init.chain(app).chain(ephemeral).collect();

        let deletion = pod.metadata.deletion_timestamp.as_ref().map(|_| {
            let seconds = pod.metadata.deletion_grace_period_seconds.unwrap_or(0);
            Deletion { grace: SignedDuration::from_secs(seconds), withdrawn: false }
        });
        Self {
            pod,
            members,
            unsupported,
            is_confined: false,
            deletion,
            sentence: None,
            halted: false,
            pending_resize: None,
        }
    }

    /// A newer version of this pod. Nothing undoes a deletion.
    pub fn updated(&self, mut pod: Pod) -> Self {
        // Virtlet's annotation can be edited, but a pod never changes its kind.
        if self.is_vm() {
            pod.spec.get_or_insert_default().runtime_class_name = Some(vm::RUNTIME_CLASS.into());
        } else if vm::is_vm(&pod) {
            pod.metadata.annotations.get_or_insert_default().remove(vm::TARGET_RUNTIME.0);
            pod.spec
                .get_or_insert_default()
                .runtime_class_name
                .clone_from(&self.spec().runtime_class_name);
        }
        let newer = Self::new(pod);
        let newer = if self.is_confined { rules::revise(self, newer) } else { newer };
        Self {
            deletion: newer.deletion.or(self.deletion),
            sentence: self.sentence.clone(),
            halted: self.halted,
            ..newer
        }
    }

    /// This pod, after its source has dropped it.
    pub fn withdrawn(&self) -> Self {
        let grace = self.deletion.map_or_else(|| self.grace(), |deletion| deletion.grace);
        Self { deletion: Some(Deletion { grace, withdrawn: true }), ..self.clone() }
    }

    /// A pod that was deleted while the node was down, of which only the key is known.
    pub fn orphan(key: &PodKey) -> Self {
        let metadata = ObjectMeta {
            namespace: Some(key.namespace.clone()),
            name: Some(key.name.clone()),
            uid: Some(key.uid.clone()),
            ..ObjectMeta::default()
        };
        let deletion = Some(Deletion { grace: SignedDuration::ZERO, withdrawn: true });
        Self { deletion, ..Self::new(Pod { metadata, ..Pod::default() }) }
    }

    /// The pod as its source gave it, less its ephemeral containers.
    pub fn whole(&self) -> Pod {
        let list = |name| {
            Vec::from_iter(
                self.members
                    .iter()
                    .filter(|member| member.list() == name)
                    .map(|member| member.spec.clone()),
            )
        };
        let init_containers = Some(list("initContainers")).filter(|list| !list.is_empty());
        let spec =
            PodSpec { containers: list("containers"), init_containers, ..self.spec().clone() };
        Pod { spec: Some(spec), ..self.pod.clone() }
    }

    /// This pod with the resources of its pending resize, if it has one.
    pub fn as_asked(&self) -> Option<Self> {
        let asked = &self.pending_resize.as_ref()?.asked;
        let mut pod = Self { pending_resize: None, ..self.clone() };
        for (member, resources) in pod.members.iter_mut().zip(asked) {
            member.spec.resources.clone_from(resources);
        }
        Some(pod)
    }

    /// This pod with the resources that its containers are running with.
    pub fn as_running(&self, observed: &Observed) -> Self {
        let mut pod = self.clone();
        for member in &mut pod.members {
            if let Some(run) = observed.container(member.name()).running() {
                member.spec.resources.clone_from(&run.resources);
            }
        }
        pod
    }

    pub fn has_resources_of(&self, other: &Self) -> bool {
        self.members
            .iter()
            .zip(&other.members)
            .all(|(own, theirs)| own.spec.resources == theirs.spec.resources)
    }

    /// Whether the source shows a final phase.
    pub fn is_settled(&self) -> bool {
        let phase = self.pod.status.as_ref().and_then(|status| status.phase.as_deref());
        matches!(phase, Some("Succeeded" | "Failed"))
    }

    pub fn is_static(&self) -> bool {
        self.pod.metadata.uid.as_deref().is_some_and(|uid| Origin::of(uid) == Origin::Static)
    }

    /// Static, or of the priority class system-cluster-critical or above. It is never evicted.
    pub fn is_critical(&self) -> bool {
        self.is_static() || self.spec().priority >= Some(2_000_000_000)
    }

    pub fn spec(&self) -> &PodSpec {
        self.pod.spec.as_ref().expect("`new` gives every pod a spec")
    }

    pub fn namespace(&self) -> &str {
        self.pod.metadata.namespace.as_deref().unwrap_or_default()
    }

    pub fn name(&self) -> &str {
        self.pod.metadata.name.as_deref().unwrap_or_default()
    }

    pub fn security(&self) -> &PodSecurityContext {
        static NONE: LazyLock<PodSecurityContext> = LazyLock::new(PodSecurityContext::default);
        self.spec().security_context.as_ref().unwrap_or(&NONE)
    }

    pub fn member(&self, name: &str) -> Option<&Member> {
        self.members.iter().find(|member| member.name() == name)
    }

    pub fn with_role(&self, role: Role) -> impl DoubleEndedIterator<Item = &Member> {
        self.members.iter().filter(move |member| member.role == role)
    }

    pub fn is_vm(&self) -> bool {
        vm::has_class(self.spec())
    }

    pub fn host_network(&self) -> bool {
        self.spec().host_network == Some(true)
    }

    /// How long a container gets between SIGTERM and SIGKILL, unless a deletion says otherwise.
    pub fn grace(&self) -> SignedDuration {
        SignedDuration::from_secs(self.spec().termination_grace_period_seconds.unwrap_or(30))
    }
}
