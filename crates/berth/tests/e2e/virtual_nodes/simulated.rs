//! Simulated nodes, beside a real one and under the real scheduler and controllers.

use std::collections::BTreeSet;

use berth_rig::{run, scratch, sealed};
use serde_json::{Value, json};

use super::{Daemon, await_kubectl, await_text, check_a_daemon_set_is_held, node, workload};
use crate::host::{Host, parts};
use crate::join::start_control_plane;
use crate::kube::Kube;

const READY: &str = r#"get nodes -l berth/provider=simulated -o jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#;

fn on_simulated_nodes() -> Value {
    json!({"nodeSelector": {"berth/provider": "simulated"}, "tolerations": [{"key": "virtual-kubelet.io/provider", "operator": "Exists"}]})
}

fn scale(kube: &Kube, replicas: u32) -> BTreeSet<String> {
    kube.run(&format!("scale deployment/web --replicas={replicas}"));
    kube.await_field("deployment/web", "/status/readyReplicas", replicas);
    kube.run("get pods -l app=web -o jsonpath={.items[*].status.podIP}")
        .split(' ')
        .map(String::from)
        .collect()
}

#[test]
fn simulated_nodes_serve_a_cluster_and_its_tenant() {
    sealed(|| {
        let host = Host { state: scratch() };
        let kube = Kube::create_with(&host, &["--pools=1"]);
        run(&mut host.berth(&["tenant", "create", "red", "--pools=pool-0", "--quota=cpu=3"]));
        let red = kube.tenant("red");
        let flags = "--provider simulated --nodes 4 --pools 2 --tenants red --capacity cpu=4";
        let daemon = Daemon::start(&mut node(&host, &kube.kubeconfig, flags));
        await_kubectl(&kube, READY, |said| said == "True True True True");
        await_kubectl(&red, READY, |said| said == "True True");
        let shown = kube.get("node/simulated-3");
        assert_eq!(shown["metadata"]["labels"]["berth/pool"], "pool-1");
        assert!(
            shown["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap().ends_with(".simulated")
        );
        await_text(
            &kube,
            "get node simulated-3 -o jsonpath={.spec.taints}",
            "virtual-kubelet.io/provider",
        );
        await_text(&kube, "get leases -n kube-node-lease", "simulated-3");

        // kube-proxy's tolerations, and an agent that is meant for these nodes.
        let anywhere = json!({"tolerations": [{"operator": "Exists"}], "nodeSelector": {"berth/pool": "pool-1"}});
        kube.apply(workload("DaemonSet", "proxy", anywhere));
        let held = check_a_daemon_set_is_held(&kube, "simulated-3");
        let mut agent = on_simulated_nodes();
        agent["nodeSelector"]["berth/pool"] = "pool-1".into();
        kube.apply(workload("DaemonSet", "agent", agent));
        kube.await_field("daemonset/agent", "/status/numberReady", 2);

        kube.apply(workload("Deployment", "web", on_simulated_nodes()));
        let before = scale(&kube, 8);
        assert_eq!(before.len(), 8, "{before:?}");
        await_text(&kube, "describe pods -l app=web", "simulated: no container runs");
        // This API server verifies kubelets' certificates.
        await_text(&kube, "logs deployment/web", "the simulated provider does not support logs");

        // The next process keeps each address, gives none twice, and repeats no event.
        drop(daemon);
        let _daemon = Daemon::start(&mut node(&host, &kube.kubeconfig, flags));
        let after = scale(&kube, 12);
        assert!(after.len() == 12 && after.is_superset(&before), "{before:?} {after:?}");
        assert_eq!(check_a_daemon_set_is_held(&kube, "simulated-3"), held);
        kube.run("delete deployment/web daemonset/proxy daemonset/agent --cascade=foreground");

        // The tenant has its quota of its own pool, and `system` what that leaves.
        let mut spec = on_simulated_nodes();
        spec["nodeName"] = "simulated-0".into();
        red.apply(workload("Deployment", "web", spec));
        assert_eq!(scale(&red, 5).len(), 5);
        red.await_field("node/simulated-0", "/status/allocatable/cpu", "3");
        kube.await_field("node/simulated-0", "/status/allocatable/cpu", "3500m");
        await_kubectl(
            &kube,
            "get tenant red -o jsonpath={.status.phase},{.status.nodes}",
            |said| said == "Ready,1",
        );

        let mut job = workload("Job", "once", on_simulated_nodes());
        job["apiVersion"] = "batch/v1".into();
        job["spec"]["selector"].take();
        job["spec"]["template"]["spec"]["restartPolicy"] = "Never".into();
        job["spec"]["template"]["metadata"]["annotations"] =
            json!({"berth/simulated-lifetime": "1s"});
        kube.apply(job);
        kube.await_field("job/once", "/status/succeeded", 1);

        let mut usurper =
            node(&host, &kube.kubeconfig, "--provider simulated --node-name dev-node-0");
        let (status, _, stderr) = parts(usurper.output().unwrap());
        assert!(status == 1 && stderr.contains("the Node dev-node-0 exists"), "{stderr}");
    });
}

#[test]
fn one_simulated_node_needs_only_a_nodes_rights() {
    sealed(|| {
        let (host, folder) = (Host { state: scratch() }, scratch());
        let kube = start_control_plane(&host, &folder);
        let identity = folder.join("node.conf");
        let (status, _, stderr) =
            parts(node(&host, &identity, "--provider simulated --nodes 2").output().unwrap());
        assert!(status == 1 && stderr.contains("or an administrator's"), "{stderr}");

        let _daemon = Daemon::start(&mut node(&host, &identity, "--provider simulated"));
        let first = kube.await_field("node/worker", "/metadata/labels/type", "virtual-kubelet");
        kube.apply(crate::host::pod("web", "true", json!({"nodeName": "worker"})));
        kube.await_field("pod/web", "/status/phase", "Running");
        await_text(&kube, "logs web", "the simulated provider does not support logs");
        await_text(&kube, "exec web -- true", "the simulated provider does not support exec");
        kube.run("delete pod web");

        kube.run("delete --wait=false node worker");
        let old = first["metadata"]["uid"].as_str().unwrap();
        let uid = await_kubectl(&kube, "get nodes -o jsonpath={.items[*].metadata.uid}", |uid| {
            uid.len() == old.len() && uid != old
        });
        await_text(&kube, "get lease worker -n kube-node-lease -o json", &uid);
    });
}
