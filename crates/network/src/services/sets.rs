//! The table's sets and maps, and the keys that packets are looked up by.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::{IpAddr, SocketAddr};

use nlink::netlink::nftables::{
    Expr, Family, MetaKey, Register, Set, SetDataType, SetElement, SetKeyType,
};

use super::parts::{Pool, Scope};
use super::{Affinity, Frontend, Protocol};
use crate::nftables::{DESTINATION, load_address, load_port};

pub(super) const HAIRPINS: &str = "hairpins";

/// The registers in which a key is put together, a field in each.
pub(super) const WORDS: [Register; 4] =
    [Register::R0, Register::Reg32_01, Register::Reg32_02, Register::Reg32_03];

impl Scope {
    /// What the names of its sets and chains start with.
    pub fn name(self) -> &'static str {
        match self {
            Self::Address => "address",
            Self::Port => "port",
        }
    }

    fn key_fields(self) -> Vec<SetKeyType> {
        let address = (self == Self::Address).then_some(SetKeyType::Ipv4Addr);
        address.into_iter().chain([SetKeyType::InetProto, SetKeyType::InetService]).collect()
    }

    /// Loads what the packet was sent to, with one expression for each word.
    pub fn load_key(self) -> Vec<Expr> {
        let mut key = Vec::new();
        if self == Self::Address {
            key.push(load_address(DESTINATION, WORDS[0]));
        }
        key.push(Expr::Meta { dreg: WORDS[key.len()], key: MetaKey::L4Proto });
        key.push(load_port(WORDS[key.len()]));
        key
    }
}

impl Pool {
    /// Of both its map and its chain.
    pub fn name(self) -> String {
        format!("{}-pool-{}", self.scope.name(), self.size)
    }
}

/// The sets of the table with this name.
#[derive(Clone, Copy)]
pub(super) struct Sets<'a>(pub &'a str);

impl Sets<'_> {
    fn set(self, name: &str, fields: Vec<SetKeyType>) -> Set {
        Set::new(self.0, name).family(Family::Inet).key_type(SetKeyType::Concat(fields))
    }

    pub fn frontends(self, scope: Scope) -> Set {
        self.set(&format!("{}-frontends", scope.name()), scope.key_fields())
    }

    /// From a frontend to its own chain, if it has one.
    pub fn chains(self, scope: Scope) -> Set {
        self.set(&format!("{}-chains", scope.name()), scope.key_fields()).vmap()
    }

    /// From a frontend and a slot to an endpoint.
    pub fn pool(self, pool: Pool) -> Set {
        let fields = [pool.scope.key_fields(), vec![SetKeyType::Mark]].concat();
        let endpoint = SetKeyType::Concat(vec![SetKeyType::Ipv4Addr, SetKeyType::InetService]);
        self.set(&pool.name(), fields).map(SetDataType::Value(endpoint))
    }

    /// A rule cannot compare a packet's two addresses, but it can look the pair up.
    pub fn hairpins(self) -> Set {
        self.set(HAIRPINS, vec![SetKeyType::Ipv4Addr, SetKeyType::Ipv4Addr])
    }

    /// The rules fill it. Its name is the same in every run of one program.
    pub fn clients(self, affinity: &Affinity, endpoint: SocketAddr) -> Set {
        let mut hasher = DefaultHasher::new();
        (affinity, endpoint).hash(&mut hasher);
        let set = Set::new(self.0, &format!("clients-{:016x}", hasher.finish()));
        set.family(Family::Inet).key_type(SetKeyType::Ipv4Addr).dynamic().timeout(affinity.timeout)
    }
}

fn address(address: IpAddr) -> SetElement {
    match address {
        IpAddr::V4(address) => SetElement::ipv4(address),
        IpAddr::V6(address) => SetElement::ipv6(address),
    }
}

pub(super) fn key(frontend: Frontend) -> SetElement {
    let rest = [SetElement::inet_proto(frontend.protocol as u8), SetElement::port(frontend.port)];
    SetElement::concat(frontend.address.map(address).into_iter().chain(rest))
}

/// The reverse of [`key`].
pub(super) fn frontend(key: &SetElement) -> Option<Frontend> {
    let (address, &[number, _, _, _, high, low, _, _]) = key.key().split_last_chunk()?;
    let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    Some(Frontend {
        address: <[u8; 4]>::try_from(address).ok().map(IpAddr::from),
        protocol: protocols.into_iter().find(|&protocol| protocol as u8 == number)?,
        port: u16::from_be_bytes([high, low]),
    })
}

pub(super) fn slot(frontend: Frontend, slot: u32, endpoint: SocketAddr) -> SetElement {
    let endpoint = SetElement::concat([address(endpoint.ip()), SetElement::port(endpoint.port())]);
    SetElement::concat([key(frontend), SetElement::mark(slot)]).value(endpoint)
}

pub(super) fn hairpin(pod: IpAddr) -> SetElement {
    SetElement::concat([address(pod), address(pod)])
}
