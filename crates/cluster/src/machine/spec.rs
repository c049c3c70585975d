//! What lasts of a machine's settings, and of its cluster's.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use berth_manifest::{Label, Taint};
use berth_network::{NetworkKind, Routing};
use berth_state::{Durability, Record};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::ConfigMap;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::ServiceProxy;
use crate::api::{Api, reason};
use crate::programs::{Programs, Release, Versions};
use crate::settings::Argument;
use crate::supervisor::API_PORT;

/// In `kube-system`.
const CONFIG_MAP: &str = "berth-cluster";
const KEY: &str = "settings.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub own: Own,
    pub shared: Shared,
    /// Only a server has them.
    pub programs: Option<Programs>,
    /// berth did not make the cluster, so `shared` is only what this machine was told.
    pub is_foreign: bool,
    /// The address by which it joined.
    pub entry: SocketAddrV4,
    pub docker_config: PathBuf,
    /// Who gets the kubeconfig.
    pub owner: crate::files::Owner,
    /// Whether the host forwarded packets before berth came.
    pub was_forwarding: bool,
    /// Variables for the node daemon, which a unit would not inherit. A proxy's may hold a password.
    pub environment: BTreeMap<String, String>,
}

impl Record for Spec {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

/// The settings of this machine alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Own {
    pub name: String,
    pub address: Ipv4Addr,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    /// How long pods get to end when the machine shuts down.
    pub shutdown_grace: Duration,
}

/// The settings that `berth init` makes for every machine. The cluster keeps them in a ConfigMap.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shared {
    /// Rises with each change.
    pub generation: i64,
    /// The generation at which a snapshot was last restored.
    pub restored: i64,
    /// What the server that last ran `init` runs.
    pub versions: Option<Versions>,
    /// Unknown only in a foreign cluster.
    pub pod_range: Option<Ipv4Net>,
    pub service_range: Option<Ipv4Net>,
    pub network: NetworkKind,
    pub service_proxy: ServiceProxy,
    pub no_dns: bool,
    pub no_ingress: bool,
    pub routing: Routing,
    pub floating_address: Option<Ipv4Addr>,
    pub api_names: Vec<String>,
    pub arguments: Vec<Argument>,
    pub certificate_lifetime: Duration,
    pub release: Option<Release>,
}

impl Default for Shared {
    fn default() -> Self {
        Self {
            generation: 0,
            restored: 0,
            versions: None,
            pod_range: None,
            service_range: None,
            network: NetworkKind::default(),
            service_proxy: ServiceProxy::Builtin,
            no_dns: false,
            no_ingress: false,
            routing: Routing::default(),
            floating_address: None,
            api_names: Vec::new(),
            arguments: Vec::new(),
            certificate_lifetime: Duration::from_hours(365 * 24),
            release: None,
        }
    }
}

impl Spec {
    /// The variables that matter to a pull: those of this process, over `old`.
    pub fn environment(old: Option<&Self>) -> BTreeMap<String, String> {
        let proxies = ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"]
            .into_iter()
            .flat_map(|name| [name.into(), name.to_lowercase()]);
        let names = proxies.chain(["SSL_CERT_FILE", "SSL_CERT_DIR", "BERTH_LOG"].map(String::from));
        let set = names.filter_map(|name| std::env::var(&name).ok().map(|value| (name, value)));
        old.into_iter().flat_map(|old| old.environment.clone()).chain(set).collect()
    }

    pub fn is_server(&self) -> bool {
        self.programs.is_some()
    }

    /// Where this server's own API server listens.
    pub fn api(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.own.address, API_PORT)
    }

    /// Where users and new machines are sent.
    pub fn front(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.shared.floating_address.unwrap_or(self.own.address), API_PORT)
    }
}

impl Shared {
    /// By the clock, so that it also passes the changes that a snapshot does not know of.
    pub fn advance(&mut self) {
        self.generation = crate::pki::unix_time().max(self.generation + 1);
    }

    /// `None` from a cluster that has none, or does not show them.
    pub async fn read(api: &Api) -> Result<Option<Self>, String> {
        match kube::Api::<ConfigMap>::namespaced(api.client(), "kube-system").get(CONFIG_MAP).await
        {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(None),
            found => {
                let text =
                    found.map_err(reason)?.data.unwrap_or_default().remove(KEY).unwrap_or_default();
                serde_json::from_str(&text)
                    .map_err(|error| format!("kube-system/{CONFIG_MAP}: {error}"))
            }
        }
    }

    pub async fn publish(&self, api: &Api) -> Result<(), String> {
        let map = json!({
            "apiVersion": "v1",
            "kind": "ConfigMap",
            "metadata": {"name": CONFIG_MAP, "namespace": "kube-system"},
            "data": {KEY: json!(self).to_string()},
        });
        api.apply(&map.to_string()).await
    }
}
