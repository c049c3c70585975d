use berth_fault::{Code, Fault};
use serde_json::json;

use super::*;
use crate::State::{Exited, Running, Unchecked, Waiting};

/// Applies each report in turn: a run's id, and the states of `init` (if there are two) and `main`.
#[track_caller]
fn check(policy: &str, steps: &[(&str, &[State], &str)]) {
    let init = (steps[0].1.len() > 1).then(|| json!([{"name": "init"}]));
    let spec =
        json!({"restartPolicy": policy, "initContainers": init, "containers": [{"name": "main"}]});
    let mut pod: Pod = serde_json::from_value(json!({"spec": spec})).unwrap();
    for (second, &(id, states, expected)) in (0..).step_by(2).zip(steps) {
        let id = Some(id.to_owned()).filter(|id| !id.is_empty());
        let instance = |&state| Instance { id: id.clone(), image: None, state };
        let report = Report { instances: states.iter().map(instance).collect(), ..<_>::default() };
        let at = |pod: &Pod, second| {
            of(pod, &report, Ipv4Addr::LOCALHOST, "zun", Timestamp::from_second(second).unwrap())
        };
        pod.status = Some(at(&pod, second));
        assert_eq!(describe(pod.status.as_ref().unwrap()), expected);
        if !is_over(&pod) {
            assert_eq!(patch(&pod, &at(&pod, second + 1)), None, "it is written twice");
        }
    }
}

fn describe(status: &PodStatus) -> String {
    let ready = shows(status, "Ready", "True").map_or("", |_| " ready");
    let all = [&status.init_container_statuses, &status.container_statuses];
    let containers = all.into_iter().flatten().flatten().map(|each| {
        let state = match each.state.clone().unwrap() {
            ContainerState { waiting: Some(it), .. } => it.reason.unwrap(),
            ContainerState { terminated: Some(it), .. } => format!("exit {}", it.exit_code),
            _ => "running".into(),
        };
        let last = each.last_state.iter().flat_map(|last| &last.terminated);
        let last: String = last.map(|last| format!(" after {}", last.exit_code)).collect();
        format!(", {state} x{}{last}", each.restart_count)
    });
    format!("{}{ready}{}", status.phase.as_ref().unwrap(), String::from_iter(containers))
}

#[test]
fn a_crash_waits_and_the_next_run_is_a_restart() {
    check(
        "Always",
        &[
            ("a", &[Waiting], "Pending, ContainerCreating x0"),
            ("b", &[Running], "Running ready, running x0"),
            ("b", &[Exited(Some(3))], "Running, CrashLoopBackOff x0 after 3"),
            ("c", &[Waiting], "Running, ContainerCreating x1 after 3"),
            ("c", &[Running], "Running ready, running x1 after 3"),
            ("d", &[Running], "Running ready, running x2 after 137"),
            ("", &[Waiting], "Running, ContainerCreating x2 after 137"),
            ("e", &[Exited(Some(0))], "Running, CrashLoopBackOff x3 after 0"),
            ("e", &[Running], "Running ready, running x4 after 0"),
        ],
    );
}

#[test]
fn an_exit_code_that_is_not_known_is_never_a_success() {
    check("Never", &[("a", &[Exited(None)], "Failed, exit 137 x0")]);
    check("Never", &[("a", &[Exited(Some(0))], "Succeeded, exit 0 x0")]);
    check("OnFailure", &[("a", &[Exited(None)], "Running, CrashLoopBackOff x0 after 137")]);
}

#[test]
fn a_failed_init_container_counts_even_if_the_provider_goes_on() {
    let states = [Exited(Some(2)), Running];
    check("Never", &[("a", &states, "Failed, exit 2 x0, exit 137 x0")]);
    check("Always", &[("a", &states, "Running, CrashLoopBackOff x0 after 2, running x0")]);
    check("Always", &[("a", &[Running, Waiting], "Pending, running x0, PodInitializing x0")]);
}

#[test]
fn what_has_succeeded_for_good_stays_so_in_the_next_capsule() {
    check(
        "OnFailure",
        &[
            ("a", &[Exited(Some(0)), Running], "Running ready, exit 0 x0, running x0"),
            ("b", &[Running, Waiting], "Running, exit 0 x0, ContainerCreating x1 after 137"),
            ("b", &[Exited(Some(0)), Exited(Some(0))], "Succeeded, exit 0 x0, exit 0 x1 after 137"),
        ],
    );
}

#[test]
fn a_fault_is_the_reason_until_it_is_over_and_a_gate_keeps_a_pod_unready() {
    let spec = json!({"containers": [{"name": "a"}], "readinessGates": [{"conditionType": "x/y"}]});
    let mut pod: Pod = serde_json::from_value(json!({"spec": spec})).unwrap();
    let at =
        |pod: &Pod, report| of(pod, &report, Ipv4Addr::LOCALHOST, "zun", Timestamp::UNIX_EPOCH);
    pod.status = Some(at(&pod, Report::held(Fault::new(Code::ConfigMissing, "no map"), None)));
    assert_eq!(describe(pod.status.as_ref().unwrap()), "Pending, ConfigMissing x0");
    let instances = vec![Instance { state: Running, ..Instance::default() }];
    let running = at(&pod, Report { instances, ..Report::default() });
    assert_eq!(describe(&running), "Running, running x0");
    assert_eq!(patch(&pod, &running).unwrap().get("message"), Some(&Value::Null));
}

#[test]
fn an_unchecked_init_container_holds_nothing_up_and_a_lost_one_does() {
    for policy in ["Always", "OnFailure", "Never"] {
        let step = ("a", &[Unchecked, Running][..], "Running ready, exit 0 x0, running x0");
        check(policy, &[step, step]);
    }
    let lost = [Exited(None), Waiting];
    check("Never", &[("a", &lost, "Failed, exit 137 x0, PodInitializing x0")]);
    check("Always", &[("a", &lost, "Pending, CrashLoopBackOff x0 after 137, PodInitializing x0")]);
}
