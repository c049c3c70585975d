//! What must hold for any pod, whatever happens to it and in whatever order.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ContainerStateTerminated, PodStatus};
use proptest::prelude::*;
use serde_json::json;

use super::machine::Machine;
use super::{container, pod, sidecar};
use crate::pod::observed::{Remains, Sandbox};
use crate::pod::plan::Step;
use crate::pod::{Desired, Health, Role};

#[derive(Clone, Debug)]
enum Happening {
    /// One of the pending steps ends.
    End(usize, bool),
    Exit(usize, i32),
    FailProbe(usize),
    NewImage(usize),
    NewLimit(usize, u8),
    Pass(i64),
    Delete(i64),
    RestartDaemon,
    Reboot,
}

fn happenings() -> impl Strategy<Value = Vec<Happening>> {
    let any_one = || 0..60_usize;
    let happening = prop_oneof![
        60 => (any_one(), prop::bool::weighted(0.9)).prop_map(|(which, succeeds)| Happening::End(which, succeeds)),
        15 => (any_one(), 0..2).prop_map(|(which, code)| Happening::Exit(which, code)),
        2 => any_one().prop_map(Happening::FailProbe),
        2 => any_one().prop_map(Happening::NewImage),
        2 => (any_one(), 1..4_u8).prop_map(|(which, cpus)| Happening::NewLimit(which, cpus)),
        10 => (1..40_i64).prop_map(Happening::Pass),
        1 => (0..40_i64).prop_map(Happening::Delete),
        2 => Just(Happening::RestartDaemon),
        1 => Just(Happening::Reboot),
    ];
    prop::collection::vec(happening, 0..150)
}

fn pods() -> impl Strategy<Value = Desired> {
    let policy = prop::sample::select(&["Always", "OnFailure", "Never"][..]);
    (
        policy,
        prop::collection::vec(any::<bool>(), 0..4),
        1..4_usize,
        prop::option::weighted(0.2, 1..200),
    )
        .prop_map(|(policy, init, apps, deadline)| {
            let init = init.iter().enumerate().map(|(index, &lasts)| {
                (if lasts { sidecar } else { container })(&format!("init{index}"))
            });
            let apps = (0..apps).map(|index| container(&format!("app{index}")));
            pod(json!({
                "restartPolicy": policy,
                "activeDeadlineSeconds": deadline,
                "initContainers": Vec::from_iter(init),
                "containers": Vec::from_iter(apps),
            }))
        })
}

fn happen(machine: &mut Machine, happening: &Happening) {
    let count = machine.desired.members.len();
    let name = |which: usize| machine.desired.members[which % count].name().to_owned();
    match *happening {
        Happening::End(which, succeeds) if !machine.pending.is_empty() => {
            machine.end(which % machine.pending.len(), succeeds)
        }
        Happening::End(..) => {}
        Happening::Exit(which, code) => machine.exit(&name(which), code),
        // The API gives an init container neither probes nor hooks.
        Happening::FailProbe(which)
            if machine.desired.members[which % count].role == Role::Init => {}
        Happening::FailProbe(which) => {
            let run = machine.observed.container_mut(&name(which)).run.as_mut();
            run.filter(|run| run.ended.is_none())
                .into_iter()
                .for_each(|run| run.health = Health::Failed(3));
        }
        Happening::NewImage(which) => {
            machine.desired.members[which % count].spec.image.as_mut().unwrap().push('x')
        }
        Happening::NewLimit(which, cpus) => {
            let resources =
                serde_json::from_value(json!({"limits": {"cpu": cpus.to_string()}})).ok();
            machine.desired.members[which % count].spec.resources = resources;
        }
        Happening::Pass(seconds) => machine.pass(seconds),
        Happening::Delete(grace) => machine.delete(grace),
        Happening::RestartDaemon => machine.restart_daemon(),
        Happening::Reboot => {
            let names: Vec<String> = (0..count).map(name).collect();
            machine.restart_daemon();
            machine.observed.lose_sandbox();
            names.iter().for_each(|name| machine.exit(name, 137));
        }
    }
}

