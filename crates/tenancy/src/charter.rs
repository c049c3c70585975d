//! What one node is told of the tenants. It is a Secret in `system` that only that node may read.

use std::collections::BTreeMap;
use std::fmt;
use std::net::SocketAddrV4;

use serde::{Deserialize, Serialize};

use crate::{Spec, TenantId};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Charter {
    /// Every tenant but `system`. The node erases what it has of any other.
    pub tenants: BTreeMap<String, Standing>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standing {
    /// Tells it from an earlier tenant of the same name.
    pub uid: String,
    /// Its API server, which no other tenant may reach.
    pub server: SocketAddrV4,
    /// Without one the node runs none of its pods, but keeps its volumes.
    pub grant: Option<Grant>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grant {
    pub id: TenantId,
    pub spec: Spec,
    pub credentials: Credentials,
}

/// Who a node is to one tenant. The certificates and keys are in PEM.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Credentials {
    pub authority: String,
    /// The name in the API server's certificate, if that does not have its address.
    pub server_name: Option<String>,
    pub client_certificate: String,
    pub client_key: String,
    pub serving_certificate: String,
    pub serving_key: String,
}

impl Charter {
    /// Its key in the [`secret`](Self::secret).
    pub const KEY: &str = "charter.json";

    pub fn secret(node: &str) -> String {
        format!("node-{node}")
    }
}

/// Keeps the keys out of logs.
impl fmt::Debug for Credentials {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Credentials").finish_non_exhaustive()
    }
}
