//! Volumes that outlive or reach beyond their pod, and the controller of a new cluster.

use std::fs;
use std::path::{Path, PathBuf};

use berth_rig::{eventually, images, run, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, feed, kill, parts, pod};
use crate::kube::Kube;

const WAITING: &str = "/status/containerStatuses/0/state/waiting";

#[test]
fn a_new_cluster_has_storage_and_metrics() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create(&host);
        assert_eq!(kube.get("runtimeclass/crun")["handler"], "crun");
        check_a_stateful_set(&kube);
        check_reclaiming(&kube);
        check_an_ephemeral_volume(&kube);
        check_an_operators_volumes(&host, &kube);
        check_held_pods(&kube);
        check_token_renewal(&kube);
        check_metrics(&kube);
    });
}

/// One replica of the pod `spec`, with a claim `data` of the default class.
pub fn stateful_set(name: &str, spec: Value) -> Value {
    let labels = json!({"app": name});
    json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": name}, "spec": {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": spec},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": request()}],
    }})
}

fn request() -> Value {
    json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}})
}

/// A sleeping pod with `volume` at `/data`. `patch` is as for [`pod`].
fn mounting(name: &str, mut volume: Value, mut patch: Value) -> Value {
    volume["name"] = "data".into();
    patch["volumes"] = json!([volume]);
    patch["container"]["volumeMounts"] = json!([{"name": "data", "mountPath": "/data"}]);
    pod(name, "sleep 600", patch)
}

fn claim(name: &str) -> Value {
    json!({"persistentVolumeClaim": {"claimName": name}})
}

fn exec(kube: &Kube, name: &str, script: &str) -> String {
    kube.await_field(&format!("pod/{name}"), "/status/phase", "Running");
    run(&mut kube.kubectl(&["exec", name, "--", "sh", "-ec", script]))
}

/// The PersistentVolume of a claim, as `pv/NAME`, and its folder.
fn volume_of(kube: &Kube, claim: &str) -> (String, PathBuf) {
    let claim = kube.await_field(&format!("pvc/{claim}"), "/status/phase", "Bound");
    let name = format!("pv/{}", claim["spec"]["volumeName"].as_str().unwrap());
    let folder = kube.get(&name)["spec"]["local"]["path"].as_str().unwrap().into();
    (name, folder)
}

#[track_caller]
fn await_text(expected: &str, text: impl Fn() -> String) {
    eventually(expected, || match text() {
        found if found.contains(expected) => Ok(()),
        found => Err(found),
    });
}

/// All that kubectl prints, whether or not it succeeds.
fn printed(kube: &Kube, arguments: &str) -> String {
    let (_, stdout, stderr) =
        parts(kube.kubectl(&Vec::from_iter(arguments.split(' '))).output().unwrap());
    stdout + &stderr
}

fn check_a_stateful_set(kube: &Kube) {
    let user = json!({"restartPolicy": "Always", "securityContext": {"runAsUser": 1000}});
    let mut spec = mounting("", json!({}), user)["spec"].take();
    spec["volumes"].take();
    kube.apply(stateful_set("set", spec));
    exec(kube, "set-0", "echo kept >/data/file");
    kube.replace_pod("set-0");
    assert_eq!(exec(kube, "set-0", "cat /data/file"), "kept\n");
}

fn check_metrics(kube: &Kube) {
    kube.apply(pod("idle", "sleep 600", json!({})));
    kube.run("label pod idle app=idle");
    await_text("MEMORY(bytes)", || printed(kube, "top pods -l app=idle"));
    await_text("MEMORY(bytes)", || printed(kube, "top nodes"));
    let row = kube.run("top nodes --no-headers");
    assert!(row.starts_with("dev-node-0") && row.contains("Mi"), "{row}");
    assert_eq!(kube.run("top pods --no-headers -l app=idle").lines().count(), 1);
    assert!(printed(kube, "top pods -l app=other").starts_with("No resources"));
    assert!(kube.run("top pod idle --containers").contains("main"));
    assert!(printed(kube, "top pod absent").contains("NotFound"));
    assert!(printed(kube, "top nodes --as nobody").contains("Forbidden"));
    for right in ["list secrets", "get nodes --subresource proxy"] {
        let answer = printed(kube, &format!("auth can-i -A {right} --as berth:controller"));
        assert!(answer.starts_with("no"), "{right}: {answer}");
    }
    // This hangs while any aggregated API is unhealthy.
    kube.run("create namespace brief");
    kube.run("delete namespace brief --timeout=60s");
}

