//! The one process that runs a cluster: it builds what a reboot ends, starts the programs in order,
//! and then restarts any that dies.

mod api;
mod control_plane;
mod controller;
mod forward;
mod launch;
mod logs;
mod node;
mod services;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::{SocketAddr, TcpListener};
use std::path::PathBuf;

use berth_fault::{Code, Fault, OrFault};
use berth_network::{Lan, Namespace};
use berth_runtime::Cgroup;
use berth_state::{ProcessId, Record};
use ipnet::Ipv4Net;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::Mode;

use crate::Progress;
use crate::cluster::{Cluster, Live, Spec};
use crate::files::{self, PRIVATE, bad_record};
use crate::pki::{Identity, Pki};
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use api::Api;
use control_plane::ETCD_ADDRESS;
use controller::CONTROLLER;
pub use launch::Launch;
use launch::Report;
use node::Node;
use services::Services;

const API_PORT: u16 = 6443;

impl Cluster {
    /// Runs the cluster from the process that [`Cluster::create`] started for it. Returns only if
    /// the cluster did not start.
    pub async fn supervise(&self) -> Result<Infallible, Fault> {
        let start = async {
            let listener = launch::inherited_listener()?;
            let supervisor = Supervisor::prepare(self).await?;
            let services = supervisor.start(listener).await?;
            Ok::<_, Fault>((supervisor, services))
        };
        match start.await {
            // The supervisor holds the network, which would end with it.
            Ok((_supervisor, services)) => {
                Report::Started.send();
                Ok(services.keep_running().await)
            }
            Err(fault) => {
                Report::Failed(fault.clone()).send();
                Err(fault)
            }
        }
    }
}

/// Whether a supervisor is alive. One that no parent has reaped, as in many containers, is not.
pub fn runs(supervisor: ProcessId) -> bool {
    supervisor.open().is_some_and(|pidfd| {
        let at_once = Timespec::default();
        poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&at_once)) == Ok(0)
    })
}

/// What every program of a cluster is started from.
struct Supervisor<'a> {
    cluster: &'a Cluster,
    spec: Spec,
    pki: Pki,
    cgroup: Cgroup,
    lan: Lan,
}

impl<'a> Supervisor<'a> {
    async fn prepare(cluster: &'a Cluster) -> Result<Self, Fault> {
        phase("Preparing the network");
        // The user's umask must not decide the modes of files on the nodes.
        rustix::process::umask(Mode::WGRP | Mode::WOTH);
        let spec = cluster.spec()?;
        files::make_folder(&cluster.run_folder(), PRIVATE)?;
        let cgroup = Cgroup::claim(&cluster.cgroup_record(), &cluster.cgroup_name(), "supervisor")?;
        record(cluster, &[], false)?;

        let lan = Lan::create(&Namespace::current()?, &cluster.tag()).await?;
        lan.reject(spec.pod_range).await?;
        lan.reject(spec.service_range).await?;
        Ok(Self { cluster, spec, pki: Pki::at(&cluster.pki_folder()), cgroup, lan })
    }

    /// Returns when a pod can start. Each program starts once what it needs is up, since one that
    /// finds it missing sleeps for a second or more before it looks again.
    async fn start(&self, listener: TcpListener) -> Result<Services, Fault> {
        let mut services = Services::new(self.cluster.logs_folder());
        phase("Starting etcd and the API server");
        self.issue_control_plane_credentials()?;
        services.start(ETCD, self.etcd()?)?;
        services.wait_for(ETCD, "listen", || self.is_listening(ETCD_ADDRESS)).await?;
        services.start(API_SERVER, self.api_server()?)?;
        forward::start(listener, self.lan.namespace().clone(), self.api_address())?;

        let nodes = self.spec.nodes.iter().map(|node| self.prepare_node(node));
        let nodes = futures::future::try_join_all(nodes).await?;
        record(self.cluster, &nodes, false)?;

        services.wait_for(API_SERVER, "listen", || self.is_listening(self.api_address())).await?;
        // Through the forwarded port, which proves the way that kubectl will take.
        let identity = Identity::administrator("berth-supervisor");
        let kubeconfig =
            self.pki.kubeconfig(self.cluster.name(), self.spec.api_address(), &identity)?;
        let api = Api::connect(&kubeconfig).await?;
        services.wait_for(API_SERVER, "become ready", || api.is_ready()).await?;

        phase("Starting the controllers and the nodes");
        services.start(CONTROLLER_MANAGER, self.controller_manager()?)?;
        services.start(SCHEDULER, self.scheduler()?)?;
        services
            .wait_for(API_SERVER, "accept berth's roles", || api.apply(crate::MANIFESTS))
            .await?;
        for node in &nodes {
            services.start(&node.name, self.node_daemon(node)?)?;
        }
        let dns = dns_service(self.spec.service_range);
        services.wait_for(API_SERVER, "accept the DNS Service", || api.apply(&dns)).await?;
        self.start_controller(&mut services, &api).await?;
        let defaults = || api.has_pod_defaults();
        services.wait_for(CONTROLLER_MANAGER, "fill the default namespace", defaults).await?;
        for Node { name, address, .. } in &nodes {
            let pods = services.wait_for(name, "become ready", || api.ready_node(name)).await?;
            self.lan.route(pods, *address).await?;
        }
        services.wait_for(CONTROLLER, "serve metrics", || api.serves_metrics()).await?;
        record(self.cluster, &nodes, true)?;
        Ok(services)
    }

    /// The API server hears of it only once it listens: while an aggregated API is unreachable,
    /// discovery fails for every client.
    async fn start_controller(&self, services: &mut Services, api: &Api) -> Result<(), Fault> {
        let roles = || api.apply(berth_controller::MANIFESTS);
        services.wait_for(API_SERVER, "accept the controller's roles", roles).await?;
        services.start(CONTROLLER, self.berth_controller()?)?;
        let address = self.metrics_address().into();
        services.wait_for(CONTROLLER, "listen", || self.is_listening(address)).await?;
        let metrics = self.metrics_manifests()?;
        services.wait_for(API_SERVER, "accept metrics.k8s.io", || api.apply(&metrics)).await
    }

    async fn is_listening(&self, address: SocketAddr) -> Result<(), String> {
        let connected = forward::connect(self.lan.namespace(), address).await;
        connected.map(drop).map_err(|error| format!("{address}: {error}"))
    }

    /// Where the API server listens, inside the cluster's network.
    fn api_address(&self) -> SocketAddr {
        (self.lan.address(), API_PORT).into()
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
    let hosts: BTreeMap<_, _> = nodes.iter().map(|node| (node.name.clone(), node.anchor)).collect();
    Live { supervisor, hosts, started }.save(&cluster.live_record()).map_err(bad_record)
}

/// Keeps the address at which every node answers DNS from being given to another Service.
fn dns_service(services: Ipv4Net) -> String {
    let address = services.hosts().nth(9).expect("a service range has ten addresses");
    include_str!("dns.yaml").replace("ADDRESS", &address.to_string())
}

fn own_executable() -> Result<PathBuf, Fault> {
    std::env::current_exe().or_fault(Code::ClusterStartFailed, || "cannot find berth's executable")
}

fn phase(name: &str) {
    tracing::info!("{name}");
    Report::Progress(Progress::Phase(name.into())).send();
}
