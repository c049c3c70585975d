//! An address that moves between the hosts of one link.

use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::Ipv4Address;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

use crate::Namespace;
use crate::netlink::{self, Attempt, Links};
use crate::worker::Worker;

/// The kernel drops the address this long after its last renewal, so a holder that dies lets go.
const LIFETIME_SECONDS: u32 = 4;

#[derive(Debug)]
pub struct FloatingAddress {
    namespace: Namespace,
    address: Ipv4Addr,
    /// The host's own address on the link.
    beside: Ipv4Addr,
    worker: Worker,
}

impl FloatingAddress {
    pub fn new(namespace: Namespace, address: Ipv4Addr, beside: Ipv4Addr) -> Result<Self, Fault> {
        Ok(Self { namespace, address, beside, worker: Worker::start()? })
    }

    /// Takes the address for a few seconds more. With `announce`, also tells the link's other hosts.
    pub async fn renew(&self, announce: bool) -> Result<(), Fault> {
        let (namespace, address, beside) = (self.namespace.clone(), self.address, self.beside);
        let job = async move {
            let links = netlink::links(&namespace)?;
            let (index, _) = link_of(&links, beside).await?.ok_or_else(|| {
                Fault::new(Code::NetworkSetupFailed, format!("no link has the address {beside}"))
            })?;
            // As a /32 it is never chosen as the source of the host's own packets.
            let held = Ipv4Address::with_index(index, address, 32)
                .valid_lifetime(LIFETIME_SECONDS)
                .preferred_lifetime(LIFETIME_SECONDS);
            links.replace_address(held).await.to(|| format!("take the address {address}"))?;
            let link = links.get_link_by_index(index).await.to(|| "read a link")?;
            let mac = link.and_then(|link| link.address()?.try_into().ok());
            match mac.filter(|_| announce) {
                Some(mac) => {
                    namespace.run(|| broadcast(index, &announcement(mac, address))).flatten()
                }
                None => Ok(()),
            }
            .to(|| format!("announce the address {address}"))
        };
        self.worker.run(job).await
    }

    /// Can be repeated.
    pub async fn release(&self) -> Result<(), Fault> {
        let (namespace, address) = (self.namespace.clone(), self.address);
        let job = async move {
            let links = netlink::links(&namespace)?;
            let Some((index, own)) = link_of(&links, address).await? else { return Ok(()) };
            let removed = links.del_address_by_index(index, address.into(), own.prefix_len()).await;
            netlink::unless_gone(removed).to(|| format!("give up the address {address}"))
        };
        self.worker.run(job).await
    }
}

/// The subnet in which the host has `address`, if it has it.
pub async fn subnet_of(namespace: &Namespace, address: Ipv4Addr) -> Result<Option<Ipv4Net>, Fault> {
    let namespace = namespace.clone();
    let job = async move { link_of(&netlink::links(&namespace)?, address).await };
    Ok(Worker::start()?.run(job).await?.map(|(_, own)| own.trunc()))
}

async fn link_of(links: &Links, address: Ipv4Addr) -> Result<Option<(u32, Ipv4Net)>, Fault> {
    let all = netlink::host_addresses(links).await?;
    let found = all.into_iter().find(|found| netlink::ipv4(found.local()) == Some(address));
    Ok(found.map(|found| (found.ifindex(), Ipv4Net::new_assert(address, found.prefix_len()))))
}

/// A gratuitous ARP request (RFC 5227), which corrects every cache that has `address`.
fn announcement(mac: [u8; 6], address: Ipv4Addr) -> Vec<u8> {
    const ETHERNET_IPV4_REQUEST: [u8; 8] = [0, 1, 8, 0, 6, 4, 0, 1];
    [&ETHERNET_IPV4_REQUEST[..], &mac, &address.octets(), &[0; 6], &address.octets()].concat()
}

#[allow(unsafe_code)]
fn broadcast(link: u32, packet: &[u8]) -> std::io::Result<()> {
    const ARP: u16 = 0x0806;
    let socket = rustix::net::socket_with(
        AddressFamily::PACKET,
        SocketType::DGRAM,
        SocketFlags::CLOEXEC,
        None,
    )?;
    let to = libc::sockaddr_ll {
        sll_family: AddressFamily::PACKET.as_raw(),
        sll_protocol: ARP.to_be(),
        sll_ifindex: link.cast_signed(),
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 6,
        sll_addr: [0xff; 8],
    };
    let size = size_of_val(&to).try_into().expect("an address is short");
    // SAFETY: both pointers lead to live values of the lengths given, which the kernel only reads.
    let sent = unsafe {
        libc::sendto(
            socket.as_raw_fd(),
            packet.as_ptr().cast(),
            packet.len(),
            0,
            (&raw const to).cast(),
            size,
        )
    };
    if sent < 0 { Err(std::io::Error::last_os_error()) } else { Ok(()) }
}
