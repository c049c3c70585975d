//! The one process that runs a cluster: it builds what a reboot ends, starts the programs in order,
//! and then restarts any that dies.

mod control;
pub mod control_plane;
pub mod controller;
mod launch;
pub mod logs;
mod node;
pub mod ports;
mod routes;
mod running;
mod servers;
pub mod services;
pub mod stage;
pub mod tenants;

use std::convert::Infallible;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4, TcpListener};
use std::sync::Arc;
use std::time::Instant;

use berth_fault::{Code, Fault, OrFault};
use berth_network::{Lan, Namespace, RangeChoice, Watchdog};
use berth_runtime::Cgroup;
use berth_state::{ProcessId, Record};
use rustix::fs::Mode;
use tokio::sync::watch;

use crate::Progress;
use crate::cluster::{Cluster, Live};
use crate::files::{self, PRIVATE, bad_record};
use crate::pki::{Authority, Identity, Pki};
use crate::process;
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD};
use crate::sockets::{self, Socket};
use crate::spec::Spec;
pub use control::Request;
use control_plane::ControlPlane;
use controller::CONTROLLER;
pub use launch::Launch;
use launch::Report;
use node::Node;
use ports::{Destination, Hosts};
use running::Running;
use services::Services;
use stage::Stage;

pub const API_PORT: u16 = 6443;
pub const METRICS_PORT: u16 = 4443;

/// Leads to whichever API server is healthy.
pub const RELAY_PORT: u16 = 6444;

/// On the loopback of the cluster's own namespace, which no node or pod shares.
const ETCD_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2379);

impl Cluster {
    /// Runs the cluster from the process that [`Cluster::create`] or [`Cluster::start`] started for
    /// it. Returns only if the cluster did not start.
    pub async fn supervise(&self) -> Result<Infallible, Fault> {
        let start = async {
            let listener = launch::inherited_listener()?;
            let mut supervisor = Supervisor::prepare(self).await?;
            let control = control::listen(self)?;
            let running = supervisor.start(listener).await?;
            supervisor.keep_range()?;
            record(self, &running.nodes, true)?;
            Ok::<_, Fault>((supervisor, running, control))
        };
        match start.await {
            Ok((supervisor, running, control)) => {
                Report::Started.send();
                tokio::spawn(logs::keep_rotating(self.home.logs_folder()));
                Ok(supervisor.serve(running, control).await)
            }
            Err(fault) => {
                Report::Failed(fault.clone()).send();
                Err(fault)
            }
        }
    }
}

/// What every program of a cluster is started from.
struct Supervisor<'a> {
    cluster: &'a Cluster,
    spec: Spec,
    pki: Pki,
    cgroup: Cgroup,
    lan: Arc<Lan>,
    /// Never empty.
    servers: Vec<ControlPlane>,
}

impl<'a> Supervisor<'a> {
    async fn prepare(cluster: &'a Cluster) -> Result<Self, Fault> {
        phase("Preparing the network");
        // The user's umask must not decide the modes of files on the nodes.
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        process::raise_file_limit();
        let spec = cluster.spec()?;
        files::make_folder(&cluster.home.run_folder(), PRIVATE)?;
        let cgroup =
            Cgroup::claim(&cluster.home.cgroup_record(), &cluster.cgroup_name(), "supervisor")?;
        record(cluster, &[], false)?;

        let theirs = cluster.neighbours().into_iter().filter_map(|(_, other)| other.lan_range);
        let reserved = theirs.chain([spec.pod_range, spec.service_range]).collect();
        let choice = RangeChoice { preferred: spec.lan_range, reserved };
        let lan = Arc::new(Lan::create_in(&Namespace::current()?, &cluster.tag(), choice).await?);
        lan.reject(spec.pod_range).await?;
        lan.reject(spec.service_range).await?;
        let (host, tag) = (Namespace::current()?, cluster.tag());
        tokio::spawn(keep_repairing(lan.watchdog(&host, &tag).await?));
        for fault in berth_network::obstacles(&host, &tag).await {
            warn(format!("{fault:#}"));
        }
        let stage = Stage {
            programs: spec.programs.folder().into(),
            folder: cluster.folder(),
            network: lan.namespace().clone(),
            cgroup: cgroup.clone(),
            lifetime: crate::pki::LIFETIME,
        };
        let address = SocketAddrV4::new(lan.address(), API_PORT);
        let plane = ControlPlane {
            stage,
            name: cluster.name().to_string(),
            address,
            front: address,
            aliases: Vec::new(),
            server: "server-0".into(),
            is_local: true,
            metrics_port: METRICS_PORT,
            etcd: ETCD_ADDRESS,
            pod_range: spec.pod_range,
            service_range: spec.service_range,
            no_ingress: spec.no_ingress,
        };
        let (pki, servers) = (plane.stage.pki(), servers::plan(plane, spec.servers, &lan).await?);
        Ok(Self { cluster, spec, pki, cgroup, lan, servers })
    }

    /// That of the first server, beside which berth's controller and the tenants run.
    fn plane(&self) -> &ControlPlane {
        &self.servers[0]
    }