fn check_step(Machine { desired, observed, pending, .. }: &Machine, step: &Step) {
    assert!(!pending.contains(step), "{step:?} is already under way");
    match step {
        Step::Launch(name) => {
            assert!(observed.sandbox == Sandbox::Ready && observed.volumes.ready);
            assert!(observed.ending.is_none() && desired.deletion.is_none());
            let (member, last) =
                (desired.member(name).unwrap(), observed.container(name).run.as_ref());
            assert!(last.is_none_or(|run| run.ended.is_some() && run.remains == Remains::Gone));
            if desired.spec().restart_policy.as_deref() == Some("Never")
                && member.role != Role::Sidecar
            {
                assert!(last.is_none_or(|run| run.superseded), "{name} must not run again");
            }
            let earlier = desired.members.iter().take_while(|each| each.name() != name);
            for init in earlier.filter(|each| each.role == Role::Init) {
                let ended = observed.container(init.name()).ended();
                assert_eq!(
                    ended.map(|ended| ended.code),
                    Some(0),
                    "{name} is ahead of {}",
                    init.name()
                );
            }
        }
        Step::CreateSandbox | Step::RemoveSandbox => assert!(!observed.is_active()),
        Step::Finish => {
            assert!(observed.sandbox == Sandbox::Absent && pending.is_empty(), "{pending:?}");
            assert_eq!(observed.container_ids().count(), 0);
        }
        _ => {}
    }
}

/// Those that the API server will never again let be shown as waiting or running.
fn ended_for_good(desired: &Desired, status: &PodStatus) -> BTreeSet<String> {
    let is_final = |ended: &ContainerStateTerminated| match desired.spec().restart_policy.as_deref()
    {
        Some("Never") => true,
        Some("OnFailure") => ended.exit_code == 0,
        _ => false,
    };
    let apps = status.container_statuses.iter().flatten();
    apps.filter(|app| app.state.as_ref().unwrap().terminated.as_ref().is_some_and(is_final))
        .map(|app| app.name.clone())
        .collect()
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_pod_is_always_safe_truthful_and_deletable(pod in pods(), happenings in happenings(), hooks_hang: bool) {
        let mut machine = Machine { hooks_hang, ..Machine::new(pod) };
        let (mut final_phase, mut restarts, mut ended) = (None, 0, BTreeSet::new());
        for happening in &happenings {
            happen(&mut machine, happening);
            machine.begin_all(check_step);
            prop_assert!(machine.wake.is_none_or(|wake| wake > machine.now));

            let status = machine.status();
            let all = || status.init_container_statuses.iter().chain(&status.container_statuses).flatten();
            prop_assert!(final_phase.is_none() || final_phase == status.phase, "a final phase has changed");
            final_phase = status.phase.clone().filter(|phase| phase == "Succeeded" || phase == "Failed");
            prop_assert!(final_phase.is_none() || !machine.observed.is_active());
            let before = std::mem::replace(&mut restarts, all().map(|each| each.restart_count).sum());
            prop_assert!(restarts >= before);
            let before = std::mem::replace(&mut ended, ended_for_good(&machine.desired, &status));
            prop_assert!(ended.is_superset(&before), "the API server would refuse {status:#?}");
            for app in status.container_statuses.iter().flatten().filter(|app| app.ready) {
                prop_assert!(machine.observed.container(&app.name).running().is_some());
            }
        }

        // With no help from its containers, and on nothing but its own wake-ups.
        machine.delete(5);
        while !machine.finished {
            machine.begin_all(check_step);
            match machine.wake {
                _ if machine.finished => {}
                _ if !machine.pending.is_empty() => machine.end(0, true),
                Some(wake) => machine.now = wake,
                None => prop_assert!(false, "the pod is stuck: {:#?}", machine.observed),
            }
        }
    }
}
