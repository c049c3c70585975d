//! Pods on a local cluster, through stock kubectl.

use std::fs;

use berth_rig::registry::Registry;
use berth_rig::{eventually, images, run, scratch, sealed, sh};
use serde_json::json;

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, feed, kill, parts, pod, succeeded};
use crate::kube::Kube;

#[test]
fn a_cluster_runs_what_kubectl_asks_for() {
    sealed(|| {
        let (host, registry) = (Host::new(), Registry::start());
        let image = registry.push(&images::busybox_archive(&scratch()), "busybox:1");
        let before = footprint();
        let kube = Kube::create(&host);

        check_the_node(&kube);
        check_a_deployment(&host, &kube, &image);
        check_the_kubelet_api(&kube);
        check_a_held_pod(&kube);
        check_a_static_pod(&host, &kube);
        check_berths_own_commands(&host);
        kube.run(&format!("create deployment named --image {image} -- sleep 600"));
        kube.run("rollout status deployment/named --timeout=60s");
        let exec = ["exec", "deployment/named", "--cluster=dev", "--", "hostname"];
        assert!(run(&mut host.berth(&exec)).starts_with("named-"));

        // With pods still running.
        run(&mut host.berth(&["cluster", "delete", "dev"]));
        assert_leaves(&before);
    });
}

#[track_caller]
fn await_output(kube: &Kube, arguments: &str, expected: &str) {
    eventually(expected, || {
        let (_, stdout, stderr) =
            parts(kube.kubectl(&arguments.split(' ').collect::<Vec<_>>()).output().unwrap());
        stdout.contains(expected).then_some(()).ok_or(stdout + &stderr)
    });
}

fn check_the_node(kube: &Kube) {
    let node = kube.get("node/dev-node-0");
    assert_eq!(node["status"]["capacity"]["cpu"], sh("nproc").trim());
    let conditions = kube.run("get node dev-node-0 -o jsonpath={.status.conditions[*].type}");
    for kind in ["Ready", "MemoryPressure", "DiskPressure", "PIDPressure"] {
        assert!(conditions.contains(kind), "{conditions}");
    }
    await_output(
        kube,
        "get lease -n kube-node-lease dev-node-0 -o jsonpath={.spec.holderIdentity}",
        "dev-node-0",
    );
}

fn check_a_deployment(host: &Host, kube: &Kube, image: &str) {
    let account = "/var/run/secrets/kubernetes.io/serviceaccount";
    let script = format!(
        "cat {account}/token; echo; cat {account}/namespace; echo \" $KUBERNETES_SERVICE_HOST\"; sleep 600"
    );
    let spec = &pod(
        "web",
        &script,
        json!({"restartPolicy": "Always", "container": {"image": image}}),
    )["spec"];
    let labels = json!({"app": "web"});
    kube.apply(json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"},
        "spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}}}));
    kube.await_field("deployment/web", "/status/readyReplicas", 1);
    await_output(kube, "logs deployment/web", "default 10.96.0.1\n");
    for event in [
        "Pulling image",
        "Successfully pulled image",
        "Created container: main",
        "Started container main",
    ] {
        await_output(kube, "describe pods", event);
    }

    let token = kube.run("logs deployment/web").lines().next().unwrap().to_owned();
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": token}});
    let user = feed(
        &mut kube.kubectl(&["create", "-f", "-", "-o", "jsonpath={.status.user.username}"]),
        review.to_string(),
    );
    assert_eq!(succeeded(user), "system:serviceaccount:default:default");

    // The supervisor starts another daemon, which adopts the first replica and starts the others.
    let containers = "get pods -o jsonpath={.items[*].status.containerStatuses[0].containerID}";
    let first = kube.run(containers);
    kill(&["--node-name", "dev-node-0"]);
    kube.run("scale deployment/web --replicas=3");
    kube.await_field("deployment/web", "/status/readyReplicas", 3);
    assert!(kube.run(containers).contains(&first));

    kube.run("delete deployment/web --cascade=foreground");
    assert_eq!(kube.run("get pods -o name"), "");
    let pods = host.state.join("clusters/dev/nodes/dev-node-0/pods");
    eventually("their folders to go", || {
        fs::read_dir(&pods).unwrap().next().map_or(Ok(()), |left| Err(format!("{left:?}")))
    });
}

fn check_the_kubelet_api(kube: &Kube) {
    let address = kube.run("get node dev-node-0 -o jsonpath={.status.addresses[0].address}");
    let status = |token: &str| {
        let header = if token.is_empty() {
            String::new()
        } else {
            format!("-H 'Authorization: Bearer {token}'")
        };
        sh(&format!(
            "curl -skm 30 -o /dev/null -w %{{http_code}} {header} https://{address}:10250/pods"
        ))
    };
    let token = kube.run("create token default");
    assert_eq!([status(""), status("forged"), status(token.trim())], ["401", "401", "403"]);
    kube.run("create clusterrolebinding reader --clusterrole=system:kubelet-api-admin --serviceaccount=default:default");
    eventually("the role to count", || {
        Some(status(token.trim())).filter(|status| status == "200").ok_or(String::new())
    });
}

fn check_a_held_pod(kube: &Kube) {
    let mounted = json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]});
    kube.apply(pod("csi", "true", json!({"container": mounted, "volumes": [{"name": "data", "csi": {"driver": "disk.test"}}]})));
    await_output(kube, "get pod csi", "UnsupportedPodField");
    await_output(kube, "describe pod csi", "berth cannot honour spec.volumes[0].csi");
    kube.run("delete pod csi");

    kube.apply(pod(
        "late",
        "cat /data/key; sleep 600",
        json!({"container": mounted, "volumes": [{"name": "data", "configMap": {"name": "late"}}]}),
    ));
    await_output(kube, "get pod late", "ConfigMissing");
    await_output(
        kube,
        "describe pod late",
        "configmap \"late\" not found. Evidence: the pod needs it",
    );
    await_output(kube, "describe pod late", "Fix: create it in the namespace default");
    kube.run("create configmap late --from-literal=key=here");
    kube.await_field("pod/late", "/status/phase", "Running");
}

