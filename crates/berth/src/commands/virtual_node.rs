//! `berth node --provider`.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use berth_manifest::{Label, Taint, quoted};
use berth_network::{IpNet, Ipv4Net};
use berth_node::source::api::certified_name;
use berth_provider::zun::{Place, Settings, Zun};
use berth_provider::{Fleet, Kubelet, Provider, Room, Share, Simulated, VirtualNode};
use berth_tenancy::{POOL_LABEL, Quota, SYSTEM, Spec};
use clap::value_parser;
use kube::{Client, Config};

use crate::{Context, Usage, remote, tenants};

/// The flags of `berth node` that mean nothing without a machine.
const FOR_MACHINES: [&str; 14] = [
    "network",
    "cni_conf_dir",
    "cni_bin_dir",
    "no_services",
    "no_dns",
    "routing",
    "cluster_dns",
    "cluster_domain",
    "eviction_pressure_transition_period",
    "client_ca_file",
    "pod_manifest_path",
    "docker_config",
    "serve_tenants",
    "node_dir",
];

/// Cores, memory and ephemeral storage.
const SIZE: [i64; 3] = [32_000, 128 << 30, 1 << 40];
const ZUN_PERIOD: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Kind {
    /// OpenStack Zun's capsules
    Zun,
    /// Nowhere: pods are only said to run
    Simulated,
}

#[derive(clap::Args)]
#[group(id = "virtual")]
#[command(next_help_heading = "Virtual nodes")]
pub struct Args {
    /// Be a tainted node whose pods run elsewhere
    #[arg(long, conflicts_with_all = FOR_MACHINES)]
    pub provider: Option<Kind>,
    /// What each node offers [default: cpu=32,memory=128Gi]
    #[arg(long, value_name = "cpu=N,memory=SIZE", requires = "provider")]
    capacity: Option<Quota>,
    /// simulated: how many nodes, named NAME-0, NAME-1, ... [default: one, named NAME]
    #[arg(long, value_name = "COUNT", requires = "provider")]
    #[arg(value_parser = value_parser!(u32).range(1..=100_000))]
    nodes: Option<u32>,
    /// simulated: divide the nodes evenly into this many pools: pool-0, pool-1, ...
    #[arg(long, value_name = "COUNT", requires = "nodes", value_parser = value_parser!(u32).range(1..))]
    pools: Option<u32>,
    /// simulated: also be nodes of these tenants, in the pools that each has
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', requires = "provider")]
    #[arg(value_parser = tenants::name)]
    tenants: Vec<String>,
    /// zun: the entry of clouds.yaml to use [default: $OS_CLOUD, or else the OS_* variables]
    #[arg(long, value_name = "NAME", requires = "provider")]
    os_cloud: Option<String>,
    /// zun: how often the capsules are listed [default: 5s]
    #[arg(long, value_name = "DURATION", requires = "provider", value_parser = period)]
    poll_interval: Option<Duration>,
}

/// What the flags of any node say.
pub struct Common {
    pub name: Option<String>,
    pub kubelet: SocketAddrV4,
    pub certificate: Option<(PathBuf, PathBuf)>,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub max_pods: u32,
    pub pod_range: Option<Ipv4Net>,
    pub cluster_ranges: Vec<IpNet>,
}

pub async fn run(
    args: Args,
    mut common: Common,
    config: Config,
    context: &Context,
) -> anyhow::Result<()> {
    let is_zun = args.provider == Some(Kind::Zun);
    args.check(&common, is_zun)?;
    let provider = if is_zun { Zun::NAME } else { Simulated::NAME };
    let name = common.name.take().or_else(|| certified_name(&config)).unwrap_or(provider.into());
    let nodes = args.nodes(&name, &common.labels)?;
    let settings = is_zun.then(|| args.cloud(context)).transpose()?;
    let [cpu, memory, storage] = SIZE;
    let usual = Share([cpu, memory, storage, common.max_pods.into()]);
    let room = Room::new(with(usual, &args.capacity.clone().unwrap_or_default()));
    let client = Client::try_from(config)?;
    let is_self_signed = common.certificate.is_none();
    let kubelet =
        Kubelet::listen(*common.kubelet.ip(), common.kubelet.port(), common.certificate.take())
            .await?;
    common.kubelet = kubelet.address;
    let signed = is_self_signed.then(|| sign(client.clone(), name.clone(), *kubelet.address.ip()));
    tokio::spawn(kubelet.serve(provider, async { signed?.await }));

    if let Some(settings) = settings {
        let (address, capacity) = (*common.kubelet.ip(), room.capacity);
        let place = Place { client: client.clone(), node: name, address, capacity };
        let zun = Zun::connect(settings, place, args.poll_interval.unwrap_or(ZUN_PERIOD)).await?;
        let warnings = zun.check_ranges(&common.cluster_ranges).await;
        match (Fleet { warnings, ..common.fleet(client, zun, nodes, room) }).serve().await? {}
    }
    let simulated = || Simulated::new(common.pod_range.unwrap_or(Simulated::RANGE));
    let mut fleets = Vec::new();
    let names: BTreeSet<_> = args.tenants.iter().filter(|name| *name != SYSTEM).collect();
    for (number, name) in (1..).zip(names) {
        let spec = Spec::read(&tenants::find(&client, name).await?.spec);
        let spec = spec.map_err(|why| anyhow::anyhow!("the tenant {name} has a mistake: {why}"))?;
        let mut granted = nodes.clone();
        granted.retain(|_, node| {
            let pool = node.labels.iter().rfind(|label| label.key == POOL_LABEL);
            spec.has_pool(pool.map(|label| &label.value))
        });
        if granted.is_empty() {
            let pools = spec.pools.join(", ");
            return Err(
                Usage(format!("no node is in the pools of {name}, {pools}: set --pools")).into()
            );
        }
        let own = remote::configure(tenants::kubeconfig(&client, name).await?).await?.try_into()?;
        let room = room.for_tenant(number, with(room.capacity, &spec.quota));
        fleets.push(common.fleet(own, simulated(), granted, room));
    }
    fleets.push(common.fleet(client, simulated(), nodes, room));
    futures::future::try_join_all(fleets.into_iter().map(Fleet::serve)).await?;
    Ok(())
}

