//! Seeded faults on a cluster of three nodes and two tenants, while pods come and go.
//!
//! A round starts some pods under one fault and deletes them under another. After each half, all
//! that should have been spared is checked. `BERTH_CHAOS_SEED` and `BERTH_CHAOS_ROUNDS` set the
//! long run. A seed fixes the faults and their delays, though not how the kernel schedules.

mod cutter;
mod faults;
mod node;
mod remains;
mod workload;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Instant;

use berth_rig::{images, run, scratch, sealed, sh};

use self::cutter::Cutter;
use self::faults::Fault;
use self::node::Node;
use self::workload::Tenant;
use crate::dice::Dice;
use crate::footprint::{assert_leaves, footprint};
use crate::host::Host;
use crate::kube::Kube;

/// A full disk is to be lived through, not cured by ending the pods.
const NO_EVICTION: &str =
    "nodefs.available<0,imagefs.available<0,nodefs.inodesFree<0,imagefs.inodesFree<0";

#[test]
fn each_kind_of_fault_is_survived() {
    sealed(|| {
        let mut faults = Fault::ALL.into_iter().cycle();
        survive(1, Fault::ALL.len().div_ceil(2), |_| faults.next().unwrap());
    });
}

#[test]
#[ignore = "takes most of an hour: run `make test-chaos`"]
fn random_faults_are_survived() {
    sealed(|| {
        let setting = |name, usual| std::env::var(name).map_or(usual, |it| it.parse().unwrap());
        let (seed, rounds) = (setting("BERTH_CHAOS_SEED", 1), setting("BERTH_CHAOS_ROUNDS", 1000));
        survive(seed as u64, rounds, Fault::draw);
    });
}

struct Cluster {
    host: Host,
    nodes: [Node; 3],
    tenants: [Tenant; 3],
    cutter: Cutter,
}

fn survive(seed: u64, rounds: usize, mut draw: impl FnMut(&mut Dice) -> Fault) {
    let (host, cutter) = (Host { state: scratch() }, Cutter::start());
    give_disk(&host.state.join("images"), "256m");
    run(host.berth(&["image", "import"]).arg(images::busybox_archive(&scratch())));
    let before = footprint();
    let cluster = Cluster::create(host, cutter);
    let rest = cluster.nodes.each_ref().map(|node| remains::at_rest(&cluster, node));

    let (mut dice, mut struck, began) = (Dice(seed), BTreeMap::new(), Instant::now());
    for round in 0..rounds {
        let (node, faults) = (dice.below(3), [draw(&mut dice), draw(&mut dice)]);
        println!(
            "{:.0?}: round {round} of seed {seed}, {faults:?} on node {node}",
            began.elapsed()
        );
        let pulled = faults.contains(&Fault::CutPull).then_some(cluster.cutter.image.as_str());
        // A pull can be cut only while pods start.
        let [starting, ending] = if pulled.is_some() && faults[0] != Fault::CutPull {
            [faults[1], faults[0]]
        } else {
            faults
        };
        let pods = workload::visitors(round, node, pulled, &mut dice);
        let mut strike = |fault: Fault, work: &(dyn Fn(&Tenant) + Sync)| {
            let work = || cluster.in_each_tenant(work);
            let has_struck = fault.strike(&cluster, &cluster.nodes[node], &mut dice, work);
            *struck.entry(fault).or_insert(0) += usize::from(has_struck);
        };

        strike(starting, &|tenant| tenant.receive(&pods));
        cluster.in_each_tenant(&|tenant| tenant.check(node, starting));
        strike(ending, &|tenant| tenant.dismiss(&pods));
        cluster.in_each_tenant(&|tenant| tenant.check(node, ending));
        pulled.inspect(|image| _ = run(&mut cluster.host.berth(&["image", "remove", image])));
        remains::await_only(&cluster, &cluster.nodes[node], &rest[node]);
    }
    println!("{rounds} rounds in {:.0?}, in which these struck: {struck:?}", began.elapsed());

    for (node, rest) in cluster.nodes.iter().zip(&rest) {
        remains::await_only(&cluster, node, rest);
    }
    for node in &cluster.nodes {
        sh(&format!("! mountpoint -q {0} || umount --lazy {0}", node.folder.display()));
    }
    run(&mut cluster.host.berth(&["cluster", "delete", "dev"]));
    assert_leaves(&before);
}

/// One that can be filled without harm to the control planes.
fn give_disk(folder: &Path, size: &str) {
    let folder = folder.display();
    sh(&format!("mkdir -p {folder}; mount -t tmpfs -o size={size},nr_inodes=4096 disk {folder}"));
}

impl Cluster {
    fn create(host: Host, cutter: Cutter) -> Self {
        let mut create = host.berth(&["cluster", "create", "dev", "--tenants=a,b", "--no-ingress"]);
        let system = Kube::bring_up(&host, create.env("BERTH_EVICTION_HARD", NO_EVICTION));
        let nodes = [0, 1, 2].map(|index| Node::new(&host, index));
        for node in &nodes[1..] {
            give_disk(&node.folder, "64m");
            run(&mut host.berth(&["cluster", "add-node", "dev"]));
        }
        let kubes = [("a", system.tenant("a")), ("b", system.tenant("b")), ("system", system)];
        let tenants = kubes.map(|(name, kube)| Tenant::settle(name, &kube));
        let cluster = Self { host, nodes, tenants, cutter };
        cluster.in_each_tenant(&Tenant::await_residents);
        cluster
    }

    fn in_each_tenant(&self, work: &(dyn Fn(&Tenant) + Sync)) {
        std::thread::scope(|scope| {
            self.tenants.iter().for_each(|tenant| _ = scope.spawn(move || work(tenant)));
        });
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let tails = "for log in logs/*node-?.log nodes/*/runtime/keeper.log; do
                echo $log; grep -v INFO $log | uniq -c -s 28 | tail -n 12 | cut -c -400; done";
            println!("{}", sh(&format!("cd {}/clusters/dev; {tails}", self.host.state.display())));
        }
    }
}
