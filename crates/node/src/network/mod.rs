//! One tenant's pod network on this node, and which pod holds which address.
//!
//! Each part has a task that follows the view and keeps the kernel in line with it. When the VPC
//! changes, or is announced again after a repair, each writes its part afresh.

mod api_address;
mod barrier;
pub mod cni;
pub mod dns;
mod peers;
mod policy;
mod repair;
mod services;
pub mod subnets;
pub mod wishes;

use std::collections::BTreeMap;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::{Arc, Mutex};

use berth_fault::{Code, Fault, OrFault};
use berth_network::{Addresses, IpNet, Ipv4Net, Namespace, Uplink, Vpc};
use berth_tenancy::Rule;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{Notify, watch};

use self::api_address::ApiAddress;
use self::cni::{Cni, CniSettings};
use self::dns::Dns;
pub use self::peers::peer;
use self::policy::Policy;
use self::services::Services;
pub use self::services::{HostPort, Ports};
use crate::key::PodKey;
use crate::node::NodeFolder;
use crate::pod::Sandbox;
use crate::tenancy::Lodging;
use crate::tenant::Tenant;

/// Keeps the tenant's routes, Services, DNS and policies true, for ever.
pub async fn serve(tenant: &Tenant) {
    let pods = async {
        match &tenant.network.cni {
            Some(cni) => cni::serve(tenant, cni).await,
            None => policy::serve(tenant).await,
        }
    };
    let upkeep = async {
        match tenant.lodging() {
            Some(lodging) => {
                _ = lodging
                    .watch_terms()
                    .wait_for(|terms| !terms.grant.spec.subnets.is_empty())
                    .await;
                subnets::sweep(tenant).await;
            }
            None => repair::warn_of_firewall(tenant).await,
        }
    };
    tokio::join!(
        pods,
        upkeep,
        repair::serve(tenant),
        peers::serve(tenant),
        services::serve(tenant),
        dns::serve(tenant),
        api_address::watch(tenant),
    );
}

/// Connects from the host or, for a tenant that has a `lodging`, from inside its VPC.
pub async fn dial(lodging: Option<&Lodging>, address: SocketAddrV4) -> io::Result<TcpStream> {
    let socket = match lodging {
        Some(lodging) => lodging.router.namespace().run(TcpSocket::new_v4)?,
        None => TcpSocket::new_v4(),
    };
    socket?.connect(address.into()).await
}

/// Takes over from an earlier daemon, before any pod has a worker or the Node is told anything.
pub async fn start(tenant: &Arc<Tenant>) -> Result<(), Fault> {
    let (network, records) = (&tenant.network, cni::records_of(&tenant.node.folder));
    if records.exists() != network.cni.is_some() {
        let (old, new) =
            if network.cni.is_some() { ("builtin", "cni") } else { ("cni", "builtin") };
        let pods = tenant.node.pods.recovered().clone();
        if let Some(pod) = pods.values().find(|pod| {
            pod.key.tenant.is_system() && pod.address.is_some() && pod.sandbox == Sandbox::Ready
        }) {
            let summary =
                format!("cannot change to --network {new} while pods use the old network");
            return Err(Fault::new(Code::NetworkSetupFailed, summary)
                .evidence(format!("{} is one", pod.key))
                .fix(format!("start with --network {old} and drain the node, or reboot it")));
        }
        Vpc::remove(&Namespace::current()?, &network.tag).await?;
        match network.cni {
            Some(_) => std::fs::create_dir(&records),
            None => berth_state::remove_tree(&records),
        }
        .or_fault(Code::StateUnusable, || format!("cannot change {}", records.display()))?;
    }
    if let Some(cni) = &network.cni {
        cni.start(tenant).await;
        let pods = tenant.node.pods.recovered();
        let forwarded = pods
            .values()
            .filter(|pod| pod.key.tenant == tenant.name && cni.forwards_ports_of(&pod.key));
        forwarded.for_each(|pod| network.services.leave_to_plugin(&pod.key));
    }
    Ok(())
}