fn check_reclaiming(kube: &Kube) {
    let (volume, folder) = volume_of(kube, "data-set-0");
    assert_eq!(fs::read_to_string(folder.join("file")).unwrap(), "kept\n");
    kube.run(&format!(
        r#"patch {volume} -p {{"spec":{{"persistentVolumeReclaimPolicy":"Retain"}}}}"#
    ));
    kill(&["controller", "--kubeconfig=pki/berth-controller.kubeconfig"]);
    kube.run("delete statefulset/set pvc/data-set-0 --timeout=60s");
    kube.await_field(&volume, "/status/phase", "Released");
    kube.run(&format!("delete {volume} --timeout=60s"));
    assert!(folder.join("file").exists());
}

fn check_an_ephemeral_volume(kube: &Kube) {
    let volume = json!({"ephemeral": {"volumeClaimTemplate": {"spec": request()}}});
    kube.apply(mounting("brief", volume, json!({})));
    exec(kube, "brief", "mkdir /data/folder; touch /data/folder/file");
    let (volume, folder) = volume_of(kube, "brief-data");
    assert!(folder.join("folder/file").exists());
    kube.run("delete pod brief");
    await_text("NotFound", || printed(kube, &format!("get {volume}")));
    assert!(!folder.exists());
}

/// Makes a PersistentVolume with `spec`, and a claim of the same name that is bound to it.
fn offer(kube: &Kube, name: &str, mut spec: Value) {
    (spec["accessModes"], spec["capacity"]) = (json!(["ReadWriteOnce"]), json!({"storage": "1Gi"}));
    spec["claimRef"] = json!({"namespace": "default", "name": name});
    let mut request = request();
    (request["storageClassName"], request["volumeName"]) = ("".into(), name.into());
    for (kind, spec) in [("PersistentVolume", spec), ("PersistentVolumeClaim", request)] {
        kube.apply(
            json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, "spec": spec}),
        );
    }
}

fn local(path: &Path, node: &str) -> Value {
    let on_node = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node]});
    let terms = json!([{"matchExpressions": [on_node]}]);
    json!({"local": {"path": path}, "nodeAffinity": {"required": {"nodeSelectorTerms": terms}}})
}

fn check_an_operators_volumes(host: &Host, kube: &Kube) {
    let disk = host.state.join("disk");
    let on_disk = |script: &str| sh(&format!("mkdir -p {0}; cd {0}; {script}", disk.display()));
    on_disk("umask 077; mkdir -p in/deep out; touch in/deep/file out/file; ln -s ../out in/link");
    offer(kube, "local", local(&disk.join("in"), "dev-node-0"));
    offer(kube, "host", json!({"hostPath": {"path": disk.join("out")}}));
    let group = json!({"securityContext": {"fsGroup": 2000}});
    kube.apply(mounting("local", claim("local"), group.clone()));
    kube.apply(mounting("host", claim("host"), group));
    exec(kube, "local", "touch /data/new");
    assert_eq!(exec(kube, "host", "ls /data"), "file\n");

    let read_only = json!({"persistentVolumeClaim": {"claimName": "local", "readOnly": true}});
    kube.apply(mounting("reader", read_only, json!({"securityContext": {"fsGroup": 3000}})));
    assert!(exec(kube, "reader", "touch /data/new 2>&1 || true").contains("Read-only"));
    kube.run("delete pod local host reader");
    assert_eq!(
        on_disk("stat -c '%n %g %a' in in/deep/file in/new out out/file"),
        "in 2000 2770\nin/deep/file 2000 660\nin/new 2000 644\nout 0 700\nout/file 0 600\n"
    );
}

fn check_held_pods(kube: &Kube) {
    offer(kube, "nfs", json!({"nfs": {"server": "127.0.0.1", "path": "/"}}));
    offer(kube, "far", local(Path::new("/srv"), "elsewhere"));
    let metadata = json!({"name": "unbound"});
    kube.apply(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata, "spec": request()}));
    let cases = [
        ("nfs", "spec.nfs of the PersistentVolume"),
        ("far", "spec.nodeAffinity does not select dev-node-0"),
        ("unbound", "is not bound"),
        ("absent", "not found"),
    ];
    for (name, _) in cases {
        kube.apply(mounting(name, claim(name), json!({"nodeName": "dev-node-0"})));
    }
    for (name, expected) in cases {
        await_text(expected, || format!("{:?}", kube.get(&format!("pod/{name}")).pointer(WAITING)));
    }
}

/// A token lasts ten minutes at least, so the timer cannot be waited for. A new daemon takes the
/// same path: it asks for a token and swaps it in under the running container.
fn check_token_renewal(kube: &Kube) {
    let image = json!({"image": {"reference": images::BUSYBOX}});
    kube.apply(mounting("token", image, json!({})));
    let read =
        ["exec", "token", "--", "cat", "/var/run/secrets/kubernetes.io/serviceaccount/token"];
    let first = exec(kube, "token", &read[3..].join(" "));
    kill(&["--node-name"]);
    let second = eventually("a new token", || match parts(kube.kubectl(&read).output().unwrap()) {
        (0, token, _) if token != first => Ok(token),
        (.., stderr) => Err(stderr),
    });
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": second}});
    let mut create = kube.kubectl(&["create", "-f", "-", "-o", "jsonpath={.status.user.username}"]);
    assert_eq!(
        parts(feed(&mut create, review.to_string())).1,
        "system:serviceaccount:default:default"
    );
    exec(kube, "token", "test -x /data/bin/busybox");
}

