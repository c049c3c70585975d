//! Three servers, of which any one may be lost, and a snapshot for when all are.

use std::collections::BTreeSet;
use std::io::Write;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use berth_rig::{eventually, scratch, sealed, sh};

use super::refusals::refused;
use super::{Machine, assert_undisturbed, await_output, serve, switch};
use crate::host::{Host, kill};
use crate::kube::Kube;

const FLOATING: &str = "192.0.2.100";

/// Creates ConfigMaps for as long as `trouble` runs, and then finds every one that was acknowledged.
/// `trouble` gets a way to wait until writes succeed.
fn under_writes(kube: &Kube, trouble: impl FnOnce(&dyn Fn())) {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let (acknowledged, is_over) = (Mutex::new(BTreeSet::new()), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _stop = Stop(&is_over);
        scope.spawn(|| {
            for number in (0..20_000).take_while(|_| !is_over.load(Ordering::Relaxed)) {
                let name = format!("write-{number}");
                let create = ["create", "configmap", &name, "--request-timeout=2s"];
                if kube.kubectl(&create).output().unwrap().status.success() {
                    acknowledged.lock().unwrap().insert(format!("configmap/{name}"));
                }
                std::thread::sleep(std::time::Duration::from_millis(100));
            }
        });
        trouble(&|| {
            let (count, began) = (|| acknowledged.lock().unwrap().len(), Instant::now());
            let goal = count() + 3;
            eventually("writes to succeed", || {
                (count() >= goal).then_some(()).ok_or(String::new())
            });
            _ = writeln!(std::io::stderr(), "three more writes after {:.1?}", began.elapsed());
        });
    });
    let stored: BTreeSet<_> =
        kube.run("get configmaps -o name").lines().map(String::from).collect();
    assert_eq!(Vec::from_iter(acknowledged.lock().unwrap().difference(&stored)), [""; 0]);
}

impl Machine {
    /// With no goodbye to anyone: the cable goes first. Its containers run on.
    fn kill(&self) {
        let programs = [
            "agent",
            "node",
            "etcd",
            "kube-apiserver",
            "kube-controller-manager",
            "kube-scheduler",
            "berth-controller",
        ];
        let pids = programs.map(|program| self.pid(program).to_string()).join(" ");
        sh(&format!("ip link set {} nomaster; kill -9 {pids} || true", self.name));
    }

    fn revive(&self) {
        sh(&format!("ip link set {} master lab", self.name));
        self.run("join");
    }

    fn members(&self) -> String {
        let (pki, etcdctl) = (self.file("pki"), self.programs.join("etcdctl"));
        sh(&format!(
            "cd {}; {} --endpoints {}:2379 --cacert etcd-ca.crt --cert etcd-client.crt --key etcd-client.key \
             member list | cut -d, -f3,6 | sort | xargs",
            pki.display(),
            etcdctl.display(),
            self.address
        ))
    }
}

fn three_servers() -> [Machine; 3] {
    switch();
    let servers =
        [("s1", 1), ("s2", 2), ("s3", 3)].map(|(name, number)| Machine::new(name, number));
    servers[0].run(&format!("init --floating-address {FLOATING}"));
    let invitation = servers[0].run("token --server");
    assert!(invitation.starts_with(&format!("berth join {FLOATING}:6443 ")), "{invitation}");
    let (rest, _key) = invitation.trim().rsplit_once(' ').unwrap();
    refused(&servers[1], &format!("{rest} {}", "0".repeat(64)), &["the server key is not the one"]);
    servers[1..].iter().for_each(|server| _ = server.run(&invitation));
    assert_eq!(servers[0].members(), "s1, false s2, false s3, false\n");
    servers
}

#[test]
#[ignore = "it runs three control planes: run make test-machines"]
fn each_server_is_killed_in_turn_and_nothing_is_lost() {
    sealed(|| {
        let servers = three_servers();
        let workers = [("w1", 11), ("w2", 12)].map(|(name, number)| Machine::new(name, number));
        // By one server's own address, so that they must learn of the others.
        let invitation = servers[2].run("token").replace(FLOATING, "192.0.2.1");
        workers.iter().for_each(|worker| _ = worker.run(&invitation));
        let kube = servers[0].kube();
        let pods = ["s1", "s2", "s3", "w1", "w2"].map(|node| serve(&kube, node));

        under_writes(&kube, |await_writes| {
            for server in &servers {
                await_writes();
                server.kill();
                await_writes();
                // The controllers, the scheduler and both workers carry on without it.
                let job = format!("without-{}", server.name);
                let spread = r#"{"spec":{"nodeSelector":{"kubernetes.io/hostname":"NODE"}}}"#;
                for node in ["w1", "w2"] {
                    let run = format!(
                        "run {job}-{node} --image=localhost/busybox:test --restart=Never --overrides={} -- true",
                        spread.replace("NODE", node)
                    );
                    eventually("a pod to be made", || {
                        let made =
                            kube.kubectl(&run.split(' ').collect::<Vec<_>>()).output().unwrap();
                        Some(())
                            .filter(|()| !kube.get(&format!("pod/{job}-{node}")).is_null())
                            .ok_or(format!("{made:?}"))
                    });
                    kube.await_field(&format!("pod/{job}-{node}"), "/status/phase", "Succeeded");
                }
                await_output(&kube, "top pods -n none", "");
                server.revive();
            }
        });
        pods.iter().for_each(|pod| assert_undisturbed(&kube, pod));
        let holders =
            servers.iter().filter(|server| server.sh("ip -br address").contains(FLOATING));
        assert_eq!(holders.count(), 1);

        // With one down, another may not leave. One that will never return goes with its Node.
        servers[2].kill();
        refused(&servers[1], "reset --yes", &["cannot leave etcd", "--force"]);
        await_output(
            &kube,
            "get lease berth-server -n kube-system -o name",
            "lease.coordination.k8s.io/berth-server",
        );
        await_output(&kube, "delete node s3 --ignore-not-found -o name", "node/s3");
        eventually("its member to go", || {
            Some(servers[0].members()).filter(|all| all.contains("s3")).map_or(Ok(()), Err)
        });
    });
}

