//! The flags of `berth init` and `berth join`, and the one config file that can stand for them.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use berth_cluster::{Argument, RangeKind, ServiceProxy, Wishes};
use berth_manifest::{Errors, Label, Taint, quoted};
use berth_network::{Ipv4Net, NetworkKind, Routing};

use crate::commands::cluster::{duration, pool};
use crate::config_file::{self, Field, either};
use crate::programs::ProgramFlags;
use crate::tenants;

const KEYS: [&str; 21] = [
    "onlyTenants",
    "nodeName",
    "nodeIP",
    "pool",
    "tenants",
    "labels",
    "taints",
    "shutdownGrace",
    "timeout",
    "podRange",
    "serviceRange",
    "network",
    "noServices",
    "serviceProxy",
    "noDns",
    "noIngress",
    "routing",
    "floatingAddress",
    "apiNames",
    "controlPlaneArgs",
    "certificateLifetime",
];

#[derive(Debug, Default, clap::Args)]
pub struct Options {
    /// Read settings from this YAML file; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The Node's name [default: the host name]
    #[arg(long, value_name = "NAME", value_parser = Wishes::parse_name)]
    node_name: Option<String>,
    /// This machine's address [default: the one that reaches the server, or the default route]
    #[arg(long, value_name = "ADDRESS")]
    node_ip: Option<Ipv4Addr>,
    /// The pool that the node is in
    #[arg(long, alias = "pools", value_name = "NAME", value_parser = pool)]
    pool: Option<Label>,
    /// For init, tenants to create. For join, the only tenants that the node serves
    #[arg(long, value_name = "NAME,...", value_delimiter = ',', value_parser = tenants::name)]
    pub tenants: Vec<String>,
    /// A config file is for every machine, so there each meaning has a key of its own.
    #[arg(skip)]
    pub only_tenants: Vec<String>,
    /// Return these settings to their defaults
    #[arg(long, value_name = "KEY,...", value_delimiter = ',', value_parser = Wishes::UNSETTABLE)]
    unset: Vec<String>,
    /// Label the node
    #[arg(long = "node-label", value_name = "KEY=VALUE")]
    labels: Vec<Label>,
    /// Taint the node, as it first registers
    #[arg(long = "node-taint", value_name = "KEY[=VALUE]:EFFECT")]
    taints: Vec<Taint>,
    /// How long pods get to end when the machine shuts down [default: 1m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    shutdown_grace: Option<Duration>,
    /// Give up after this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub timeout: Option<Duration>,
    #[command(flatten)]
    cluster: ClusterFlags,
    #[command(flatten)]
    pub programs: ProgramFlags,
}

#[derive(Debug, Default, clap::Args)]
#[command(
    next_help_heading = "The cluster's settings, which join learns from a cluster of berth's"
)]
struct ClusterFlags {
    /// The pods' addresses, a /24 for each node [default: 10.244.0.0/16, if it is free]
    #[arg(long, value_name = "RANGE", value_parser = |text: &str| RangeKind::PODS.parse(text))]
    pod_range: Option<Ipv4Net>,
    /// The Services' addresses [default: 10.96.0.0/16, if it is free]
    #[arg(long, value_name = "RANGE", value_parser = |text: &str| RangeKind::SERVICES.parse(text))]
    service_range: Option<Ipv4Net>,
    /// What connects the pods: builtin, or cni for plugins that you then install [default: builtin]
    #[arg(long, value_name = "KIND")]
    network: Option<NetworkKind>,
    /// What serves Services: builtin, kube-proxy, or network for one that replaces it [default: builtin]
    #[arg(long, value_name = "KIND")]
    service_proxy: Option<ServiceProxy>,
    /// Known from the other commands. It is an error unless --service-proxy names another.
    #[arg(long, hide = true)]
    no_services: bool,
    /// Leave the cluster's names to a DNS server that you install
    #[arg(long)]
    no_dns: bool,
    /// Leave out the default IngressClass
    #[arg(long)]
    no_ingress: bool,
    /// How pods reach other nodes: direct, vxlan, or auto for direct on the same link [default: auto]
    #[arg(long, value_name = "MODE")]
    routing: Option<Routing>,
    /// A free address of the servers' network, which one of them always has
    #[arg(long, value_name = "ADDRESS")]
    floating_address: Option<Ipv4Addr>,
    /// Another name or address by which the API is reached
    #[arg(long = "api-name", value_name = "NAME", value_parser = Wishes::parse_api_name)]
    api_names: Vec<String>,
    /// An argument for etcd, kube-apiserver, kube-controller-manager or kube-scheduler
    #[arg(long = "control-plane-arg", value_name = "PROGRAM:--FLAG=VALUE")]
    arguments: Vec<Argument>,
    /// How long certificates are good for; they renew themselves [default: 8760h]
    #[arg(long, value_name = "DURATION", value_parser = lifetime)]
    certificate_lifetime: Option<Duration>,
}

