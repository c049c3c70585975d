//! Which connections a node's pods may open and accept, and the nftables table that enforces it.
//!
//! The caller describes the whole [`Ruleset`] each time, and the [`Enforcer`] writes what differs.

mod blocks;
mod enforcer;
mod layout;
mod rules;

use std::collections::{BTreeMap, BTreeSet};
use std::net::Ipv4Addr;
use std::ops::RangeInclusive;
use std::sync::Arc;

pub use self::blocks::Blocks;
pub use self::enforcer::Enforcer;
pub use crate::services::Protocol;

/// Replies, what the node itself sends, and what a pod sends to itself pass whatever this says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ruleset {
    /// An address that has no filter in a direction is open in that direction.
    pub filters: BTreeMap<(Direction, Ipv4Addr), Filter>,
    /// Every group that a rule names.
    pub groups: BTreeMap<Group, Arc<BTreeSet<Member>>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub const BOTH: [Self; 2] = [Self::Ingress, Self::Egress];
}

/// The first rule that matches a new connection decides. If none does, it is dropped.
pub type Filter = Arc<[Rule]>;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub peer: Peer,
    pub ports: Ports,
    pub allows: bool,
    /// Where it comes from, for whoever lists the table.
    pub comment: String,
}

/// The far end: the source of ingress, or the destination of egress once it has been translated.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Any,
    Blocks(Blocks),
    /// A [`Group::Addresses`].
    Group(Group),
}

/// The destination's port.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ports {
    /// Of every protocol, including those that have no ports.
    All,
    Range {
        protocol: Protocol,
        first: u16,
        last: u16,
    },
    /// Those that a [`Group::Sockets`] lists for the destination's address.
    Listed(Protocol, Group),
}

impl Ports {
    pub fn range(protocol: Protocol, range: RangeInclusive<u16>) -> Self {
        Self::Range { protocol, first: *range.start(), last: *range.end() }
    }
}

/// Names a set whose members can change without any rule being rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Group {
    /// Its members have no port.
    Addresses(u64),
    /// Each of its members has a port.
    Sockets(u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub address: Ipv4Addr,
    pub port: Option<u16>,
}
