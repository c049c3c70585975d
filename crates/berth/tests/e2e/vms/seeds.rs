//! What a Virtlet manifest tells its guest through the seed.

use serde_json::{Value, json};

use super::{Lab, vm};

/// A pod of Virtlet's, for plain kubectl. It has a variable, a Secret at `/etc/motto` and at
/// `/etc/words`, a blank disk at `/data`, and another at `/dev/spare`.
pub fn virtlet(lab: &Lab, name: &str, mut annotations: Value) -> Value {
    lab.kube.apply(json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"name": name},
        "stringData": {"authorized_keys": lab.public_key(), "words": "ahoy\n"},
    }));
    annotations["kubernetes.io/target-runtime"] = "virtlet.cloud".into();
    annotations["VirtletSSHKeySource"] = format!("secret/{name}").into();
    let blank = json!({"sizeLimit": "16Mi"});
    let options = json!({"type": "qcow2", "capacity": "16MiB"});
    let spare = json!({"driver": "virtlet/flexvolume_driver", "options": options});
    let patch = json!({
        "volumes": [
            {"name": "motto", "secret": {"secretName": name}},
            {"name": "data-with-a-name-too-long-for-a-serial", "emptyDir": blank},
            {"name": "spare", "flexVolume": spare},
        ],
        "container": {
            "env": [{"name": "GREETING", "value": "it's $HOME"}],
            "volumeMounts": [
                {"name": "motto", "mountPath": "/etc/motto"},
                {"name": "motto", "mountPath": "/etc/words", "subPath": "words"},
                {"name": "data-with-a-name-too-long-for-a-serial", "mountPath": "/data"},
            ],
        },
    });
    let mut pod = vm(name, annotations, patch);
    pod["spec"].as_object_mut().unwrap().remove("runtimeClassName");
    pod
}

/// A command for the guest of such a pod, and what it prints.
pub const CHECK: (&str, &str) = (
    "grep GREETING /etc/cloud/environment; cat /etc/motto/words /etc/words; ls /data; test -b /dev/spare",
    "GREETING=it's $HOME\nahoy\nahoy\nlost+found\n",
);

pub fn check(lab: &Lab) {
    let script = "@virtlet-mount-script@\necho scripted >/tmp/proof";
    lab.kube.apply(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "boot"}, "data": {"script": script},
    }));
    let annotations = json!({
        "VirtletCloudInitImageType": "configdrive",
        "VirtletDiskDriver": "virtio",
        "VirtletCloudInitUserDataSource": "configmap/boot",
        "VirtletCloudInitUserDataSourceKey": "script",
        "berth/vm-key-pair": "absent",
    });
    lab.kube.apply(virtlet(lab, "seeded", annotations));
    lab.await_boot("seeded");
    let seen = lab.ssh("seeded", &format!("hostname; cat /tmp/proof; {}", CHECK.0));
    assert_eq!(seen, format!("seeded\nscripted\n{}", CHECK.1));
    super::await_text("absent", || {
        lab.kubectl("get events --field-selector reason=KeyPairMissing")
    });
    lab.kube.run("delete pod seeded --wait=false");
}