impl Options {
    /// These flags, and from the file that they name whatever they leave unsaid.
    pub fn with_file(mut self) -> Result<Self, Errors> {
        self.only_tenants.clone_from(&self.tenants);
        let Some(path) = &self.config else { return Ok(self) };
        let file = config_file::read(path, Self::read)?;
        let (flags, saved) = (self.cluster, file.cluster);
        Ok(Self {
            config: None,
            node_name: self.node_name.or(file.node_name),
            node_ip: self.node_ip.or(file.node_ip),
            pool: self.pool.or(file.pool),
            tenants: either(self.tenants, file.tenants),
            only_tenants: either(self.only_tenants, file.only_tenants),
            unset: self.unset,
            labels: either(self.labels, file.labels),
            taints: either(self.taints, file.taints),
            shutdown_grace: self.shutdown_grace.or(file.shutdown_grace),
            timeout: self.timeout.or(file.timeout),
            programs: self.programs.or(file.programs),
            cluster: ClusterFlags {
                pod_range: flags.pod_range.or(saved.pod_range),
                service_range: flags.service_range.or(saved.service_range),
                network: flags.network.or(saved.network),
                service_proxy: flags.service_proxy.or(saved.service_proxy),
                no_services: flags.no_services || saved.no_services,
                no_dns: flags.no_dns || saved.no_dns,
                no_ingress: flags.no_ingress || saved.no_ingress,
                routing: flags.routing.or(saved.routing),
                floating_address: flags.floating_address.or(saved.floating_address),
                api_names: either(flags.api_names, saved.api_names),
                arguments: either(flags.arguments, saved.arguments),
                certificate_lifetime: flags.certificate_lifetime.or(saved.certificate_lifetime),
            },
        })
    }

    fn read(top: &Field) -> Self {
        top.allow_only(&[&KEYS[..], &ProgramFlags::KEYS].concat());
        let address = |text: &str| {
            text.parse().map_err(|_| format!("{} is not an IPv4 address", quoted(text)))
        };
        let labels = top.get("labels");
        Self {
            config: None,
            node_name: top.get("nodeName").parse(Wishes::parse_name),
            node_ip: top.get("nodeIP").parse(address),
            pool: top.get("pool").parse(pool),
            tenants: top.get("tenants").list(tenants::name),
            only_tenants: top.get("onlyTenants").list(tenants::name),
            unset: Vec::new(),
            labels: if labels.value.is_array() {
                labels.list(FromStr::from_str)
            } else {
                labels.labels()
            },
            taints: top.get("taints").list(FromStr::from_str),
            shutdown_grace: top.get("shutdownGrace").parse(duration),
            timeout: top.get("timeout").parse(duration),
            programs: ProgramFlags::read(top),
            cluster: ClusterFlags {
                pod_range: top.get("podRange").parse(|text| RangeKind::PODS.parse(text)),
                service_range: top
                    .get("serviceRange")
                    .parse(|text| RangeKind::SERVICES.parse(text)),
                network: top.get("network").parse(|text| Ok(text.parse()?)),
                service_proxy: top.get("serviceProxy").parse(|text| Ok(text.parse()?)),
                no_services: top.get("noServices").switch(),
                no_dns: top.get("noDns").switch(),
                no_ingress: top.get("noIngress").switch(),
                routing: top.get("routing").parse(|text| Ok(text.parse()?)),
                floating_address: top.get("floatingAddress").parse(address),
                api_names: top.get("apiNames").list(Wishes::parse_api_name),
                arguments: top.get("controlPlaneArgs").arguments(),
                certificate_lifetime: top.get("certificateLifetime").parse(lifetime),
            },
        }
    }

