//! Which seccomp profile confines a container.

use std::path::{Component, Path};

use berth_fault::{Code, Fault};
use berth_runtime::seccomp::{Filter, default_profile};
use k8s_openapi::api::core::v1::Container;
use oci_spec::runtime::{Capability, LinuxSeccomp};
use serde_json::Value;

use super::privileges::is_privileged;
use crate::pod::Desired;

const PROFILES: &str = "/var/lib/kubelet/seccomp";

/// `None` if it is unconfined. Blocks on the disk.
pub fn profile(
    pod: &Desired,
    container: &Container,
    capabilities: &[Capability],
) -> Result<Option<LinuxSeccomp>, Fault> {
    let own = container.security_context.as_ref().and_then(|own| own.seccomp_profile.as_ref());
    let Some(asked) = own.or(pod.security().seccomp_profile.as_ref()) else { return Ok(None) };
    match asked.type_.as_str() {
        _ if is_privileged(container) => Ok(None),
        "Unconfined" => Ok(None),
        "RuntimeDefault" => Ok(Some(default_profile(capabilities))),
        _ => load(Path::new(asked.localhost_profile.as_deref().unwrap_or_default())).map(Some),
    }
}

fn load(name: &Path) -> Result<LinuxSeccomp, Fault> {
    let path = Path::new(PROFILES).join(name);
    let unusable = |why: String| {
        let summary = format!("cannot load seccomp profile {}", path.display());
        Fault::new(Code::SecurityProfileUnusable, summary).evidence(why).fix(
            "put a profile in the OCI format there, or correct seccompProfile.localhostProfile",
        )
    };
    if !name.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
        return Err(unusable(format!("it is not beneath {PROFILES}")));
    }
    let text = std::fs::read(&path).map_err(|error| unusable(error.to_string()))?;
    parse(&text).map_err(|error| unusable(error.to_string()))
}

fn parse(text: &[u8]) -> Result<LinuxSeccomp, Box<dyn std::error::Error>> {
    let json: Value = serde_json::from_slice(text)?;
    // Read as OCI, a rule that Docker keeps for holders of a capability would apply to everyone.
    let is_conditional = |rule: &Value| {
        let conditions = [&rule["includes"]["caps"], &rule["excludes"]["caps"]];
        conditions.iter().any(|caps| caps.as_array().is_some_and(|caps| !caps.is_empty()))
    };
    if json["syscalls"].as_array().is_some_and(|rules| rules.iter().any(is_conditional)) {
        return Err("it has Docker's `includes` or `excludes`, which OCI profiles lack".into());
    }
    let profile = serde_json::from_value(json)?;
    Filter::compile(&profile)?;
    Ok(profile)
}
