//! A Service's EndpointSlices, as the controller manager would make them from its selector.

use std::collections::BTreeMap;

use berth_daemon::SERVICE_LABEL;
use k8s_openapi::api::core::v1::{ObjectReference, Pod, Service, ServicePort, ServiceSpec};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointConditions, EndpointPort, EndpointSlice};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::ResourceExt;

const HEADLESS_LABEL: &str = "service.kubernetes.io/headless";

/// One slice for each set of numbers that the Service's ports have among `pods`.
pub fn slices<'a>(service: &Service, pods: impl Iterator<Item = &'a Pod>) -> Vec<EndpointSlice> {
    let spec = service.spec.as_ref().filter(|spec| spec.type_.as_deref() != Some("ExternalName"));
    let Some((spec, selector)) = spec.and_then(|spec| Some((spec, spec.selector.as_ref()?))) else {
        return Vec::new();
    };
    let (name, ports) = (service.name_any(), spec.ports.as_deref().unwrap_or_default());
    let is_selected = |pod: &&Pod| {
        pod.metadata.namespace == service.metadata.namespace
            && selector.iter().all(|(key, value)| pod.labels().get(key) == Some(value))
    };
    let mut groups = BTreeMap::<Vec<Option<i32>>, Vec<Endpoint>>::new();
    for pod in pods.filter(is_selected) {
        if let Some(endpoint) = endpoint(pod, &name, spec) {
            let numbers = ports.iter().map(|port| target(port, pod)).collect();
            groups.entry(numbers).or_default().push(endpoint);
        }
    }

    let mut labels = service.labels().clone();
    labels.insert(SERVICE_LABEL.into(), name.clone());
    if spec.cluster_ip.as_deref() == Some("None") {
        labels.insert(HEADLESS_LABEL.into(), String::new());
    }
    let slice = |(numbers, endpoints): (Vec<Option<i32>>, _)| {
        let resolved = ports.iter().zip(&numbers).filter(|(_, number)| number.is_some());
        let ports = resolved.map(|(port, &number)| EndpointPort {
            name: Some(port.name.clone().unwrap_or_default()),
            port: number,
            protocol: port.protocol.clone(),
            app_protocol: port.app_protocol.clone(),
        });
        let numbers: Vec<i32> = numbers.iter().map(|number| number.unwrap_or(0)).collect();
        EndpointSlice {
            metadata: ObjectMeta {
                // No slice in a manifest can have this name.
                name: Some(format!("{name}{numbers:?}")),
                namespace: service.namespace(),
                labels: Some(labels.clone()),
                ..ObjectMeta::default()
            },
            address_type: "IPv4".into(),
            endpoints,
            ports: Some(ports.collect()),
        }
    };
    groups.into_iter().map(slice).collect()
}

/// `None` for a pod that has no address yet, or has finished.
fn endpoint(pod: &Pod, service: &str, spec: &ServiceSpec) -> Option<Endpoint> {
    let (own, status) = (pod.spec.as_ref()?, pod.status.as_ref()?);
    if matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")) {
        return None;
    }
    let serving = crate::pod::is_ready(Some(status));
    let terminating = pod.metadata.deletion_timestamp.is_some();
    let ready = spec.publish_not_ready_addresses == Some(true) || (serving && !terminating);
    Some(Endpoint {
        addresses: vec![status.pod_ip.clone()?],
        conditions: Some(EndpointConditions {
            ready: Some(ready),
            serving: Some(serving),
            terminating: Some(terminating),
        }),
        hostname: own.hostname.clone().filter(|_| own.subdomain.as_deref() == Some(service)),
        node_name: own.node_name.clone(),
        target_ref: Some(ObjectReference {
            kind: Some("Pod".into()),
            namespace: pod.namespace(),
            name: pod.metadata.name.clone(),
            uid: pod.uid(),
            ..ObjectReference::default()
        }),
        ..Endpoint::default()
    })
}

/// `None` if the target is a name that the pod does not have.
fn target(port: &ServicePort, pod: &Pod) -> Option<i32> {
    let name = match port.target_port.as_ref()? {
        IntOrString::Int(number) => return Some(*number),
        IntOrString::String(name) => name,
    };
    let spec = pod.spec.as_ref()?;
    let sidecars = (spec.init_containers.iter().flatten())
        .filter(|container| container.restart_policy.as_deref() == Some("Always"));
    (spec.containers.iter().chain(sidecars))
        .flat_map(|container| container.ports.iter().flatten())
        .find(|each| each.name.as_ref() == Some(name) && each.protocol == port.protocol)
        .map(|each| each.container_port)
}
