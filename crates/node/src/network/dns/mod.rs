//! Cluster DNS on this node.

use std::net::{Ipv4Addr, SocketAddrV4};

use tokio::sync::watch;

use crate::tenant::Tenant;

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
}

impl Dns {
    /// `None` while the server is not listening.
    pub fn watch_redirect(&self) -> watch::Receiver<Option<Redirect>> {
        self.redirect.subscribe()
    }
}

pub async fn serve(_tenant: &Tenant) {}
