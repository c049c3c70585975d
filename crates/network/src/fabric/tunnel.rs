//! The VXLAN link. It learns and floods nothing: a node's MAC address follows from its own address,
//! so every entry is known in advance.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use nlink::netlink::devconf::AddrGenMode;
use nlink::netlink::link::VxlanLink;
use nlink::netlink::nftables::{CmpOp, Expr, PayloadBase, Register, Rule};

use super::Fabric;
use crate::Namespace;
use crate::netlink::{self, Attempt, Links};

pub(crate) const PORT: u16 = 4789;
pub(crate) const ID: u32 = 98;

/// The outer IPv4, UDP and VXLAN headers, and the inner Ethernet header.
pub(crate) const OVERHEAD: u32 = 50;

pub(super) fn mac(node: Ipv4Addr) -> [u8; 6] {
    let [a, b, c, d] = node.octets();
    [0x0a, b'b', a, b, c, d]
}

/// The host that carries the tunnel of a tenant's router.
pub(crate) struct Underlay {
    pub host: Namespace,
    pub tunnel_id: u32,
}

/// Replaces any link of that name. It is bound to no other link, so it outlives the uplink.
pub(super) async fn create(
    fabric: &Fabric,
    name: &str,
    mac: [u8; 6],
    mtu: u32,
) -> Result<(), Fault> {
    let ([_, _, node @ ..], links) = (mac, &fabric.links);
    let id = fabric.underlay.as_ref().map_or(ID, |underlay| underlay.tunnel_id);
    let add = async |links: &Links| {
        // With a checksum in the outer header, a receiver without tunnel offloads can still use GRO.
        let link = VxlanLink::new(name, id).port(PORT).local(node.into()).udp_csum(true);
        netlink::delete_link(links, name).await?;
        match links.add_link(link.learning(false).address(mac).mtu(mtu)).await {
            Err(error) if error.errno() == Some(libc::EOPNOTSUPP) => Err(missing(&error)),
            result => result.to(|| format!("create the tunnel {name}, with VXLAN id {id}")),
        }
    };
    match &fabric.underlay {
        None => add(links).await?,
        // Its socket stays in the namespace where it was made.
        Some(Underlay { host, .. }) => {
            let outer = netlink::links(host)?;
            netlink::delete_link(links, name).await?;
            add(&outer).await?;
            let moved = outer.set_link_netns_fd(name, &fabric.namespace).await;
            moved.to(|| format!("move the tunnel {name} to its router"))?;
        }
    }
    let index = netlink::link_index(links, name).await?;
    // This fails where there is no IPv6.
    let _ = links.set_addr_gen_mode_by_index(index, AddrGenMode::None).await;
    Ok(())
}

/// Matches the outer packets of the tunnels whose id begins with `id`, and no other's.
pub(crate) fn match_outer(rule: Rule, id: &[u8]) -> Rule {
    const ID_OFFSET: u32 = 12;
    let (register, base) = (Register::R0, PayloadBase::Transport);
    let len = u32::try_from(id.len()).expect("an id has three bytes");
    rule.match_udp_dport(PORT)
        .expr(Expr::Payload { dreg: register, base, offset: ID_OFFSET, len })
        .expr(Expr::Cmp { sreg: register, op: CmpOp::Eq, data: id.into() })
}

/// Asks for a link with an impossible MTU, which only a kernel that has VXLAN gets to object to.
pub(crate) async fn check_support(links: &Links, name: &str) -> Result<(), Fault> {
    match links.add_link(VxlanLink::new(name, ID).mtu(1)).await {
        Err(error) if error.errno() == Some(libc::EOPNOTSUPP) => Err(missing(&error)),
        _ => Ok(()),
    }
}

fn missing(error: &nlink::Error) -> Fault {
    Fault::new(Code::VxlanModuleMissing, "the kernel has no VXLAN").caused_by(error).fix(
        "install the kernel's extra modules and run `modprobe vxlan`, or use --routing direct if \
         all nodes share a link",
    )
}
