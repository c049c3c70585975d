//! A port of the host that leads to the nodes.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::str::FromStr;

use berth_manifest::quoted;
use serde::{Deserialize, Serialize};

/// `[ADDRESS:]HOST:NODE[/udp]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Port {
    pub host: SocketAddr,
    pub node: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Port {
    /// Whether the kernel would let only one of the two listen.
    pub(crate) fn competes_with(&self, other: &Self) -> bool {
        let addresses = [self.host.ip(), other.host.ip()];
        (self.protocol, self.host.port()) == (other.protocol, other.host.port())
            && (addresses[0] == addresses[1] || addresses.iter().any(IpAddr::is_unspecified))
    }
}

impl FromStr for Port {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = match protocol.to_ascii_lowercase().as_str() {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            _ => return Err(super::none_of(protocol, &["tcp", "udp"])),
        };
        let (host, node) = (ports.rsplit_once(':'))
            .ok_or("write a port as [ADDRESS:]HOST:NODE[/udp], such as 8080:80")?;
        let (address, host) = host.rsplit_once(':').unwrap_or(("localhost", host));
        let address = match address {
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            _ => (address.trim_matches(['[', ']']).parse())
                .map_err(|_| format!("{} is not an IP address", quoted(address)))?,
        };
        Ok(Self { host: SocketAddr::new(address, number(host)?), node: number(node)?, protocol })
    }
}

fn number(text: &str) -> Result<u16, String> {
    let number = text.parse().ok().filter(|&number| number != 0);
    number.ok_or_else(|| format!("{} is not a port from 1 to 65535", quoted(text)))
}

/// The host's end.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.host, if self.protocol == Protocol::Udp { "/udp" } else { "" })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_on_the_loopback_unless_it_says_otherwise() {
        for (text, expected) in [
            ("8080:80", "127.0.0.1:8080 to 80"),
            ("0.0.0.0:53:30053/UDP", "0.0.0.0:53/udp to 30053"),
            ("[::1]:8443:443/tcp", "[::1]:8443 to 443"),
            ("80", "write a port as [ADDRESS:]HOST:NODE[/udp], such as 8080:80"),
            ("0:80", r#""0" is not a port from 1 to 65535"#),
            ("80:65536", r#""65536" is not a port from 1 to 65535"#),
            ("eth0:80:80", r#""eth0" is not an IP address"#),
            ("80:80/upd", r#""upd" is none of tcp, udp; did you mean "udp"?"#),
        ] {
            let read = text.parse().map(|port: Port| format!("{port} to {}", port.node));
            assert_eq!(read.unwrap_or_else(|reason| reason), expected);
        }
    }

    #[test]
    fn ports_compete_for_an_address_and_a_protocol() {
        let compete =
            |a: &str, b: &str| a.parse::<Port>().unwrap().competes_with(&b.parse().unwrap());
        assert!(compete("80:1", "80:2") && compete("0.0.0.0:80:1", "80:1"));
        assert!(!compete("80:1", "80:1/udp") && !compete("127.0.0.2:80:1", "80:1"));
    }
}