/// Takes the Node's pod range. What comes of it is known to the node's ailments when this returns.
pub async fn take_range(tenant: &Tenant, range: Ipv4Net) {
    match &tenant.network.cni {
        Some(cni) => cni.take_range(tenant, range.trunc()).await,
        None => _ = tenant.network.open(range).await,
    }
}

/// The parts of the network that are left to other programs.
#[derive(Clone, Debug, Default)]
pub struct Delegation {
    /// Pods' addresses and links, the routes between nodes, and NetworkPolicy.
    pub pods: Option<CniSettings>,
    pub services: bool,
    pub dns: bool,
}

pub type Leases = BTreeMap<PodKey, Ipv4Addr>;

/// A node's place among the others.
#[derive(Debug)]
pub struct Site {
    pub uplink: Uplink,
    /// What every node's pod range lies in, if that is known.
    pub pod_ranges: Vec<IpNet>,
    pub delegation: Delegation,
    /// `None` for `system`, whose VPC is the host's own namespace.
    pub lodging: Option<Lodging>,
}

pub struct PodNetwork {
    /// `None` for a node that is alone.
    pub site: Option<Site>,
    pub services: Services,
    pub dns: Dns,
    pub policy: Policy,
    /// `None` on the builtin network.
    pub cni: Option<Cni>,
    pub api_address: ApiAddress,
    tag: String,
    peers_changed: Notify,
    /// The VPC, or why there is none.
    vpc: watch::Sender<Result<Arc<Vpc>, Fault>>,
    addresses: Mutex<Option<Addresses>>,
    leases: watch::Sender<Leases>,
}

impl PodNetwork {
    /// `leases` are those of the pods that an earlier daemon left.
    pub fn new(node: &NodeFolder, leases: Leases, site: Option<Site>) -> Self {
        let plugins = site.as_ref().and_then(|site| site.delegation.pods.clone());
        Self {
            services: Services::default(),
            dns: Dns::default(),
            policy: Policy::default(),
            cni: plugins.map(|settings| Cni::new(settings, node)),
            api_address: ApiAddress::default(),
            tag: site
                .as_ref()
                .and_then(|site| site.lodging.as_ref())
                .map_or_else(|| node.tag(), |it| it.tag.clone()),
            site,
            peers_changed: Notify::new(),
            vpc: watch::Sender::new(Err(no_range())),
            addresses: Mutex::default(),
            leases: watch::Sender::new(leases),
        }
    }

    /// Brings the network up on `range`, unless it is up there already.
    pub async fn open(&self, range: Ipv4Net) -> Result<Arc<Vpc>, Fault> {
        let range = range.trunc();
        if let Some(vpc) = self.vpc().ok().filter(|vpc| vpc.pod_range() == range) {
            return Ok(vpc);
        }
        let vpc = self.move_to(range).await.map(Arc::new);
        // The same fault again is no news, and would wake every pod.
        if vpc.as_ref().err().is_none_or(|fault| self.vpc().err().as_ref() != Some(fault)) {
            _ = self.vpc.send_replace(vpc.clone());
        }
        vpc
    }

    /// Under plugins, the VPC only carries Services and DNS, and needs no range.
    async fn open_beside_plugins(&self) -> Result<(), Fault> {
        if let (Some(site), Err(_)) = (&self.site, self.vpc()) {
            let vpc = Vpc::beside_plugins(&Namespace::current()?, &self.tag, site.uplink).await?;
            _ = self.vpc.send_replace(Ok(vpc.into()));
        }
        Ok(())
    }

    pub fn lodging(&self) -> Option<&Lodging> {
        self.site.as_ref()?.lodging.as_ref()
    }

    /// Whether a pod's address may be outside the node's range.
    fn has_scattered_pods(&self) -> bool {
        self.cni.is_some()
            || self.lodging().is_some_and(|it| !it.terms().grant.spec.subnets.is_empty())
    }

    pub fn serves_services(&self) -> bool {
        self.site.as_ref().is_none_or(|site| !site.delegation.services)
    }

    fn serves_dns(&self) -> bool {
        self.site.as_ref().is_none_or(|site| !site.delegation.dns)
    }

