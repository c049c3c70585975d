use serde_json::{Value, json};

use super::machine::Machine;
use super::{container, pod, sidecar};
use crate::pod::Health;
use crate::pod::plan::Step;

/// Lets every step succeed until the pod rests, and checks the steps that matter and the rest.
#[track_caller]
fn check(machine: &mut Machine, expected: &str) {
    let mut words = Vec::new();
    loop {
        for step in machine.begin_all(|_, _| {}) {
            words.push(match step {
                Step::Launch(name) => format!("launch {name}"),
                Step::Stop { container, deadline } => {
                    format!("stop {container} by {}", deadline.as_second())
                }
                Step::Kill(name) => format!("kill {name}"),
                Step::Resize => "resize".into(),
                Step::RemoveSandbox => "remove sandbox".into(),
                Step::Finish => "finish".into(),
                _ => continue,
            });
        }
        if machine.pending.is_empty() {
            break;
        }
        machine.end(0, true);
    }
    words.extend(machine.wake.map(|time| format!("wake at {}", time.as_second())));
    assert_eq!(format!("{}: {}", machine.status().phase.unwrap(), words.join(", ")), expected);
}

fn running(spec: Value) -> Machine {
    let mut machine = Machine::new(pod(spec));
    check(&mut machine, "Running: launch app");
    machine
}

fn waiting_reason(machine: &Machine) -> String {
    let status = machine.status().container_statuses.unwrap().remove(0);
    status.state.unwrap().waiting.unwrap().reason.unwrap()
}

#[test]
fn the_restart_policy_decides_what_follows_an_exit() {
    for (policy, code, expected) in [
        ("Always", 0, "Running: launch app"),
        ("OnFailure", 1, "Running: launch app"),
        ("OnFailure", 0, "Succeeded: remove sandbox"),
        ("Never", 0, "Succeeded: remove sandbox"),
        ("Never", 1, "Failed: remove sandbox"),
    ] {
        let mut machine = running(json!({"restartPolicy": policy}));
        machine.exit("app", code);
        check(&mut machine, expected);
    }
}

#[test]
fn the_back_off_doubles_to_five_minutes_and_a_long_run_resets_it() {
    let mut machine = running(json!({}));
    machine.exit("app", 1);
    check(&mut machine, "Running: launch app");
    for delay in [10, 20, 40, 80, 160, 300, 300] {
        machine.exit("app", 1);
        let due = machine.now.as_second() + delay;
        check(&mut machine, &format!("Running: wake at {due}"));
        assert_eq!(waiting_reason(&machine), "CrashLoopBackOff");
        machine.pass(delay);
        check(&mut machine, "Running: launch app");
    }
    machine.pass(600);
    machine.exit("app", 1);
    check(&mut machine, "Running: launch app");
}

#[test]
fn a_failed_pull_is_an_error_and_then_a_back_off() {
    let mut machine = Machine::new(pod(json!({})));
    while machine.begin_all(|_, _| {}).last() != Some(&Step::Prepare("app".into())) {
        machine.end(0, true);
    }
    machine.end(0, false);
    assert_eq!(waiting_reason(&machine), "ErrImagePull");
    machine.pass(5);
    assert_eq!(waiting_reason(&machine), "ImagePullBackOff");
    check(&mut machine, "Pending: wake at 10");
}

#[test]
fn init_containers_run_in_order_and_sidecars_stop_last_in_reverse() {
    let mut machine = Machine::new(pod(
        json!({"initContainers": [sidecar("a"), container("init"), sidecar("b")]}),
    ));
    check(&mut machine, "Pending: launch a, launch init");
    machine.exit("init", 0);
    check(&mut machine, "Running: launch b, launch app");
    machine.delete(30);
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    check(&mut machine, "Running: stop b by 30, wake at 30");
    machine.pass(30);
    check(&mut machine, "Running: kill b, stop a by 30, wake at 32");
    machine.exit("a", 0);
    check(&mut machine, "Succeeded: remove sandbox, finish");
}

#[test]
fn a_failed_init_container_fails_a_pod_that_never_restarts() {
    let mut machine =
        Machine::new(pod(json!({"restartPolicy": "Never", "initContainers": [container("init")]})));
    check(&mut machine, "Pending: launch init");
    machine.exit("init", 1);
    check(&mut machine, "Failed: remove sandbox");
}

#[test]
fn a_shorter_grace_period_brings_the_kill_forward() {
    let mut machine = running(json!({}));
    machine.delete(600);
    check(&mut machine, "Running: stop app by 600, wake at 600");
    machine.delete(0);
    check(&mut machine, "Running: stop app by 2, wake at 2");
    machine.pass(2);
    check(&mut machine, "Failed: kill app, remove sandbox, finish");
}

