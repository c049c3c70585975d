//! What a pod calls itself: its host name and its `hosts` file.

use std::fmt::Write;
use std::net::Ipv4Addr;

use berth_dns::Name;
use berth_fault::{Code, Fault};

use super::Desired;

const LONGEST_HOSTNAME: usize = 64;

fn short_name(pod: &Desired) -> &str {
    let name = pod.spec().hostname.as_deref().filter(|name| !name.is_empty()).unwrap_or(pod.name());
    name.get(..63).unwrap_or(name).trim_end_matches(['-', '.'])
}

fn full_name(pod: &Desired, domain: &Name) -> Option<String> {
    let subdomain = pod.spec().subdomain.as_deref().filter(|name| !name.is_empty())?;
    Some(format!("{}.{subdomain}.{}.svc.{domain}", short_name(pod), pod.namespace()))
}

pub fn hostname(pod: &Desired, domain: &Name) -> String {
    if pod.host_network() {
        return rustix::system::uname().nodename().to_string_lossy().into_owned();
    }
    let full = full_name(pod, domain).filter(|_| pod.spec().set_hostname_as_fqdn == Some(true));
    full.unwrap_or_else(|| short_name(pod).into())
}

pub fn check_hostname(pod: &Desired, domain: &Name) -> Result<(), Fault> {
    let name = hostname(pod, domain);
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
    domain: &Name,
    address: Option<Ipv4Addr>,
    peers: impl Iterator<Item = (&'a str, Ipv4Addr)>,
) -> String {
    let mut text = match address {
        Some(address) => {
            let full = full_name(pod, domain).map(|name| name + "\t").unwrap_or_default();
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::pod::tests::pod;

    fn domain() -> Name {
        "cluster.local".parse().unwrap()
    }

    #[test]
    fn a_full_name_that_the_kernel_would_refuse_is_explained() {
        let pod = pod(json!({"subdomain": "s".repeat(35), "setHostnameAsFQDN": true}));
        assert!(
            check_hostname(&pod, &domain()).unwrap_err().fix.unwrap().contains("setHostnameAsFQDN")
        );
    }

    #[test]
    fn a_subdomain_gives_the_pod_a_full_name() {
        let pod = pod(json!({"hostname": "db-0", "subdomain": "db", "setHostnameAsFQDN": true}));
        assert_eq!(hostname(&pod, &domain()), "db-0.db.default.svc.cluster.local");
        let hosts = hosts(&pod, &domain(), Some(Ipv4Addr::new(10, 0, 0, 2)), std::iter::empty());
        assert!(hosts.ends_with("10.0.0.2\tdb-0.db.default.svc.cluster.local\tdb-0\n"), "{hosts}");
    }
}
