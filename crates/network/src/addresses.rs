//! Which addresses of a pod range are in use. No I/O: the node records each pod's address itself.

use std::collections::BTreeSet;
use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;

/// Hands out a range's addresses in a circle, so that a released one rests for as long as possible
/// while peers and connection tracking forget its last pod.
#[derive(Clone, Debug)]
pub struct Addresses {
    range: Ipv4Net,
    used: BTreeSet<Ipv4Addr>,
    /// The search for a free address starts after this one.
    latest: Ipv4Addr,
}

impl Addresses {
    pub fn new(range: Ipv4Net) -> Self {
        Self { range: range.trunc(), used: BTreeSet::new(), latest: gateway(range) }
    }

    pub fn range(&self) -> Ipv4Net {
        self.range
    }

    /// Marks the address of an adopted pod as used. An address from another range is ignored.
    pub fn reserve(&mut self, address: Ipv4Addr) {
        if is_for_pods(self.range, address) {
            self.used.insert(address);
            self.latest = self.latest.max(address);
        }
    }

    pub fn allocate(&mut self) -> Result<Ipv4Addr, Fault> {
        let latest = self.latest.to_bits();
        let ahead = (latest..self.range.broadcast().to_bits()).skip(1);
        let behind = self.range.network().to_bits()..=latest;
        let address = ahead
            .chain(behind)
            .map(Ipv4Addr::from_bits)
            .find(|&address| is_for_pods(self.range, address) && !self.used.contains(&address))
            .ok_or_else(|| self.full())?;
        self.used.insert(address);
        self.latest = address;
        Ok(address)
    }

    pub fn release(&mut self, address: Ipv4Addr) {
        self.used.remove(&address);
    }

    fn full(&self) -> Fault {
        Fault::new(Code::AddressRangeFull, "the node has no free pod address")
            .evidence(format!("all {} pod addresses of {} are in use", self.used.len(), self.range))
            .fix("delete pods from this node, or give it a larger pod range")
    }
}

/// The address `offset` places into `range`.
pub(crate) fn nth(range: Ipv4Net, offset: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(range.network().to_bits().saturating_add(offset))
}

/// The node's own address in the range. It is never handed out.
pub(crate) fn gateway(range: Ipv4Net) -> Ipv4Addr {
    nth(range, 1)
}

pub(crate) fn is_for_pods(range: Ipv4Net, address: Ipv4Addr) -> bool {
    gateway(range) < address && address < range.broadcast()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn addresses(range: &str) -> Addresses {
        Addresses::new(range.parse().unwrap())
    }

    /// The last byte of each address that is still free, in the order of allocation.
    fn drain(addresses: &mut Addresses) -> Vec<u8> {
        std::iter::from_fn(|| addresses.allocate().ok()).map(|free| free.octets()[3]).collect()
    }

    #[test]
    fn network_gateway_and_broadcast_are_never_handed_out() {
        let mut addresses = addresses("10.0.0.11/29");
        assert_eq!(gateway(addresses.range()), Ipv4Addr::new(10, 0, 0, 9));
        assert_eq!(drain(&mut addresses), [10, 11, 12, 13, 14]);
        let fault = addresses.allocate().unwrap_err();
        assert_eq!(fault.code, Code::AddressRangeFull);
        assert_eq!(fault.evidence, ["all 5 pod addresses of 10.0.0.8/29 are in use"]);
    }

    #[test]
    fn a_released_address_is_reused_last() {
        let mut addresses = addresses("10.0.0.0/29");
        let first = addresses.allocate().unwrap();
        addresses.release(first);
        assert_eq!(drain(&mut addresses), [3, 4, 5, 6, 2]);
    }

    #[test]
    fn allocation_resumes_after_the_adopted_pods() {
        let mut addresses = addresses("10.0.0.0/29");
        addresses.reserve(Ipv4Addr::new(10, 0, 0, 4));
        addresses.reserve(Ipv4Addr::new(10, 9, 9, 9));
        assert_eq!(drain(&mut addresses), [5, 6, 2, 3]);
    }

    #[test]
    fn a_range_without_room_is_full() {
        for range in ["10.0.0.0/31", "10.0.0.0/32", "255.255.255.255/32"] {
            assert!(addresses(range).allocate().is_err(), "{range}");
        }
    }
}
