//! Where a path breaks, given that all the paths that it is made of work.

use berth_fault::{Code, Fault};
use serde::Serialize;

use super::plan::{Kind, Path};
use super::survey::Survey;
use crate::commands::probe::trial::Ending;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Hop {
    Pod,
    PodToNode,
    NodeToPod,
    NodeToNode,
    NodeToRemotePod,
    ServiceTranslation,
    DnsServer,
    NodeToApiServer,
    Policy,
}

#[derive(Serialize)]
pub struct Finding {
    pub hop: Hop,
    #[serde(flatten)]
    pub fault: Fault,
}

impl Finding {
    /// Adds it to `findings`, or only its evidence if another path has shown the same break.
    pub fn join(self, findings: &mut Vec<Self>) {
        let Some(same) = findings.iter_mut().find(|each| each.fault.summary == self.fault.summary)
        else {
            return findings.push(self);
        };
        for evidence in self.fault.evidence {
            if !same.fault.evidence.contains(&evidence) {
                same.fault.evidence.push(evidence);
            }
        }
    }
}

pub fn diagnose(survey: &Survey, path: Path) -> Finding {
    let (from, to) = (&survey.nodes[path.from].name, &survey.nodes[path.to].name);
    let found = |hop, code, summary: String, fix: String| {
        let fault = Fault::new(code, summary).fix(fix);
        Finding { hop, fault }.citing(survey, path)
    };
    let rules = |node| format!("look for another program's rule on {node}: nft list ruleset");
    match path.kind {
        Kind::Node | Kind::Udp | Kind::Tcp => small(survey, path),
        Kind::Large => large(survey, path),
        Kind::ClusterIp => {
            let whose = if path.is_across() { "another node's" } else { "its own" };
            let summary = format!("{from} does not translate a ClusterIP to {whose} pod");
            found(Hop::ServiceTranslation, Code::ServiceProxyMissing, summary, proxy_fix(from))
                .citing(survey, Kind::Tcp.path(path.from, path.to))
        }
        Kind::NodePort if survey.failed(Kind::Node.path(path.from, path.to)) => {
            unreachable_node(survey, path.from, path.to).citing(survey, path)
        }
        Kind::NodePort => {
            let summary = format!("{to} does not pass a node port on to its Service");
            let fix = format!("let ports 30000 to 32767 in; {}", rules(to));
            found(Hop::ServiceTranslation, Code::ServiceProxyMissing, summary, fix)
                .citing(survey, Kind::Node.path(path.from, path.to))
        }
        Kind::Dns if survey.outcomes[&path].ending == Ending::Wrong => {
            let summary = format!("the DNS server of {from} does not know a Service");
            let fix =
                "see that the nameserver is the cluster's: kubectl -n kube-system get service";
            found(Hop::DnsServer, Code::ClusterDnsBroken, summary, fix.into())
        }
        Kind::Dns => {
            let summary = format!("the DNS server does not answer pods on {from}");
            let fix = format!("if kube-system runs a DNS server, see to it; or {}", rules(from));
            found(Hop::DnsServer, Code::ClusterDnsBroken, summary, fix)
        }
        Kind::ApiEndpoint | Kind::ApiService => {
            let direct = Kind::ApiEndpoint.path(path.from, path.to);
            let finding = if survey.failed(direct) {
                let summary = format!("pods on {from} cannot reach the API server's own address");
                let fix = format!("check its --advertise-address; or {}", rules(from));
                found(Hop::NodeToApiServer, Code::ApiUnreachable, summary, fix)
            } else {
                let summary = format!("{from} does not translate the API service address");
                found(Hop::ServiceTranslation, Code::ServiceProxyMissing, summary, proxy_fix(from))
            };
            finding.citing(survey, direct)
        }
        Kind::Allowed | Kind::Denied => {
            let (summary, unguarded) = match path.kind {
                Kind::Allowed => (format!("{to} blocks what a policy allows"), Some(Kind::Tcp)),
                _ => (format!("{to} lets in what a policy denies"), None),
            };
            let fix = format!("see that the node may read policies and pods: {ROLE}");
            let finding = found(Hop::Policy, Code::PolicyMisapplied, summary, fix);
            let control = unguarded.map(|kind| kind.path(path.from, path.to));
            control.into_iter().fold(finding, |finding, path| finding.citing(survey, path))
        }
    }
}