#[test]
fn mounts_propagate_and_their_data_outlives_the_pod() {
    sealed(|| {
        let (host, shared, precious) = (Host::new(), scratch(), scratch());
        // As on a host without systemd: the node's own folder is on a private mount.
        sh(&format!("mount --bind {0} {0}; mount --make-private {0}", host.state.display()));
        fs::write(precious.join("file"), "precious\n").unwrap();
        let mount = |name: &str, propagation: &str| json!({"name": name, "mountPath": format!("/{name}"), "mountPropagation": propagation});
        let container = |name: &str, mounts: Value| {
            let own = json!({"name": name, "securityContext": {"privileged": true}, "volumeMounts": mounts});
            pod("", "sleep 600", json!({"container": own}))["spec"]["containers"][0].take()
        };
        let both = |name| mount(name, "Bidirectional");
        let follows = |name| mount(name, "HostToContainer");
        let manifest = pod(
            "mounter",
            "",
            json!({
                "containers": [
                    container("main", json!([both("host"), both("disk"), both("memory"), mount("precious", "None")])),
                    container("follower", json!([follows("host"), follows("disk"), follows("memory"), {"name": "host", "mountPath": "/part", "subPath": "part"}])),
                ],
                "volumes": [
                    {"name": "host", "hostPath": {"path": shared}},
                    {"name": "precious", "hostPath": {"path": precious}},
                    {"name": "disk", "emptyDir": {}},
                    {"name": "memory", "emptyDir": {"medium": "Memory"}},
                ],
            }),
        );
        host.apply(&manifest);
        host.await_running("mounter");
        let follower = |script| {
            run(&mut host.berth(&["exec", "mounter", "-c", "follower", "--", "sh", "-ec", script]))
        };
        let in_main = "for at in /host/up /disk/up /memory/up; do mkdir $at; mount --bind /precious $at; done";
        run(&mut host.berth(&["exec", "mounter", "-c", "main", "--", "sh", "-ec", in_main]));
        let at = shared.display();
        sh(&format!("cd {at}; mkdir down; mount -t tmpfs down down; echo down >down/file"));
        sh(&format!("cd {at}/part; mkdir disk; mount -t tmpfs disk disk; echo disk >disk/file"));
        assert_eq!(
            follower("cat /host/up/file /disk/up/file /memory/up/file /host/down/file"),
            "precious\nprecious\nprecious\ndown\n"
        );
        follower("mkdir /host/own; mount -t tmpfs own /host/own; touch /host/own/file");
        assert!(!shared.join("own/file").exists());

        let mut private = mounting("private", json!({"hostPath": {"path": host.state}}), json!({}));
        private["spec"]["containers"][0]["volumeMounts"] = json!([follows("data")]);
        host.apply(&private);
        await_text("mount --make-rshared", || {
            format!("{:?}", host.pod("private").pointer(WAITING))
        });

        host.delete(&manifest);
        let leftovers = format!(
            "grep -c '/volumes/' /proc/self/mountinfo || true; cat {at}/up/file {at}/down/file {at}/part/disk/file"
        );
        assert_eq!(sh(&leftovers), "0\nprecious\ndown\ndisk\n");
    });
}

#[test]
fn an_image_is_a_read_only_volume_and_a_claim_needs_a_cluster() {
    sealed(|| {
        let host = Host::new();
        run(host.berth(&["image", "import"]).arg(images::nginx_archive()));
        let script = "test -x /data/usr/sbin/nginx && test ! -e /data/usr/share/man \
            && ls /part/nginx.conf && touch /data/new 2>&1; true";
        let mounts = json!([
            {"name": "data", "mountPath": "/data"},
            {"name": "data", "mountPath": "/part", "subPath": "etc/nginx"},
        ]);
        let volumes = json!([{"name": "data", "image": {"reference": images::NGINX}}]);
        let patch = json!({"volumes": volumes, "container": {"volumeMounts": mounts}});
        let (status, stdout, stderr) = parts(host.run(pod("reader", script, patch)));
        let worked = stdout.contains("/part/nginx.conf") && stdout.contains("Read-only");
        assert!(status == 0 && worked, "{stdout}{stderr}");
        assert!(!sh("cat /proc/self/mountinfo").contains("/volumes/"));

        let (_, _, refusal) = parts(host.run(mounting("claimant", claim("data"), json!({}))));
        assert!(
            refusal.contains("persistentVolumeClaim") && refusal.contains("berth cluster create"),
            "{refusal}"
        );
    });
}
