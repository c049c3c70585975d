//! The network's config, its plugins, and the agents and state that they depend on.

use std::io::{ErrorKind, Read};
use std::path::Path;

use berth_cni::{Config, Folders, Plugin};
use berth_fault::{Code, Fault};
use berth_network::IpNet;
use serde_json::Value;

use super::{Examination, sysctl};
use crate::Finding;

/// A plugin, a key of its config that moves the file, and a file that its agent makes.
const AGENT_FILES: [(&str, &str, &str); 3] = [
    ("flannel", "subnetFile", "/run/flannel/subnet.env"),
    ("calico", "nodename_file", "/var/lib/calico/nodename"),
    ("cilium-cni", "", "/var/run/cilium/cilium.sock"),
];
const CACHES: [&str; 3] = ["/var/lib/cni/results", "/var/lib/cni/flannel", "/var/lib/cni/multus"];

/// What calls the plugins.
#[derive(Clone, Copy)]
pub struct User {
    pub is_stock: bool,
    /// If it is not, the folders are a guess, and it is no fault that they are empty.
    pub is_up: bool,
}

/// Returns the config that the node uses.
pub fn examine(folders: &Folders, user: User, exam: &mut Examination) -> Option<Config> {
    let paths: Vec<_> = folders.configs().into_iter().map(|(path, _)| path).collect();
    let closed = [&folders.config].into_iter().chain(paths.first()).find(|path| {
        std::fs::File::open(path).is_err_and(|error| error.kind() == ErrorKind::PermissionDenied)
    });
    if let Some(path) = closed {
        exam.gaps.push(format!(
            "the plugins were not checked, since {} is closed to this user",
            path.display()
        ));
        return None;
    }
    let config = match folders.choose() {
        Err(fault) if fault.code == Code::CniConfigMissing && !user.is_up => return None,
        config => config.map_err(|fault| exam.confirm([fault])).ok()?,
    };
    exam.confirm(folders.examine(&config));
    if user.is_stock {
        exam.confirm(byte_order_mark(&config.path));
    }
    exam.confirm(empty_caches());
    exam.confirm(ipv6_off(&config));
    for (agent, file) in absent_agents(&config) {
        let path = config.path.display();
        let summary = format!("the node is configured for {agent}, whose agent has not set it up");
        let mut fault = Fault::new(Code::LeftoverCniConfig, summary)
            .evidence(format!("{path} is the first config, and {file} does not exist"))
            .fix(format!("delete {path}"));
        fault.evidence.extend(paths.get(1).map(|next| format!("it hides {}", next.display())));
        let suspects = "an agent that is installed, but is crashing or has not started yet";
        exam.findings.push(Finding::suspected(fault, "berth doctor -A", suspects));
    }
    Some(config)
}

/// berth reads such a file, but Go's JSON parser does not.
fn byte_order_mark(path: &Path) -> Option<Fault> {
    let mut head = [0; 3];
    std::fs::File::open(path).ok()?.read_exact(&mut head).ok()?;
    encoding_rs::Encoding::for_bom(&head).map(|(encoding, _)| {
        Fault::new(Code::CniConfigInvalid, format!("the CNI config {} is unusable", path.display()))
            .evidence(format!("it starts with the byte order mark of {}", encoding.name()))
            .fix("save it as UTF-8 with no byte order mark")
    })
}

fn empty_caches() -> Option<Fault> {
    let files = CACHES.iter().flat_map(std::fs::read_dir).flatten().flatten();
    let mut empty =
        files.filter(|file| file.metadata().is_ok_and(|it| it.is_file() && it.len() == 0));
    let first = empty.next()?.path();
    let fault = Fault::new(
        Code::CniCacheFileEmpty,
        "a plugin's cached result is empty, so its pod cannot be torn down",
    )
    .evidence(format!("{} is empty, as are {} more", first.display(), empty.count()))
    .fix("run `find /var/lib/cni -type f -size 0 ! -name lock -delete`");
    Some(fault)
}

/// The file that the agent behind `plugin` makes, if it has an agent.
fn agent_file(plugin: &Plugin) -> Option<&str> {
    let (_, key, file) = AGENT_FILES.iter().find(|(kind, ..)| *kind == plugin.kind)?;
    Some(plugin.body.get(*key).and_then(Value::as_str).unwrap_or(file))
}

fn absent_agents(config: &Config) -> impl Iterator<Item = (&str, &str)> {
    config.plugins.iter().filter_map(|plugin| {
        let file = agent_file(plugin)?;
        let is_optional = plugin.body.get("nodename_file_optional") == Some(&Value::Bool(true));
        (!is_optional && matches!(Path::new(file).try_exists(), Ok(false)))
            .then_some((plugin.kind.as_str(), file))
    })
}

/// The ranges that pods get their addresses from, as far as the node's files say.
pub fn ranges(config: &Config) -> Vec<IpNet> {
    let mut ranges = Vec::new();
    for plugin in &config.plugins {
        let ipam = plugin.body.get("ipam").unwrap_or(&Value::Null);
        let sets = ipam["ranges"].as_array().into_iter().flatten().filter_map(Value::as_array);
        let subnets = sets.flatten().chain([ipam]).filter_map(|range| range["subnet"].as_str());
        ranges.extend(subnets.filter_map(|subnet| subnet.parse::<IpNet>().ok()));
        if plugin.kind == "flannel" {
            let file =
                agent_file(plugin).and_then(|path| super::read(path).ok()).unwrap_or_default();
            let subnets = file.lines().filter_map(|line| line.strip_prefix("FLANNEL_SUBNET="));
            ranges.extend(subnets.filter_map(|subnet| subnet.parse::<IpNet>().ok()));
        }
    }
    ranges.iter().map(IpNet::trunc).collect()
}

/// The bridge that the pods are on, if they are on one.
pub fn bridge(config: &Config) -> Option<&str> {
    config.plugins.iter().find_map(|plugin| match plugin.kind.as_str() {
        "bridge" => Some(plugin.body.get("bridge").and_then(Value::as_str).unwrap_or("cni0")),
        "flannel" => {
            Some(plugin.body.get("delegate").and_then(|it| it["bridge"].as_str()).unwrap_or("cni0"))
        }
        _ => None,
    })
}

fn ipv6_off(config: &Config) -> Option<Fault> {
    let range = ranges(config).into_iter().find(|range| matches!(range, IpNet::V6(_)))?;
    let (evidence, fix) = match sysctl("net/ipv6/conf/default/disable_ipv6").as_deref() {
        Some("0") => return None,
        Some(_) => (
            "net.ipv6.conf.default.disable_ipv6 is 1",
            "run `sysctl -w net.ipv6.conf.all.disable_ipv6=0 net.ipv6.conf.default.disable_ipv6=0`",
        ),
        None => ("the kernel has no net.ipv6 settings", "boot without `ipv6.disable=1`"),
    };
    let fault = Fault::new(
        Code::Ipv6DisabledOnHost,
        format!("pods have the range {range}, but IPv6 is off"),
    );
    Some(
        fault
            .evidence(evidence)
            .fix(format!("{fix}, or take the range out of {}", config.path.display())),
    )
}