const ROLE: &str = "berth manifests | kubectl apply -f -";

fn proxy_fix(node: &str) -> String {
    format!(
        "read the events of {node}, and look there for another program's rule that comes before \
         berth's: nft list ruleset"
    )
}

/// The nodes that the lost packets went from and to. They are the answers, if the questions arrived.
fn direction(survey: &Survey, path: Path) -> (usize, usize) {
    if survey.arrived.contains(&path) { (path.to, path.from) } else { (path.from, path.to) }
}

fn small(survey: &Survey, path: Path) -> Finding {
    let (from, to) = direction(survey, path);
    let (source, target) = (&survey.nodes[from].name, &survey.nodes[to].name);
    let (to_node, own_node) = (Kind::Node.path(from, to), Kind::Node.path(to, to));
    // A node that keeps even its own pods from its port says nothing about the wire.
    let is_wire_cut = survey.failed(to_node) && (from == to || !survey.failed(own_node));
    let finding = if is_wire_cut {
        unreachable_node(survey, from, to)
    } else if from == to {
        let summary = format!("{source} does not pass packets on to its pods");
        let fix = "see that net.ipv4.ip_forward is 1 there, and look for a forward chain that \
            drops them: nft list ruleset";
        Finding { hop: Hop::NodeToPod, fault: Fault::new(Code::PacketsDropped, summary).fix(fix) }
    } else {
        let summary = format!("packets from pods on {source} do not reach the pods on {target}");
        let fix = format!(
            "look for a rule that drops them on either node (nft list ruleset), and for the route \
             to those pods (ip route); if the network between carries only the nodes' own \
             addresses, run {source} and all others with --routing vxlan"
        );
        let fault = Fault::new(Code::PacketsDropped, summary).fix(fix);
        Finding { hop: Hop::NodeToRemotePod, fault }
    };
    finding.citing(survey, path).citing(survey, to_node)
}

fn unreachable_node(survey: &Survey, from: usize, to: usize) -> Finding {
    let (source, target) = (&survey.nodes[from].name, &survey.nodes[to].name);
    let (hop, summary, place) = match from == to {
        true => {
            (Hop::PodToNode, format!("a pod on {source} cannot reach its node"), "on that node")
        }
        false => (Hop::NodeToNode, format!("{source} cannot reach {target}"), "on or between them"),
    };
    let fix = format!("look for a firewall rule {place} that drops the packets: nft list ruleset");
    let fault = Fault::new(Code::PacketsDropped, summary).fix(fix);
    Finding { hop, fault }.citing(survey, Kind::Node.path(from, to))
}

fn large(survey: &Survey, path: Path) -> Finding {
    let (from, to) = direction(survey, path);
    let (source, target) = (&survey.nodes[from].name, &survey.nodes[to].name);
    let (hop, place) = match from == to {
        true => (Hop::NodeToPod, format!("between pods on {source}")),
        false => (Hop::NodeToNode, format!("from {source} to {target}")),
    };
    let fault =
        Fault::new(Code::LargePacketsDropped, format!("full-size packets are lost {place}")).fix(
            "remove what drops them; or lower the MTU of the nodes' uplinks to what the path \
             carries, restart the nodes and replace their pods",
        );
    Finding { hop, fault }.citing(survey, path).citing(survey, Kind::Udp.path(path.from, path.to))
}

impl Finding {
    /// Adds what came of `path` as evidence, if it was tried.
    fn citing(mut self, survey: &Survey, path: Path) -> Self {
        let Some(outcome) = survey.outcomes.get(&path) else { return self };
        let ending = match outcome.ending {
            Ending::Passed => " works",
            _ if survey.arrived.contains(&path) => " (it did arrive)",
            _ => "",
        };
        let line = format!("from {}, {}{ending}", survey.nodes[path.from].name, outcome.account);
        if !self.fault.evidence.contains(&line) {
            self.fault.evidence.push(line);
        }
        self
    }
}
