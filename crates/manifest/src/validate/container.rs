//! A container, its ports and its probes.

use super::field::{Field, unique};
use super::format::{DNS_LABEL, HEADER_NAME, PORT_NAME};

pub(super) const PROTOCOLS: &[&str] = &["TCP", "UDP", "SCTP"];

pub(super) fn container(container: &Field) {
    container.get("name").required().matches(DNS_LABEL);
    let image = container.get("image");
    if image.required().text().is_some_and(|image| image != image.trim()) {
        image.refuse("cannot start or end with white space");
    }
    container.get("imagePullPolicy").one_of(&["Always", "IfNotPresent", "Never"]);
    container.get("terminationMessagePolicy").one_of(&["File", "FallbackToLogsOnError"]);
    unique(container.get("ports").items().map(|port| port.get("name")));

    let mounts = container.get("volumeMounts");
    unique(mounts.items().map(|mount| mount.get("mountPath")));
    let privileged = container.get("securityContext").get("privileged").is(true);
    for propagation in mounts.items().map(|mount| mount.get("mountPropagation")) {
        if propagation.is("Bidirectional") && !privileged {
            propagation.refuse("Bidirectional needs a privileged container");
        }
    }

    for probe in ["livenessProbe", "startupProbe"] {
        let threshold = container.get(probe).get("successThreshold");
        if threshold.number().is_some_and(|number| number > 1) {
            threshold.refuse("must be 1, except in a readinessProbe");
        }
    }
    let grace = container.get("readinessProbe").get("terminationGracePeriodSeconds");
    grace.forbidden("not allowed in a readinessProbe");
}

pub(super) fn port(port: &Field) {
    port.get("name").matches(PORT_NAME);
    port.get("containerPort").required().within(1..=65535);
    port.get("hostPort").within(0..=65535);
    port.get("protocol").one_of(PROTOCOLS);
}

pub(super) fn probe(probe: &Field) {
    probe.exactly_one_of(&["exec", "httpGet", "tcpSocket", "grpc"]);
    probe.get("initialDelaySeconds").at_least(0);
    for field in [
        "timeoutSeconds",
        "periodSeconds",
        "successThreshold",
        "failureThreshold",
        "terminationGracePeriodSeconds",
    ] {
        probe.get(field).at_least(1);
    }
}

pub(super) fn http_get(action: &Field) {
    target_port(action);
    action.get("scheme").one_of(&["HTTP", "HTTPS"]);
    for header in action.get("httpHeaders").items() {
        header.get("name").required().matches(HEADER_NAME);
    }
}

pub(super) fn target_port(action: &Field) {
    number_or_name(action.get("port").required());
}

pub(super) fn number_or_name(port: &Field) {
    port.within(1..=65535);
    match port.text() {
        Some(text) if text.parse::<u16>().is_ok() => port.refuse("a port number takes no quotes"),
        _ => port.matches(PORT_NAME),
    }
}
