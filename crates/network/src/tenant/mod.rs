//! The networks of tenants that share a node.
//!
//! ```text
//!           the tenant's router                         the host
//! pods ─veth─ gateway   eth0 ──veth── t<tag><id> ─ masquerade ─ outside
//!                     tunnel ─ VXLAN, with the tenant's id ─ its router on another node
//! ```
//!
//! A [`Router`] is a namespace that holds an ordinary [`Vpc`](crate::Vpc), so ranges may overlap.
//! What may leave it is decided inside it, where no program of the host's changes the rules. The
//! [`Gate`] is the host's side of all the routers.

mod border;
mod gate;
mod router;
mod table;

use std::net::{Ipv4Addr, SocketAddrV4};

use ipnet::Ipv4Net;

pub use self::border::{Breach, Refused, exits};
pub use self::gate::{Gate, Lodger};
pub use self::router::Router;
use crate::addresses::nth;

/// The host's address on every router's uplink. No tenant's range can be link-local.
const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 127, 1);

/// The routers' addresses on their uplinks.
const ROUTERS: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(169, 254, 128, 0), 22);

/// Where a router reaches its own API server. The gate knows which that is.
pub const API_SERVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY, 443);

/// The first byte of every tenant's VXLAN id.
const TUNNELS: u8 = b'b';

/// Where the host reaches the router of the tenant `id`, which is below 1024.
pub fn router_address(id: u16) -> Ipv4Addr {
    nth(ROUTERS, id.into())
}

fn tunnel_id(id: u16) -> u32 {
    u32::from(TUNNELS) << 16 | u32::from(id)
}
