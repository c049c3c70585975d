//! Everything else that a pod can wait for.

use std::net::{TcpListener, UdpSocket};

use berth_rig::{run, scratch, sh};
use serde_json::{Value, json};

use super::{READY, Site, idle, on_host, programs};

pub fn for_objects_and_files(site: &Site) {
    let path = scratch().join("data");
    let mounting = |name, mut volume: Value| {
        volume["name"] = "it".into();
        let container = json!({"volumeMounts": [{"name": "it", "mountPath": "/it"}]});
        on_host(name, json!({"volumes": [volume], "container": container}))
    };
    let variable =
        json!({"name": "A", "valueFrom": {"secretKeyRef": {"name": "login", "key": "a"}}});
    let profile = json!({"seccompProfile": {"type": "Localhost", "localhostProfile": "open.json"}});
    let class = |handler: &str| {
        let mut class = programs::class(handler);
        class["metadata"]["name"] = "special".into();
        class
    };
    site.apply(&[
        class("gone"),
        mounting("map", json!({"configMap": {"name": "settings"}})),
        mounting("claim", json!({"persistentVolumeClaim": {"claimName": "data"}})),
        mounting("path", json!({"hostPath": {"path": path, "type": "Directory"}})),
        on_host("secret", json!({"container": {"env": [variable]}})),
        on_host("profile", json!({"securityContext": profile})),
        on_host("class", json!({"runtimeClassName": "special"})),
    ]);
    let held = [
        ("map", "ConfigMissing", r#"configmap "settings" not found"#),
        ("claim", "VolumeSetupFailed", r#"persistentvolumeclaim "data" not found"#),
        ("path", "VolumeSetupFailed", "data is not a directory"),
        ("secret", "CreateContainerConfigError", r#"secret "login" not found"#),
        ("profile", "CreateContainerError", "/var/lib/kubelet/seccomp/open.json"),
        ("class", "RuntimeMissing", r#"no runtime for "gone""#),
    ];
    for (name, reason, words) in held {
        site.explains(name, reason, &[words, "Evidence: "]);
    }

    site.kube.run("delete runtimeclass special");
    let size = json!({"storage": "1Mi"});
    let object = |kind: &str, name: &str, field: &str, value: Value| json!({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, field: value});
    let modes = ["ReadWriteOnce"];
    let claim =
        json!({"accessModes": modes, "resources": {"requests": size}, "volumeName": "disk"});
    site.apply(&[
        class("berth"),
        object("ConfigMap", "settings", "data", json!({})),
        object("Secret", "login", "stringData", json!({"a": "b"})),
        object("PersistentVolumeClaim", "data", "spec", claim),
    ]);
    // There is no controller manager to bind them.
    let owner = json!({"namespace": "default", "name": "data"});
    let volume = json!({"accessModes": modes, "capacity": size, "hostPath": {"path": scratch()}, "claimRef": owner});
    site.apply(&[object("PersistentVolume", "disk", "spec", volume)]);
    site.explains("claim", "VolumeSetupFailed", &[r#"the claim "data" is not bound"#]);
    site.kube.run(r#"patch pvc data --subresource=status -p {"status":{"phase":"Bound"}}"#);
    std::fs::create_dir(path).unwrap();
    sh(r#"mkdir -p /var/lib/kubelet/seccomp
        echo '{"defaultAction": "SCMP_ACT_ALLOW"}' >/var/lib/kubelet/seccomp/open.json"#);
    held.iter().for_each(|(name, ..)| drop(site.await_running(name)));
}

pub fn for_an_image(site: &Site) {
    // One registry refuses, and the other accepts and then says nothing.
    let silent = TcpListener::bind("127.0.0.1:5001").unwrap();
    let images = [("refused", "localhost:5000/app:1"), ("silent", "localhost:5001/app:1")];
    site.apply(&images.map(|(name, image)| on_host(name, json!({"container": {"image": image}}))));
    site.describes("pod/refused", &["RetryingPull", "reach localhost:5000", "Connection refused"]);
    site.describes("pod/silent", &["Pulling image"]);
    let root = scratch();
    sh(&format!("cd {}; mkdir bin; cp /bin/busybox bin/sh; ln -s sh bin/sleep", root.display()));
    for (name, image) in images {
        programs::import(site, &root, image, &[]);
        site.await_running(name);
    }
    drop(silent);
}

pub fn for_a_port_or_an_address(site: &Site) {
    let port = |port: u16, protocol: &str| json!({"ports": [{"containerPort": port, "hostPort": port, "protocol": protocol}]});
    let listeners =
        (TcpListener::bind("[::]:8080").unwrap(), UdpSocket::bind("127.0.0.1:69").unwrap());
    // As systemd-resolved's, which a host port leaves alone.
    let _resolver = UdpSocket::bind("127.0.0.53:53").unwrap();
    let mut server = port(8081, "TCP");
    server["command"] = json!(["httpd", "-f", "-p", "8081"]);
    let rival = TcpListener::bind("0.0.0.0:8081").unwrap();
    site.apply(&[
        idle("tcp", json!({"container": port(8080, "TCP")})),
        idle("udp", json!({"container": port(69, "UDP")})),
        idle("dns", json!({"container": port(53, "UDP")})),
        on_host("server", json!({"restartPolicy": "Always", "container": server})),
    ]);
    let me = format!("(pid {}) listens on", std::process::id());
    site.explains("tcp", "HostPortTaken", &["8080/TCP is taken", &me, "[::]:8080"]);
    site.explains("udp", "HostPortTaken", &["69/UDP is taken", &me, "127.0.0.1:69"]);
    site.explains("server", "CrashLoopBackOff", &["8081/TCP is taken", &me]);
    site.await_running("dns");
    drop((listeners, rival));
    ["tcp", "udp", "server"].iter().for_each(|name| drop(site.await_running(name)));

    // As under the kubelet, a pod that was bound past the scheduler is turned down for good.
    site.apply(&[idle("second", json!({"container": port(8080, "TCP")}))]);
    site.describes("pod/second", &["NodePorts", "the pod default/tcp has the port 8080", "Fix: "]);

    site.apply(&[idle("fourth", json!({})), idle("fifth", json!({}))]);
    ["fourth", "fifth"].iter().for_each(|name| drop(site.await_running(name)));
    site.apply(&[idle("sixth", json!({}))]);
    site.explains("sixth", "AddressRangeFull", &["all 5 pod addresses of 10.244.7.0/29"]);
    site.await_conditions(READY);
    run(&mut site.kube.kubectl(&["delete", "pod", "fourth", "fifth"]));
    site.await_running("sixth");
}
