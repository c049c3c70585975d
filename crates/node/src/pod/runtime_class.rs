//! Finds the runtime that a pod's RuntimeClass selects.

use std::path::PathBuf;

use berth_fault::{Code, Fault};
use berth_tenancy::Rule;
use k8s_openapi::api::node::v1::RuntimeClass;
use kube::Resource;
use serde_json::json;

use super::PodContext;
use super::support::first;
use crate::host::{PROGRAM_FOLDERS, find_program};

/// Our own launcher.
const OWN: &str = "berth";
const HANDLERS: [&str; 3] = [OWN, "crun", "runc"];

/// For a source that has no RuntimeClasses: each handler is the class of its own name.
pub fn built_in(path: &str) -> Option<String> {
    let name = path.strip_prefix(&RuntimeClass::url_path(&(), None))?.strip_prefix('/')?;
    let class = json!({"metadata": {"name": name}, "handler": name});
    HANDLERS.contains(&name).then(|| class.to_string())
}

/// `None` for our own launcher.
pub async fn program(pod: &PodContext) -> Result<Option<PathBuf>, Fault> {
    let spec = pod.desired.spec();
    let Some(name) = spec.runtime_class_name.as_deref().filter(|name| !name.is_empty()) else {
        return Ok(None);
    };
    let missing = |summary: String| Fault::new(Code::RuntimeMissing, summary);
    let choices = HANDLERS.join(", ");
    let class = pod.tenant.source.get::<RuntimeClass>(None, name).await?;
    let RuntimeClass { handler, .. } = class.ok_or_else(|| {
        missing(format!("RuntimeClass {name:?} not found"))
            .fix(format!("name a class whose handler is one of {choices}"))
    })?;
    if handler == OWN {
        return Ok(None);
    }
    if handler == berth_manifest::vm::RUNTIME_CLASS {
        return Err(missing(format!("the RuntimeClass of VMs is called {handler}, not {name:?}"))
            .fix(format!("write runtimeClassName: {handler}")));
    }
    if !HANDLERS.contains(&handler.as_str()) {
        return Err(missing(format!("no runtime for {handler:?} is configured"))
            .evidence(format!("it is the handler of the RuntimeClass {name:?}"))
            .fix(format!("give the RuntimeClass {name:?} one of the handlers {choices}")));
    }

    let mut mounts =
        pod.desired.members.iter().flat_map(|member| member.spec.volume_mounts.iter().flatten());
    let propagates =
        mounts.any(|mount| mount.mount_propagation.as_deref() == Some("Bidirectional"));
    if pod.desired.is_confined {
        return Err(Rule::HostNamespaces
            .forbids(format!("the handler {handler}, which berth cannot give a user namespace")));
    }
    let unsupported = first([
        (spec.host_users == Some(false), "hostUsers", "only berth's own launcher maps ids"),
        (propagates, "runtimeClassName", "only berth's own launcher has Bidirectional mounts"),
    ]);
    if let Some(unsupported) = unsupported {
        return Err(unsupported.fault());
    }
    find_program(&handler).map(Some).ok_or_else(|| {
        missing(format!("the RuntimeClass {name:?} needs {handler}, which this node lacks"))
            .evidence(format!("it is not on berth's PATH, nor in {PROGRAM_FOLDERS}"))
            .fix(format!("install {handler}"))
    })
}
