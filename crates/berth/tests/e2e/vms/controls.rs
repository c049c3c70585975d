//! `berth vm`, on the running VM `web`.

use std::process::Output;

use berth_rig::scratch;
use serde_json::{Value, json};

use super::{Lab, await_text};
use crate::host::parts;

pub fn berth_vm(lab: &Lab, arguments: &str) -> Output {
    let mut command = lab.host.berth(&["vm"]);
    command.args(arguments.split(' ')).args(["--cluster=dev", "--timeout=60"]).output().unwrap()
}

pub fn condition(pod: &Value, name: &str) -> Value {
    let conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
    conditions.into_iter().find(|each| each["type"] == name).cloned().unwrap_or_default()
}

#[track_caller]
fn refused(output: Output, why: &str) {
    let (status, _, errors) = parts(output);
    assert!(status == 1 && errors.contains(why), "{status}: {errors}");
}

pub fn check(lab: &Lab) {
    let ask = |arguments| {
        let (status, output, errors) = parts(berth_vm(lab, arguments));
        let story = || lab.kube.run("describe pod web") + &lab.kube.run("logs web --tail=20");
        assert!(status == 0, "{arguments}: {errors}{}", story());
        output
    };
    let refuse = |arguments, why| refused(berth_vm(lab, arguments), why);
    refuse("reboot client", "is not a virtual machine");
    needs_the_right_to_patch(lab);

    refuse("restore web", "has no snapshots");
    lab.ssh("web", "echo old > /before");
    assert_eq!(ask("snapshot web clean"), "pod/web saved as clean\n");
    refuse("snapshot web clean", "already has a snapshot");
    lab.ssh("web", "echo new > /after; sync");
    refuse("restore web dirty", "only clean");
    let answer = condition(&lab.kube.get("pod/web"), "berth/VmAction");
    assert_eq!((&answer["status"], &answer["reason"]), (&json!("False"), &json!("Failed")));
    ask("restore web clean");
    let files = "cat /before /after 2>/dev/null; true";
    assert_eq!(lab.ssh("web", files), "old\n");

    ask("pause web");
    let paused = lab.kube.get("pod/web");
    assert_eq!(condition(&paused, "Ready")["status"], "False");
    let message = &condition(&paused, "berth/VmRunning")["message"];
    assert!(message.as_str().unwrap().ends_with("snapshots: clean"), "{message}");
    let address = paused["status"]["podIP"].as_str().unwrap();
    let page = lab.on_node(&["curl", "-sm1", address]).output().unwrap();
    assert_eq!(parts(page).0, 28, "a paused guest answered");
    ask("resume web");
    await_text("hello from web", || lab.fetch_page());

    ask("stop web");
    let stopped = lab.kube.get("pod/web")["status"]["containerStatuses"][0].take();
    assert_eq!(stopped["state"]["waiting"]["reason"], "VmStopped");
    assert_eq!(stopped["lastState"]["terminated"]["exitCode"], 0);
    refuse("pause web", "berth vm start web");
    ask("start web");
    // A snapshot outlasts its QEMU, and this spares the test a boot.
    ask("restore web");
    assert_eq!(lab.ssh("web", "echo kept > /after; cat /before"), "old\n");
    ask("snapshot web clean --delete");
    refuse("restore web", "has no snapshots");

    ask("reboot web");
    let rebooted = lab.await_boot("web");
    assert_eq!(rebooted["status"]["containerStatuses"][0]["restartCount"], 2);
    assert_eq!(rebooted["status"]["podIP"], address);
    assert_eq!(lab.ssh("web", files), "old\nkept\n");
}

fn needs_the_right_to_patch(lab: &Lab) {
    lab.kube.run("create role viewer --verb=get --resource=pods");
    lab.kube.run("create rolebinding viewer --role=viewer --user=viewer");
    let mut config: Value =
        serde_json::from_str(&lab.kube.run("config view --raw -o json")).unwrap();
    config["users"][0]["user"]["as"] = "viewer".into();
    let file = scratch().join("kubeconfig");
    std::fs::write(&file, config.to_string()).unwrap();
    berth_rig::eventually("the viewer to be refused", || {
        let pause = lab.host.berth(&["vm", "pause", "web"]).env("KUBECONFIG", &file).output();
        match parts(pause.unwrap()) {
            (1, _, errors) if errors.contains("cannot patch") => Ok(()),
            other => Err(format!("{other:?}")),
        }
    });
}
