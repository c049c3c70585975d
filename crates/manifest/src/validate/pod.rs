//! A pod's own fields, and the rules that span its containers.

use std::collections::HashSet;

use super::field::{Field, unique};
use super::format::{
    DNS_LABEL, DNS_SUBDOMAIN, IP_ADDRESS, LABEL_VALUE, QUALIFIED_NAME, SEARCH_DOMAIN,
};
use super::{metadata, resources};
use crate::marks::EFFECTS;
use crate::suggest::{did_you_mean, quoted};

pub(super) fn spec(spec: &Field) {
    spec.get("containers").required();
    spec.get("ephemeralContainers").forbidden("cannot be set when a pod is created");
    spec.get("restartPolicy").one_of(&["Always", "OnFailure", "Never"]);
    spec.get("activeDeadlineSeconds").within(1..=i32::MAX.into());
    spec.get("preemptionPolicy").one_of(&["PreemptLowerPriority", "Never"]);
    spec.get("os").get("name").one_of(&["linux", "windows"]);
    metadata::labels(&spec.get("nodeSelector"));
    for field in ["hostname", "subdomain"] {
        spec.get(field).matches(DNS_LABEL);
    }
    for field in ["serviceAccountName", "nodeName", "runtimeClassName", "priorityClassName"] {
        spec.get(field).matches(DNS_SUBDOMAIN);
    }
    unique(containers(spec).map(|container| container.get("name")));
    dns_policy(spec);
    namespaces(spec);
    host_ports(spec);
    mounts(spec);
    sidecars(spec);
    resources::pod_level(spec);
}

fn containers<'a>(spec: &Field<'a>) -> impl Iterator<Item = Field<'a>> + use<'a> {
    spec.get("initContainers").items().chain(spec.get("containers").items())
}

fn dns_policy(spec: &Field) {
    let policy = spec.get("dnsPolicy");
    policy.one_of(&["ClusterFirst", "ClusterFirstWithHostNet", "Default", "None"]);
    let servers = spec.get("dnsConfig").get("nameservers");
    if policy.is("None") && !servers.is_set() {
        servers.refuse("required when dnsPolicy is None");
    }
}

fn namespaces(spec: &Field) {
    let conflict = |field, other: &str| {
        if spec.get(field).is(true) {
            spec.get(field).refuse(format!("cannot be true when {other}"));
        }
    };
    if spec.get("hostPID").is(true) {
        conflict("shareProcessNamespace", "hostPID is true");
    }
    if spec.get("hostUsers").is(false) {
        for field in ["hostNetwork", "hostPID", "hostIPC"] {
            conflict(field, "hostUsers is false");
        }
        return;
    }
    for container in containers(spec) {
        let mount = container.get("securityContext").get("procMount");
        if mount.is("Unmasked") {
            mount.refuse("Unmasked needs hostUsers: false");
        }
    }
}

fn host_ports(spec: &Field) {
    let host_network = spec.get("hostNetwork").is(true);
    let mut taken = HashSet::new();
    for port in spec.get("containers").items().flat_map(|container| container.get("ports").items())
    {
        let host = port.get("hostPort");
        let Some(number) = host.number().filter(|number| *number != 0) else { continue };
        if host_network && host.value != port.get("containerPort").value {
            host.refuse("must equal containerPort when hostNetwork is true");
        }
        if !taken.insert((port.get("hostIP").text(), port.get("protocol").text(), number)) {
            host.refuse(format!("{number} is used twice"));
        }
    }
}

fn mounts(spec: &Field) {
    let volumes = || spec.get("volumes").items().map(|volume| volume.get("name"));
    unique(volumes());
    let names: Vec<_> = volumes().filter_map(|name| name.text()).collect();
    let uses = containers(spec).flat_map(|container| {
        container.get("volumeMounts").items().chain(container.get("volumeDevices").items())
    });
    for field in uses.map(|mount| mount.get("name")) {
        if let Some(name) = field.text().filter(|name| !names.contains(name)) {
            let hint = did_you_mean(name, names.iter().copied());
            field.refuse(format!("the pod has no volume {}{hint}", quoted(name)));
        }
    }
}

fn sidecars(spec: &Field) {
    // The API server drops this in silence, and a pod that was meant to run once restarts for ever.
    for container in spec.get("containers").items() {
        container.get("restartPolicy").forbidden("it belongs one level up, in the pod's spec");
    }
    for container in spec.get("initContainers").items() {
        container.get("restartPolicy").one_of(&["Always"]);
        if !container.get("restartPolicy").is("Always") {
            for field in ["lifecycle", "livenessProbe", "readinessProbe", "startupProbe"] {
                container
                    .get(field)
                    .forbidden("an init container needs restartPolicy: Always for this");
            }
        }
    }
}

pub(super) fn dns_config(config: &Field) {
    for (field, format, most) in [("nameservers", IP_ADDRESS, 3), ("searches", SEARCH_DOMAIN, 32)] {
        let list = config.get(field);
        list.items().for_each(|item| item.matches(format));
        if list.items().count() > most {
            list.refuse(format!("cannot have more than {most}"));
        }
    }
    for option in config.get("options").items() {
        option.get("name").required();
    }
}

pub(super) fn host_alias(alias: &Field) {
    alias.get("ip").required().matches(IP_ADDRESS);
    alias.get("hostnames").items().for_each(|name| name.matches(DNS_SUBDOMAIN));
}

pub(super) fn toleration(toleration: &Field) {
    let (key, operator) = (toleration.get("key"), toleration.get("operator"));
    key.matches(QUALIFIED_NAME);
    operator.one_of(&["Equal", "Exists"]);
    toleration.get("effect").one_of(&EFFECTS);
    if operator.is("Exists") {
        toleration.get("value").forbidden("not allowed with the operator Exists");
    } else {
        key.required();
        toleration.get("value").matches(LABEL_VALUE);
    }
}
