//! Verdicts on made-up surveys.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};

use berth_fault::{Code, Fault};

use super::plan::Kind::*;
use super::plan::{ApiServer, Machine, Path, Servers, plan};
use super::survey::Survey;
use super::verdict::{Standing, judge};
use crate::commands::probe::trial::{Ending, Outcome};

/// Of the nodes a, b, c, ..., on which the paths that are `lost` fail and all others pass.
fn survey(count: u8, lost: impl Fn(Path) -> bool) -> Survey {
    let address = Ipv4Addr::new(192, 0, 2, 1);
    let machine =
        |n| Machine { name: char::from(b'a' + n).into(), address: Some(address), port: None };
    let nodes: Vec<_> = (0..count).map(machine).collect();
    let set = Servers { server: address, guarded: address, cluster_ip: address, node_port: 1 };
    let servers: BTreeMap<_, _> = (0..nodes.len()).map(|node| (node, set)).collect();
    let socket = SocketAddrV4::new(address, 1);
    let api = Some(ApiServer { service: socket, endpoint: Some(socket) });
    let outcome = |path| {
        let ending = if lost(path) { Ending::Lost } else { Ending::Passed };
        (path, Outcome { ending, account: format!("{:?}", path.kind) })
    };
    let outcomes = plan(&nodes, &servers, api, "check").into_keys().map(outcome).collect();
    Survey { nodes, has_api_server: true, outcomes, ..Survey::default() }
}

/// `expected` has a line for each row that does not pass, and one for each finding.
#[track_caller]
fn check(survey: &Survey, expected: &[&str]) {
    let mut lines = Vec::new();
    for row in judge(survey).into_iter().filter(|row| row.result != Standing::Pass) {
        if row.findings.is_empty() {
            lines.push(format!("{}: {}", row.name, row.detail));
        }
        for finding in row.findings {
            assert!(finding.fault.fix.is_some() && !finding.fault.evidence.is_empty());
            lines.push(format!("{}: {:?}: {}", row.name, finding.hop, finding.fault.summary));
        }
    }
    assert_eq!(lines, expected);
}

fn joins_a_and_b(path: Path) -> bool {
    matches!((path.from, path.to), (0, 1) | (1, 0))
}

#[test]
fn a_healthy_network_passes_whatever_applies() {
    check(&survey(3, |_| false), &[]);
    // Some clusters keep pods from the kubelet's port on purpose.
    check(&survey(3, |path| path.kind == Node), &[]);
    check(
        &Survey { has_api_server: false, ..survey(1, |_| false) },
        &[
            "across-nodes: there is only one node",
            "across-nodes-mtu: there is only one node",
            "api-service: berth run has no API server",
        ],
    );
}

#[test]
fn a_cut_wire_is_named_once_and_in_its_direction() {
    let mut survey = survey(3, |path| joins_a_and_b(path) && path.kind != Denied);
    survey.arrived.insert(Udp.path(0, 1));
    check(
        &survey,
        &[
            "across-nodes: NodeToNode: b cannot reach a",
            r#"across-nodes-mtu: needs "pod to pod, across nodes""#,
            r#"cluster-ip: needs "pod to pod, across nodes""#,
            r#"node-port: needs "pod to pod, across nodes""#,
            r#"policy-allows: needs "pod to pod, across nodes""#,
            r#"policy-denies: needs "pod to pod, across nodes""#,
        ],
    );
}

#[test]
fn the_first_hop_that_breaks_is_the_one_named() {
    let failures = |lost: &dyn Fn(Path) -> bool| -> Vec<String> {
        let findings = judge(&survey(3, lost)).into_iter().flat_map(|row| row.findings);
        findings.map(|finding| format!("{:?}: {}", finding.hop, finding.fault.summary)).collect()
    };
    let touches_c = |path: Path| (path.from == 2 || path.to == 2) && path.kind != Denied;
    assert_eq!(failures(&touches_c), ["PodToNode: a pod on c cannot reach its node"]);
    assert_eq!(
        failures(&|path| touches_c(path) && path.kind != Node),
        ["NodeToPod: c does not pass packets on to its pods"]
    );
    assert_eq!(
        failures(&|path| (path.from, path.to) == (0, 2) && path.kind != Node),
        ["NodeToRemotePod: packets from pods on a do not reach the pods on c"]
    );
    assert_eq!(
        failures(
            &|path| path.from == 1 && [ClusterIp, NodePort, Dns, ApiService].contains(&path.kind)
        ),
        ["ServiceTranslation: b does not translate a ClusterIP to its own pod"]
    );
    assert_eq!(
        failures(&|path| path.from == 0 && [ApiService, ApiEndpoint].contains(&path.kind)),
        ["NodeToApiServer: pods on a cannot reach the API server's own address"]
    );
}

#[test]
fn faults_that_do_not_depend_on_each_other_are_all_named() {
    let lost = [
        Large.path(0, 2),
        NodePort.path(0, 1),
        NodePort.path(1, 1),
        Dns.path(2, 2),
        ApiService.path(1, 1),
        Allowed.path(2, 0),
        Denied.path(1, 1),
    ];
    check(
        &survey(3, |path| lost.contains(&path)),
        &[
            "across-nodes-mtu: NodeToNode: full-size packets are lost from a to c",
            "node-port: ServiceTranslation: b does not pass a node port on to its Service",
            "dns: DnsServer: the DNS server does not answer pods on c",
            "api-service: ServiceTranslation: b does not translate the API service address",
            "policy-allows: Policy: a blocks what a policy allows",
            "policy-denies: Policy: b lets in what a policy denies",
        ],
    );
}

#[test]
fn nothing_passes_where_no_pod_ran() {
    let mut survey = survey(2, |_| false);
    survey.outcomes.clear();
    survey.stuck.insert(0, Fault::new(Code::AddressRangeFull, "the pod server-0 on a is held"));
    let rows = judge(&survey);
    assert_eq!(
        (rows[0].result, &*rows[0].detail),
        (Standing::Fail, "the pod server-0 on a is held")
    );
    assert!(rows[1..].iter().all(|row| row.detail == r#"needs "pods start""#));
}
