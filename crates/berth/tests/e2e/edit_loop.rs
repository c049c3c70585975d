//! Edit, build, import and run again: how an image gets from the workstation to every node.

use std::fs;
use std::path::{Path, PathBuf};

use berth_rig::images::{BUSYBOX, Layout, busybox_archive};
use berth_rig::registry::{Options, Registry};
use berth_rig::{require, run, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, parts, pod};
use crate::kube::Kube;

const NODES: [&str; 2] = ["dev-node-0", "dev-node-1"];

/// Busybox with one more layer, whose `/version` holds `version`.
fn build(version: &str) -> Layout {
    let (work, folder) = (scratch(), scratch());
    let (base, shown) = (busybox_archive(&work), work.display());
    sh(&format!("tar -C {} -xf {}", folder.display(), base.display()));
    sh(&format!("cd {shown}; echo {version} >version; tar -cf layer.tar version"));
    let layout = Layout { image: format!("{}:{BUSYBOX}", folder.display()), folder };
    layout.add_layer(&work.join("layer.tar"));
    layout
}

fn skopeo(arguments: &[&str]) -> String {
    run(require("skopeo", "skopeo").arg("--insecure-policy").args(arguments))
}

/// As `docker save` writes it before version 25: a tar for each layer, and `manifest.json`.
fn old_archive(image: &Layout, tag: &str) -> PathBuf {
    let archive = scratch().join("old.tar");
    let destination = format!("docker-archive:{}:{tag}", archive.display());
    skopeo(&["copy", "--quiet", &format!("oci:{}", image.image), &destination]);
    archive
}

/// As it writes it since: an OCI layout, with a `manifest.json` that points into the blobs.
fn new_archive(image: &Layout, tag: &str) -> PathBuf {
    let manifest = skopeo(&["inspect", "--raw", &format!("oci:{}", image.image)]);
    let manifest: Value = serde_json::from_str(&manifest).unwrap();
    let blob = |of: &Value| format!("blobs/{}", of["digest"].as_str().unwrap().replace(':', "/"));
    let layers: Vec<_> = manifest["layers"].as_array().unwrap().iter().map(blob).collect();
    let entry = json!({"Config": blob(&manifest["config"]), "RepoTags": [tag], "Layers": layers});
    fs::write(image.folder.join("manifest.json"), json!([entry]).to_string()).unwrap();
    let archive = scratch().join("new.tar");
    image.save(&archive);
    archive
}

/// Pipes `archive` through `filter` into berth. Every command of the pipe must succeed.
fn import(host: &Host, filter: &str, archive: &Path) -> String {
    let pipe = format!(r#"{filter} <"$1" | "$0" image import - --cluster dev"#);
    let mut bash = require("bash", "bash");
    bash.args(["-o", "pipefail", "-c", &pipe, env!("CARGO_BIN_EXE_berth")]).arg(archive);
    run(bash.env("BERTH_STATE_DIR", &host.state))
}

/// Runs `image` on each of `nodes`, with the default pull policy, which is Always.
#[track_caller]
fn assert_runs(kube: &Kube, nodes: &[&str], image: &str, version: &str) {
    let name = |node| format!("{version}-on-{node}");
    let pods = nodes.iter().map(|node| {
        pod(&name(node), "cat /version", json!({"nodeName": node, "container": {"image": image}}))
    });
    kube.apply(json!({"apiVersion": "v1", "kind": "List", "items": pods.collect::<Vec<_>>()}));
    for name in nodes.iter().map(name) {
        let ended = kube.await_field(&format!("pod/{name}"), "/status/phase", "Succeeded");
        assert_eq!(ended["spec"]["containers"][0]["imagePullPolicy"], "Always");
        assert_eq!(kube.run(&format!("logs {name}")).trim(), version);
    }
}

#[test]
fn each_new_build_reaches_the_next_pod_on_every_node() {
    sealed(|| {
        let host = Host { state: scratch() };
        let kube = Kube::create_with(&host, &["--nodes", "2", "--no-ingress"]);

        // Docker Hub is out of a sealed host's reach.
        let said = import(&host, "cat", &old_archive(&build("one"), "app:latest"));
        assert!(said.starts_with("Imported docker.io/library/app:latest "), "{said}");
        assert_runs(&kube, &NODES, "app", "one");
        import(&host, "gzip", &new_archive(&build("two"), "app:latest"));
        assert_runs(&kube, &NODES, "app:latest", "two");

        let registry = Registry::start_with(Options { port: Some(5000), ..Options::default() });
        let image = "localhost:5000/app";
        for version in ["three", "four"] {
            registry.copy(&format!("oci:{}", build(version).image), "app:latest", &[]);
            assert_runs(&kube, &NODES, image, version);
        }

        // Once it is imported, even a registry that would answer is not asked.
        let asked = || registry.log().matches("GET /v2/app/manifests/latest HTTP").count();
        import(&host, "cat", &new_archive(&build("five"), "localhost:5000/app:latest"));
        let before = asked();
        assert_runs(&kube, &NODES, image, "five");
        assert!(before >= 4 && asked() == before, "{}", registry.log());

        let mut create = host.berth(&["cluster", "create", "other", "--no-ingress"]);
        run(create.env("BERTH_CONTROL_PLANE_DIR", &kube.programs));
        let other = Kube { kubeconfig: host.state.join("clusters/other/kubeconfig"), ..kube };
        assert_runs(&other, &["other-node-0"], "app", "two");

        let mut list = host.berth(&["image", "list", "--cluster", "absent"]);
        let (status, _, stderr) = parts(list.output().unwrap());
        assert!(status == 1 && stderr.contains("there is no cluster absent"), "{stderr}");
    });
}
