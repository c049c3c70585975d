//! A DHCP server for one guest, with one lease that never ends, so that it outlives the server.

use std::io;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;
use tokio::net::UdpSocket;

const CLIENT_PORT: u16 = 68;

/// The fixed part of a message, and where in it the fields are (RFC 2131).
const FIXED: usize = 236;
const CLIENT_ADDRESS: usize = 12;
const YOUR_ADDRESS: usize = 16;
const HARDWARE_ADDRESS: usize = 28;
const COOKIE: [u8; 4] = [99, 130, 83, 99];

/// Every client takes a packet of 576 bytes, of which these are the IP and UDP headers.
const HEADERS: usize = 28;
const ALWAYS_TAKEN: u16 = 576;
const SHORTEST: usize = 300;

const DISCOVER: u8 = 1;
const OFFER: u8 = 2;
const REQUEST: u8 = 3;
const ACK: u8 = 5;
const NAK: u8 = 6;

/// The options' codes.
mod option {
    pub const PAD: u8 = 0;
    pub const MASK: u8 = 1;
    pub const ROUTER: u8 = 3;
    pub const NAME_SERVERS: u8 = 6;
    pub const HOSTNAME: u8 = 12;
    pub const DOMAIN: u8 = 15;
    pub const MTU: u8 = 26;
    pub const REQUESTED_ADDRESS: u8 = 50;
    pub const LEASE_TIME: u8 = 51;
    pub const KIND: u8 = 53;
    pub const SERVER: u8 = 54;
    pub const LARGEST_MESSAGE: u8 = 57;
    pub const SEARCH: u8 = 119;
    pub const ROUTES: u8 = 121;
    pub const END: u8 = 255;
}

/// What the guest is told.
#[derive(Clone, Debug)]
pub struct Lease {
    pub server: Ipv4Addr,
    pub mac: [u8; 6],
    pub address: Ipv4Net,
    /// Each destination, and its gateway unless it is on the link.
    pub routes: Vec<(Ipv4Net, Option<Ipv4Addr>)>,
    pub mtu: u32,
    pub hostname: String,
    pub name_servers: Vec<Ipv4Addr>,
    pub search: Vec<String>,
}

impl Lease {
    /// Answers on `socket` until it fails. Answers are broadcast, since the guest is alone there.
    pub async fn serve(&self, socket: std::net::UdpSocket) -> io::Result<std::convert::Infallible> {
        let (socket, mut request) = (UdpSocket::from_std(socket)?, vec![0; 1500]);
        loop {
            let length = socket.recv(&mut request).await?;
            if let Some(answer) = self.answer(&request[..length]) {
                // The client asks again.
                _ = socket.send_to(&answer, (Ipv4Addr::BROADCAST, CLIENT_PORT)).await;
            }
        }
    }

    /// `None` for what is malformed, is another client's, or needs no answer.
    pub fn answer(&self, request: &[u8]) -> Option<Vec<u8>> {
        let (fixed, options) = request.split_at_checked(FIXED)?;
        let options = options.strip_prefix(&COOKIE)?;
        if fixed[..3] != [1, 1, 6] || fixed[HARDWARE_ADDRESS..][..6] != self.mac {
            return None;
        }
        let own = self.address.addr().octets();
        let wanted = find(options, option::REQUESTED_ADDRESS);
        let kind = match find(options, option::KIND)? {
            [DISCOVER] => OFFER,
            [REQUEST] if wanted.unwrap_or(&fixed[CLIENT_ADDRESS..][..4]) == own => ACK,
            // A persistent root remembers the lease of an earlier pod.
            [REQUEST] => NAK,
            _ => return None,
        };

        let mut answer = vec![0; FIXED];
        answer[..3].copy_from_slice(&[2, 1, 6]);
        for echoed in [4..8, 10..12, HARDWARE_ADDRESS..HARDWARE_ADDRESS + 16] {
            answer[echoed.clone()].copy_from_slice(&fixed[echoed]);
        }
        answer.extend(COOKIE);
        put(&mut answer, option::KIND, &[kind]);
        put(&mut answer, option::SERVER, &self.server.octets());
        if kind != NAK {
            answer[YOUR_ADDRESS..][..4].copy_from_slice(&own);
            let largest = find(options, option::LARGEST_MESSAGE).and_then(|it| it.try_into().ok());
            let largest = largest.map_or(0, u16::from_be_bytes).clamp(ALWAYS_TAKEN, 1280);
            self.describe(&mut answer, usize::from(largest) - HEADERS);
        }
        answer.push(option::END);
        answer.resize(answer.len().max(SHORTEST), option::PAD);
        Some(answer)
    }

