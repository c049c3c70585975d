use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::*;

fn parse<T: DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn capsule(uuid: &str, status: &str) -> Capsule {
    let main = json!({"uuid": format!("{uuid}-main"), "status": status});
    parse(json!({"uuid": uuid, "status": status, "containers": [main]}))
}

#[test]
fn a_node_records_only_its_own_owner() {
    let node = |name| -> Node {
        parse(json!({"metadata": {"name": name, "annotations": {OWNER_LABEL: "uid/zun"}}}))
    };
    assert_eq!(recorded_owner(&node("zun")), Some("uid/zun"));
    assert_eq!(recorded_owner(&node("copy")), None);
}

#[test]
fn of_twins_the_one_that_the_pod_shows_is_kept_or_else_the_oldest() {
    let twins = [capsule("old", "Creating"), capsule("new", "Running")];
    for (id, expected) in [("zun://new-main", "new"), ("zun://gone-main", "old")] {
        let pod = parse(json!({"status": {"containerStatuses": [{"containerID": id}]}}));
        assert_eq!(to_keep(&pod, &twins).unwrap().uuid, expected);
    }
}

#[test]
fn a_half_made_capsule_shows_the_refusal_until_it_is_spent_or_starts() {
    let pod = parse(json!({"spec": {"containers": [{"name": "main"}]}}));
    let (start, refusal) = (Instant::now(), Some(reading("refused".into(), "no")));
    let mut history = History { refusal, next_try: Some(start), ..History::default() };
    for (minutes, uuid, status, fault, is_spent) in [
        (0, "a", "Creating", Some("refused"), false),
        (29, "a", "Creating", Some("refused"), false),
        (31, "a", "Creating", Some("Zun has not started the capsule"), true),
        (32, "b", "Creating", Some("refused"), false),
        (99, "b", "Running", None, false),
    ] {
        let now = start + Duration::from_secs(60 * minutes);
        let report = history.observe(&pod, &capsule(uuid, status), Duration::from_secs(5), now);
        assert_eq!(report.fault.map(|fault| fault.summary).as_deref(), fault, "{minutes}");
        assert_eq!(history.next_try.is_some(), is_spent, "{minutes}");
    }
}