#[test]
fn a_hook_that_takes_all_the_time_still_leaves_two_seconds_for_the_signal() {
    let mut machine = Machine { hooks_hang: true, ..running(json!({})) };
    machine.delete(30);
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.pass(30);
    assert_eq!(machine.begin_all(|_, _| {}), [Step::Signal("app".into())]);
    machine.pass(2);
    check(&mut machine, "Failed: kill app, remove sandbox, finish");
}

#[test]
fn a_sidecar_that_fails_its_startup_probe_lets_nothing_past() {
    let mut machine = Machine::new(pod(json!({"initContainers": [sidecar("proxy")]})));
    while machine.observed.container("proxy").running().is_none() {
        machine.begin_all(|_, _| {});
        machine.end(0, true);
    }
    machine.observed.container_mut("proxy").run.as_mut().unwrap().health = Health::Failed(5);
    check(&mut machine, "Pending: stop proxy by 5, wake at 5");
}

#[test]
fn a_final_phase_at_the_source_stands() {
    let mut desired = pod(json!({"restartPolicy": "Never"}));
    let ended = json!({"name": "app", "state": {"terminated": {"exitCode": 0}}});
    desired.pod.status =
        serde_json::from_value(json!({"phase": "Failed", "containerStatuses": [ended]})).ok();
    let mut machine = Machine::new(desired);
    machine.delete(30);
    check(&mut machine, "Failed: finish");
}

#[test]
fn a_new_image_restarts_a_container_that_would_never_restart() {
    let mut machine = running(json!({"restartPolicy": "Never"}));
    machine.desired.members[0].spec.image = Some("image:2".into());
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    check(&mut machine, "Running: launch app");
}

#[test]
fn a_failed_probe_is_a_failure_whatever_the_exit_code() {
    let mut machine = running(json!({"restartPolicy": "OnFailure"}));
    machine.observed.container_mut("app").run.as_mut().unwrap().health = Health::Failed(5);
    check(&mut machine, "Running: stop app by 5, wake at 5");
    machine.exit("app", 0);
    check(&mut machine, "Running: launch app");
}

#[test]
fn volumes_are_written_again_when_a_token_is_due() {
    let mut machine = running(json!({}));
    machine.observed.volumes_written(jiff::Timestamp::from_second(480).ok());
    check(&mut machine, "Running: wake at 480");
    machine.pass(480);
    assert_eq!(machine.begin_all(|_, _| {}), [Step::WriteVolumes]);

    // A failure is tried again, and meanwhile the container runs on.
    machine.end(0, false);
    machine.pass(1);
    assert_eq!(machine.begin_all(|_, _| {}), [Step::WriteVolumes]);
}

#[test]
fn the_deadline_fails_the_pod() {
    let mut machine = Machine::new(pod(json!({"activeDeadlineSeconds": 7})));
    check(&mut machine, "Running: launch app, wake at 7");
    machine.pass(7);
    check(&mut machine, "Running: stop app by 37, wake at 37");
    machine.exit("app", 0);
    check(&mut machine, "Failed: remove sandbox");
    assert_eq!(machine.status().reason.unwrap(), "DeadlineExceeded");
}

#[test]
fn an_eviction_cuts_short_a_long_grace_period() {
    let spec = json!({"activeDeadlineSeconds": i64::MIN, "terminationGracePeriodSeconds": 9000});
    let mut machine = running(json!({}));
    machine.desired = pod(spec);
    check(&mut machine, "Running: stop app by 9000, wake at 9000");
    let reason = crate::pod::Verdict::EVICTED.into();
    machine.desired.sentence = Some(crate::pod::Verdict::Failed { reason, message: String::new() });
    check(&mut machine, "Running: stop app by 2, wake at 2");
}

#[test]
fn a_container_that_is_being_launched_as_the_pod_ends_is_not_shown_as_done() {
    let mut machine = running(json!({"restartPolicy": "OnFailure"}));
    machine.desired.members[0].spec.image = Some("image:2".into());
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    while !machine.begin_all(|_, _| {}).contains(&Step::Launch("app".into())) {
        machine.end(0, true);
    }
    machine.delete(5);
    machine.begin_all(|_, _| {});
    let state = machine.status().container_statuses.unwrap().remove(0).state.unwrap();
    assert!(state.waiting.is_some(), "{state:?}");
}

