//! All that a pod could leave on a node: processes, mounts, namespaces, links, rules, cgroups, files.

use std::collections::BTreeMap;

use berth_rig::{eventually, sh};

use super::Cluster;
use super::node::{Node, within};

/// Each line, with how often it occurs.
pub type Inventory = BTreeMap<String, usize>;

/// What there is on the host and on `node` with only the residents, once two looks agree.
pub fn at_rest(cluster: &Cluster, node: &Node) -> Inventory {
    let mut last = Inventory::new();
    eventually("the node to rest", || {
        std::thread::sleep(std::time::Duration::from_millis(300));
        let earlier = std::mem::replace(&mut last, take(cluster, node));
        (earlier == last).then_some(earlier).ok_or(String::new())
    })
}

pub fn await_only(cluster: &Cluster, node: &Node, rest: &Inventory) {
    eventually("nothing to remain", || {
        let found = take(cluster, node);
        let lacking = |from: &Inventory, other: &Inventory| {
            Vec::from_iter(
                from.iter()
                    .filter(|(it, n)| other.get(*it) != Some(n))
                    .map(|(it, n)| format!("{n} of {it}")),
            )
        };
        let (more, less) = (lacking(&found, rest), lacking(rest, &found));
        (found == *rest).then_some(()).ok_or(format!("found {more:#?} in place of {less:#?}"))
    });
}

fn take(cluster: &Cluster, node: &Node) -> Inventory {
    let host = sh(&format!(
        "cd /sys/fs/cgroup; find . -type d 2>/dev/null || true
        ps -eo comm= | grep -x -e httpd -e pause -e true
        cd {}/images; find work leases -mindepth 1 2>/dev/null || true",
        cluster.host.state.display()
    ));
    let uids = Vec::from_iter(cluster.tenants.iter().flat_map(|tenant| tenant.uids()));
    let mut inventory = Inventory::new();
    for line in host.lines().map(String::from).chain(on_node(node)) {
        // A resident's own files change, as its token is renewed.
        let is_own_file = uids.iter().any(|uid| line.contains(uid));
        *inventory.entry(line).or_default() += usize::from(!is_own_file);
    }
    inventory.retain(|_, count| *count > 0);
    inventory
}

fn on_node(node: &Node) -> Vec<String> {
    let (daemon, keeper, folder) = (node.daemon(), node.keeper(), node.folder.display());
    let mut text = sh(&format!(
        "exec 2>/dev/null; set +e; cut -d ' ' -f 5 /proc/{daemon}/mountinfo
        readlink /proc/{keeper}/fd/* | grep -e '^net:' -e '^mnt:' -e '^{folder}/pods'
        cd /proc/{daemon}/root{folder} && find . ! -name ports.json; true"
    ));
    for network in node.networks() {
        text += &within(
            network,
            "printf 'link\\nroute show table all\\nrule\\n' | ip -4 -brief -batch -
            nft --stateless list ruleset | tr ',{}' '\\n'",
        );
    }
    // A set's elements come in any order, and are wrapped where the line is full.
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.map(|line| format!("{}: {line}", node.name)).collect()
}
