//! The downward API: what a pod may learn of itself, in a variable or a file.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::ResourceFieldSelector;

use crate::key::PodKey;
use crate::pod::{Desired, PodContext};
use crate::resources;
use crate::share::Share;

/// A pod and its place, whether that is this machine or a virtual node.
pub struct Facts<'a> {
    pub key: &'a PodKey,
    pub desired: &'a Desired,
    pub node: &'a str,
    pub host_ip: Ipv4Addr,
    pub pod_ip: Ipv4Addr,
    pub allocatable: Share,
}

impl<'a> Facts<'a> {
    pub fn of(pod: &'a PodContext) -> Self {
        let node = pod.node();
        Self {
            key: &pod.key,
            desired: &pod.desired,
            node: &node.name,
            host_ip: node.address,
            pod_ip: pod.ip(),
            allocatable: Share::whole(node.capacity.allocatable()),
        }
    }
}

fn unknown(what: &str) -> Fault {
    Fault::new(Code::UnsupportedPodField, format!("the downward API has no {what}"))
        .fix("correct the fieldRef or resourceFieldRef")
}

pub fn field(pod: &Facts, path: &str) -> Result<String, Fault> {
    let (metadata, spec) = (&pod.desired.pod.metadata, pod.desired.spec());
    let (path, key) = path
        .strip_suffix("']")
        .and_then(|path| path.split_once("['"))
        .map_or((path, None), |(path, key)| (path, Some(key)));
    let map = |map: &Option<BTreeMap<String, String>>| match key {
        Some(key) => map.as_ref().and_then(|map| map.get(key)).cloned().unwrap_or_default(),
        None => Vec::from_iter(
            map.iter().flatten().map(|(key, value)| format!("{key}={}", quote(value))),
        )
        .join("\n"),
    };
    Ok(match path {
        "metadata.name" => pod.key.name.clone(),
        "metadata.namespace" => pod.key.namespace.clone(),
        "metadata.uid" => pod.key.uid.clone(),
        "metadata.labels" => map(&metadata.labels),
        "metadata.annotations" => map(&metadata.annotations),
        "spec.nodeName" => pod.node.into(),
        "spec.serviceAccountName" => spec.service_account_name.clone().unwrap_or_default(),
        "status.hostIP" | "status.hostIPs" => pod.host_ip.to_string(),
        "status.podIP" | "status.podIPs" => pod.pod_ip.to_string(),
        _ => return Err(unknown(&format!("field {path:?}"))),
    })
}

/// As Go's `%q` writes it, which is what readers of these files parse.
fn quote(text: &str) -> String {
    let escape = |letter: char| match letter {
        '"' | '\\' | '\n' | '\r' | '\t' => letter.escape_default().to_string(),
        _ if letter.is_ascii_control() => format!("\\x{:02x}", u32::from(letter)),
        _ if letter.is_control() => format!("\\u{:04x}", u32::from(letter)),
        _ => letter.to_string(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

/// `container` is the one that asks, if any. An unset limit reads as all that the node has.
pub fn resource(
    pod: &Facts,
    selector: &ResourceFieldSelector,
    container: &str,
) -> Result<String, Fault> {
    let name =
        selector.container_name.as_deref().filter(|name| !name.is_empty()).unwrap_or(container);
    let member = pod.desired.member(name).ok_or_else(|| unknown(&format!("container {name:?}")))?;
    let requirements = member.spec.resources.as_ref();
    let (amount, resource) = match selector.resource.split_once('.') {
        Some(("requests", resource)) => (resources::request(requirements, resource), resource),
        Some(("limits", resource)) => {
            let of_pod = resources::limit(pod.desired.spec().resources.as_ref(), resource);
            let of_node = pod.allocatable.amounts().find(|&(name, _)| name == resource);
            let limit = resources::limit(requirements, resource).or(of_pod);
            (limit.or(of_node.map(|(_, amount)| amount)), resource)
        }
        _ => return Err(unknown(&format!("resource {:?}", selector.resource))),
    };
    let divisor = selector
        .divisor
        .as_ref()
        .map(|divisor| resources::amount(resource, divisor))
        .filter(|&divisor| divisor > 0);
    let divisor = divisor.unwrap_or(if resource == "cpu" { 1000 } else { 1 });
    Ok(amount.unwrap_or(0).cast_unsigned().div_ceil(divisor.cast_unsigned()).to_string())
}
