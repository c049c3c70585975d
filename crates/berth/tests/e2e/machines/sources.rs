//! A control plane out of images in a registry, and out of one archive.

use berth_rig::images::{self, Layout};
use berth_rig::registry::Registry;
use berth_rig::{run, scratch, sealed, sh};
use serde_json::json;

use super::refusals::refused;
use super::{Machine, serve, switch};
use crate::host::Host;

/// Upstream's programs, laid out as in the official images. etcd's has links, as some releases do.
fn publish(registry: &Registry, programs: &std::path::Path) {
    let own = ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubectl"];
    for (name, tag) in own.map(|name| (name, "v1.34.3")).into_iter().chain([("etcd", "3.6.4-0")]) {
        let folder = scratch();
        sh(&format!(
            "cd {}; mkdir -p usr/local/bin; cp {}/{name} usr/local/bin
            [ {name} != etcd ] || (cd usr/local/bin; mv etcd etcd-real; ln -s etcd-real etcd; ln -s /bin/sh etcdctl)
            tar -cf layer.tar usr",
            folder.display(), programs.display()
        ));
        let layout = Layout::new(&folder.join("oci"), "image");
        layout.add_layer(&folder.join("layer.tar"));
        registry.copy(&format!("oci:{}", layout.image), &format!("k8s/{name}:{tag}"), &[]);
    }
}

fn await_agents_end() {
    berth_rig::eventually("the agent to end", || {
        crate::host::pids(&["agent"]).is_empty().then_some(()).ok_or(String::new())
    });
}

#[test]
#[ignore = "it packs and unpacks a control plane: run make test-machines"]
fn a_control_plane_goes_from_a_registry_to_an_archive_and_runs_with_no_network() {
    sealed(|| {
        switch();
        let (mut machine, workstation, registry) =
            (Machine::new("s1", 1), Host::new(), Registry::start());
        publish(&registry, &machine.programs);
        let (folder, repository) = (scratch(), format!("{}/k8s", registry.host()));
        let archive = |version: &str| {
            let mut command =
                workstation.berth(&["archive", "berth.tar", "--kubernetes-version", version]);
            command
                .args(["--image-repository", &repository, "--image"])
                .arg(images::busybox_archive(&scratch()));
            command.current_dir(&folder).env_remove("BERTH_CACHE_DIR");
            command
        };
        let said = crate::download::failure(&mut archive("1.34.9"));
        assert!(said.contains("kube-apiserver:v1.34.9"), "{said}");
        run(&mut archive("v1.34.3"));
        // No etcdctl: that link led out of its image.
        let listed =
            sh(&format!("tar -tf {}/berth.tar | xargs -n1 basename | xargs", folder.display()));
        assert_eq!(
            listed,
            "berth etcd kube-apiserver kube-controller-manager kube-scheduler kubectl 0\n"
        );

        // The machine has no route to the registry, no image, and no other programs.
        (machine.host, machine.programs) = (Host { state: scratch() }, "/nonexistent".into());
        sh(&format!(
            "cd {}; tar -xf berth.tar berth; head -c 200000000 berth.tar >cut.tar",
            folder.display()
        ));
        refused(
            &machine,
            &format!("init --archive {}/cut.tar", folder.display()),
            &["cannot use the archive"],
        );
        let mut init = machine.command(folder.join("berth").to_str().unwrap());
        let said =
            run(init.args(["init", "--timeout=3m", "--archive"]).arg(folder.join("berth.tar")));
        let kubectl = said.split_whitespace().find_map(|word| word.strip_suffix("/kubectl"));
        machine.programs = kubectl.unwrap().into();
        let kube = machine.kube();
        serve(&kube, "s1");

        // A shutdown: each container is told, and the Node says why it takes no more.
        let script = "trap 'sleep 3; exit 7' TERM; sleep 600 & wait";
        let polite = json!({"nodeName": "s1", "restartPolicy": "Always", "container": {"command": ["sh", "-c", script]}});
        kube.apply(crate::host::pod("polite", "", polite));
        kube.await_field("pod/polite", "/status/phase", "Running");
        sh(&format!("kill -USR1 {}", machine.pid("agent")));
        await_agents_end();
        run(machine
            .command(folder.join("berth").to_str().unwrap())
            .env_remove("BERTH_CONTROL_PLANE_DIR")
            .arg("join"));
        kube.await_field(
            "pod/polite",
            "/status/containerStatuses/0/lastState/terminated/exitCode",
            7,
        );
        assert!(
            sh(&format!("cat {}", machine.file("logs/node.log").display()))
                .contains("the node is shutting down")
        );
        let pod = kube.await_field("pod/on-s1", "/status/containerStatuses/0/restartCount", 1);

        // An upgrade: another file takes the executable's place, and the agent is started again.
        sh(&format!("cd {}; cp berth new; echo upgraded >>new; mv new berth", folder.display()));
        sh(&format!("kill {}", machine.pid("agent")));
        await_agents_end();
        run(machine
            .command(folder.join("berth").to_str().unwrap())
            .env_remove("BERTH_CONTROL_PLANE_DIR")
            .arg("join"));
        super::assert_undisturbed(&kube, &pod);
    });
}
