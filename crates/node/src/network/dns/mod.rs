//! Cluster DNS on this node: a task that keeps the zone true, and the server that answers from it.

mod objects;
mod resolv_conf;
mod server;

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use berth_dns::{Name, Zone};
use berth_fault::Fault;
use berth_network::Vpc;
use berth_state::{Durability, Record};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

pub use self::resolv_conf::ResolvConf;
use self::server::{Server, Upstream};
use super::barrier::Barrier;
use crate::source::Event;
use crate::tenant::Tenant;
use crate::view::Listing;

/// How long a starting pod waits to learn of its name server. A static pod must start in the end,
/// since it may be the API server.
const PATIENCE: Duration = Duration::from_secs(10);

const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug)]
pub struct DnsSettings {
    /// The tenth address of the default service range, if `None`.
    pub address: Option<Ipv4Addr>,
    pub domain: Name,
    /// The root of the host whose `resolv.conf` names the upstream servers.
    pub host_root: PathBuf,
}

impl DnsSettings {
    pub const DEFAULT_DOMAIN: &str = "cluster.local";
}

impl Default for DnsSettings {
    fn default() -> Self {
        let domain = Self::DEFAULT_DOMAIN.parse().expect("it is a domain name");
        Self { address: None, domain, host_root: "/".into() }
    }
}

/// Where queries to the cluster's DNS address must be sent, over both UDP and TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Redirect {
    /// What pods have in `resolv.conf`. Its port is 53.
    pub address: Ipv4Addr,
    /// This node's server.
    pub server: SocketAddrV4,
}

#[derive(Default)]
pub struct Dns {
    redirect: watch::Sender<Option<Redirect>>,
    offer: watch::Sender<Offer>,
    wants_relay: AtomicBool,
    barrier: Barrier,
}

/// The name servers that the node has for pods.
#[derive(Clone, Copy, Default, PartialEq)]
struct Offer {
    cluster: Option<Ipv4Addr>,
    /// Whether the view has said all that bears on `cluster`.
    is_settled: bool,
    relay: Option<Ipv4Addr>,
}

/// Some pod has been given the relay, so the next daemon must open it too.
#[derive(Serialize, Deserialize)]
struct RelayInUse {}

impl Record for RelayInUse {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Dns {
    /// `None` while the server is not listening.
    pub fn watch_redirect(&self) -> watch::Receiver<Option<Redirect>> {
        self.redirect.subscribe()
    }

    /// The cluster's DNS address, unless nothing on this node would translate it.
    pub async fn cluster_server(&self) -> Option<Ipv4Addr> {
        self.offer_once(|offer| offer.is_settled).await.cluster
    }

    /// A server that only forwards, for pods that want the host's servers and cannot reach them.
    /// The cluster's address would not do: the pod may be a CoreDNS that has taken it over.
    pub async fn relay(&self) -> Option<Ipv4Addr> {
        self.wants_relay.store(true, Ordering::Relaxed);
        self.offer_once(|offer| offer.relay.is_some()).await.relay
    }

    async fn offer_once(&self, is_ready: impl Fn(&Offer) -> bool) -> Offer {
        _ = self.barrier.pass().await;
        _ = timeout(PATIENCE, self.offer.subscribe().wait_for(is_ready)).await;
        *self.offer.borrow()
    }
}

pub async fn serve(tenant: &Tenant) {
    let (view, dns, settings) = (tenant.source.view(), &tenant.network.dns, &tenant.node.dns);
    let (services, slices) = (view.services.follow(), view.slices.follow());
    let (namespaces, ranges) = (view.namespaces.follow(), view.service_ranges.follow());
    let mut network = tenant.network.watch_vpc();
    let zone = watch::Sender::new(Zone::new(&settings.domain));
    let (mut server, mut trouble, is_on) = (None, None, tenant.network.serves_dns());
    dns.wants_relay
        .fetch_or(RelayInUse::load_live(&relay_record(tenant)).is_some(), Ordering::Relaxed);
    loop {
        let round = dns.barrier.begin();
        drop(ranges.take());
        let (cluster, is_settled) = match settings.address.filter(|_| tenant.name.is_system()) {
            // Both the server and the way to it are other programs'.
            Some(address) if !is_on && !tenant.network.serves_services() => (Some(address), true),
            chosen => objects::dns_address(chosen, view),
        };
        zone.send_modify(|zone| {
            services.take().iter().for_each(|change| objects::change_service(zone, change));
            slices.take().iter().for_each(|change| objects::change_slice(zone, change));
            for change in namespaces.take() {
                zone.set_namespace(&change.name.name, change.new.is_some());
            }
            zone.server = cluster;
            zone.is_complete = view.services.listing() == Listing::Complete
                && view.slices.listing() == Listing::Complete
                && view.namespaces.listing() != Listing::Pending;
        });

        let is_needed = is_on || dns.wants_relay.load(Ordering::Relaxed);
        if let Some(vpc) = tenant.network.vpc().ok().filter(|_| is_needed) {
            let fault = listen(tenant, &vpc, &zone, &mut server).err();
            if let Some(fault) = fault.as_ref().filter(|_| fault != trouble) {
                tracing::warn!("{fault}");
                tenant.source.announce_node(Event::fault(fault));
            }
            trouble = fault;
        }
        let redirect = (cluster.zip(server.as_ref()).filter(|_| is_on))
            .map(|(address, server)| Redirect { address, server: server.address() });
        let relay = server.as_ref().and_then(Server::relay);
        publish(&dns.redirect, redirect);
        publish(&dns.offer, Offer { cluster, is_settled, relay });
        round.finish(&Ok(()));

        tokio::select! {
            () = services.changed() => {}
            () = slices.changed() => {}
            () = namespaces.changed() => {}
            () = ranges.changed() => {}
            () = dns.barrier.requested() => {}
            _ = network.changed() => {}
            () = sleep(RETRY), if trouble.is_some() => {}
        }
    }
}

fn listen(
    tenant: &Tenant,
    vpc: &Vpc,
    zone: &watch::Sender<Zone>,
    server: &mut Option<Server>,
) -> Result<(), Fault> {
    let running = match server.take().filter(|server| server.is_at(vpc.gateway())) {
        Some(running) => running,
        None => {
            let namespace = tenant.node.images.pull_namespace.clone();
            let upstream = Upstream { namespace, host_root: tenant.node.dns.host_root.clone() };
            Server::start(vpc.namespace(), vpc.gateway(), zone.subscribe(), upstream)?
        }
    };
    let server = server.insert(running);
    if server.relay().is_none() && tenant.network.dns.wants_relay.load(Ordering::Relaxed) {
        if let Err(error) = (RelayInUse {}).save(&relay_record(tenant)) {
            tracing::warn!("{}", berth_fault::chain(&error));
        }
        server.open_relay(vpc.namespace())?;
    }
    Ok(())
}

fn relay_record(tenant: &Tenant) -> PathBuf {
    crate::tenancy::folder(&tenant.node.folder, &tenant.name).join("dns-relay.json")
}

fn publish<T: PartialEq + Copy>(channel: &watch::Sender<T>, new: T) {
    channel.send_if_modified(|old| std::mem::replace(old, new) != new);
}
