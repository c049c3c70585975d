//! A tenant's number, and all that follows from it.

use std::fmt;

use serde::{Deserialize, Serialize};

/// No two tenants of a cluster have the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "u16", into = "u16")]
pub struct TenantId(u16);

impl TenantId {
    pub const MOST: u16 = 1000;

    /// Every id, beginning after `last`. One that was given up thus rests for as long as possible,
    /// in case a node that is out of touch still has its tunnel.
    pub fn after(last: Option<Self>) -> impl Iterator<Item = Self> {
        let last = last.map_or(0, u16::from);
        (last + 1..=Self::MOST).chain(1..=last).map(Self)
    }

    /// On each node that serves the tenant.
    pub fn kubelet_port(self) -> u16 {
        16_000 + self.0
    }

    /// Of a control plane that berth hosts.
    pub fn api_port(self) -> u16 {
        17_000 + self.0
    }

    pub fn metrics_port(self) -> u16 {
        18_000 + self.0
    }

    /// Whether one of the ports above may be `port`, for some tenant.
    pub fn reserves(port: u16) -> bool {
        (16_001..=19_000).contains(&port)
    }

    /// The host's id for root in the tenant's pods. These lie above the ranges of `system`'s pods.
    pub fn first_user(self) -> u32 {
        0x7000_0000 + (u32::from(self.0) << 16)
    }
}

impl TryFrom<u16> for TenantId {
    type Error = String;

    fn try_from(number: u16) -> Result<Self, String> {
        match (1..=Self::MOST).contains(&number) {
            true => Ok(Self(number)),
            false => Err(format!("a tenant's id is from 1 to {}, not {number}", Self::MOST)),
        }
    }
}

impl From<TenantId> for u16 {
    fn from(id: TenantId) -> Self {
        id.0
    }
}

impl fmt::Display for TenantId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
