//! The API servers that a machine knows of. It remembers them, since the one it joined by may be gone.

use std::net::{SocketAddr, SocketAddrV4};
use std::path::PathBuf;

use berth_daemon::patiently;
use berth_fault::Fault;
use berth_state::{Durability, Record};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use serde::{Deserialize, Serialize};

use super::Machine;
use super::spec::Spec;
use crate::api::Api;
use crate::files::{self, bad_record};

#[derive(Serialize, Deserialize)]
struct Servers(Vec<SocketAddr>);

impl Record for Servers {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

impl Machine {
    /// Every way to the API that is known, its own server first.
    pub(super) fn servers(&self, spec: &Spec) -> Vec<SocketAddr> {
        let own = spec.is_server().then(|| spec.api().into());
        let floating = spec.shared.floating_address.map(|_| spec.front().into());
        let mut all = Vec::new();
        for server in
            own.into_iter().chain(self.remembered()).chain([spec.entry.into()]).chain(floating)
        {
            if !all.contains(&server) {
                all.push(server);
            }
        }
        all
    }

    /// Less this server, and the floating address, which has no etcd behind it.
    pub(super) fn other_servers(&self, spec: &Spec) -> Vec<SocketAddr> {
        let is_other =
            |server: &SocketAddr| ![spec.api().into(), spec.front().into()].contains(server);
        self.servers(spec).into_iter().filter(is_other).collect()
    }

    /// A server that is down leaves Kubernetes' list, so only a new one is a reason to replace ours.
    pub(super) async fn learn_servers(&self, api: &Api) -> Result<(), Fault> {
        let slices = kube::Api::<EndpointSlice>::namespaced(api.client(), "default");
        let slice = patiently(slices.get("kubernetes")).await;
        let slice = slice.map_err(|error| berth_daemon::fault("list the API servers", &error))?;
        let port = slice.ports.iter().flatten().find_map(|port| u16::try_from(port.port?).ok());
        let addresses = slice.endpoints.iter().flat_map(|endpoint| &endpoint.addresses);
        let found: Vec<_> = addresses
            .filter_map(|address| Some(SocketAddr::new(address.parse().ok()?, port?)))
            .collect();
        let known = self.remembered();
        match found.iter().all(|server| known.contains(server)) {
            true => Ok(()),
            false => Servers(found).save(&self.servers_record()).map_err(bad_record),
        }
    }

    pub(super) fn any_server(&self) -> Option<SocketAddrV4> {
        self.remembered().into_iter().find_map(crate::sockets::ipv4)
    }

    pub(super) fn forget_servers(&self) -> Result<(), Fault> {
        files::remove(&self.servers_record())
    }

    fn remembered(&self) -> Vec<SocketAddr> {
        Servers::load(&self.servers_record())
            .ok()
            .flatten()
            .map(|stored| stored.value.0)
            .unwrap_or_default()
    }

    fn servers_record(&self) -> PathBuf {
        self.home.0.join("servers.json")
    }
}
