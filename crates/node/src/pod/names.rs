//! What a pod calls itself and how it looks others up: its host name, `hosts` and `resolv.conf`.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr};

use berth_fault::{Code, Fault};

use super::Desired;

const CLUSTER_DOMAIN: &str = "cluster.local";

const LONGEST_HOSTNAME: usize = 64;

/// The C library reads no more name servers than this.
const NAME_SERVERS: usize = 3;

fn short_name(pod: &Desired) -> &str {
    let name = pod.spec().hostname.as_deref().filter(|name| !name.is_empty()).unwrap_or(pod.name());
    name.get(..63).unwrap_or(name).trim_end_matches(['-', '.'])
}

fn full_name(pod: &Desired) -> Option<String> {
    let subdomain = pod.spec().subdomain.as_deref().filter(|name| !name.is_empty())?;
    Some(format!("{}.{subdomain}.{}.svc.{CLUSTER_DOMAIN}", short_name(pod), pod.namespace()))
}

pub fn hostname(pod: &Desired) -> String {
    if pod.host_network() {
        return rustix::system::uname().nodename().to_string_lossy().into_owned();
    }
    let full = full_name(pod).filter(|_| pod.spec().set_hostname_as_fqdn == Some(true));
    full.unwrap_or_else(|| short_name(pod).into())
}

pub fn check_hostname(pod: &Desired) -> Result<(), Fault> {
    let name = hostname(pod);
    if name.len() <= LONGEST_HOSTNAME {
        return Ok(());
    }
    let summary =
        format!("the host name {name} is longer than the kernel's {LONGEST_HOSTNAME} bytes");
    Err(Fault::new(Code::SandboxSetupFailed, summary)
        .fix("shorten hostname or subdomain, or unset setHostnameAsFQDN"))
}

/// `address` is `None` for a pod on the host's network, which gets the host's entries.
pub fn hosts<'a>(
    pod: &Desired,
    address: Option<Ipv4Addr>,
    peers: impl Iterator<Item = (&'a str, Ipv4Addr)>,
) -> String {
    let mut text = match address {
        Some(address) => {
            let full = full_name(pod).map(|name| name + "\t").unwrap_or_default();
            format!(
                "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
                 fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n\
                 {address}\t{full}{}\n",
                short_name(pod)
            )
        }
        None => {
            let own = std::fs::read_to_string("/etc/hosts").unwrap_or_default();
            format!("# Kubernetes-managed hosts file (host network).\n{}\n", own.trim_end())
        }
    };
    if let Some(aliases) = pod.spec().host_aliases.as_ref().filter(|aliases| !aliases.is_empty()) {
        text += "\n# Entries added by HostAliases.\n";
        for alias in aliases {
            _ = writeln!(
                text,
                "{}\t{}",
                alias.ip,
                alias.hostnames.as_deref().unwrap_or_default().join("\t")
            );
        }
    }
    for (name, address) in peers {
        _ = writeln!(text, "{address}\t{name}");
    }
    text
}

#[derive(Debug, Default, PartialEq)]
pub struct Resolver {
    servers: Vec<String>,
    search: Vec<String>,
    options: Vec<String>,
}

impl Resolver {
    /// The host's settings. A loopback server, as systemd-resolved's is, means nothing in a pod
    /// with a network of its own, which gets the servers behind it instead.
    pub fn of_host(host_network: bool) -> Self {
        let read =
            |path| Self::parse(&std::fs::read_to_string(path).unwrap_or_default(), host_network);
        let own = read("/etc/resolv.conf");
        match own.servers.is_empty().then(|| read("/run/systemd/resolve/resolv.conf")) {
            Some(upstream) if !upstream.servers.is_empty() => upstream,
            _ => own,
        }
    }

    fn parse(text: &str, keep_loopback: bool) -> Self {
        let mut resolver = Self::default();
        for line in text.lines() {
            let mut words = line
                .split(['#', ';'])
                .next()
                .unwrap_or_default()
                .split_whitespace()
                .map(String::from);
            let usable = |server: &String| {
                keep_loopback || server.parse::<IpAddr>().is_ok_and(|ip| !ip.is_loopback())
            };
            match words.next().as_deref() {
                Some("nameserver") => resolver.servers.extend(words.next().filter(usable)),
                // A bare dot would make musl fail every search.
                Some("search" | "domain") => {
                    resolver.search = words.filter(|domain| domain != ".").collect()
                }
                Some("options") => resolver.options.extend(words),
                _ => {}
            }
        }
        resolver
    }

    /// The pod's `resolv.conf`: these settings under its `dnsPolicy`, with its `dnsConfig` added.
    pub fn for_pod(mut self, pod: &Desired) -> String {
        if pod.spec().dns_policy.as_deref() == Some("None") {
            self = Self::default();
        }
        if let Some(config) = &pod.spec().dns_config {
            for (list, more) in
                [(&mut self.servers, &config.nameservers), (&mut self.search, &config.searches)]
            {
                for entry in more.iter().flatten() {
                    list.extend((!list.contains(entry)).then(|| entry.clone()));
                }
            }
            for option in config.options.iter().flatten() {
                let name = option.name.as_deref().unwrap_or_default();
                self.options.retain(|old| old.split(':').next() != Some(name));
                self.options.push(
                    option.value.as_ref().map_or(name.into(), |value| format!("{name}:{value}")),
                );
            }
        }
        let line = |key: &str, words: &[String]| match words {
            [] => String::new(),
            // The API server lets an option hold anything, and a newline would begin another setting.
            words => format!("{key} {}\n", words.join(" ").replace(['\n', '\r'], " ")),
        };
        let servers: String = self
            .servers
            .chunks(1)
            .take(NAME_SERVERS)
            .map(|server| line("nameserver", server))
            .collect();
        line("search", &self.search) + &servers + &line("options", &self.options)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::tests::pod;

    #[test]
    fn a_pod_never_gets_a_loopback_resolver() {
        let host = "nameserver 127.0.0.53\r\nnameserver 10.0.0.2 # office\nsearch . corp.test\noptions ndots:1 edns0";
        let config =
            json!({"nameservers": ["10.0.0.3"], "options": [{"name": "ndots", "value": "2"}]});
        assert_eq!(
            Resolver::parse(host, false).for_pod(&pod(json!({"dnsConfig": config}))),
            "search corp.test\nnameserver 10.0.0.2\nnameserver 10.0.0.3\noptions edns0 ndots:2\n"
        );
        assert_eq!(
            Resolver::parse(host, false)
                .for_pod(&pod(json!({"dnsPolicy": "None", "dnsConfig": config}))),
            "nameserver 10.0.0.3\noptions ndots:2\n"
        );
    }

    #[test]
    fn a_full_name_that_the_kernel_would_refuse_is_explained() {
        let pod = pod(json!({"subdomain": "s".repeat(35), "setHostnameAsFQDN": true}));
        assert!(check_hostname(&pod).unwrap_err().fix.unwrap().contains("setHostnameAsFQDN"));
    }

    #[test]
    fn a_subdomain_gives_the_pod_a_full_name() {
        let pod = pod(json!({"hostname": "db-0", "subdomain": "db", "setHostnameAsFQDN": true}));
        assert_eq!(hostname(&pod), "db-0.db.default.svc.cluster.local");
        let hosts = hosts(&pod, Some(Ipv4Addr::new(10, 0, 0, 2)), std::iter::empty());
        assert!(hosts.ends_with("10.0.0.2\tdb-0.db.default.svc.cluster.local\tdb-0\n"), "{hosts}");
    }
}
