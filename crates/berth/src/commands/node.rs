//! `berth node`.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use berth_cni::Folders;
use berth_fault::{Code, Fault};
use berth_manifest::{Label, Taint};
use berth_network::{IpNet, Ipv4Net, Namespace, NetworkKind, Routing};
use berth_node::source::api::{self, Membership};
use berth_node::{
    CniSettings, Delegation, DnsSettings, DomainName, EvictionPolicy, Node, NodeFolder, Settings,
    Thresholds,
};
use clap::builder::ArgPredicate;
use tokio::signal::unix::{SignalKind, signal};

use super::virtual_node;
use crate::{Context, remote};

#[derive(clap::Args)]
pub struct Args {
    /// The node's own credentials: those of system:node:NAME
    #[arg(long, env = "KUBECONFIG", value_name = "FILE")]
    kubeconfig: PathBuf,
    /// The Node's name [default: the one in the kubeconfig's certificate, or the host name]
    #[arg(long, value_name = "NAME")]
    node_name: Option<String>,
    /// The node's address [default: the one that reaches the API server]
    #[arg(long, value_name = "ADDRESS")]
    node_ip: Option<Ipv4Addr>,
    /// What connects the pods: builtin, or cni for plugins such as Calico, Cilium and flannel
    #[arg(long, value_name = "KIND", default_value_t)]
    network: NetworkKind,
    /// Where CNI configs are installed
    #[arg(long, value_name = "DIR", default_value = Folders::CONFIG)]
    cni_conf_dir: PathBuf,
    /// Where CNI plugins are installed
    #[arg(long, value_name = "DIR,...", value_delimiter = ',', default_value = Folders::PROGRAMS)]
    cni_bin_dir: Vec<PathBuf>,
    /// How long one call to a CNI plugin may take
    #[arg(long, env = "BERTH_CNI_TIMEOUT", value_name = "DURATION", default_value = "1m")]
    #[arg(value_parser = super::cluster::duration)]
    cni_timeout: Duration,
    /// Leave Services to kube-proxy, or to a network that replaces it
    #[arg(long)]
    no_services: bool,
    /// Leave the cluster's names to another DNS server, such as CoreDNS
    #[arg(long)]
    no_dns: bool,
    /// The pods' range, for a cluster that gives the Node none
    #[arg(long, value_name = "RANGE")]
    pod_cidr: Option<Ipv4Net>,
    /// What every node's pod range lies in. Unused addresses of it are refused on the node
    #[arg(long, value_name = "RANGE", value_delimiter = ',')]
    cluster_cidr: Vec<IpNet>,
    /// How to reach other nodes' pods: direct, vxlan, or auto for direct on the same link
    #[arg(long, value_name = "MODE", default_value_t)]
    routing: Routing,
    /// The name server that pods are given [default: the tenth address of the service range]
    #[arg(long, value_name = "ADDRESS")]
    cluster_dns: Option<Ipv4Addr>,
    /// The domain that the cluster's names are in
    #[arg(long, value_name = "DOMAIN", default_value = DnsSettings::DEFAULT_DOMAIN)]
    cluster_domain: DomainName,
    /// Labels for the Node
    #[arg(long, value_name = "KEY=VALUE,...", value_delimiter = ',', value_parser = own_label)]
    node_labels: Vec<Label>,
    /// Taints for the Node, if it does not exist yet
    #[arg(long, value_name = "KEY=VALUE:EFFECT,...", value_delimiter = ',')]
    register_with_taints: Vec<Taint>,
    /// How many pods the node takes
    #[arg(long, value_name = "COUNT", default_value_t = 250)]
    max_pods: u32,
    /// How many processes and threads a pod may have, or -1 [default: an eighth of the host's]
    #[arg(long, env = "BERTH_POD_MAX_PIDS", value_name = "COUNT", allow_negative_numbers = true)]
    #[arg(value_parser = clap::value_parser!(i64).range(-1..=1 << 22))]
    pod_max_pids: Option<i64>,
    /// When to evict pods, such as memory.available<500Mi,nodefs.available<5%
    #[arg(long, env = "BERTH_EVICTION_HARD", value_name = "THRESHOLDS")]
    eviction_hard: Option<Thresholds>,
    /// How long a pressure condition outlasts its shortage
    #[arg(long, value_name = "DURATION", default_value = "5m")]
    eviction_pressure_transition_period: jiff::SignedDuration,
    /// The kubelet API's port
    #[arg(
        long,
        default_value_t = 10250,
        default_value_if("provider", ArgPredicate::IsPresent, "0")
    )]
    port: u16,
    /// The kubelet API's certificate [default: one that the node signs itself]
    #[arg(long, value_name = "FILE", requires = "tls_private_key_file")]
    tls_cert_file: Option<PathBuf>,
    /// That certificate's key
    #[arg(long, value_name = "FILE", requires = "tls_cert_file")]
    tls_private_key_file: Option<PathBuf>,
    /// The authority behind the kubelet API's callers [default: the kubeconfig's]
    #[arg(long, value_name = "FILE")]
    client_ca_file: Option<PathBuf>,
    /// A folder of static pods [default: node/manifests in the state folder]
    #[arg(long, value_name = "DIR")]
    pod_manifest_path: Option<PathBuf>,
    /// Registry logins [default: ~/.docker/config.json]
    #[arg(long, value_name = "FILE")]
    docker_config: Option<PathBuf>,
    /// Also serve the tenants that the cluster grants this node, if berth made the cluster
    #[arg(long)]
    serve_tenants: bool,
    /// A local cluster stops as a whole, so there nothing is gained by it.
    #[arg(long, hide = true)]
    announce_shutdown: bool,
    #[arg(long, hide = true)]
    node_dir: Option<PathBuf>,
    #[arg(long, hide = true)]
    pull_netns: Option<PathBuf>,
    #[arg(long, hide = true, default_value = "/")]
    resolver_root: PathBuf,
    #[command(flatten)]
    pub elsewhere: virtual_node::Args,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    crate::logging::init();
    let config = remote::config(Some(&args.kubeconfig)).await?;
    let address = match args.node_ip {
        Some(address) => address,
        None => own_address(&config).await?,
    };
    if args.elsewhere.provider.is_some() {
        let common = virtual_node::Common {
            name: args.node_name,
            kubelet: SocketAddrV4::new(address, args.port),
            certificate: args.tls_cert_file.zip(args.tls_private_key_file),
            labels: args.node_labels,
            taints: args.register_with_taints,
            max_pods: args.max_pods,
            pod_range: args.pod_cidr,
            cluster_ranges: args.cluster_cidr,
        };
        return virtual_node::run(args.elsewhere, common, config, context).await;
    }
    let folder = NodeFolder::new(args.node_dir.unwrap_or_else(|| context.state_dir().join("node")));
    let static_pods = args.pod_manifest_path.unwrap_or_else(|| folder.path().join("manifests"));
    let name = args.node_name.or_else(|| api::certified_name(&config));
    let open = async || {
        Node::open(Settings {
            folder: folder.clone(),
            name: name.clone(),
            address,
            pod_max_pids: args.pod_max_pids,
            max_pods: args.max_pods,
            dns: DnsSettings {
                address: args.cluster_dns,
                domain: args.cluster_domain.clone(),
                host_root: args.resolver_root.clone(),
            },
            eviction: Some(EvictionPolicy {
                thresholds: args.eviction_hard.clone().unwrap_or_default(),
                transition: args.eviction_pressure_transition_period.try_into().unwrap_or_default(),
            }),
            store: context.images()?,
            registries: context.registries_file(),
            docker_config: args.docker_config.clone().unwrap_or_else(|| context.docker_config()),
            pull_namespace: args.pull_netns.clone(),
        })
        .await
    };
    // Plugins are told these folders, and may look for each other from another directory.
    let programs = args.cni_bin_dir.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    let folders = Folders { config: std::path::absolute(args.cni_conf_dir)?, programs };
    let cni = CniSettings { folders, deadline: args.cni_timeout };
    let membership = Membership {
        delegation: Delegation {
            pods: (args.network == NetworkKind::Cni).then_some(cni),
            services: args.no_services,
            dns: args.no_dns,
        },
        config,
        pod_range: args.pod_cidr,
        cluster_ranges: args.cluster_cidr,
        routing: args.routing,
        kubelet_port: args.port,
        labels: args.node_labels,
        taints: args.register_with_taints,
        serving_certificate: args.tls_cert_file.zip(args.tls_private_key_file),
        client_authority: args.client_ca_file,
        static_pods,
        tenants: args.serve_tenants,
    };
    // It needs no handler for SIGTERM: the containers run on, and the next daemon adopts them.
    let mut shutdown = signal(SignalKind::user_defined1())?;
    let (config, taints) = (&membership.config, &membership.taints);
    let standby = api::Standby { config, name: name.clone(), address, taints, folder: &folder };
    let node = tokio::select! {
        node = standby.until(open) => node?,
        _ = shutdown.recv() => return Ok(()),
    };
    let halt = async {
        shutdown.recv().await;
        tracing::info!("ending every container, for a shutdown");
        if args.announce_shutdown {
            node.announce_shutdown();
        }
        node.halt().await;
    };
    tokio::select! {
        failure = api::serve(node.clone(), membership) => match failure? {},
        () = halt => Ok(()),
    }
}

/// The API server would refuse the whole Node over one label that is an administrator's to give.
fn own_label(text: &str) -> Result<Label, String> {
    let label: Label = text.parse()?;
    match label.is_open_to_nodes() {
        true => Ok(label),
        false => Err(format!("a node may not give itself {}: use `kubectl label node`", label.key)),
    }
}

async fn own_address(config: &kube::Config) -> Result<Ipv4Addr, Fault> {
    let server = tokio::net::lookup_host((config.cluster_url.host().unwrap_or_default(), 0)).await;
    let server = server
        .into_iter()
        .flatten()
        .map(|address| address.ip())
        .find(|address| address.is_ipv4() && !address.is_loopback());
    berth_network::default_address(&Namespace::current()?, server).await?.ok_or_else(|| {
        Fault::new(
            Code::NetworkSetupFailed,
            "this host has no route that shows which address is its own",
        )
        .fix("set --node-ip")
    })
}
