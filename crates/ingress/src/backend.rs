//! Where the requests for one port of a Service go.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};

use berth_daemon::{Name, Slice};
use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{ServicePort, ServiceSpec};
use k8s_openapi::api::networking::v1::ServiceBackendPort;

const TRIES: usize = 3;

#[derive(Debug)]
pub struct Backend {
    pub service: Name,
    /// Whether it is an ExternalName.
    pub is_external: bool,
    /// Each is `HOST:PORT`.
    targets: Vec<String>,
    turn: AtomicUsize,
}

impl Backend {
    pub fn resolve(
        service: Name,
        asked: &ServiceBackendPort,
        spec: Option<&ServiceSpec>,
        slices: &[&Slice],
    ) -> Result<Self, Fault> {
        let spec = spec.ok_or_else(|| {
            Fault::new(Code::IngressBackendMissing, format!("there is no Service {service}"))
                .fix("create it in the Ingress's namespace, or correct the backend's name")
        })?;
        let is_asked = |port: &&ServicePort| match &asked.name {
            Some(name) => port.name.as_ref() == Some(name),
            None => Some(port.port) == asked.number,
        };
        let port = tcp_ports(spec).find(is_asked);
        let missing = || missing_port(&service, asked, spec);
        let is_external = spec.type_.as_deref() == Some("ExternalName");
        let targets = if is_external {
            let number = port.map(|port| port.port).or(asked.number).ok_or_else(missing)?;
            vec![format!("{}:{number}", spec.external_name.as_deref().unwrap_or_default())]
        } else {
            endpoints(port.ok_or_else(missing)?.name.as_deref().unwrap_or_default(), slices)
        };
        Ok(Self { service, is_external, targets, turn: AtomicUsize::new(0) })
    }

    /// Those that one request may try, in order. Each call begins one further on.
    pub fn targets(&self) -> Vec<&str> {
        let count = self.targets.len();
        let first = self.turn.fetch_add(1, Ordering::Relaxed) % count.max(1);
        (first..first + count.min(TRIES)).map(|at| &*self.targets[at % count]).collect()
    }
}

fn tcp_ports(spec: &ServiceSpec) -> impl Iterator<Item = &ServicePort> {
    spec.ports.iter().flatten().filter(|port| port.protocol.as_ref().is_none_or(|is| is == "TCP"))
}

/// The ready ones, or else those that still serve while they terminate.
fn endpoints(port: &str, slices: &[&Slice]) -> Vec<String> {
    let (mut ready, mut terminating) = (BTreeSet::new(), BTreeSet::new());
    for slice in slices {
        let Some((_, number)) = slice.ports.iter().find(|(name, _)| name == port) else { continue };
        for endpoint in &slice.endpoints {
            let group = if endpoint.is_ready { &mut ready } else { &mut terminating };
            group.insert(format!("{}:{number}", endpoint.address));
        }
    }
    Vec::from_iter(if ready.is_empty() { terminating } else { ready })
}

fn missing_port(service: &Name, asked: &ServiceBackendPort, spec: &ServiceSpec) -> Fault {
    let asked = asked.name.clone().unwrap_or_else(|| asked.number.unwrap_or_default().to_string());
    let describe = |port: &ServicePort| match &port.name {
        Some(name) => format!("{} ({name})", port.port),
        None => port.port.to_string(),
    };
    let ports: Vec<_> = tcp_ports(spec).map(describe).collect();
    let ports = if ports.is_empty() { "none".into() } else { ports.join(", ") };
    Fault::new(
        Code::IngressBackendMissing,
        format!("the Service {service} has no TCP port {asked}"),
    )
    .evidence(format!("it has {ports}"))
    .fix("give the backend a port of the Service, not its targetPort")
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// `conditions` has one entry for each endpoint: 10.0.0.0, 10.0.0.1 and so on.
    fn resolve(port: Value, spec: &Value, conditions: &[Value]) -> Result<Backend, Fault> {
        let endpoint = |(at, is)| json!({"addresses": [format!("10.0.0.{at}")], "conditions": is});
        let slice = json!({
            "metadata": {"namespace": "shop", "labels": {"kubernetes.io/service-name": "web"}},
            "addressType": "IPv4",
            "ports": [{"name": "quic", "port": 9000}, {"name": "http", "port": 8080}],
            "endpoints": Vec::from_iter(conditions.iter().enumerate().map(endpoint)),
        });
        let slice = Slice::of(from_value(slice).unwrap()).unwrap();
        let spec: Option<ServiceSpec> = from_value(spec.clone()).unwrap();
        let (name, port) = (Name::new("shop", "web"), from_value(port).unwrap());
        // An endpoint is in two slices while it moves from one to the other.
        Backend::resolve(name, &port, spec.as_ref(), &[&slice, &slice])
    }

    fn outcome(port: Value, spec: &Value, conditions: &[Value]) -> String {
        resolve(port, spec, conditions).map_or_else(|no| no.summary, |to| to.targets().join(" "))
    }

    fn web() -> Value {
        json!({"ports": [
            {"name": "quic", "port": 80, "protocol": "UDP"},
            {"name": "http", "port": 80, "targetPort": 8080},
        ]})
    }

    #[test]
    fn a_port_is_found_by_name_or_number() {
        let check = |port, spec: &Value| outcome(port, spec, &[json!({})]);
        assert_eq!(check(json!({"number": 80}), &web()), "10.0.0.0:8080");
        assert_eq!(check(json!({"name": "http"}), &web()), "10.0.0.0:8080");
        assert_eq!(
            check(json!({"number": 8080}), &web()),
            "the Service shop/web has no TCP port 8080"
        );
        assert_eq!(check(json!({"number": 80}), &Value::Null), "there is no Service shop/web");
        let external = json!({"type": "ExternalName", "externalName": "far.test"});
        assert_eq!(check(json!({"number": 81}), &external), "far.test:81");
        assert_eq!(
            check(json!({"name": "a"}), &external),
            "the Service shop/web has no TCP port a"
        );
    }

    #[test]
    fn a_terminating_endpoint_serves_only_when_none_is_ready() {
        let conditions = [
            json!({"ready": false}),
            json!({"ready": false, "serving": false, "terminating": true}),
            json!({"ready": false, "serving": true, "terminating": true}),
            json!({"ready": true}),
        ];
        let first = |count: usize| outcome(json!({"number": 80}), &web(), &conditions[..count]);
        assert_eq!([first(2), first(3), first(4)], ["", "10.0.0.2:8080", "10.0.0.3:8080"]);
    }

    #[test]
    fn endpoints_take_turns() {
        let backend = resolve(json!({"number": 80}), &web(), &[json!({}), json!({})]).unwrap();
        assert_eq!(backend.targets(), ["10.0.0.0:8080", "10.0.0.1:8080"]);
        assert_eq!(backend.targets(), ["10.0.0.1:8080", "10.0.0.0:8080"]);
    }
}
