//! What a user may ask of a cluster. Each value is parsed once, and an `Err` says how to write it.

mod port;
mod scope;
mod volume;

use std::str::FromStr;

use berth_manifest::{Label, Taint, did_you_mean, quoted};
use berth_network::{NetworkKind, Routing, overlap};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use crate::programs::CONTROL_PLANE;
use crate::ranges;
pub use port::{Port, Protocol};
pub use scope::Scoped;
pub use volume::Volume;

/// The hosts that the cluster's bridge has addresses for.
pub const MOST_NODES: u8 = 253;

/// Each server but the first takes one of those addresses, from the top down.
pub fn most_nodes(servers: u8) -> u8 {
    MOST_NODES + 1 - servers
}

#[derive(Debug)]
pub struct Settings {
    /// One for each node.
    pub nodes: Vec<NodeSettings>,
    /// How many copies of the control plane there are.
    pub servers: u8,
    /// What a node that is added later starts from.
    pub later_nodes: NodeSettings,
    pub ports: Vec<Port>,
    pub network: NetworkSettings,
    pub routing: Routing,
    pub no_ingress: bool,
    /// Chosen, if `None`.
    pub pod_range: Option<Ipv4Net>,
    pub service_range: Option<Ipv4Net>,
    pub arguments: Vec<Argument>,
}

impl Settings {
    /// Finds the values that are each right, and wrong together.
    pub fn check(&self) -> Result<(), String> {
        let most = most_nodes(self.servers);
        if self.nodes.len() > most.into() {
            return Err(format!(
                "with {} servers, a cluster has at most {most} nodes",
                self.servers
            ));
        }
        let Some(pods) = self.pod_range else { return Ok(()) };
        if let Some(services) = self.service_range.filter(|&services| overlap(pods, services)) {
            return Err(format!("the pod range {pods} overlaps the service range {services}"));
        }
        ranges::check_room(pods, self.nodes.len())
    }
}

/// Which parts of the network are left to other programs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NetworkSettings {
    pub kind: NetworkKind,
    pub no_services: bool,
    pub no_dns: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeSettings {
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub volumes: Vec<Volume>,
}

impl NodeSettings {
    /// Adds `other`, which wins where both speak of the same label, taint or path.
    #[must_use]
    pub fn with(mut self, other: Self) -> Self {
        fn add<T>(old: &mut Vec<T>, new: Vec<T>, same: fn(&T, &T) -> bool) {
            for item in new {
                old.retain(|earlier| !same(earlier, &item));
                old.push(item);
            }
        }
        add(&mut self.labels, other.labels, |a, b| a.key == b.key);
        add(&mut self.taints, other.taints, |a, b| (&a.key, &a.effect) == (&b.key, &b.effect));
        add(&mut self.volumes, other.volumes, |a, b| a.node == b.node);
        self
    }
}

/// `PROGRAM:--FLAG=VALUE`: one more argument for a program of the control plane.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Argument {
    pub program: String,
    pub flag: String,
}

impl Argument {
    /// The flags among `all` that are for `program`.
    pub(crate) fn of<'a>(all: &'a [Self], program: &'a str) -> impl Iterator<Item = &'a String> {
        all.iter().filter(move |each| each.program == program).map(|each| &each.flag)
    }

    pub fn new(program: &str, flag: &str) -> Result<Self, String> {
        if !CONTROL_PLANE.contains(&program) {
            let in_full = format!("kube-{program}");
            let known = CONTROL_PLANE.contains(&in_full.as_str());
            return Err(match known {
                true => format!("write {} in full: {in_full}", quoted(program)),
                false => none_of(program, &CONTROL_PLANE),
            });
        }
        let name = flag.split('=').next().unwrap_or_default();
        if !name.starts_with('-') || name.contains(char::is_whitespace) {
            return Err(format!("write {} as --FLAG=VALUE", quoted(flag)));
        }
        Ok(Self { program: program.into(), flag: flag.into() })
    }
}

impl FromStr for Argument {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (program, flag) = (text.split_once(':'))
            .ok_or("write PROGRAM:--FLAG=VALUE, such as kube-apiserver:--v=2")?;
        Self::new(program, flag)
    }
}

fn none_of(text: &str, known: &[&str]) -> String {
    let hint = did_you_mean(text, known.iter().copied());
    format!("{} is none of {}{hint}", quoted(text), known.join(", "))
}
