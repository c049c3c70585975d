//! Is this host ready? Every check runs before anything is changed, and all failures are told at once.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::Path;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_network::{Namespace, subnet_of};
use tokio::net::TcpStream;

use super::settings::conflict;
use super::spec::Spec;
use super::{Machine, RELAY, Wishes, etcd};
use crate::pki::unix_time;
use crate::ranges::{HostNetworks, RangeKind};
use crate::settings::{Port, Protocol};
use crate::supervisor::control_plane::API_HOSTNAMES;
use crate::supervisor::{API_PORT, METRICS_PORT};
use crate::{host, sockets};

const KUBELET_PORT: u16 = 10250;

/// A clock that shows a time before berth existed was never set, as on a board with no battery.
const YEAR_2026: i64 = 1_767_225_600;

/// Tokens and certificates would be taken for too new or too old.
const MOST_SKEW_SECONDS: i64 = 30;

/// Where Raspberry Pi OS keeps the kernel's command line, since Debian 12 and before it.
const PI_COMMAND_LINES: [&str; 2] = ["/boot/firmware/cmdline.txt", "/boot/cmdline.txt"];

const SET_THE_CLOCK: &str = "set the clock, and keep it set: timedatectl set-ntp true";

impl Machine {
    /// For a machine that is in no cluster yet.
    pub(super) async fn check_host(
        &self,
        spec: &Spec,
        as_server: bool,
    ) -> Result<Vec<Fault>, Fault> {
        let mut faults = Vec::from_iter(host::check(&self.state).err().map(with_pi_fix));
        if unix_time() < YEAR_2026 {
            let now = k8s_openapi::jiff::Timestamp::now();
            faults.push(
                Fault::new(Code::ClockSkewed, format!("this machine's clock says {now:.0}"))
                    .fix(SET_THE_CLOCK),
            );
        }
        faults.extend(check_name(&spec.own.name).err());
        faults.extend(self.check_service().err());
        if self.node_folder().exists() {
            faults.push(conflict(format!("{} holds another node's pods and volumes", self.node_folder().display()))
        .fix("stop that `berth node`, reboot and remove the folder, or use another --state-dir"));
        }

        let networks = HostNetworks::read().await?;
        for (kind, range) in [
            (RangeKind::PODS, spec.shared.pod_range),
            (RangeKind::SERVICES, spec.shared.service_range),
        ] {
            let collision = range.and_then(|range| kind.collision(range, &networks));
            faults.extend(collision.map(|fault| {
                fault.fix("give the cluster another range, or take this machine off that network")
            }));
        }

        let address = spec.own.address;
        if address.is_loopback() || subnet_of(&Namespace::current()?, address).await?.is_none() {
            faults.push(
                conflict(format!("other machines cannot reach this one at {address}"))
                    .fix("give --node-ip an address that `ip address` shows, or leave it out"),
            );
            return Ok(faults);
        }
        let mut ports = vec![RELAY, (address, KUBELET_PORT).into()];
        if as_server {
            ports.push((Ipv4Addr::UNSPECIFIED, API_PORT).into());
            ports.extend(
                [etcd::PORT, etcd::PORT + 1, METRICS_PORT]
                    .map(|port| SocketAddr::from((address, port))),
            );
        }
        faults.extend(ports.into_iter().filter_map(|host| {
            let fault = sockets::listen(&Port { host, node: host.port(), protocol: Protocol::Tcp })
                .err()?;
            Some(
                fault.fix(format!("end the program that `ss -tlpn sport = {}` shows", host.port())),
            )
        }));
        Ok(faults)
    }
}

fn check_name(name: &str) -> Result<(), Fault> {
    let checked = match is_reserved(name) {
        true => Err(format!("{name} is one of the API server's names")),
        false => Wishes::parse_name(name),
    };
    checked.map(drop).map_err(|why| {
        conflict("the machine's name cannot name a Node").evidence(why).fix("set --node-name")
    })
}

/// Whoever had a certificate for such a name could pose as a part of the control plane.
pub fn is_reserved(name: &str) -> bool {
    API_HOSTNAMES.contains(&name) || name.split('.').any(|label| label == "svc")
}

/// `own` is the server's address.
pub async fn can_float(address: Ipv4Addr, own: Ipv4Addr) -> Result<(), Fault> {
    match subnet_of(&Namespace::current()?, own).await? {
        Some(subnet) if !subnet.contains(&address) || address == own => Err(conflict(format!(
            "{address} cannot float to this server"
        ))
        .evidence(format!("the server is {own}, in {subnet}"))
        .fix("the floating address must be a free one of the network that all servers are on")),
        _ => Ok(()),
    }
}

/// For the first server. Any host that has the address would accept or refuse a connection.
pub async fn floating_address_is_free(address: Ipv4Addr) -> Result<(), Fault> {
    let dialled =
        tokio::time::timeout(Duration::from_secs(1), TcpStream::connect((address, API_PORT))).await;
    match dialled.map(|outcome| outcome.map_err(|error| error.kind())) {
        Ok(Ok(_) | Err(ErrorKind::ConnectionRefused)) => {
            Err(conflict(format!("another host has {address}"))
                .fix("choose a floating address that is free, and that no DHCP server gives out"))
        }
        _ => Ok(()),
    }
}

/// `skew` is how many seconds this machine is ahead of the server.
pub fn clock(skew: i64) -> Result<(), Fault> {
    let way = if skew > 0 { "ahead of" } else { "behind" };
    let summary = format!("this machine's clock is {} s {way} the server's", skew.abs());
    (skew.abs() <= MOST_SKEW_SECONDS)
        .then_some(())
        .ok_or_else(|| Fault::new(Code::ClockSkewed, summary).fix(SET_THE_CLOCK))
}

fn with_pi_fix(fault: Fault) -> Fault {
    match PI_COMMAND_LINES.into_iter().find(|file| Path::new(file).exists()) {
        Some(file) if fault.summary.ends_with("no memory cgroup") => fault.fix(format!(
            "add cgroup_enable=memory to the end of the one line in {file}, and reboot"
        )),
        _ => fault,
    }
}

/// The first of `faults`, which also tells of the others.
pub fn all_of(faults: Vec<Fault>) -> Result<(), Fault> {
    let both = |first: Fault, next: Fault| {
        let fix = first.fix.as_deref().unwrap_or("see above");
        let fix = format!("{fix}\nalso: {next:#}");
        first.fix(fix)
    };
    faults.into_iter().reduce(both).map_or(Ok(()), Err)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clock_may_be_half_a_minute_out() {
        assert_eq!(clock(-30), Ok(()));
        assert_eq!(
            clock(-3600).unwrap_err().summary,
            "this machine's clock is 3600 s behind the server's"
        );
    }

    #[test]
    fn a_node_cannot_have_the_api_servers_name() {
        assert_eq!(check_name("pi-3.lab"), Ok(()));
        for name in ["localhost", "kubernetes", "berth-metrics.kube-system.svc", "My_Pi", "-a", ""]
        {
            assert!(check_name(name).is_err(), "{name}");
        }
    }
}