    /// All but the tenants.
    pub fn wishes(&self) -> Wishes {
        let cluster = &self.cluster;
        Wishes {
            node_name: self.node_name.clone(),
            node_ip: self.node_ip,
            pool: self.pool.clone(),
            reserved_for: Vec::new(),
            unset: self.unset.clone(),
            labels: self.labels.clone(),
            taints: self.taints.clone(),
            shutdown_grace: self.shutdown_grace,
            pod_range: cluster.pod_range,
            service_range: cluster.service_range,
            network: cluster.network,
            no_services: cluster.no_services,
            service_proxy: cluster.service_proxy,
            no_dns: cluster.no_dns,
            no_ingress: cluster.no_ingress,
            routing: cluster.routing,
            floating_address: cluster.floating_address,
            api_names: cluster.api_names.clone(),
            arguments: cluster.arguments.clone(),
            certificate_lifetime: cluster.certificate_lifetime,
            release: self.programs.release(),
        }
    }
}

/// No longer than the authorities last.
pub fn lifetime(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_secs(60)..=Duration::from_hours(87_600);
    Some(duration(text)?)
        .filter(|lifetime| allowed.contains(lifetime))
        .ok_or_else(|| format!("{} is not from 1m to 87600h", quoted(text)))
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        options: Options,
    }

    fn check(file: &[u8], flags: &[&str]) -> Result<Wishes, String> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("c.yaml");
        std::fs::write(&path, file).unwrap();
        let flags =
            Flags::parse_from([&["init", "--config", path.to_str().unwrap()], flags].concat());
        let hide = |errors: Errors| errors.to_string().replace(folder.path().to_str().unwrap(), "");
        flags.options.with_file().map(|options| options.wishes()).map_err(hide)
    }

    #[test]
    fn a_file_gives_the_settings_however_it_was_saved_and_flags_override_it() {
        let plain = "nodeName: pi-1\nfloatingAddress: 192.168.1.9\nlabels: {disk: ssd}\nkubernetesVersion: v1.34.2\n";
        let windows = format!("\u{feff}{}", plain.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [plain.as_bytes(), windows.as_bytes(), &utf16] {
            let wishes = check(file, &["--node-name=pi-2"]).unwrap();
            assert_eq!(wishes.node_name.unwrap(), "pi-2");
            assert_eq!(wishes.floating_address, Some(Ipv4Addr::new(192, 168, 1, 9)));
            assert_eq!(wishes.labels[0].to_string(), "disk=ssd");
            assert_eq!(wishes.release.unwrap().version.unwrap(), "1.34.2");
        }
    }

    #[test]
    fn each_mistake_is_named_with_its_line_and_a_setting_stands_once() {
        let expected = r#"/c.yaml:1: nodeIp: unknown key; did you mean "nodeIP"?
/c.yaml:2: certificateLifetime: "5s" is not from 1m to 87600h"#;
        assert_eq!(
            check(b"nodeIp: 10.0.0.1\ncertificateLifetime: 5s\n", &[]).unwrap_err(),
            expected
        );
        let twice = check(b"network: cni\nnetwork: builtin\n", &[]).unwrap_err();
        assert!(twice.starts_with("/c.yaml:2") && twice.contains("network"), "{twice}");
    }
}
