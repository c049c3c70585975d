//! The config file of `berth cluster create`. Its values are written as the flags' are.

use std::path::Path;
use std::str::FromStr;

use berth_cluster::{RangeKind, Scoped};
use berth_manifest::Errors;
use serde_json::Value;

use super::options::{self, NodeFlags, Options};
use crate::config_file::{self, Field};
use crate::programs::ProgramFlags;

const NODE_KEYS: [&str; 3] = ["labels", "taints", "volumes"];
const CLUSTER_KEYS: [&str; 15] = [
    "nodes",
    "servers",
    "pools",
    "tenants",
    "ports",
    "network",
    "noServices",
    "noDns",
    "routing",
    "noIngress",
    "podRange",
    "serviceRange",
    "controlPlaneArgs",
    "mergeKubeconfig",
    "timeout",
];

/// Reports every mistake at once. `flags` may decide how many nodes there are.
pub fn read(path: &Path, flags: &Options) -> Result<Options, Errors> {
    config_file::read(path, |top| cluster(top, flags))
}

fn cluster(top: &Field, flags: &Options) -> Options {
    top.allow_only(&[&CLUSTER_KEYS[..], &NODE_KEYS, &ProgramFlags::KEYS].concat());
    let (nodes, mut each_node) = (top.get("nodes"), Vec::new());
    let count = match nodes.value.as_array() {
        Some(list) => nodes.accept(options::node_count(&list.len().to_string())),
        None => nodes.parse(options::node_count),
    };
    for node in nodes.value.as_array().map(|_| nodes.items()).unwrap_or_default() {
        node.allow_only(&NODE_KEYS);
        let unscoped = |_| Err("this is for one node already: remove the @".into());
        each_node.push(node_flags(&node, &unscoped).of(None));
    }
    let pools = top.get("pools").parse(options::pool_count);
    let exists = |node| match flags.nodes.or(count).or(flags.pools).or(pools).unwrap_or(1) {
        count if node < count => Ok(()),
        count => Err(options::no_such_node(node, count)),
    };
    Options {
        nodes: count,
        servers: top.get("servers").parse(options::server_count),
        pools,
        tenants: top.get("tenants").list(crate::tenants::name),
        ports: top.get("ports").list(FromStr::from_str),
        node: node_flags(top, &exists),
        each_node,
        inherited: NodeFlags::default(),
        network: top.get("network").parse(|text| Ok(text.parse()?)),
        no_services: top.get("noServices").switch(),
        no_dns: top.get("noDns").switch(),
        routing: top.get("routing").parse(|text| Ok(text.parse()?)),
        no_ingress: top.get("noIngress").switch(),
        pod_range: top.get("podRange").parse(|text| RangeKind::PODS.parse(text)),
        service_range: top.get("serviceRange").parse(|text| RangeKind::SERVICES.parse(text)),
        arguments: top.get("controlPlaneArgs").arguments(),
        merge_kubeconfig: top.get("mergeKubeconfig").switch(),
        timeout: top.get("timeout").parse(options::duration),
        programs: ProgramFlags::read(top),
    }
}

/// `check` is asked about each node that a value names after an `@`.
fn node_flags(parent: &Field, check: &dyn Fn(u8) -> Result<(), String>) -> NodeFlags {
    fn checked<T>(
        item: Scoped<T>,
        check: &dyn Fn(u8) -> Result<(), String>,
    ) -> Result<Scoped<T>, String> {
        item.nodes.iter().copied().try_for_each(check).map(|()| item)
    }
    let (labels, folder) = (parent.get("labels"), parent.folder());
    NodeFlags {
        volumes: parent.get("volumes").list(|text| checked(options::volume(text, folder)?, check)),
        labels: match labels.value {
            Value::Array(_) => labels.list(|text| checked(text.parse()?, check)),
            _ => labels
                .labels()
                .into_iter()
                .map(|value| Scoped { value, nodes: Vec::new() })
                .collect(),
        },
        taints: parent.get("taints").list(|text| checked(text.parse()?, check)),
    }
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

    const FILE: &str = "\
nodes:
  - labels: {zone: a}
  - taints: [gpu:NoSchedule]
    volumes: [.:/src:ro]
labels: {zone: any, tier: web}
ports: [8080:80]
routing: vxlan
controlPlaneArgs:
  kube-apiserver: [--v=2]
";

    /// The settings in brief, or the errors.
    fn check(file: &[u8], flags: &[&str]) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap().join("c.yaml");
        std::fs::write(&path, file).unwrap();
        let flags = Flags::parse_from([&["create"], flags].concat()).options;
        let text = match read(&path, &flags).map(|file| flags.or(file).settings().unwrap()) {
            Err(errors) => errors.to_string(),
            Ok(settings) => {
                let mut words = vec![settings.routing.to_string()];
                words.extend(settings.ports.iter().map(ToString::to_string));
                words.extend(settings.arguments.into_iter().map(|argument| argument.flag));
                for node in settings.nodes {
                    words.push("|".into());
                    words.extend(node.labels.iter().map(ToString::to_string));
                    words.extend(node.taints.iter().map(ToString::to_string));
                    words.extend(node.volumes.iter().map(|each| each.host.display().to_string()));
                }
                words.join(" ")
            }
        };
        text.replace(path.parent().unwrap().to_str().unwrap(), "HERE")
    }

    #[test]
    fn a_file_gives_the_settings_however_it_was_saved() {
        let expected =
            "vxlan 127.0.0.1:8080 --v=2 | tier=web zone=a | tier=web zone=any gpu=:NoSchedule HERE";
        let windows = format!("\u{feff}{}", FILE.replace('\n', "\r\n"));
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [FILE.as_bytes(), windows.as_bytes(), &utf16] {
            assert_eq!(check(file, &[]), expected);
        }
        assert_eq!(check(b"# nothing yet\n", &[]), "direct |");
    }

    #[test]
    fn flags_override_the_file() {
        let flags = ["--nodes=1", "--routing=direct", "--port=90:9", "--node-label=zone=b@0"];
        assert_eq!(check(FILE.as_bytes(), &flags), "direct 127.0.0.1:90 --v=2 | zone=b");
        assert!(check(b"labels: [zone=c@node-2]", &["--pools=3"]).contains("zone=c"));
    }

    #[test]
    fn each_mistake_is_named_with_its_line() {
        let file = "\
node: 3
nodes: [{taint: []}]
routing: vxlna
ports:
  - 8080: 80
labels: {version: 1.10}
taints: [a:NoSchedule@node-1]
no-ingress: true
controlPlaneArgs: {apiserver: [--v=2]}
timeout: soon
";
        let expected = r#"HERE/c.yaml:1: node: unknown key; did you mean "nodes"?
HERE/c.yaml:2: nodes[0].taint: unknown key; did you mean "taints"?
HERE/c.yaml:3: routing: use auto, direct or vxlan
HERE/c.yaml:5: ports[0]: expected one value, with no space after a colon
HERE/c.yaml:6: labels.version: a label's value is text: put it in quotes
HERE/c.yaml:7: taints[0]: there is no node-1: the last is node-0
HERE/c.yaml:8: no-ingress: unknown key; did you mean "noIngress"?
HERE/c.yaml:9: controlPlaneArgs.apiserver[0]: write "apiserver" in full: kube-apiserver
HERE/c.yaml:10: timeout: "soon" is not a length of time, such as 90s or 5m"#;
        assert_eq!(check(file.as_bytes(), &[]), expected);
    }
}