    fn describe(&self, answer: &mut Vec<u8>, largest: usize) {
        let (subnet, routes) = self.routing();
        let default = routes.iter().find(|(to, _)| to.prefix_len() == 0);
        put(answer, option::LEASE_TIME, &u32::MAX.to_be_bytes());
        put(answer, option::MASK, &subnet.netmask().octets());
        put(answer, option::ROUTER, &octets(default.and_then(|(_, via)| *via)));
        put(answer, option::ROUTES, &Vec::from_iter(routes.iter().flat_map(route)));
        put(answer, option::MTU, &u16::try_from(self.mtu).unwrap_or(u16::MAX).to_be_bytes());
        put(answer, option::NAME_SERVERS, &octets(self.name_servers.iter().copied()));
        put(answer, option::HOSTNAME, self.hostname.as_bytes());
        put(answer, option::DOMAIN, self.search.first().map_or(&[], |first| first.as_bytes()));

        // The last domains are left out of an answer that would be too long to be read at all.
        let room = largest.saturating_sub(answer.len() + 12);
        let mut search = Vec::new();
        for domain in self.search.iter().filter_map(|domain| labels(domain)) {
            if search.len() + domain.len() > room {
                break;
            }
            search.extend(domain);
        }
        put(answer, option::SEARCH, &search);
    }

    /// The subnet to announce, and the routes that it does not imply, in an order that works.
    fn routing(&self) -> (Ipv4Net, Vec<(Ipv4Net, Option<Ipv4Addr>)>) {
        // A point-to-point plugin gives the address a subnet, and then takes its route away.
        let subnet = match self.routes.contains(&(self.address.trunc(), None)) {
            true => self.address.trunc(),
            false => self.address.addr().into(),
        };
        let (mut direct, indirect): (Vec<_>, Vec<_>) =
            self.routes.iter().copied().partition(|(_, via)| via.is_none());
        // DHCP has no word for `onlink`.
        for gateway in indirect.iter().filter_map(|(_, via)| *via) {
            if !direct.iter().any(|(to, _)| to.contains(&gateway)) {
                direct.push((gateway.into(), None));
            }
        }
        direct.retain(|(to, _)| *to != subnet);
        (subnet, [direct, indirect].concat())
    }
}

fn find(mut options: &[u8], wanted: u8) -> Option<&[u8]> {
    loop {
        options = match *options {
            [option::PAD, ref rest @ ..] => rest,
            [code, length, ref rest @ ..] if code != option::END => {
                let (value, rest) = rest.split_at_checked(length.into())?;
                if code == wanted {
                    return Some(value);
                }
                rest
            }
            _ => return None,
        };
    }
}

/// A long value goes in several parts (RFC 3396), and an empty one in none.
fn put(answer: &mut Vec<u8>, code: u8, value: &[u8]) {
    for part in value.chunks(u8::MAX.into()) {
        answer.extend([code, part.len().try_into().unwrap_or(u8::MAX)]);
        answer.extend(part);
    }
}

fn octets(addresses: impl IntoIterator<Item = Ipv4Addr>) -> Vec<u8> {
    addresses.into_iter().flat_map(|address| address.octets()).collect()
}

/// As RFC 3442 writes one.
fn route(&(to, via): &(Ipv4Net, Option<Ipv4Addr>)) -> Vec<u8> {
    let significant = &to.network().octets()[..to.prefix_len().div_ceil(8).into()];
    [&[to.prefix_len()], significant, &via.unwrap_or(Ipv4Addr::UNSPECIFIED).octets()].concat()
}

/// As DNS writes a name.
fn labels(domain: &str) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    for label in domain.split('.') {
        bytes.push(label.len().try_into().ok().filter(|length| (1..64).contains(length))?);
        bytes.extend(label.bytes());
    }
    bytes.push(0);
    Some(bytes)
}

#[cfg(test)]
mod tests;
