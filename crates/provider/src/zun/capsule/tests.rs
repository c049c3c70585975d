use serde_json::json;

use super::*;

fn report(policy: &str, mut capsule: Value, main: Value) -> (Report, bool) {
    let spec = json!({"restartPolicy": policy, "containers": [{"name": "main", "image": "web"}]});
    capsule["containers"] = json!([main]);
    let pod = serde_json::from_value(json!({"spec": spec})).unwrap();
    serde_json::from_value::<Capsule>(capsule).unwrap().report(&pod)
}

#[test]
fn each_state_has_its_meaning() {
    use State::{Exited, Running, Waiting};
    // The policy, the capsule, its container; then that container's state, a fault, a replacement.
    let cases = [
        ("Always", "Creating", "Creating", (Waiting, false, false)),
        ("Always", "Running", "Running", (Running, false, false)),
        ("Always", "Running", "Restarting", (Waiting, false, false)),
        ("Always", "Paused", "Running", (Waiting, true, false)),
        ("Always", "Unknown", "Running", (Waiting, true, false)),
        ("Always", "Running", "Stopped Exited(0) 2 seconds ago", (Exited(Some(0)), false, true)),
        ("OnFailure", "Running", "Stopped Exited(0) ", (Exited(Some(0)), false, false)),
        ("OnFailure", "Running", "Stopped Exited(3) 1 ago (error)", (Exited(Some(3)), false, true)),
        ("Never", "Running", "Stopped", (Exited(None), false, false)),
        ("Never", "Stopped", "Running", (Exited(None), false, false)),
        ("Never", "Error", "Creating", (Waiting, true, true)),
    ];
    for (policy, capsule, main, expected) in cases {
        let (status, detail) = main.split_once(' ').unwrap_or((main, ""));
        let container = json!({"image": "web", "status": status, "status_detail": detail});
        let (report, replace) = report(policy, json!({"status": capsule}), container);
        let found = (report.instances[0].state, report.fault.is_some(), replace);
        assert_eq!(found, expected, "{policy} {capsule} {main}");
        assert_eq!(report.notices, []);
    }
}

#[test]
fn a_reason_comes_with_the_doctors_reading() {
    let fault = |reason: &str| {
        let capsule = json!({"status": "Error", "status_reason": reason});
        report("Always", capsule, json!({"image": "web"})).0.fault.unwrap()
    };
    let known = fault("No 'zun.vif_translators' driver found, looking for 'bridge'");
    assert_eq!(known.code, Code::ProviderNetworkUnsupported);
    assert!(known.evidence[0].ends_with("looking for 'bridge'"), "{known}");
    assert!(known.fix.unwrap().contains("Open vSwitch"));
    let other = fault("There are not enough hosts available.");
    assert_eq!(other.code, Code::ProviderPodFailed);
    assert_eq!(other.evidence, ["There are not enough hosts available"]);
}

#[test]
fn an_edit_is_named_and_the_address_is_ipv4_first() {
    let ports = json!([{"addr": "fd00::5"}, {"addr": "10.0.0.5"}, {"addr": "10.0.0.6"}]);
    let capsule = json!({"status": "Running", "addresses": {"net": ports}});
    let (report, _) = report("Always", capsule, json!({"image": "old", "status": "Running"}));
    assert_eq!(format!("{:?}", report.addresses), "[10.0.0.5, fd00::5]");
    assert_eq!(report.notices[0].summary, "Zun cannot honour a change to spec.containers[0].image");
}

#[test]
fn a_deadline_that_is_added_is_named() {
    let pod = json!({"spec": {"activeDeadlineSeconds": 5, "containers": []}});
    let edits = Capsule::default().edits(&serde_json::from_value(pod).unwrap());
    assert_eq!(edits.unwrap().summary, "Zun cannot honour a change to spec.activeDeadlineSeconds");
}

#[test]
fn an_init_container_gets_an_hour_and_ends_unchecked() {
    let spec = json!({"initContainers": [{"name": "i"}], "containers": [{"name": "c"}]});
    let pod = serde_json::from_value(json!({"spec": spec})).unwrap();
    let capsule = json!({"status": "Creating", "init_containers": [{"status": "Stopped"}], "containers": [{}]});
    let capsule: Capsule = serde_json::from_value(capsule).unwrap();
    let (report, is_spent) = capsule.report_at(&pod, Duration::from_secs(89 * 60));
    assert_eq!((report.instances[0].state, is_spent), (State::Unchecked, false));
    assert!(capsule.report_at(&pod, Duration::from_secs(91 * 60)).1);
}
