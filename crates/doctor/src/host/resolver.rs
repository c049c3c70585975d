//! The resolver settings that pods inherit from the node.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::Path;
use std::time::Duration;

use berth_fault::{Code, Fault};
use futures::future::join_all;
use tokio::net::UdpSocket;

use super::Examination;
use super::kubelet::Kubelet;
use crate::Finding;

const PATIENCE: Duration = Duration::from_secs(2);
/// The kubelet passes on no more.
const MAX_DOMAINS: usize = 32;

pub async fn examine(kubelet: Option<&Kubelet>, exam: &mut Examination) {
    let of_kubelet = kubelet.and_then(|kubelet| kubelet.resolv_conf.as_deref());
    let path = of_kubelet.unwrap_or(Path::new("/etc/resolv.conf"));
    let text = match super::read(path) {
        Ok(text) => text,
        // The empty name tells the kubelet to pass nothing on.
        Err(_) if path.as_os_str().is_empty() => return,
        Err(error) if of_kubelet.is_some() && error.kind() == std::io::ErrorKind::NotFound => {
            let summary =
                format!("the kubelet gives pods {}, which does not exist", path.display());
            let fix = "correct `resolvConf` in the kubelet's config, or start systemd-resolved if the file is its own";
            return exam.confirm([Fault::new(Code::SandboxSetupFailed, summary)
                .caused_by(&error)
                .fix(fix)]);
        }
        Err(error) => return exam.cannot_read(path, &error),
    };
    let values = |key: &'static str| {
        let lines = text.lines().map(|line| line.split(['#', ';']).next().unwrap_or_default());
        lines
            .map(str::split_whitespace)
            .filter_map(move |mut words| (words.next() == Some(key)).then_some(words))
    };
    let servers: Vec<IpAddr> =
        values("nameserver").filter_map(|mut it| it.next()?.parse().ok()).collect();
    let Some(&server) = servers.first() else { return };

    // berth asks the host's servers from the host's own namespace, where loopback is no trap.
    if let Some(stub) = servers.iter().find(|it| it.is_loopback()).filter(|_| of_kubelet.is_some())
    {
        // With nothing behind it, 127.0.0.1 is only how a host without DNS is written.
        match *stub != Ipv4Addr::LOCALHOST || ask(*stub, "localhost").await.is_some() {
            true => exam.findings.push(forward_loop(path, stub)),
            false => exam.gaps.push(format!(
                "{} names only this host, where no DNS server answers",
                path.display()
            )),
        }
    }
    let domains = values("search").next_back().into_iter().flatten().take(MAX_DOMAINS);
    let label = format!("berth-{:016x}", RandomState::new().hash_one(0));
    let asked = domains.map(|domain| domain.trim_matches('.')).filter(|domain| !domain.is_empty());
    let asked = asked.map(async |domain| {
        let name = format!("{label}.{domain}");
        let answer = ask(server, &name).await.filter(|answer| answer.is_known)?;
        let fault = Fault::new(
            Code::DnsSearchDomainCapturesNames,
            format!("the search domain {domain} answers for any name"),
        )
        .evidence(format!("{server} does not say NXDOMAIN of {name}"))
        .fix(format!(
            "take it out of {}, remove its wildcard record, or lower `ndots` in pods",
            path.display()
        ));
        Some(match answer.has_records {
            true => Finding::confirmed(fault),
            false => Finding::suspected(
                fault,
                "kubectl exec POD -- getent hosts example.com",
                "none, if no pod uses musl, which alone stops at an empty answer",
            ),
        })
    });
    exam.findings.extend(join_all(asked).await.into_iter().flatten());
}

fn forward_loop(path: &Path, stub: &IpAddr) -> Finding {
    let summary =
        format!("pods inherit the nameserver {stub}, which in CoreDNS's pod is CoreDNS itself");
    let fault = Fault::new(Code::DnsForwardLoop, summary)
        .evidence(format!("the kubelet passes on {}, which names it", path.display()))
        .fix("set the kubelet's `resolvConf` to the real servers' list (with systemd-resolved, /run/systemd/resolve/resolv.conf)");
    let suspects = "none, if CoreDNS forwards to servers of its own";
    Finding::suspected(
        fault,
        "kubectl -n kube-system get configmap coredns -o yaml | grep forward",
        suspects,
    )
}

struct Answer {
    is_known: bool,
    has_records: bool,
}

/// Asks for an address. The C library would not tell an unknown name from one without records.
async fn ask(server: IpAddr, name: &str) -> Option<Answer> {
    const HEADER: [u8; 12] = [b'b', b'd', 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
    const ROOT_A_IN: [u8; 5] = [0, 0, 1, 0, 1];
    let mut query = HEADER.to_vec();
    for label in name.split('.') {
        query.push(u8::try_from(label.len()).ok().filter(|length| (1..64).contains(length))?);
        query.extend(label.as_bytes());
    }
    query.extend(ROOT_A_IN);
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await.ok()?;
    socket.connect((server, 53)).await.ok()?;
    socket.send(&query).await.ok()?;
    let mut header = [0; HEADER.len()];
    let length = tokio::time::timeout(PATIENCE, socket.recv(&mut header)).await.ok()?.ok()?;
    let answer = Answer { is_known: header[3] & 0x0f == 0, has_records: header[6..8] != [0, 0] };
    (length == header.len() && header[..2] == HEADER[..2]).then_some(answer)
}