    /// A Node that is deleted and registered again is given another range, and its old one may by
    /// now be another node's.
    async fn move_to(&self, range: Ipv4Net) -> Result<Vpc, Fault> {
        let granted = self.lodging().map(|lodging| lodging.terms().grant.spec.pod_range);
        if let Some(granted) = granted.filter(|granted| !granted.contains(&range)) {
            return Err(Rule::OutsideVpc
                .forbids(format!("the Node's pod range, {range}"))
                .evidence(format!("the tenant's pods are in {granted}"))
                .fix("delete the Node, so that it is given another"));
        }
        let is_of_subnet = |address: &Ipv4Addr| granted.is_some_and(|all| !all.contains(address));
        let stray = self
            .leases
            .borrow()
            .iter()
            .find(|(_, address)| !range.contains(*address) && !is_of_subnet(address))
            .map(|(pod, address)| format!("{pod} has {address}"));
        if let Some(stray) = stray {
            let summary =
                format!("the node's pod range is now {range}, and some pods are outside it");
            return Err(Fault::new(Code::AddressRangeCollides, summary)
                .evidence(stray)
                .fix("delete those pods"));
        }
        let host = match self.lodging() {
            Some(lodging) => lodging.router.namespace().clone(),
            None => Namespace::current()?,
        };
        if self.addresses().as_ref().is_some_and(|old| old.range() != range) {
            self.close().await;
            Vpc::remove(&host, &self.tag).await?;
        }
        let vpc = match &self.site {
            Some(Site { lodging: Some(lodging), .. }) => lodging.router.open(range).await?,
            Some(site) => Vpc::join(&host, &self.tag, range, site.uplink).await?,
            None => Vpc::open(&host, &self.tag, range).await?,
        };
        let mut addresses = Addresses::new(range);
        self.leases.borrow().values().for_each(|&address| addresses.reserve(address));
        *self.addresses() = Some(addresses);
        Ok(vpc)
    }

    /// Ends all repair, so that the network can be removed.
    pub async fn close(&self) {
        if let Ok(vpc) = self.vpc() {
            vpc.close().await;
        }
    }

    pub fn vpc(&self) -> Result<Arc<Vpc>, Fault> {
        self.vpc.borrow().clone()
    }

    pub fn watch_vpc(&self) -> watch::Receiver<Result<Arc<Vpc>, Fault>> {
        self.vpc.subscribe()
    }

    pub fn watch_leases(&self) -> watch::Receiver<Leases> {
        self.leases.subscribe()
    }

    /// The pod's address, which it keeps until `release`. `None` if plugins or a subnet are to give
    /// it one.
    pub fn lease(&self, pod: &PodKey, is_of_subnet: bool) -> Result<Option<Ipv4Addr>, Fault> {
        if let Some(cni) = &self.cni {
            self.release(pod);
            return cni.check_installed().map(|()| None);
        }
        if let Some(address) = self.address_of(pod) {
            return Ok(Some(address));
        }
        let range = self.vpc()?.pod_range();
        if is_of_subnet {
            return Ok(None);
        }
        let address = self.addresses().get_or_insert_with(|| Addresses::new(range)).allocate()?;
        self.note_lease(pod, address);
        Ok(Some(address))
    }

    pub fn note_lease(&self, pod: &PodKey, address: Ipv4Addr) {
        self.leases.send_modify(|leases| _ = leases.insert(pod.clone(), address));
    }

    pub fn address_of(&self, pod: &PodKey) -> Option<Ipv4Addr> {
        self.leases.borrow().get(pod).copied()
    }

    pub fn release(&self, pod: &PodKey) {
        let mut released = None;
        self.leases.send_if_modified(|leases| {
            released = leases.remove(pod);
            released.is_some()
        });
        if let (Some(address), Some(addresses)) = (released, self.addresses().as_mut()) {
            addresses.release(address);
        }
    }

    fn addresses(&self) -> std::sync::MutexGuard<'_, Option<Addresses>> {
        self.addresses.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }
}

fn no_range() -> Fault {
    Fault::new(Code::NodeHasNoPodCidr, "the node has no IPv4 range for its pods")
            .evidence("the Node's spec.podCIDR is empty")
            .fix("run the controller manager with --allocate-node-cidrs and --cluster-cidr, or berth node with --pod-cidr")
}
