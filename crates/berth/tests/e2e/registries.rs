//! Images from a real registry, for pods and for `berth image`.

use std::fs;

use berth_rig::images::{busybox_archive, nginx_archive};
use berth_rig::registry::Registry;
use berth_rig::{eventually, run, scratch, sealed, sh};
use serde_json::json;

use crate::host::{Host, feed, parts, pod, succeeded};

fn docker_config(registry: &Registry) -> String {
    json!({"auths": {registry.host(): {"username": "ada", "password": "secret"}}}).to_string()
}

#[test]
fn debians_nginx_is_pulled_with_a_secret_and_serves() {
    sealed(|| {
        let (host, registry) = (Host::new(), Registry::with_login("ada", "secret"));
        let image = registry.push(&nginx_archive(), "team/nginx:1");
        let nginx = pod(
            "nginx",
            "",
            json!({"imagePullSecrets": [{"name": "login"}], "container": {"image": image, "command": null}}),
        );
        host.apply(&nginx);
        let held = host.await_field(
            "nginx",
            "/status/containerStatuses/0/state/waiting/reason",
            "ErrImagePull",
        );
        let message =
            held["status"]["containerStatuses"][0]["state"]["waiting"]["message"].to_string();
        assert!(message.contains(r#"the pull secret \"login\" is missing"#), "{message}");

        host.apply(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "login"},
            "type": "kubernetes.io/dockerconfigjson", "stringData": {".dockerconfigjson": docker_config(&registry)}}));
        let running = host.await_running("nginx");
        let image_id = running["status"]["containerStatuses"][0]["imageID"].as_str().unwrap();
        assert!(
            image_id.starts_with(&format!("{}/team/nginx@sha256:", registry.host())),
            "{image_id}"
        );

        let address = running["status"]["podIP"].as_str().unwrap();
        let page = sh(&format!(
            "curl -s --retry 20 --retry-connrefused --retry-delay 1 http://{address}/"
        ));
        assert!(page.contains("Welcome to nginx!"), "{page}");
        eventually("the access log", || {
            let log = run(&mut host.berth(&["logs", "nginx"]));
            log.contains("\"GET / HTTP/1.1\" 200").then_some(()).ok_or(log)
        });

        // A running container keeps its layers.
        run(&mut host.berth(&["image", "remove", &image]));
        assert!(host.exec("nginx", "cat /etc/os-release").contains("Debian"));
        host.delete(nginx);
    });
}

#[test]
fn under_sudo_the_invoking_users_logins_are_used() {
    sealed(|| {
        let (host, registry, home) =
            (Host { state: scratch() }, Registry::with_login("ada", "secret"), scratch());
        let archive = busybox_archive(&scratch());
        let [pulled, run_directly] =
            ["team/pulled:1", "team/run:1"].map(|name| registry.push(&archive, name));
        fs::create_dir(home.join(".docker")).unwrap();
        fs::write(home.join(".docker/config.json"), docker_config(&registry)).unwrap();
        sh(&format!(
            "cd {}; (cat /etc/passwd; echo ada:x:4321:4321::$PWD:/bin/sh) >passwd; mount --bind passwd /etc/passwd",
            home.display()
        ));

        let (status, _, stderr) = parts(host.berth(&["image", "pull", &pulled]).output().unwrap());
        assert!(status == 1 && stderr.contains("Fix:"), "{stderr}");

        let sudo = [("SUDO_UID", "4321"), ("SUDO_GID", "4321")];
        run(host.berth(&["image", "pull", &pulled]).envs(sudo));
        let manifest = pod("private", "echo pulled", json!({"container": {"image": run_directly}}));
        assert_eq!(
            succeeded(feed(host.berth(&["run", "-f", "-"]).envs(sudo), manifest.to_string())),
            "pulled\n"
        );

        // A container that waits for something else does not pull again with each try.
        let lacking = json!({"image": pulled, "imagePullPolicy": "Always", "envFrom": [{"configMapRef": {"name": "late"}}]});
        let pulls =
            || registry.log().matches("GET /v2/team/pulled/manifests/1 HTTP/1.1\" 200").count();
        let before = pulls();
        succeeded(feed(
            host.berth(&["apply", "-f", "-"]).envs(sudo),
            pod("held", "true", json!({"container": lacking})).to_string(),
        ));
        host.await_field(
            "held",
            "/status/containerStatuses/0/state/waiting/reason",
            "CreateContainerConfigError",
        );
        host.apply(json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "late"}}));
        host.await_field("held", "/status/phase", "Succeeded");
        assert_eq!(pulls(), before + 1);

        succeeded(feed(&mut host.berth(&["image", "import", "-"]), fs::read(&archive).unwrap()));
        let listed = run(&mut host.berth(&["image", "list"]));
        for name in ["team/pulled", "team/run", "localhost/busybox"] {
            assert!(listed.contains(name), "{listed}");
        }
    });
}
