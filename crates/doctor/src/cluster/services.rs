//! The Service that a failing container could not reach, if it has no endpoint to offer.

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::ResourceExt;

use super::Snapshot;
use super::pod::PodExt;
use super::trouble::{self, Trouble};

/// What a client says of a Service with no endpoints, or of a name that a dead DNS server holds.
const COMPLAINTS: [&str; 7] =
    ["refused", "timeout", "timed out", "no route", "unreachable", "connect", "no such host"];
/// A complaint further from the end of the log is likely over.
const LAST_LINES: usize = 20;

pub fn unserved<'a>(snapshot: &'a Snapshot, pod: &Pod) -> Option<&'a Service> {
    let (Trouble::Crashing(status, _) | Trouble::Unready(status)) = trouble::of(pod, snapshot.now)?
    else {
        return None;
    };
    let lines = snapshot.log(pod, &status.name)?.lines().rev().take(LAST_LINES);
    let lines =
        lines.map(str::to_lowercase).filter(|line| COMPLAINTS.iter().any(|it| line.contains(it)));
    let lines: Vec<_> = lines.collect();
    let is_part = |letter: char| letter.is_ascii_alphanumeric() || ".-:".contains(letter);
    let words: Vec<_> =
        lines.iter().flat_map(|line| line.split(|letter| !is_part(letter))).collect();
    snapshot.services.iter().find(|service| {
        words.iter().any(|word| names(word, service, pod))
            && !selects(service, pod)
            && ready_addresses(snapshot, service).is_some_and(|addresses| addresses.is_empty())
    })
}

/// A Service's bare name is a common word, and so counts only with a port.
fn names(word: &str, service: &Service, client: &Pod) -> bool {
    let (host, port) = word.split_once(':').unwrap_or((word, ""));
    let (name, namespace) = (service.name_any(), service.namespace().unwrap_or_default());
    let has_port = port.starts_with(|letter: char| letter.is_ascii_digit());
    service.spec.as_ref().is_some_and(|spec| {
        spec.external_name.is_none()
            && (spec.cluster_ip.as_deref() == Some(host)
                || host.split('.').take(2).eq([&*name, &*namespace])
                || (host == name && has_port && client.namespace() == service.namespace()))
    })
}

pub fn selects(service: &Service, pod: &Pod) -> bool {
    let selector = service.spec.as_ref().and_then(|spec| spec.selector.as_ref());
    service.metadata.namespace == pod.metadata.namespace
        && !pod.is_finished()
        && selector.is_some_and(|all| all.iter().all(|(key, it)| pod.labels().get(key) == Some(it)))
}

/// `None` if the endpoints could not be read.
pub fn ready_addresses<'a>(snapshot: &'a Snapshot, service: &Service) -> Option<Vec<&'a String>> {
    let slices = snapshot.slices.as_ref()?.iter().filter(|slice| {
        slice.metadata.namespace == service.metadata.namespace
            && slice.labels().get("kubernetes.io/service-name") == service.metadata.name.as_ref()
    });
    let endpoints = slices.flat_map(|slice| &slice.endpoints);
    let ready =
        endpoints.filter(|it| it.conditions.as_ref().is_none_or(|it| it.ready != Some(false)));
    Some(ready.flat_map(|endpoint| &endpoint.addresses).collect())
}