    /// Returns when a pod can start. Each program starts once what it needs is up, since one that
    /// finds it missing sleeps for a second or more before it looks again.
    async fn start(&self, listener: TcpListener) -> Result<Running, Fault> {
        let (applied, routes) = watch::channel(routes::Routes::default());
        let to = |hosts, port| Destination { network: self.lan.namespace().clone(), hosts, port };
        ports::forward(Socket::Tcp(listener), to(self.open_front()?, API_PORT))?.detach();
        for port in &self.spec.ports {
            ports::forward(sockets::bind(port)?, to(Hosts::Nodes(routes.clone()), port.node))?
                .detach();
        }

        let mut services = Services::new(self.cluster.home.clone(), "");
        phase("Starting etcd and the API server");
        let plane = self.plane();
        plane.issue_credentials()?;
        self.pki.issue("etcd", Authority::Etcd, &Identity::peer(ETCD, Ipv4Addr::LOCALHOST))?;
        self.pki.issue("etcd-client", Authority::Etcd, &Identity::client(API_SERVER))?;
        self.start_etcd(&mut services)?;
        let mutates = plane.has_mutating_policies();
        services.wait_for(ETCD, "listen", || plane.stage.is_listening(ETCD_ADDRESS)).await?;
        self.start_program(&mut services, plane, API_SERVER, plane.api_server(mutates)?)?;

        let nodes = self.spec.nodes.iter().map(|node| self.prepare_node(node));
        let mut nodes = futures::future::try_join_all(nodes).await?;
        record(self.cluster, &nodes, false)?;

        services
            .wait_for(API_SERVER, "listen", || plane.stage.is_listening(plane.address.into()))
            .await?;
        let mut api = self.cluster.api(&self.spec).await?;
        api.is_established = self.spec.lan_range.is_some();
        services.wait_for(API_SERVER, "become ready", || api.is_ready()).await?;
        let api_ready = Instant::now();
        tracing::info!("the API server is ready");

        phase("Starting the controllers and the nodes");
        self.start_the_rest(&mut services, mutates)?;
        let (lan, service_range) = (self.lan.clone(), self.spec.service_range);
        tokio::spawn(routes::follow(api.client(), lan, service_range, applied));
        let manifests = plane.node_manifests(mutates);
        services.wait_for(API_SERVER, "accept berth's objects", || api.apply(&manifests)).await?;
        for node in &mut nodes {
            self.start_node(&mut services, &api, node).await?;
        }
        let roles = plane.controller_manifests();
        services
            .wait_for(API_SERVER, "accept the controller's roles", || api.apply(&roles))
            .await?;
        services.start(CONTROLLER, plane.berth_controller()?)?;
        plane.announce_controller(&mut services, &api).await?;
        let defaults = || api.has_pod_defaults();
        services.wait_for(CONTROLLER_MANAGER, "fill the default namespace", defaults).await?;
        for node in &nodes {
            self.await_node(&mut services, &api, &routes, node).await?;
        }
        let delay = api_ready.elapsed().as_millis();
        tracing::info!("the nodes are usable, {delay} ms after the API server was ready");
        tenants::start(plane, self.lan.range(), &mut services, &api, mutates).await?;
        services.wait_for(CONTROLLER, "serve metrics", || api.serves_metrics()).await?;
        self.await_servers(&mut services).await?;
        Ok(Running { services, api, nodes, routes })
    }

    /// Records the nodes' range, so that the next start has the same.
    fn keep_range(&mut self) -> Result<(), Fault> {
        let range = self.lan.range();
        if let Some(old) = self.spec.lan_range.replace(range).filter(|&old| old != range) {
            warn(format!(
                "the host now has a route into {old}, so the nodes have moved to {range}"
            ));
        }
        self.save_spec()
    }

    fn save_spec(&self) -> Result<(), Fault> {
        self.spec.save(&self.cluster.spec_record()).map_err(bad_record)
    }

    /// The cluster's child cgroup `name`, created.
    fn child_cgroup(&self, name: &str) -> Result<Cgroup, Fault> {
        let child = self.cgroup.child(name);
        child
            .create()
            .or_fault(Code::CgroupUnusable, || format!("cannot make a cgroup for {name}"))?;
        Ok(child)
    }
}

fn record(cluster: &Cluster, nodes: &[Node], started: bool) -> Result<(), Fault> {
    let supervisor =
        ProcessId::current().or_fault(Code::ClusterStartFailed, || "cannot read /proc")?;
    let hosts = nodes.iter().map(|node| (node.name.clone(), node.host.anchor)).collect();
    Live { supervisor, hosts, started }.save(&cluster.live_record()).map_err(bad_record)
}

fn phase(name: &str) {
    tracing::info!("{name}");
    Report::Progress(Progress::Phase(name.into())).send();
}

async fn keep_repairing(mut watchdog: Watchdog) {
    loop {
        let repair = watchdog.next().await;
        if !repair.restored.is_empty() {
            tracing::warn!("NetworkRepaired: {repair}");
        }
        repair.faults.iter().for_each(|fault| tracing::warn!("{fault}"));
    }
}

fn warn(text: String) {
    tracing::warn!("{text}");
    Report::Progress(Progress::Warning(text)).send();
}
