//! What lasts of a tenant. It is written before anything else is made, and removed last.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;

use berth_fault::Fault;
use berth_state::{Durability, Record};
use berth_tenancy::{Credentials, Spec, TenantId};
use serde::{Deserialize, Serialize};

use super::{Host, unavailable};
use crate::cluster::FOLDER_MODE;
use crate::files::{self, bad_record};
use crate::layout::Home;

const FILE: &str = "tenant.json";

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Kept {
    pub name: String,
    pub uid: String,
    pub id: TenantId,
    /// The last that had no mistake.
    pub spec: Spec,
    /// Where nodes reach its API server, once that is known.
    pub server: Option<SocketAddrV4>,
    /// The port of the host's loopback address that leads to a hosted API server.
    pub port: Option<u16>,
    /// Whether a hosted one has its authorities, and its user in the store.
    pub is_founded: bool,
    pub is_deleted: bool,
    pub nodes: BTreeMap<String, Enrolment>,
    /// Nodes that no longer serve it, and that its API server may still have.
    pub dismissed: BTreeSet<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Enrolment {
    pub address: Ipv4Addr,
    pub credentials: Credentials,
}

impl Record for Kept {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

#[derive(Serialize, Deserialize)]
struct LastId(TenantId);

impl Record for LastId {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

impl Kept {
    pub fn load_all(home: &Home) -> Result<BTreeMap<String, Self>, Fault> {
        let mut all = BTreeMap::new();
        for name in files::names_in(&home.tenants_folder())? {
            if berth_tenancy::check_name(&name).is_ok() {
                let stored = Self::load(&home.tenants_folder().join(&name).join(FILE));
                all.extend(stored.map_err(bad_record)?.map(|stored| (name, stored.value)));
            }
        }
        Ok(all)
    }
}

impl Host {
    pub(super) fn folder(&self, tenant: &str) -> PathBuf {
        self.home.tenants_folder().join(tenant)
    }

    pub(super) fn recall(&self, tenant: &str) -> Option<Kept> {
        self.records.borrow().get(tenant).cloned()
    }

    /// The record of a new tenant.
    pub(super) fn register(&self, name: &str, uid: String, spec: Spec) -> Result<Kept, Fault> {
        let counter = self.home.tenants_folder().join("last-id.json");
        let last = LastId::load(&counter).ok().flatten().map(|stored| stored.value.0);
        let is_free = |id: &TenantId| self.records.borrow().values().all(|kept| kept.id != *id);
        let id = TenantId::after(last).find(is_free).ok_or_else(|| {
            unavailable(format!("the cluster has {} tenants", TenantId::MOST)).fix("delete one")
        })?;
        files::make_folder(&self.folder(name), FOLDER_MODE)?;
        LastId(id).save(&counter).map_err(bad_record)?;
        let kept = Kept {
            name: name.into(),
            uid,
            id,
            spec,
            server: None,
            port: None,
            is_founded: false,
            is_deleted: false,
            dismissed: BTreeSet::new(),
            nodes: BTreeMap::new(),
        };
        self.keep(&kept).map(|()| kept)
    }

    /// Writes it if it has changed, which also tells the nodes.
    pub(super) fn keep(&self, kept: &Kept) -> Result<(), Fault> {
        if self.records.borrow().get(&kept.name) != Some(kept) {
            kept.save(&self.folder(&kept.name).join(FILE)).map_err(bad_record)?;
            self.records.send_modify(|all| _ = all.insert(kept.name.clone(), kept.clone()));
        }
        Ok(())
    }

    /// Removes the tenant's files, its programs' logs among them.
    pub(super) fn forget(&self, tenant: &str) -> Result<(), Fault> {
        for folder in [self.home.logs_folder(), self.home.run_folder(), self.folder(tenant)] {
            let is_its = |name: &&String| match folder == self.folder(tenant) {
                true => *name != FILE,
                false => name.starts_with(&log_prefix(tenant)),
            };
            let names = files::names_in(&folder)?;
            names.iter().filter(is_its).try_for_each(|name| files::remove(&folder.join(name)))?;
        }
        files::remove(&self.folder(tenant))?;
        self.records.send_modify(|all| _ = all.remove(tenant));
        Ok(())
    }
}

/// No name has a dot, so one tenant's is never the start of another's.
pub fn log_prefix(tenant: &str) -> String {
    format!("tenant-{tenant}.")
}
