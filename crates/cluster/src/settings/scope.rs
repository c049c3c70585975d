//! A setting that may be for some nodes only.

use std::str::FromStr;

use berth_manifest::quoted;

/// `VALUE[@node-0,node-2]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scoped<T> {
    pub value: T,
    /// The nodes' numbers. Every node, if there are none.
    pub nodes: Vec<u8>,
}

impl<T> Scoped<T> {
    /// `None` stands for a node that does not exist yet.
    pub fn covers(&self, node: Option<u8>) -> bool {
        self.nodes.is_empty() || node.is_some_and(|node| self.nodes.contains(&node))
    }
}

impl<T: FromStr<Err = String>> FromStr for Scoped<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // An `@` that a slash follows is part of a path.
        let Some((value, nodes)) = text.rsplit_once('@').filter(|(_, rest)| !rest.contains('/'))
        else {
            return Ok(Self { value: text.parse()?, nodes: Vec::new() });
        };
        let number = |node: &str| {
            (node.strip_prefix("node-").unwrap_or(node).parse())
                .map_err(|_| format!("{} is not a node: write @node-0,node-1", quoted(node)))
        };
        let nodes = nodes.split(',').map(number).collect::<Result<_, _>>()?;
        Ok(Self { value: value.parse()?, nodes })
    }
}
