//! A local cluster's servers. Each is an etcd member and the three programs of Kubernetes, with an
//! address of its own on the bridge. Where there are several, a relay leads to a healthy one.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Lan;
use tokio::sync::watch;

use super::control_plane::ControlPlane;
use super::ports::{self, Destination, Hosts};
use super::services::Services;
use super::stage::peer_url;
use super::{API_PORT, RELAY_PORT, Supervisor};
use crate::api::Caller;
use crate::pki::{Authority, Identity};
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::settings::MOST_NODES;
use crate::sockets::Socket;

/// The control plane of each server, the first of which is `first` itself.
pub async fn plan(
    mut first: ControlPlane,
    count: u8,
    lan: &Lan,
) -> Result<Vec<ControlPlane>, Fault> {
    let mut others = Vec::new();
    for number in 1..count {
        others.push((number, lan.add_address(MOST_NODES - number).await?));
        first.front.set_port(RELAY_PORT);
    }
    first.aliases.extend(others.iter().map(|(_, address)| address.to_string()));
    let others = others.into_iter().map(|(number, address)| ControlPlane {
        server: format!("server-{number}"),
        address: SocketAddrV4::new(address, API_PORT),
        etcd: (Ipv4Addr::LOCALHOST, first.etcd.port() + 2 * u16::from(number)).into(),
        ..first.clone()
    });
    Ok([first.clone()].into_iter().chain(others).collect())
}

impl Supervisor<'_> {
    /// Starts the relay if one is needed, and returns the way to the API.
    pub(super) fn open_front(&self) -> Result<Hosts, Fault> {
        if self.servers.len() == 1 {
            return Ok(Hosts::One(self.lan.address()));
        }
        let probe = self.pki.sign(Authority::Cluster, &Identity::client("berth"))?;
        let caller = Caller::with_certificate(&self.pki.certificate(Authority::Cluster)?, &probe);
        let all = self.servers.iter().map(|server| SocketAddr::from(server.address)).collect();
        let hosts = ports::healthy(caller, watch::channel(all).1);
        let (network, front) = (self.lan.namespace().clone(), self.plane().front);
        let listener = (network.run(|| TcpListener::bind(front)).flatten())
            .or_fault(Code::ClusterStartFailed, || format!("cannot listen on {front}"))?;
        let to = Destination { network, hosts: hosts.clone(), port: API_PORT };
        ports::forward(Socket::Tcp(listener), to)?.detach();
        Ok(hosts)
    }

    pub(super) fn start_etcd(&self, services: &mut Services) -> Result<(), Fault> {
        if let [only] = &self.servers[..] {
            return self.start_program(services, only, ETCD, only.stage.etcd(only.etcd)?);
        }
        let members = self.servers.iter().map(|it| format!("{}={}", it.server, peer_url(it.etcd)));
        let members = Vec::from_iter(members).join(",");
        self.servers.iter().try_for_each(|server| {
            let data = self.name_on(server, ETCD);
            let mut command = server.stage.etcd_member(&server.server, &data, server.etcd)?;
            command.arg(format!("--initial-cluster={members}"));
            self.start_program(services, server, ETCD, command)
        })
    }

    /// All that is left once the first API server is ready. Two that filled an empty store at once
    /// could each take the other's work for a failure.
    pub(super) fn start_the_rest(
        &self,
        services: &mut Services,
        mutates: bool,
    ) -> Result<(), Fault> {
        for server in &self.servers[1..] {
            self.start_program(services, server, API_SERVER, server.api_server(mutates)?)?;
        }
        for server in &self.servers {
            let commands = [
                (CONTROLLER_MANAGER, server.controller_manager()?),
                (SCHEDULER, server.scheduler()?),
            ];
            for (name, mut command) in commands {
                command.args((self.servers.len() > 1).then_some("--leader-elect=true"));
                self.start_program(services, server, name, command)?;
            }
        }
        Ok(())
    }

    pub(super) async fn await_servers(&self, services: &mut Services) -> Result<(), Fault> {
        for server in &self.servers[1..] {
            let kubeconfig = self.pki.kubeconfig(
                &server.name,
                server.address.into(),
                &Identity::client("berth"),
            )?;
            let api = crate::api::Api::connect(&kubeconfig).await?;
            services
                .wait_for(&self.name_on(server, API_SERVER), "become ready", || api.is_ready())
                .await?;
        }
        Ok(())
    }

    /// The user's arguments come last, where they override ours.
    pub(super) fn start_program(
        &self,
        services: &mut Services,
        server: &ControlPlane,
        name: &str,
        mut command: Command,
    ) -> Result<(), Fault> {
        command.args(crate::Argument::of(&self.spec.arguments, name));
        services.start(&self.name_on(server, name), command)
    }

    /// What the log of `program` is called.
    fn name_on(&self, server: &ControlPlane, program: &str) -> String {
        match server.server == self.plane().server {
            true => program.into(),
            false => format!("{}.{program}", server.server),
        }
    }
}
