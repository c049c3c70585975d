//! One tenant's pod network on this node, and which pod holds which address.
//!
//! Each part has a task that follows the view and keeps the kernel in line with it. When the VPC
//! changes, or is announced again after a repair, each writes its part afresh.

mod barrier;
pub mod dns;
mod peers;
mod policy;
mod repair;
mod services;

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use berth_fault::{Code, Fault};
use berth_network::{Addresses, IpNet, Ipv4Net, Namespace, Uplink, Vpc};
use tokio::sync::{Notify, watch};

use self::dns::Dns;
use self::policy::Policy;
pub use self::services::HostPort;
use self::services::Services;
use crate::key::PodKey;
use crate::tenant::Tenant;

/// Keeps the tenant's routes, Services, DNS and policies true, for ever.
pub async fn serve(tenant: &Tenant) {
    tokio::join!(
        peers::serve(tenant),
        repair::serve(tenant),
        repair::warn_of_firewall(tenant),
        services::serve(tenant),
        dns::serve(tenant),
        policy::serve(tenant),
    );
}

pub type Leases = BTreeMap<PodKey, Ipv4Addr>;

/// A node's place among the others.
#[derive(Debug)]
pub struct Site {
    pub uplink: Uplink,
    /// What every node's pod range lies in, if that is known.
    pub pod_ranges: Vec<IpNet>,
}

pub struct PodNetwork {
    /// `None` for a node that is alone.
    pub site: Option<Site>,
    pub services: Services,
    pub dns: Dns,
    pub policy: Policy,
    tag: String,
    peers_changed: Notify,
    /// The VPC, or why there is none.
    vpc: watch::Sender<Result<Arc<Vpc>, Fault>>,
    addresses: Mutex<Option<Addresses>>,
    leases: watch::Sender<Leases>,
}

impl PodNetwork {
    /// `leases` are those of the pods that an earlier daemon left.
    pub fn new(tag: String, leases: Leases, site: Option<Site>) -> Self {
        let no_range = Fault::new(Code::NodeHasNoPodCidr, "the node has no IPv4 range for its pods")
            .evidence("the Node's spec.podCIDR is empty")
            .fix("run the controller manager with --allocate-node-cidrs and --cluster-cidr, or berth node with --pod-cidr");
        Self {
            services: Services::default(),
            dns: Dns::default(),
            policy: Policy::default(),
            site,
            tag,
            peers_changed: Notify::new(),
            vpc: watch::Sender::new(Err(no_range)),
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

    /// A Node that is deleted and registered again is given another range, and its old one may by
    /// now be another node's.
    async fn move_to(&self, range: Ipv4Net) -> Result<Vpc, Fault> {
        let stray = self
            .leases
            .borrow()
            .iter()
            .find(|(_, address)| !range.contains(*address))
            .map(|(pod, address)| format!("{pod} has {address}"));
        if let Some(stray) = stray {
            let summary =
                format!("the node's pod range is now {range}, and some pods are outside it");
            return Err(Fault::new(Code::AddressRangeCollides, summary)
                .evidence(stray)
                .fix("delete those pods"));
        }
        let host = Namespace::current()?;
        if self.addresses().as_ref().is_some_and(|old| old.range() != range) {
            self.close().await;
            Vpc::remove(&host, &self.tag).await?;
        }
        let vpc = match &self.site {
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

    /// The pod's address, which it keeps until `release`.
    pub fn lease(&self, pod: &PodKey) -> Result<Ipv4Addr, Fault> {
        if let Some(&address) = self.leases.borrow().get(pod) {
            return Ok(address);
        }
        let range = self.vpc()?.pod_range();
        let address = self.addresses().get_or_insert_with(|| Addresses::new(range)).allocate()?;
        self.leases.send_modify(|leases| _ = leases.insert(pod.clone(), address));
        Ok(address)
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
