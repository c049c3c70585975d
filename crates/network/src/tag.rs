//! The names by which one owner's links, routes and table are told from everything else on a host.

use std::net::Ipv4Addr;

use berth_fault::{Code, Fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Tag(u32);

impl Tag {
    pub fn parse(text: &str) -> Result<Self, Fault> {
        match u32::from_str_radix(text, 16) {
            Ok(bits) if format!("{bits:08x}") == text => Ok(Self(bits)),
            _ => Err(Fault::new(Code::NetworkSetupFailed, "a network's tag is malformed")
                .evidence(format!("{text:?} is not 8 lower-case hex digits"))),
        }
    }

    /// A route has no name, so the tag goes into its metric.
    pub fn metric(self) -> u32 {
        self.0
    }

    pub fn table(self) -> String {
        format!("berth-{:08x}", self.0)
    }

    /// How every link's name starts. It leaves 6 of the kernel's 15 bytes.
    pub fn link_prefix(self) -> String {
        format!("b{:08x}", self.0)
    }

    /// The host's end of a pod's veth: unique in any range up to a /8.
    pub fn pod_link(self, address: Ipv4Addr) -> String {
        format!("{}{:06x}", self.link_prefix(), address.to_bits() & 0xff_ffff)
    }

    /// It does not start with the prefix, so that rules can tell pods' links from it.
    pub fn tunnel(self) -> String {
        format!("vx{:08x}", self.0)
    }

    pub fn owns_link(self, name: &str) -> bool {
        name.starts_with(&self.link_prefix()) || name == self.tunnel()
    }

    pub fn owns_table(self, name: &str) -> bool {
        name.starts_with(&self.table())
    }

    /// Marks the gateway's address on the loopback link.
    pub fn address_label(self) -> String {
        format!("lo:{}", self.link_prefix())
    }

    pub fn uplink(self) -> String {
        format!("{}uplink", self.link_prefix())
    }

    /// How the host's end of every tenant's uplink starts.
    pub fn router_prefix(self) -> String {
        format!("t{:08x}", self.0)
    }

    pub fn router_link(self, id: u16) -> String {
        format!("{}{id:04}", self.router_prefix())
    }

    /// As `pod_link`, for an address of any range. Its capital letter keeps the two apart.
    pub fn subnet_link(self, address: Ipv4Addr) -> String {
        const DIGITS: &[u8; 64] =
            b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789-_";
        let digit =
            |place: u32| char::from(DIGITS[(address.to_bits() >> (6 * place)) as usize % 64]);
        self.link_prefix().chars().chain((0..6).rev().map(digit)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_hold_the_whole_tag() {
        let tag = Tag::parse("00c0ffee").unwrap();
        assert_eq!(tag.table(), "berth-00c0ffee");
        assert_eq!(tag.pod_link(Ipv4Addr::new(10, 244, 0, 7)), "b00c0ffeef40007");
        assert_eq!(tag.uplink(), "b00c0ffeeuplink");
    }

    #[test]
    fn a_tag_is_eight_hex_digits() {
        for text in ["", "c0ffee", "+0c0ffee", "00C0FFEE", "000c0ffee", "berth-00"] {
            assert!(Tag::parse(text).is_err(), "{text}");
        }
    }
}