fn check_a_static_pod(host: &Host, kube: &Kube) {
    let file = host.state.join("clusters/dev/nodes/dev-node-0/manifests/agent.yaml");
    let write = |word: &str| {
        fs::write(&file, pod("agent", &format!("echo {word}; sleep 600"), json!({})).to_string())
            .unwrap()
    };
    let (mirror, id) = ("pod/agent-dev-node-0", "/status/containerStatuses/0/containerID");
    write("one");
    let first = kube.await_field(mirror, "/status/phase", "Running");
    await_output(kube, "logs agent-dev-node-0", "one");

    // Neither deleting the mirror nor a mistake in the file stops the pod.
    fs::write(&file, "kind: [").unwrap();
    await_output(kube, "describe node dev-node-0", "agent.yaml as a static pod");
    let second = kube.replace_pod("agent-dev-node-0");
    assert_eq!(second.pointer(id).unwrap(), first.pointer(id).unwrap());

    write("two");
    await_output(kube, "logs agent-dev-node-0", "two");
    fs::remove_file(&file).unwrap();
    kube.run(&format!("wait --for=delete --timeout=60s {mirror}"));
}

fn check_berths_own_commands(host: &Host) {
    let berth = |arguments: &[&str]| host.berth(&[arguments, &["--cluster", "dev"]].concat());
    let manifest = pod("own", "echo mine; sleep 600", json!({})).to_string();
    let mistaken = format!("{manifest}\n{}", pod("bad", "true", json!({"restartPolicy": "Often"})));
    let (status, _, stderr) = parts(feed(&mut berth(&["apply", "-f", "-"]), mistaken));
    assert!(
        status == 2 && stderr.contains(":2: ") && stderr.contains("spec.restartPolicy"),
        "{stderr}"
    );
    assert!(!run(&mut berth(&["get", "pods"])).contains("own"));

    assert_eq!(succeeded(feed(&mut berth(&["apply", "-f", "-"]), &manifest)), "pod/own applied\n");
    eventually("its log", || {
        Some(parts(berth(&["logs", "own"]).output().unwrap()).1)
            .filter(|log| log == "mine\n")
            .ok_or(String::new())
    });
    let refusal = |arguments: &[&str]| parts(berth(arguments).output().unwrap()).2;
    assert_eq!(refusal(&["logs", "absent"]), "error: pods \"absent\" not found\n");
    let version = json!({"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": {"type": "object"}}});
    let definition = json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": "boats.dock.test"},
        "spec": {"group": "dock.test", "scope": "Cluster", "names": {"plural": "boats", "kind": "Boat"}, "versions": [version]}});
    let both = format!(
        "{definition}\n{}",
        json!({"apiVersion": "dock.test/v1", "kind": "Boat", "metadata": {"name": "one"}})
    );
    assert!(
        succeeded(feed(&mut berth(&["apply", "-f", "-"]), &both))
            .ends_with("boat.dock.test/one applied\n")
    );
    succeeded(feed(&mut berth(&["delete", "--ignore-not-found", "-f", "-"]), &both));
    assert!(run(&mut berth(&["get", "nodes"])).contains("dev-node-0   Ready"));
    assert_eq!(succeeded(feed(&mut berth(&["delete", "-f", "-"]), &manifest)), "pod/own deleted\n");
}
