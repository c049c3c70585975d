//! A Deployment of VMs, written for Virtlet, whose root is a claim.

use berth_rig::eventually;
use serde_json::json;

use super::{Lab, vm};

pub fn check(lab: &Lab) {
    let annotations = json!({
        "kubernetes.io/target-runtime": "virtlet.cloud",
        "VirtletSSHKeys": lab.public_key(),
        "VirtletDiskDriver": "virtio",
    });
    let options = json!({"type": "qcow2", "capacity": "8MiB"});
    let mut pod = vm(
        "pet",
        annotations,
        json!({
            "restartPolicy": "Always",
            "nodeSelector": {"extraRuntime": "virtlet"},
            "volumes": [
                {"name": "root", "persistentVolumeClaim": {"claimName": "root"}},
                {"name": "spare", "flexVolume": {"driver": "virtlet/flexvolume_driver", "options": options}},
            ],
            "container": {"volumeDevices": [{"name": "root", "devicePath": "/"}]},
        }),
    );
    pod["spec"]["runtimeClassName"].take();
    lab.kube.apply(json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "root"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "256Mi"}}},
    }));
    lab.kube.apply(json!({
        "apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "pet"},
        "spec": {
            "selector": {"matchLabels": {"app": "pet"}},
            "template": {"metadata": pod["metadata"], "spec": pod["spec"]},
        },
    }));
    let replica = |other_than: &str| {
        let name = eventually("a replica", || {
            let names = lab.kube.run("get pods -l app=pet -o jsonpath={.items[*].metadata.name}");
            names
                .split_whitespace()
                .find(|name| *name != other_than)
                .map(String::from)
                .ok_or(names.clone())
        });
        lab.await_boot(&name);
        name
    };

    let first = replica("");
    let script = "echo kept > /note; cd /sys/block; cat vda/size vdb/size vdb/serial";
    assert_eq!(lab.ssh(&first, script), "524288\n16384\nspare");
    // Its successor starts at once, and must wait for the disk.
    lab.kube.run(&format!("delete pod {first} --wait=false"));
    assert_eq!(lab.ssh(&replica(&first), "cat /note"), "kept\n");
}
