//! The flags of `berth cluster create`, and the settings that they come to.

use std::path::Path;
use std::time::Duration;

use berth_cluster::{
    Argument, MOST_NODES, NetworkSettings, NodeSettings, Port, RangeKind, Scoped, Settings, Volume,
};
use berth_manifest::{Label, Taint, quoted};
use berth_network::{Ipv4Net, NetworkKind, Routing};

use crate::Usage;
use crate::config_file::either;
use crate::programs::ProgramFlags;

/// What the command line says, or a config file.
#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// How many nodes [default: 1, or one for each pool]
    #[arg(long, value_name = "N", value_parser = node_count)]
    pub nodes: Option<u8>,
    /// How many copies of the control plane: 1, or 3 or 5 to survive the loss of some [default: 1]
    #[arg(long, value_name = "N", value_parser = server_count)]
    pub servers: Option<u8>,
    /// Divide the nodes evenly into this many pools: pool-0, pool-1, ...
    #[arg(long, value_name = "N", value_parser = pool_count)]
    pub pools: Option<u8>,
    /// Tenants to create, each with a control plane, a VPC and all the pools
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = crate::tenants::name)]
    pub tenants: Vec<String>,
    /// Forward a port of the host to a NodePort, LoadBalancer or host port [address: 127.0.0.1]
    #[arg(long = "port", short, value_name = "[ADDRESS:]HOST:NODE[/udp]")]
    pub ports: Vec<Port>,
    #[command(flatten)]
    pub node: NodeFlags,
    /// A config file's nodes, by number.
    #[arg(skip)]
    pub each_node: Vec<NodeSettings>,
    /// What the config file gives every node, where no flag replaces it.
    #[arg(skip)]
    pub inherited: NodeFlags,
    /// What connects the pods: builtin, or cni for plugins that you then install [default: builtin]
    #[arg(long, value_name = "KIND")]
    pub network: Option<NetworkKind>,
    /// Leave Services to kube-proxy, or to a network that replaces it
    #[arg(long)]
    pub no_services: bool,
    /// Leave the cluster's names to a DNS server that you install
    #[arg(long)]
    pub no_dns: bool,
    /// How pods reach other nodes: direct, vxlan or auto [default: direct]
    #[arg(long, value_name = "MODE")]
    pub routing: Option<Routing>,
    /// Leave out the default IngressClass
    #[arg(long)]
    pub no_ingress: bool,
    /// The pods' addresses, a /24 for each node [default: 10.244.0.0/16, if it is free]
    #[arg(long, value_name = "RANGE", value_parser = |text: &str| RangeKind::PODS.parse(text))]
    pub pod_range: Option<Ipv4Net>,
    /// The Services' addresses [default: 10.96.0.0/16, if it is free]
    #[arg(long, value_name = "RANGE", value_parser = |text: &str| RangeKind::SERVICES.parse(text))]
    pub service_range: Option<Ipv4Net>,
    /// An argument for etcd, kube-apiserver, kube-controller-manager or kube-scheduler
    #[arg(long = "control-plane-arg", value_name = "PROGRAM:--FLAG=VALUE")]
    pub arguments: Vec<Argument>,
    /// Add the cluster to ~/.kube/config and switch to it, until it is deleted
    #[arg(long)]
    pub merge_kubeconfig: bool,
    /// Give up after this long, such as 90s or 5m
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    pub programs: ProgramFlags,
}

#[derive(Debug, Default, clap::Args)]
pub struct NodeFlags {
    /// Share a file or folder of the host with the nodes, or with those after an @, as in @node-0
    #[arg(long = "volume", short, value_name = "HOST:NODE[:ro][@NODES]")]
    #[arg(value_parser = |text: &str| volume(text, Path::new("")))]
    pub volumes: Vec<Scoped<Volume>>,
    /// Label the nodes
    #[arg(long = "node-label", value_name = "KEY=VALUE[@NODES]")]
    pub labels: Vec<Scoped<Label>>,
    /// Taint the nodes
    #[arg(long = "node-taint", value_name = "KEY[=VALUE]:EFFECT[@NODES]")]
    pub taints: Vec<Scoped<Taint>>,
}

impl Options {
    /// These flags, and from `file` whatever they leave unsaid. A list is replaced whole.
    pub fn or(self, file: Self) -> Self {
        fn unless<T>(flags: &[T], file: Vec<T>) -> Vec<T> {
            if flags.is_empty() { file } else { Vec::new() }
        }
        Self {
            nodes: self.nodes.or(file.nodes),
            servers: self.servers.or(file.servers),
            pools: self.pools.or(file.pools),
            tenants: either(self.tenants, file.tenants),
            ports: either(self.ports, file.ports),
            inherited: NodeFlags {
                volumes: unless(&self.node.volumes, file.node.volumes),
                labels: unless(&self.node.labels, file.node.labels),
                taints: unless(&self.node.taints, file.node.taints),
            },
            node: self.node,
            each_node: file.each_node,
            network: self.network.or(file.network),
            no_services: self.no_services || file.no_services,
            no_dns: self.no_dns || file.no_dns,
            routing: self.routing.or(file.routing),
            no_ingress: self.no_ingress || file.no_ingress,
            pod_range: self.pod_range.or(file.pod_range),
            service_range: self.service_range.or(file.service_range),
            arguments: either(self.arguments, file.arguments),
            merge_kubeconfig: self.merge_kubeconfig || file.merge_kubeconfig,
            timeout: self.timeout.or(file.timeout),
            programs: self.programs.or(file.programs),
        }
    }

