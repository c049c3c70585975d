//! How a pod looks names up: its `resolv.conf`, from its `dnsPolicy` and its `dnsConfig`.

use std::net::Ipv4Addr;

use k8s_openapi::api::core::v1::PodDNSConfig;

use super::{Desired, PodContext};
use crate::network::dns::ResolvConf;
use crate::source::Event;

/// The kubelet's limits. The C library reads no more name servers than this.
const NAME_SERVERS: usize = 3;
const SEARCH_DOMAINS: usize = 32;
const SEARCH_LINE: usize = 2048;
const LONGEST_DOMAIN: usize = 253;

pub async fn resolv_conf(pod: &PodContext) -> String {
    let mut conf = by_policy(pod).await;
    pod.desired.spec().dns_config.iter().for_each(|config| add(&mut conf, config));
    for left_out in limit(&mut conf) {
        pod.announce(None, Event::warning("DNSConfigForming", left_out));
    }
    conf.to_string()
}

async fn by_policy(pod: &PodContext) -> ResolvConf {
    if pod.desired.spec().dns_policy.as_deref() == Some("None") {
        return ResolvConf::default();
    }
    let (dns, settings) = (&pod.tenant.network.dns, &pod.node().dns);
    let mut host = ResolvConf::of_host(&settings.host_root);
    if wants_cluster(&pod.desired) {
        if let Some(server) = dns.cluster_server().await {
            let domain = settings.domain.to_string();
            return cluster_first(server, pod.desired.namespace(), &domain, host);
        }
        let message = "the pod has the host's resolver, and cannot look up Services, because the \
                       node has no cluster DNS: see the node's events";
        pod.announce(None, Event::warning("MissingClusterDNS", message));
    }
    // The node of a local cluster is not in the namespace that the host's settings are meant for.
    if pod.desired.host_network() && pod.node().images.pull_namespace.is_none() {
        return host;
    }
    host.servers = reachable(&host);
    if host.servers.is_empty() {
        host.servers = reachable(&ResolvConf::of_resolved(&settings.host_root));
    }
    // A VPC has no way to the host's own networks.
    host.servers.retain(|_| pod.tenant.lodging().is_none());
    if host.servers.is_empty() {
        host.servers.extend(dns.relay().await.map(|relay| relay.to_string()));
    }
    host
}

fn wants_cluster(pod: &Desired) -> bool {
    match pod.spec().dns_policy.as_deref() {
        Some("ClusterFirstWithHostNet") => true,
        Some("Default") => false,
        _ => !pod.host_network(),
    }
}

fn cluster_first(server: Ipv4Addr, namespace: &str, domain: &str, host: ResolvConf) -> ResolvConf {
    let mut search = vec![format!("{namespace}.svc.{domain}"), format!("svc.{domain}")];
    append(&mut search, [domain.to_owned()].iter().chain(&host.search));
    ResolvConf { servers: vec![server.to_string()], search, options: vec!["ndots:5".into()] }
}

/// The servers that mean the same from another network namespace, which has no IPv6.
fn reachable(conf: &ResolvConf) -> Vec<String> {
    let servers = conf.addresses().filter(|ip| ip.is_ipv4());
    let servers = servers.filter(|ip| !ip.is_loopback() && !ip.is_unspecified());
    servers.map(|server| server.to_string()).collect()
}

fn add(conf: &mut ResolvConf, config: &PodDNSConfig) {
    append(&mut conf.servers, config.nameservers.iter().flatten());
    append(&mut conf.search, config.searches.iter().flatten());
    for option in config.options.iter().flatten() {
        let name = option.name.as_deref().unwrap_or_default();
        conf.options.retain(|old| old.split(':').next() != Some(name));
        let value = option.value.as_ref().filter(|value| !value.is_empty());
        conf.options.push(value.map_or(name.into(), |value| format!("{name}:{value}")));
    }
}

fn append<'a>(list: &mut Vec<String>, more: impl Iterator<Item = &'a String>) {
    for entry in more {
        list.extend((!list.contains(entry)).then(|| entry.clone()));
    }
}

/// Says what it left out.
fn limit(conf: &mut ResolvConf) -> Vec<String> {
    let servers = conf.servers.split_off(conf.servers.len().min(NAME_SERVERS));
    let is_too_long = |domain: &mut String| domain.trim_end_matches('.').len() > LONGEST_DOMAIN;
    let mut domains: Vec<_> = conf.search.extract_if(.., is_too_long).collect();
    let lengths = conf.search.iter().take(SEARCH_DOMAINS).scan(0, |length, domain| {
        *length += domain.len() + 1;
        Some(*length - 1)
    });
    let fitting = lengths.take_while(|&length| length <= SEARCH_LINE).count();
    domains.extend(conf.search.split_off(fitting));
    let rules = [
        (format!("{NAME_SERVERS} name servers"), servers),
        (format!("{SEARCH_DOMAINS} search domains, in {SEARCH_LINE} characters"), domains),
    ];
    let broken = rules.into_iter().filter(|(_, left_out)| !left_out.is_empty());
    broken
        .map(|(most, left_out)| {
            format!("resolv.conf holds at most {most}, so it lacks {}", left_out.join(" "))
        })
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    const HOST: &str = "nameserver 127.0.0.53\nnameserver 10.0.0.2 # office\nnameserver fd00::1\n\
                        nameserver 0.0.0.0\nsearch . corp.test cluster.local\noptions edns0";

    #[test]
    fn a_pod_never_gets_a_server_that_it_cannot_reach() {
        assert_eq!(reachable(&ResolvConf::parse(HOST)), ["10.0.0.2"]);
    }

    #[test]
    fn the_clusters_settings_come_first_then_the_hosts_then_the_pods() {
        let host = ResolvConf::parse(HOST);
        let mut conf = cluster_first([10, 96, 0, 10].into(), "shop", "cluster.local", host);
        let config = json!({
            "nameservers": ["10.96.0.10", "10.0.0.3"],
            "searches": ["corp.test", "a.test"],
            "options": [{"name": "ndots", "value": "2"}, {"name": "rotate\nnameserver"}],
        });
        add(&mut conf, &from_value(config).unwrap());
        assert_eq!(limit(&mut conf), [""; 0]);
        assert_eq!(
            conf.to_string(),
            "search shop.svc.cluster.local svc.cluster.local cluster.local corp.test a.test\n\
             nameserver 10.96.0.10\nnameserver 10.0.0.3\noptions ndots:2 rotate nameserver\n"
        );
    }

    #[test]
    fn what_is_past_the_kubelets_limits_is_left_out_and_named() {
        let list = |count, width| (0..count).map(|index| format!("{index:0width$}")).collect();
        let limited = |servers, search| {
            let mut conf = ResolvConf { servers, search, options: Vec::new() };
            let said = limit(&mut conf);
            (conf.servers.len(), conf.search.len(), said)
        };
        let (servers, search, said) = limited(list(4, 1), list(33, 1));
        assert_eq!((servers, search), (3, 32));
        assert!(said[0].ends_with("lacks 3") && said[1].ends_with("lacks 32"), "{said:?}");
        assert_eq!(limited(list(0, 1), list(9, 253)).1, 8);
        assert_eq!(limited(list(0, 1), list(1, 254)).1, 0);
    }
}