#[test]
fn a_resize_restarts_only_where_its_policy_asks() {
    let policy = json!([{"resourceName": "memory", "restartPolicy": "RestartContainer"}]);
    let sized = |cpu: &str, memory: &str| {
        let resources = json!({"limits": {"cpu": cpu, "memory": memory}});
        json!({"containers": [{"name": "app", "image": "image:1", "resizePolicy": policy, "resources": resources}]})
    };
    let mut machine = running(sized("1", "1Gi"));
    machine.desired = pod(sized("2", "1Gi"));
    check(&mut machine, "Running: resize");
    machine.desired = pod(sized("2", "2Gi"));
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    check(&mut machine, "Running: resize, launch app");
}

#[test]
fn after_a_reboot_the_init_containers_run_again() {
    let mut machine = Machine::new(pod(json!({"initContainers": [container("init")]})));
    check(&mut machine, "Pending: launch init");
    machine.exit("init", 0);
    check(&mut machine, "Running: launch app");
    machine.observed.lose_sandbox();
    machine.exit("app", 137);
    check(&mut machine, "Running: launch init");
    machine.exit("init", 0);
    check(&mut machine, "Running: launch app");
}

#[test]
fn an_unsupported_field_holds_the_pod_and_can_still_be_deleted() {
    let mut machine =
        Machine::new(pod(json!({"volumes": [{"name": "data", "csi": {"driver": "disk"}}]})));
    check(&mut machine, "Pending: wake at 0");
    assert_eq!(waiting_reason(&machine), "UnsupportedPodField");
    machine.delete(30);
    check(&mut machine, "Failed: finish");
}

#[test]
fn a_halt_ends_the_sidecars_last_and_leaves_every_container_owed_a_run() {
    let spec = json!({"restartPolicy": "OnFailure", "initContainers": [sidecar("proxy")]});
    let mut machine = Machine::new(pod(spec));
    check(&mut machine, "Running: launch proxy, launch app");
    machine.desired.halted = true;
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    check(&mut machine, "Running: stop proxy by 30, wake at 30");
    machine.exit("proxy", 0);
    check(&mut machine, "Running: ");
    machine.desired.halted = false;
    check(&mut machine, "Running: launch proxy, launch app");
}

fn annotate(machine: &mut Machine, key: &str, value: &str) {
    let annotations = machine.desired.pod.metadata.annotations.get_or_insert_default();
    annotations.insert(format!("berth/vm-{key}"), value.into());
}

/// The reason and the message of the condition `berth/NAME`.
fn answer(machine: &Machine, name: &str) -> String {
    let mut conditions = machine.status().conditions.unwrap().into_iter();
    let found = conditions.find(|each| each.type_ == format!("berth/{name}")).unwrap();
    format!("{} {}", found.reason.unwrap(), found.message.unwrap_or_default())
}

#[test]
fn a_stopped_vm_waits_whatever_its_restart_policy() {
    let mut machine = running(json!({"runtimeClassName": "vm", "restartPolicy": "Never"}));
    annotate(&mut machine, "power", "Stopped");
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    check(&mut machine, "Running: ");
    assert_eq!(waiting_reason(&machine), "VmStopped");

    annotate(&mut machine, "action", "reboot #1");
    check(&mut machine, "Running: ");
    assert_eq!(answer(&machine, "VmAction"), "Failed reboot #1: the VM is not running");
    annotate(&mut machine, "power", "Running");
    assert_eq!(waiting_reason(&machine), "ContainerCreating");
    check(&mut machine, "Running: launch app");
}

#[test]
fn a_vm_reboots_once_across_restarts_of_the_daemon() {
    let mut machine = running(json!({"runtimeClassName": "vm", "restartPolicy": "Never"}));
    annotate(&mut machine, "action", "reboot #1");
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.restart_daemon();
    check(&mut machine, "Running: stop app by 30, wake at 30");
    machine.exit("app", 0);
    check(&mut machine, "Running: launch app");
    machine.restart_daemon();
    check(&mut machine, "Running: ");
}

#[test]
fn a_restore_that_a_crash_cut_short_is_not_repeated() {
    let mut machine = running(json!({"runtimeClassName": "vm"}));
    annotate(&mut machine, "action", "restore clean");
    check(&mut machine, "Running: ");
    assert_eq!(answer(&machine, "VmAction"), "InProgress restore clean: under way");
    machine.restart_daemon();
    check(&mut machine, "Running: ");
    assert!(answer(&machine, "VmAction").ends_with("the outcome is unknown"));
}

#[test]
fn a_pod_of_containers_ignores_what_is_asked_of_vms() {
    let mut machine = running(json!({}));
    annotate(&mut machine, "power", "Stopped");
    annotate(&mut machine, "action", "reboot");
    check(&mut machine, "Running: ");
    assert_eq!(machine.status().conditions.unwrap().len(), 5);
}
