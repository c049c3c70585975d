//! Whether the host lets its pods' packets through: forwarding, the bridge and the firewall.

use std::net::Ipv4Addr;

use berth_cni::Config;
use berth_fault::{Code, Fault};
use berth_network::{IpNet, Ipv4Net, Namespace, PluginLinks};

use super::process::Process;
use super::{Examination, plugins, sysctl};
use crate::Finding;

/// How plugins that route to each pod name its link.
const ROUTED: [(&str, &str); 3] = [("calico", "cali"), ("cilium-cni", "lxc"), ("ptp", "veth")];
/// Their chains decide by marks and sets, which cannot be followed on paper.
const OF_THE_NETWORK: [&str; 4] = [" KUBE-", " cali", " CILIUM", " kube-proxy"];

pub async fn examine(config: Option<&Config>, processes: &[Process], exam: &mut Examination) {
    let routes = routes();
    let runs = |name| processes.iter().any(|process| process.name() == name);
    let api_port = (runs("kube-apiserver") || runs("k3s")).then_some(6443);
    let links = config.and_then(|config| plugin_links(config, &routes, api_port));
    let has_pods = routes
        .iter()
        .any(|(link, _)| is_berths(link) || config.and_then(plugins::bridge) == Some(link));
    if has_pods || runs("kubelet") || runs("k3s") {
        exam.confirm(forwarding_off());
    }
    exam.confirm(config.and_then(|config| stale_bridge(config, &routes)));

    let is_bridge = config.and_then(plugins::bridge).is_some();
    let search = async { berth_network::host_obstacles(&Namespace::current()?, links).await };
    match search.await {
        Ok((berths, plugins)) => {
            exam.confirm(berths);
            let is_foreign = |fault: &Fault| {
                !OF_THE_NETWORK.iter().any(|it| fault.evidence.concat().contains(it))
            };
            exam.findings.extend(plugins.into_iter().filter(is_foreign).map(
                |fault| match is_bridge {
                    true => Finding::confirmed(fault),
                    false => Finding::suspected(
                        fault,
                        "kubectl exec POD -- nc -zv -w3 kubernetes.default 443",
                        "none, if the network's own rules or BPF programs let it through first",
                    ),
                },
            ));
        }
        Err(fault) => {
            exam.gaps.push(format!("the firewall was not checked: {}", fault.evidence.concat()))
        }
    }
}

/// The main table's, each with its link.
fn routes() -> Vec<(String, Ipv4Net)> {
    let route = |line: &str| {
        let columns: Vec<_> = line.split_whitespace().collect();
        let address = |at: usize| {
            Some(Ipv4Addr::from(u32::from_str_radix(columns.get(at)?, 16).ok()?.to_ne_bytes()))
        };
        Some((columns.first()?.to_string(), Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?))
    };
    super::read("/proc/net/route").unwrap_or_default().lines().filter_map(route).collect()
}

/// Those of its pods, or the uplink of a local cluster.
pub fn has_berths_links() -> bool {
    routes().iter().any(|(link, _)| is_berths(link))
}

fn is_berths(link: &str) -> bool {
    let tag = link.strip_prefix('b').filter(|rest| rest.len() == 14).and_then(|rest| rest.get(..8));
    tag.is_some_and(|tag| tag.bytes().all(|byte| byte.is_ascii_hexdigit()))
}

fn forwarding_off() -> Option<Fault> {
    sysctl("net/ipv4/ip_forward").filter(|value| value == "0")?;
    let fault = Fault::new(
        Code::HostIpForwardOff,
        "the host does not forward packets, so pods reach nothing beyond it",
    )
    .evidence("net.ipv4.ip_forward is 0")
    .fix("run `sysctl -w net.ipv4.ip_forward=1`, and look in /etc/sysctl.d for what turned it off");
    Some(fault)
}

fn ipv4_ranges(config: &Config) -> Vec<Ipv4Net> {
    let only_v4 = |range| match range {
        IpNet::V4(range) => Some(range),
        IpNet::V6(_) => None,
    };
    plugins::ranges(config).into_iter().filter_map(only_v4).collect()
}

fn stale_bridge(config: &Config, routes: &[(String, Ipv4Net)]) -> Option<Fault> {
    let (bridge, ranges) = (plugins::bridge(config)?, ipv4_ranges(config));
    // A bridge that is no gateway may be the host's own, with any address.
    let makes_gateway = |plugin: &berth_cni::Plugin| {
        let says = |key| plugin.body.get(key).is_some_and(|value| value == true);
        (plugin.kind == "flannel" || says("isGateway") || says("isDefaultGateway"))
            && !says("forceAddress")
    };
    let held: Vec<_> = routes.iter().filter(|(link, _)| link == bridge).map(|(_, it)| it).collect();
    let (own, wanted) = (held.first()?, ranges.first()?);
    let is_plain =
        bridge.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
    (config.plugins.iter().any(makes_gateway) && !held.iter().any(|it| ranges.contains(it))).then(
        || {
            Fault::new(
                Code::BridgeHasWrongAddress,
                format!("the bridge {bridge} holds an address that is not in {wanted}"),
            )
            .evidence(format!("it is on {own}, and {} gives pods {wanted}", config.path.display()))
            .fix(format!(
                "run `ip link delete {}`, and recreate the node's pods",
                if is_plain { bridge } else { "BRIDGE" }
            ))
        },
    )
}

fn plugin_links(
    config: &Config,
    routes: &[(String, Ipv4Net)],
    api_port: Option<u16>,
) -> Option<PluginLinks> {
    // This plugin opens the firewall for each pod by its address.
    let programs = Some(config.programs()).filter(|all| !all.contains(&"firewall"))?;
    let routed = ROUTED.iter().find(|(kind, _)| programs.contains(kind)).map(|(_, prefix)| *prefix);
    let prefix = plugins::bridge(config).or(routed)?;
    let in_use = routes.iter().find(|(link, _)| link.starts_with(prefix) || link == "cilium_host");
    let range = ipv4_ranges(config).first().copied().or(in_use.map(|(_, range)| *range))?;
    Some(PluginLinks { prefix: prefix.into(), range, api_port })
}
