//! Names of clusters and of their nodes.

use std::fmt;
use std::str::FromStr;

/// Leaves room in a hostname's 63 characters for a node's suffix.
const LONGEST: usize = 48;

/// A cluster's name: safe as a folder's name and as the start of a hostname.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterName(String);

impl ClusterName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of this cluster's node number `index`.
    pub(crate) fn node(&self, index: u8) -> String {
        format!("{self}-{}", short_node_name(index))
    }
}

pub(crate) fn short_node_name(index: u8) -> String {
    format!("node-{index}")
}

impl FromStr for ClusterName {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let allowed = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
        let valid = (1..=LONGEST).contains(&name.len())
            && name.bytes().all(allowed)
            && name.trim_matches('-') == name;
        if valid {
            return Ok(Self(name.into()));
        }
        Err(format!(
            "{name:?} cannot name a cluster: use up to {LONGEST} lowercase letters, digits and \
             inner hyphens"
        ))
    }
}

impl fmt::Display for ClusterName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_short_dns_label() {
        for name in ["dev", "1", "ci-42", &"a".repeat(LONGEST)] {
            let node = name.parse::<ClusterName>().unwrap().node(u8::MAX);
            assert!(node.starts_with(name) && node.len() <= 63);
        }
        for name in
            ["", "Dev", "-a", "a-", "a.b", "..", "a/b", "a b", "é", &"a".repeat(LONGEST + 1)]
        {
            assert!(name.parse::<ClusterName>().is_err(), "{name:?}");
        }
    }
}