    pub fn settings(&self) -> Result<Settings, Usage> {
        let count = self.nodes.or(self.pools).unwrap_or(1);
        if let Some(pools) = self.pools.filter(|&pools| pools > count) {
            return Err(Usage(format!("{pools} pools need {pools} nodes or more, not {count}")));
        }
        if let Some(absent) = self.node.named_nodes().find(|&node| node >= count) {
            return Err(Usage(no_such_node(absent, count)));
        }
        let kind = self.network.unwrap_or_default();
        if kind == NetworkKind::Cni && self.routing.is_some() {
            return Err(Usage(
                "routing is for the builtin network: with cni, the plugins route".into(),
            ));
        }
        let node = |index: Option<u8>| {
            let own = index.and_then(|index| self.each_node.get(usize::from(index)));
            let place = |pools| u16::from(index.unwrap_or(0)) * u16::from(pools) / u16::from(count);
            let labels =
                self.pools.iter().flat_map(|&pools| pool(&format!("pool-{}", place(pools))));
            (NodeSettings { labels: labels.collect(), ..NodeSettings::default() })
                .with(self.inherited.of(index))
                .with(own.cloned().unwrap_or_default())
                .with(self.node.of(index))
        };
        let settings = Settings {
            nodes: (0..count).map(Some).map(node).collect(),
            later_nodes: node(None),
            servers: self.servers.unwrap_or(1),
            ports: self.ports.clone(),
            network: NetworkSettings { kind, no_services: self.no_services, no_dns: self.no_dns },
            routing: self.routing.unwrap_or(Routing::Direct),
            no_ingress: self.no_ingress,
            pod_range: self.pod_range,
            service_range: self.service_range,
            arguments: self.arguments.clone(),
        };
        settings.check().map(|()| settings).map_err(Usage)
    }
}

impl NodeFlags {
    pub fn for_new_node(&self) -> Result<NodeSettings, Usage> {
        match self.named_nodes().next() {
            Some(_) => Err(Usage("these flags are for the new node alone: remove the @".into())),
            None => Ok(self.of(None)),
        }
    }

    /// What they give the node `index`, or a node that is added later.
    pub fn of(&self, index: Option<u8>) -> NodeSettings {
        fn pick<T: Clone>(all: &[Scoped<T>], index: Option<u8>) -> Vec<T> {
            all.iter().filter(|each| each.covers(index)).map(|each| each.value.clone()).collect()
        }
        NodeSettings {
            labels: pick(&self.labels, index),
            taints: pick(&self.taints, index),
            volumes: pick(&self.volumes, index),
        }
    }

    fn named_nodes(&self) -> impl Iterator<Item = u8> {
        let volumes = self.volumes.iter().map(|each| &each.nodes);
        let labels = self.labels.iter().map(|each| &each.nodes);
        volumes.chain(labels).chain(self.taints.iter().map(|each| &each.nodes)).flatten().copied()
    }
}

pub fn no_such_node(node: u8, count: u8) -> String {
    format!("there is no node-{node}: the last is node-{}", count - 1)
}

pub fn node_count(text: &str) -> Result<u8, String> {
    let count = text.parse().ok().filter(|count| (1..=MOST_NODES).contains(count));
    count.ok_or_else(|| format!("a cluster has from 1 to {MOST_NODES} nodes, not {}", quoted(text)))
}

/// An even number survives no more losses than the odd one below it.
pub fn server_count(text: &str) -> Result<u8, String> {
    let count = text.parse().ok().filter(|count| [1, 3, 5].contains(count));
    count.ok_or_else(|| format!("a cluster has 1, 3 or 5 servers, not {}", quoted(text)))
}

pub fn pool_count(text: &str) -> Result<u8, String> {
    node_count(text)
        .map_err(|_| format!("a cluster has from 1 to {MOST_NODES} pools, not {}", quoted(text)))
}

pub fn pool(name: &str) -> Result<Label, String> {
    Label::new(berth_tenancy::POOL_LABEL, name)
}

/// A relative path on the host starts at `base`.
pub fn volume(text: &str, base: &Path) -> Result<Scoped<Volume>, String> {
    let Scoped { value, nodes } = text.parse::<Scoped<Volume>>()?;
    Ok(Scoped { value: value.found_from(base)?, nodes })
}

/// A number alone is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let with_units = || text.parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    (text.parse().ok().map(Duration::from_secs).or_else(with_units))
        .ok_or_else(|| format!("{} is not a length of time, such as 90s or 5m", quoted(text)))
}
