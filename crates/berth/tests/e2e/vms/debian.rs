//! A Debian guest, whose cloud-init is the real one.

use std::time::{Duration, Instant};

use berth_rig::guest::DEBIAN;
use berth_rig::{run, sealed};
use serde_json::{Value, json};

use super::seeds::{CHECK, virtlet};
use super::{Lab, ssh};
use crate::host::parts;

/// Emulated, Python is slow to start, and cloud-init starts it four times.
const BOOT_PATIENCE: Duration = Duration::from_secs(480);

/// Boots Debian, and returns what `command` prints in it.
fn boot(mut annotations: Value, fields: Value, command: &str) -> String {
    let lab = Lab::new(&[]);
    run(lab.host.berth(&["image", "import"]).arg(DEBIAN.archive()));
    lab.kube.apply(json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "boot"}, "data": fields,
    }));
    annotations["VirtletCloudInitUserDataSource"] = "configmap/boot".into();
    let mut pod = virtlet(&lab, "bookworm", annotations);
    pod["spec"]["containers"][0]["image"] = DEBIAN.name.into();
    pod["spec"]["containers"][0]["resources"] = json!({"limits": {"memory": "512Mi"}});
    lab.kube.apply(pod);

    let began = Instant::now();
    loop {
        let (_, log, errors) = parts(lab.kubectl("logs bookworm"));
        if log.lines().any(|line| line.contains("Cloud-init") && line.contains("finished at")) {
            break;
        }
        assert!(began.elapsed() < BOOT_PATIENCE, "cloud-init never finished:\n{log}{errors}");
        std::thread::sleep(Duration::from_secs(2));
    }
    let login = ssh(&lab.key, "debian", &lab.kube.get("pod/bookworm"));
    let common = format!("hostname; {}; getent hosts kubernetes | wc -l", CHECK.0);
    let seen = run(lab.on_node(&["ssh"]).args(login).arg(format!("set -e; {common}; {command}")));
    let rest = seen.strip_prefix(&format!("bookworm\n{}1\n", CHECK.1));
    rest.unwrap_or_else(|| panic!("{seen}")).into()
}

/// Prints the data source, and the errors.
const SOURCE: &str = "grep -o 'DataSource[A-Za-z]*' /var/lib/cloud/data/result.json; \
    sed -n '/^ *}/d; /errors/,$s/^ *//p' /var/lib/cloud/data/result.json";

#[test]
#[ignore = "its disk takes minutes to build, and to boot: run make test-cloud-init"]
fn nocloud_gives_keys_and_a_merged_cloud_config() {
    sealed(|| {
        let own = "runcmd: [echo second >>/order]\nwrite_files: [{path: /note, content: \"é\\n\"}]";
        let fields = json!({"runcmd": "- echo first >>/order"});
        let command = format!("cat /order /note; {SOURCE}");
        let seen = boot(json!({"VirtletCloudInitUserData": own}), fields, &command);
        assert_eq!(seen, "first\nsecond\né\nDataSourceNoCloud\n\"errors\": []\n");
    });
}

#[test]
#[ignore = "its disk takes minutes to build, and to boot: run make test-cloud-init"]
fn a_config_drive_gives_keys_and_a_script() {
    sealed(|| {
        let annotations =
            json!({"VirtletCloudInitImageType": "configdrive", "VirtletDiskDriver": "virtio"});
        let fields = json!({"user-data": "#!/bin/sh\r\necho scripted >/proof\r\n"});
        let seen = boot(annotations, fields, &format!("cat /proof; {SOURCE}"));
        assert_eq!(seen, "scripted\nDataSourceConfigDrive\n\"errors\": []\n");
    });
}