impl Args {
    fn check(&self, common: &Common, is_zun: bool) -> Result<(), Usage> {
        let flags = [
            ("--nodes", self.nodes.is_some(), false),
            ("--tenants", !self.tenants.is_empty(), false),
            ("--pod-cidr", common.pod_range.is_some(), false),
            ("--os-cloud", self.os_cloud.is_some(), true),
            ("--poll-interval", self.poll_interval.is_some(), true),
            ("--cluster-cidr", !common.cluster_ranges.is_empty(), true),
        ];
        if let Some((flag, ..)) =
            flags.iter().find(|&&(_, is_given, for_zun)| is_given && for_zun != is_zun)
        {
            let other = if is_zun { Simulated::NAME } else { Zun::NAME };
            return Err(Usage(format!("{flag} is only for --provider {other}")));
        }
        match self.pools.zip(self.nodes).filter(|(pools, nodes)| pools > nodes) {
            Some((pools, nodes)) => {
                Err(Usage(format!("{pools} pools need {pools} nodes or more, not {nodes}")))
            }
            None => Ok(()),
        }
    }

    fn nodes(&self, name: &str, labels: &[Label]) -> Result<BTreeMap<String, VirtualNode>, Usage> {
        let count = u64::from(self.nodes.unwrap_or(1));
        let node = |index: u64| {
            let name = self.nodes.map_or(name.into(), |_| format!("{name}-{index}"));
            // It is also the value of a label, and a part of an API path.
            let is_name = Label::new(&format!("{name}/a"), &name).is_ok();
            if !is_name {
                let rule = "up to 63 lowercase letters, digits, inner hyphens and dots";
                return Err(Usage(format!("a node's name has {rule}, unlike {}", quoted(&name))));
            }
            let pool = self.pools.map(|pools| format!("pool-{}", index * u64::from(pools) / count));
            let pool = pool.map(|value| Label { key: POOL_LABEL.into(), value });
            Ok((name, VirtualNode { labels: labels.iter().cloned().chain(pool).collect() }))
        };
        (0..count).map(node).collect()
    }

    fn cloud(&self, context: &Context) -> Result<Settings, Usage> {
        let variables = std::env::vars_os();
        let variables: BTreeMap<_, _> = variables
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
            .collect();
        let cloud =
            self.os_cloud.as_ref().or(variables.get("OS_CLOUD")).filter(|it| !it.is_empty());
        Settings::find(cloud.map(String::as_str), &variables, &context.home()).map_err(Usage)
    }
}

impl Common {
    fn fleet<P>(
        &self,
        client: Client,
        provider: P,
        nodes: BTreeMap<String, VirtualNode>,
        room: Room,
    ) -> Fleet<P> {
        let (taints, kubelet) = (self.taints.clone(), self.kubelet);
        Fleet { client, provider, nodes, taints, kubelet, room, warnings: Vec::new() }
    }
}

/// An API server that verifies kubelets would otherwise hide their refusals behind a TLS error.
async fn sign(client: Client, node: String, address: Ipv4Addr) -> Option<String> {
    berth_cluster::serving_certificate(client, &node, address, Duration::from_secs(60))
        .await
        .inspect_err(|why| tracing::info!("the kubelet API's certificate stays self-signed: {why}"))
        .ok()
}

/// `share`, with the amounts that `quota` names in place of its own.
fn with(mut share: Share, quota: &Quota) -> Share {
    for ((name, usual), amount) in share.amounts().zip(&mut share.0) {
        *amount = quota.of(name).unwrap_or(usual);
    }
    share
}

fn period(text: &str) -> Result<Duration, String> {
    let period = super::cluster::duration(text)?;
    let is_sane = (Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&period);
    is_sane.then_some(period).ok_or_else(|| "it must be from 100ms to 1h".into())
}