#[test]
#[ignore = "it runs three control planes: run make test-machines"]
fn a_snapshot_is_restored_in_place_and_on_a_machine_that_was_reset() {
    sealed(|| {
        let (servers, worker) = (three_servers(), Machine::new("w1", 11));
        worker.run(&servers[0].run("token"));
        let (kube, file) = (servers[0].kube(), scratch().join("snapshot"));
        let (pod, restore) =
            (serve(&kube, "w1"), format!("snapshot restore {} --yes", file.display()));
        kube.run("create configmap before");
        servers[1].run(&format!("snapshot save {}", file.display()));
        assert_eq!(sh(&format!("stat -c %a {}", file.display())), "600\n");
        let is_restored = |server: &Machine| {
            assert_eq!(
                kube.run("get configmap before after --ignore-not-found -o name"),
                "configmap/before\n"
            );
            assert_eq!(server.members(), format!("{}, false\n", server.name));
            assert_undisturbed(&kube, &pod);
            kube.apply(crate::host::pod("since", "true", serde_json::json!({"nodeName": "w1"})));
            kube.await_field("pod/since", "/status/phase", "Succeeded");
        };
        kube.run("delete configmap before");
        kube.run("create configmap after");

        refused(&servers[0], &restore, &["another server still runs", "berth reset"]);
        servers[1..].iter().for_each(|server| _ = server.run("reset --yes"));
        await_output(&kube, "get nodes -o jsonpath={.items[*].metadata.name}", "s1 w1");
        sh(&format!("head -c 100000 {0} >{0}.cut", file.display()));
        refused(
            &servers[0],
            &restore.replace(" --yes", ".cut --yes"),
            &["cannot use the snapshot"],
        );
        kube.run("get configmap after");
        servers[0].run(&restore);
        is_restored(&servers[0]);
        servers[1].run(&servers[0].run("token --server"));
        assert_eq!(servers[0].members(), "s1, false s2, false\n");

        // With the majority gone for good, the survivor's own store is the way back.
        kube.run("delete pod since");
        servers[1].kill();
        servers[0].kill();
        sh("ip link set s1 master lab");
        servers[0].run(&format!("snapshot save {}", file.display()));
        servers[..2].iter().for_each(|server| _ = server.run("reset --yes --force"));
        // The worker finds the new server at the floating address.
        servers[2].run(&restore);
        is_restored(&servers[2]);

        servers[0].run("init");
        assert_eq!(servers[0].kube().run("get nodes -o name"), "node/s1\n");
        refused(&worker, &servers[0].run("token"), &["this machine is in another cluster"]);
    });
}

#[test]
#[ignore = "it runs three control planes: run make test-machines"]
fn a_local_cluster_survives_the_loss_of_any_one_of_three_servers() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create_with(&host, &["--servers", "3"]);
        let pod = serve(&kube, "dev-node-0");
        let addresses =
            kube.run("get endpointslice kubernetes -o jsonpath={.endpoints[*].addresses[0]}");
        assert_eq!(addresses.split(' ').count(), 3, "{addresses}");
        under_writes(&kube, |await_writes| {
            for (number, port) in [(0, 2379), (1, 2381), (2, 2383)] {
                // Frozen, since the supervisor would restart what was killed.
                let words = [
                    format!("--name=server-{number}"),
                    format!("--etcd-servers=https://127.0.0.1:{port}"),
                ];
                let pids = words.each_ref().map(|word| crate::host::pids(&[word])).concat();
                let pids = Vec::from_iter(pids.iter().map(u32::to_string)).join(" ");
                sh(&format!("kill -STOP {pids}"));
                await_writes();
                kube.apply(crate::host::pod(&format!("p{number}"), "true", serde_json::json!({})));
                kube.await_field(&format!("pod/p{number}"), "/status/phase", "Succeeded");
                sh(&format!("kill -CONT {pids}"));
                kill(&[&words[1]]);
                await_writes();
            }
        });
        assert_undisturbed(&kube, &pod);
        for verb in ["stop", "start"] {
            berth_rig::run(&mut host.berth(&["cluster", verb, "dev"]));
        }
        kube.run("get pod p2");
    });
}
