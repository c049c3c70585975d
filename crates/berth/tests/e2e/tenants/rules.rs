//! What a tenant's pod may not have, and what it may not see.

use berth_rig::registry::{Options, Registry};
use berth_rig::{HOST_ADDRESS, images, require, run, scratch};
use serde_json::{Value, json};

use super::{Estate, await_event, await_output, in_pod, list, server};
use crate::host::{parts, pod};
use crate::kube::Kube;

pub fn check(estate: &Estate) {
    fields_are_refused(&estate.a);
    pods_are_confined(estate);
    inputs_are_bounded(&estate.a);
    volumes_are_their_own(estate);
    kubelets_tell_only_of_their_own(estate);
    images_are_their_own(estate);
}

#[track_caller]
fn await_refusal(kube: &Kube, pod: &str, rule: &str) {
    await_event(kube, pod, &format!("the tenant rule {rule} "));
    let status = kube.get(&format!("pod/{pod}"))["status"].take();
    assert!(
        status["phase"] == "Pending" && !status.to_string().contains("containerID"),
        "{status}"
    );
}

fn fields_are_refused(kube: &Kube) {
    let secured = |context: Value| json!({"container": {"securityContext": context}});
    let cases = [
        ("privileged", secured(json!({"privileged": true}))),
        ("host-namespaces", json!({"hostNetwork": true})),
        ("host-namespaces", json!({"hostPID": true})),
        ("host-namespaces", json!({"hostIPC": true})),
        ("host-namespaces", json!({"hostUsers": true})),
        ("host-namespaces", json!({"runtimeClassName": "runc"})),
        ("host-path", json!({"volumes": [{"name": "disk", "hostPath": {"path": "/dev/null"}}]})),
        ("capabilities", secured(json!({"capabilities": {"add": ["sys_admin"]}}))),
        ("capabilities", secured(json!({"capabilities": {"add": ["ALL"]}}))),
        (
            "sysctls",
            json!({"securityContext": {"sysctls": [{"name": "kernel.msgmax", "value": "1"}]}}),
        ),
        ("confinement", json!({"securityContext": {"seccompProfile": {"type": "Unconfined"}}})),
        (
            "confinement",
            secured(json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "a"}})),
        ),
        ("confinement", secured(json!({"appArmorProfile": {"type": "Unconfined"}}))),
        (
            "confinement",
            json!({"hostUsers": false, "container": {"securityContext": {"procMount": "Unmasked"}}}),
        ),
    ];
    let name = |index| format!("case-{index}");
    kube.apply(list(cases.iter().enumerate().map(|(index, (_, patch))| {
        let mut pod = pod(&name(index), "true", patch.clone());
        pod["metadata"]["labels"] = json!({"app": "case"});
        pod
    })));
    for (index, (rule, _)) in cases.iter().enumerate() {
        await_refusal(kube, &name(index), rule);
    }
    await_output(&mut kube.kubectl(&["get", "pod", "case-0"]), "TenantRuleBroken");
    kube.run("delete pods -l app=case");

    kube.run(&format!("debug web --image={} --profile=sysadmin --container=late", images::BUSYBOX));
    await_event(kube, "web", "rule privileged forbids spec.ephemeralContainers{late}");
}

fn pods_are_confined(estate: &Estate) {
    let script = "echo $(cat /proc/self/uid_map; grep Seccomp: /proc/1/status)";
    let [system, a, b] = estate.all().map(|(_, kube)| run(&mut in_pod(kube, "web", script)));
    assert_eq!(system, "0 0 4294967295 Seccomp: 0\n");
    assert_eq!([a, b], ["0 1879113728 65536 Seccomp: 2\n", "0 1879179264 65536 Seccomp: 2\n"]);
    assert_eq!(estate.a.get("pod/web")["spec"].get("hostUsers"), None);
}

/// One small pod can name a large value any number of times.
fn inputs_are_bounded(kube: &Kube) {
    let data = json!({"key": "x".repeat(100_000)});
    let items = (0..200).map(|index| json!({"key": "key", "path": index.to_string()}));
    let files = json!({
        "volumes": [{"name": "all", "configMap": {"name": "large", "items": Vec::from_iter(items)}}],
        "container": {"volumeMounts": [{"name": "all", "mountPath": "/all"}]},
    });
    let source = json!({"configMapRef": {"name": "large"}});
    kube.apply(list([
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "large"}, "data": data}),
        pod("files", "true", files),
        pod("variables", "true", json!({"container": {"envFrom": vec![source; 100]}})),
    ]));
    await_event(kube, "files", "a tenant's pod may have 16 MiB of such files");
    await_event(kube, "variables", "its variables have more than 6 MiB");
    kube.run("delete pod files variables");
}

fn claim(name: &str, mut spec: Value) -> Value {
    spec["accessModes"] = json!(["ReadWriteOnce"]);
    spec["resources"] = json!({"requests": {"storage": "1Mi"}});
    json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec})
}

/// A patch that mounts the claim `name` at `/data`.
fn mounting(name: &str) -> Value {
    json!({
        "volumes": [{"name": "data", "persistentVolumeClaim": {"claimName": name}}],
        "container": {"volumeMounts": [{"name": "data", "mountPath": "/data"}]},
    })
}

