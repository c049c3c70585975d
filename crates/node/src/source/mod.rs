//! Where pods come from. A source supplies objects and takes status back; files and API servers
//! are its two implementations, and a pod's worker cannot tell them apart.

pub mod api;
pub mod files;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use futures::future::BoxFuture;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{PodStatus, ServiceAccountTokenProjection};
use tokio::sync::watch;

use crate::key::{PodKey, is_plain_name};
use crate::pod::Desired;
use crate::tenant::Tenant;
use crate::view::View;

pub(crate) trait Source: Send + Sync + 'static {
    /// Follows a ConfigMap or Secret for as long as the receiver lives.
    fn follow(&self, object: &DataKey) -> watch::Receiver<Lookup>;

    /// A service account token that is bound to `pod`.
    fn token<'a>(
        &'a self,
        pod: &'a Desired,
        request: &'a ServiceAccountTokenProjection,
    ) -> BoxFuture<'a, Result<Token, Fault>>;

    /// Any other object that a pod names, once, by its API path. `None` if there is none.
    fn fetch(&self, path: String) -> BoxFuture<'_, Result<Option<String>, Fault>>;

    /// The cluster as the network sees it.
    fn view(&self) -> &View;

    /// For what only a cluster has.
    fn client(&self) -> Option<kube::Client> {
        None
    }

    /// Takes a pod's status. The worker repeats a call that fails.
    fn report<'a>(
        &'a self,
        pod: &'a PodKey,
        status: &'a PodStatus,
    ) -> BoxFuture<'a, Result<(), Fault>>;

    /// Takes an event, without waiting. It may be dropped.
    fn announce(&self, pod: &PodKey, event: Event);

    /// The same, for an event about the node.
    fn announce_node(&self, event: Event);

    /// Nothing of a deleted pod runs any more, so the source may let it go.
    fn release<'a>(&'a self, pod: &'a PodKey) -> BoxFuture<'a, Result<(), Fault>>;

    /// The pod's worker has ended, so its name and uid are free.
    fn forget(self: Arc<Self>, _tenant: &Arc<Tenant>, _pod: &PodKey) {}
}

impl dyn Source {
    /// `namespace` is `None` for a kind that has none.
    pub(crate) async fn get<K>(
        &self,
        namespace: Option<&str>,
        name: &str,
    ) -> Result<Option<K>, Fault>
    where
        K: kube::Resource<DynamicType = ()> + serde::de::DeserializeOwned,
    {
        if !is_plain_name(name) {
            return Ok(None);
        }
        let json = self.fetch(format!("{}/{name}", K::url_path(&(), namespace))).await?;
        (json.as_deref().map(serde_json::from_str).transpose())
            .or_fault(Code::ApiUnreachable, || format!("cannot read the {} {name:?}", K::kind(&())))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum DataKind {
    ConfigMap,
    Secret,
}

/// Names a ConfigMap or a Secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct DataKey {
    pub kind: DataKind,
    pub namespace: String,
    pub name: String,
}

/// In the API server's words, which tools match on: `configmap "settings"`.
impl fmt::Display for DataKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {:?}", format!("{:?}", self.kind).to_lowercase(), self.name)
    }
}

/// The keys and values of a ConfigMap or a Secret. No `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Data {
    pub values: BTreeMap<String, Vec<u8>>,
    /// A ConfigMap's `binaryData`, which makes files but never variables.
    pub binary: BTreeMap<String, Vec<u8>>,
}

impl From<k8s_openapi::api::core::v1::ConfigMap> for Data {
    fn from(map: k8s_openapi::api::core::v1::ConfigMap) -> Self {
        Self {
            values: map
                .data
                .into_iter()
                .flatten()
                .map(|(key, text)| (key, text.into_bytes()))
                .collect(),
            binary: map
                .binary_data
                .into_iter()
                .flatten()
                .map(|(key, bytes)| (key, bytes.0))
                .collect(),
        }
    }
}

impl From<k8s_openapi::api::core::v1::Secret> for Data {
    fn from(secret: k8s_openapi::api::core::v1::Secret) -> Self {
        let values = secret.data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0)).collect();
        Self { values, binary: BTreeMap::new() }
    }
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) enum Lookup {
    Pending,
    Missing,
    Found(Arc<Data>),
    Failed(Fault),
}

#[derive(Clone)]
pub(crate) struct Token {
    pub secret: String,
    pub expires: Timestamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Event {
    pub warning: bool,
    pub reason: String,
    pub message: String,
    /// Where in the pod it happened, such as `spec.containers{web}`.
    pub field: Option<String>,
}

impl Event {
    pub fn normal(reason: &str, message: impl ToString) -> Self {
        Self { warning: false, reason: reason.into(), message: message.to_string(), field: None }
    }

    pub fn fault(fault: &Fault) -> Self {
        Self::warning(fault.code.reason(), fault)
    }

    pub fn warning(reason: &str, message: impl ToString) -> Self {
        Self { warning: true, ..Self::normal(reason, message) }
    }
}
