//! Which of the host's own processes listens on a port.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use berth_network::services::{Frontend, Protocol};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketFlags, SocketType};

/// The states of a TCP socket that listens and of a UDP socket that has no peer, in `/proc/net`.
const LISTENING: &str = "0A";
const UNCONNECTED: &str = "07";

/// Describes the process whose clients would be lost if `wanted` led to a pod. Blocks.
pub fn holder(wanted: Frontend) -> Option<String> {
    let (table, state) = match wanted.protocol {
        // The tables are slow to read, so the kernel is first asked whether there is anything to find.
        _ if !is_bound(wanted) => return None,
        Protocol::Tcp => ("tcp", LISTENING),
        _ => ("udp", UNCONNECTED),
    };
    let read = |version| fs::read_to_string(format!("/proc/thread-self/net/{table}{version}"));
    let text = ["", "6"].map(|version| read(version).unwrap_or_default()).concat();
    let sockets = text.lines().filter_map(|line| parse(line, state));
    sockets.filter(|&(bound, _)| is_shadowed(bound, wanted)).find_map(|(bound, inode)| {
        match owner(inode) {
            // The node's name server, at an address that only pods use.
            Some(pid) if pid == std::process::id() && !bound.ip().is_unspecified() => None,
            Some(pid) => {
                let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
                Some(format!("the process {} (pid {pid}) listens on {bound}", name.trim()))
            }
            None => {
                Some(format!("the kernel, or a process hidden from the node, listens on {bound}"))
            }
        }
    })
}

/// Whether any socket of the host's has the port, if only as one end of a connection.
pub fn is_bound(wanted: Frontend) -> bool {
    let kind = match wanted.protocol {
        Protocol::Tcp => SocketType::STREAM,
        Protocol::Udp => SocketType::DGRAM,
        Protocol::Sctp => return false,
    };
    let socket = rustix::net::socket_with(AddressFamily::INET, kind, SocketFlags::CLOEXEC, None);
    let address =
        SocketAddr::new(wanted.address.unwrap_or(Ipv4Addr::UNSPECIFIED.into()), wanted.port);
    socket.is_ok_and(|socket| rustix::net::bind(socket, &address) == Err(Errno::ADDRINUSE))
}

/// A port on every address leaves out the loopback ones but 127.0.0.1, such as systemd-resolved's.
fn is_shadowed(bound: SocketAddr, wanted: Frontend) -> bool {
    let at = bound.ip();
    let is_covered = match wanted.address {
        Some(address) => at == address,
        None => at.is_ipv4() && (at == Ipv4Addr::LOCALHOST || !at.is_loopback()),
    };
    bound.port() == wanted.port && (at.is_unspecified() || is_covered)
}

/// The local address and inode of a socket, if it is in `state`.
fn parse<'a>(line: &'a str, state: &str) -> Option<(SocketAddr, &'a str)> {
    let columns: Vec<&str> = line.split_whitespace().collect();
    let (address, port) =
        columns.get(1).filter(|_| columns.get(3) == Some(&state))?.split_once(':')?;
    // Each 32 bits of the address are printed as a number in the CPU's own order.
    let words = hex::decode(address).ok()?;
    let words = words.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word).to_ne_bytes());
    let bytes: Vec<u8> = words.flatten().collect();
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(bytes) => IpAddr::from(bytes),
        Err(_) => Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical(),
    };
    Some((SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?), columns.get(9)?))
}

/// The first process that has the socket open.
fn owner(inode: &str) -> Option<u32> {
    let socket = format!("socket:[{inode}]");
    let has_it = |pid: &u32| {
        let mut files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        files.any(|file| fs::read_link(file.path()).is_ok_and(|it| it.as_os_str() == &*socket))
    };
    let entries = fs::read_dir("/proc").ok()?.flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).find(has_it)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_listener_that_would_lose_its_clients_counts() {
        let check = |bound: &str, address: Option<&str>| {
            let address = address.map(|address| address.parse().unwrap());
            is_shadowed(
                bound.parse().unwrap(),
                Frontend { address, protocol: Protocol::Udp, port: 53 },
            )
        };
        for bound in ["0.0.0.0:53", "[::]:53", "127.0.0.1:53", "192.0.2.1:53"] {
            assert!(check(bound, None), "{bound}");
        }
        for bound in ["127.0.0.53:53", "[::1]:53", "0.0.0.0:54"] {
            assert!(!check(bound, None), "{bound}");
        }
        assert!(check("0.0.0.0:53", Some("192.0.2.1")) && check("192.0.2.1:53", Some("192.0.2.1")));
        assert!(!check("192.0.2.2:53", Some("192.0.2.1")));
    }
}