/// Leaves the pod `keeper` in `b`, whose claim has the file `secret`.
fn volumes_are_their_own(Estate { a, b, .. }: &Estate) {
    let mut keeper = server("keeper", 0, "b", mounting("data"));
    keeper["spec"]["nodeName"].take();
    keeper["spec"]["nodeSelector"] = json!({"berth/pool": "pool-0"});
    b.apply(list([claim("data", json!({})), keeper]));
    super::address_of(b, "keeper");
    assert_eq!(
        run(&mut in_pod(b, "keeper", "echo kept >/data/secret; stat -c %u /data/secret")),
        "0\n"
    );
    let theirs = b.run("get pv -o jsonpath={.items[0].spec.local.path}");

    let roundabout = theirs.replace("/volumes/b/", "/volumes/a//");
    let linux = json!({"matchExpressions": [{"key": "kubernetes.io/os", "operator": "Exists"}]});
    for (name, kind, path) in
        [("etc", "hostPath", "/etc"), ("theirs", "local", &theirs), ("odd", "local", &roundabout)]
    {
        let spec = json!({
            kind: {"path": path},
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Mi"},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [linux]}},
        });
        a.apply(list([
            json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": name}, "spec": spec}),
            claim(name, json!({"volumeName": name, "storageClassName": ""})),
            server(name, 0, "a", mounting(name)),
        ]));
    }
    for name in ["etc", "theirs", "odd"] {
        await_refusal(a, name, "host-path");
    }
    a.run("delete pod etc theirs odd");

    // Upstream's controller manager deletes the path of such a volume, on its own machine.
    let victim = scratch().join("tmp/victim");
    std::fs::create_dir_all(&victim).unwrap();
    let spec = json!({
        "hostPath": {"path": victim},
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Mi"},
        "persistentVolumeReclaimPolicy": "Delete",
        "claimRef": {"namespace": "default", "name": "gone", "uid": "gone"},
    });
    a.apply(json!({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": "released"}, "spec": spec}));
    await_event(a, "released", "read-only file system");
    assert!(victim.exists());
}

fn kubelets_tell_only_of_their_own(estate: &Estate) {
    let Estate { a, b, .. } = estate;
    let ask = |kube: &Kube, path| {
        parts(
            kube.kubectl(&["get", "--raw", &format!("/api/v1/nodes/dev-node-0/proxy/{path}")])
                .output()
                .unwrap(),
        )
    };
    for path in ["pods", "stats/summary", "metrics/resource"] {
        let [own, other] = [b, a].map(|kube| ask(kube, path).1);
        assert!(
            own.contains("keeper") && other.contains("client") && !other.contains("keeper"),
            "{other}"
        );
    }
    assert!(!ask(a, "metrics").1.contains("kubelet_started_containers_total"));
    let logs = "containerLogs/default/keeper/main";
    assert_eq!((ask(b, logs).0, ask(a, logs).0), (0, 1));
    await_output(&mut b.kubectl(&["top", "pod", "keeper"]), "keeper  ");

    // Its administrator's certificate opens its own kubelet port, and no other.
    let folder = scratch();
    for (file, field) in [("crt", "certificate"), ("key", "key")] {
        let data =
            a.run(&format!("config view --raw -o jsonpath={{.users[0].user.client-{field}-data}}"));
        berth_rig::sh(&format!("echo {data} | base64 -d >{}/{file}", folder.display()));
    }
    let answers = [16001, 16002, 10250].map(|port| {
        let mut curl = require("curl", "curl");
        curl.current_dir(&folder).args(["-skf", "--cert", "crt", "--key", "key"]);
        curl.arg(format!("https://{}:{port}/pods", estate.node_address(0)))
            .output()
            .unwrap()
            .status
            .success()
    });
    assert_eq!(answers, [true, false, false]);
}

fn images_are_their_own(Estate { host, a, b, .. }: &Estate) {
    let login = Some(("b".into(), "swordfish".into()));
    let registry =
        Registry::start_with(Options { address: Some(HOST_ADDRESS), login, ..Options::default() });
    let settings = format!("mirrors: {{'{0}': {{endpoint: ['http://{0}']}}}}", registry.host());
    std::fs::write(host.state.join("registries.yaml"), settings).unwrap();
    let image = registry.push(&images::busybox_archive(&scratch()), "private:1");
    let of = |name, image: &str| {
        let container = json!({"image": image, "imagePullPolicy": "IfNotPresent"});
        server(
            name,
            0,
            "private",
            json!({"container": container, "imagePullSecrets": [{"name": "login"}]}),
        )
    };
    let server = registry.host();
    b.run(&format!("create secret docker-registry login --docker-server={server} --docker-username=b --docker-password=swordfish"));
    b.apply(of("private", &image));
    super::address_of(b, "private");
    a.apply(of("private", &image));
    await_event(a, "private", "Failed");
    assert_eq!(a.get("pod/private")["status"]["phase"], "Pending");
    assert!(!a.get("node/dev-node-0").to_string().contains("/private"));

    let inner = Registry::start();
    a.apply(of("inner", &format!("{}/any", inner.host())));
    await_refusal(a, "inner", "node-services");
    assert!(!inner.log().contains("/v2/"), "{}", inner.log());
    a.apply(of("office", "192.168.77.1:5000/any"));
    await_refusal(a, "office", "outside-vpc");
    a.run("delete pod private inner office");
    b.run("delete pod private");
}
