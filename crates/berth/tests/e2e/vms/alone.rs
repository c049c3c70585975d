//! VMs under `berth run`: how they end, and why they do not start.

use std::os::unix::fs::PermissionsExt;

use berth_rig::guest::{READY, SMALL};
use berth_rig::{scratch, sealed, sh};
use serde_json::{Value, json};

use super::{await_text, host_with_guest, vm};
use crate::host::{Host, parts, pod, succeeded};

const STATUS: &str = "/status/containerStatuses/0";

/// Waits until the pod is held for `reason`, and returns its message.
#[track_caller]
fn held(host: &Host, name: &str, reason: &str) -> String {
    let pod = host.await_field(name, &format!("{STATUS}/state/waiting/reason"), reason);
    pod.pointer(&format!("{STATUS}/state/waiting/message")).unwrap().to_string()
}

fn script(text: &str) -> Value {
    json!({"VirtletCloudInitUserDataScript": format!("#!/bin/sh\n{text}\n")})
}

#[test]
fn a_guest_that_crashes_runs_again_and_one_that_powers_off_is_done() {
    sealed(|| {
        let host = host_with_guest();
        let once = "[ -e /crashed ] && exit; touch /crashed; sync; echo c > /proc/sysrq-trigger";
        let patch = json!({"restartPolicy": "OnFailure"});
        host.apply(vm("frail", script(once), patch));
        let again = host.await_field("frail", &format!("{STATUS}/restartCount"), 1);
        let crash = again.pointer(&format!("{STATUS}/lastState/terminated/message")).unwrap();
        assert!(crash.to_string().contains("the guest's kernel panicked"), "{again:#}");
        await_text(READY, || host.berth(&["logs", "frail"]).output().unwrap());
        let (status, _, errors) =
            parts(host.berth(&["exec", "frail", "--", "true"]).output().unwrap());
        assert!(status == 1 && errors.contains("log in with ssh"), "{errors}");

        // Its probe would kill it, if it were made while the guest is paused.
        let alive = json!({"tcpSocket": {"port": 81}, "periodSeconds": 1, "failureThreshold": 1});
        let paused = json!({"berth/vm-power": "Paused"});
        host.apply(vm("asleep", paused, json!({"container": {"livenessProbe": alive}})));
        succeeded(host.berth(&["vm", "pause", "asleep"]).output().unwrap());

        let brief = vm("brief", script("echo my work is done; poweroff -f"), json!({}));
        assert!(succeeded(host.run(brief)).contains("my work is done"));
        let asleep = host.pod("asleep");
        assert_eq!(super::controls::condition(&asleep, "berth/VmRunning")["reason"], "Paused");

        succeeded(host.berth(&["vm", "stop", "frail"]).output().unwrap());
        assert!(held(&host, "frail", "VmStopped").contains("berth vm start frail"));
        // Neither is stuck.
        for name in ["asleep", "frail"] {
            succeeded(host.berth(&["doctor", name]).output().unwrap());
        }
    });
}

#[test]
fn a_vm_that_cannot_start_says_why_and_containers_carry_on() {
    sealed(|| {
        let host = host_with_guest();
        let small = json!({"container": {"resources": {"limits": {"memory": "16Mi"}}}});
        host.apply(vm("small", json!({}), small));
        assert!(held(&host, "small", "VmMemoryTooSmall").contains("no guest can boot in 16 MiB"));

        let shared = vm("shared", json!({}), json!({"hostNetwork": true}));
        let (status, _, errors) = parts(host.run(shared));
        assert!(status == 2 && errors.contains("spec.hostNetwork"), "{errors}");

        // A root whose boot sector only jumps to the reset vector.
        let folder = scratch();
        let mut sector = vec![0; 1 << 20];
        sector[..5].copy_from_slice(&[0xea, 0xf0, 0xff, 0x00, 0xf0]);
        sector[510..512].copy_from_slice(&[0x55, 0xaa]);
        let on_file = |name: &str, contents: &[u8], mode| {
            let path = folder.join(name);
            std::fs::write(&path, contents).unwrap();
            std::fs::set_permissions(&path, PermissionsExt::from_mode(mode)).unwrap();
            host.apply(vm(
                name,
                json!({}),
                json!({
                    "volumes": [{"name": "root", "hostPath": {"path": path}}],
                    "container": {"volumeDevices": [{"name": "root", "devicePath": "/"}]},
                }),
            ));
            path
        };
        on_file("dizzy", &sector, 0o666);
        let dizzy = host.await_field("dizzy", "/status/phase", "Failed");
        assert!(dizzy["status"].to_string().contains("resets over and over"), "{dizzy:#}");
        on_file("private", &sector, 0o600);
        assert!(held(&host, "private", "VmDiskUnusable").contains("give it to the user 65530"));
        on_file("corrupt", b"QFI\xfb\0\0\0\x09", 0o666);
        assert!(held(&host, "corrupt", "VmDiskUnusable").contains("QEMU cannot open"));

        // The mount is this sealed host's own.
        let qemu = sh("realpath $(command -v qemu-system-x86_64)");
        let (qemu, broken) = (qemu.trim(), folder.join("broken"));
        std::fs::copy("/bin/false", &broken).unwrap();
        sh(&format!("mount --bind {} {qemu}", broken.display()));
        let blank = on_file("patient", &[0; 4096], 0o666);
        assert!(held(&host, "patient", "QemuUnusable").contains("it ended with 1"));
        // On top of the first, or a retry could find the real one in between.
        sh(&format!("mount --bind /dev/null {qemu}"));
        assert!(held(&host, "patient", "QemuMissing").contains("qemu-system-x86"));
        assert_eq!(succeeded(host.run(pod("plain", "echo fine", json!({})))), "fine\n");
        // Lazily, because a retry may be running it.
        sh(&format!("umount --lazy {qemu}; umount --lazy {qemu}"));
        host.await_running("patient");
        let length = |path| std::fs::metadata(path).unwrap().len();
        assert!(length(blank) >= length(SMALL.disk()), "the image was not copied to the root");
    });
}
