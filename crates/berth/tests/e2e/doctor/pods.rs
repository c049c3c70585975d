//! `berth doctor [POD]`, on a cluster and under `berth run`.

use berth_rig::{run, scratch, sealed};
use serde_json::{Value, json};

use super::{expect, findings};
use crate::host::{Host, kill, parts, pod};
use crate::kube::Kube;

fn list(items: impl IntoIterator<Item = Value>) -> Value {
    json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)})
}

fn needing_settings(name: &str) -> Value {
    pod(
        name,
        "sleep 600",
        json!({"container": {"envFrom": [{"configMapRef": {"name": "settings"}}]}}),
    )
}

#[test]
fn groups_the_stuck_pods_of_a_cluster_by_cause() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create(&host);
        let doctor = |arguments: &[&str]| {
            let mut command = host.berth(&["doctor", "--cluster", "dev"]);
            command.args(arguments);
            command
        };
        let port = json!({"container": {"ports": [{"containerPort": 80, "hostPort": 8080}]}});
        kube.apply(pod("holder", "sleep 600", port.clone()));
        kube.await_field("pod/holder", "/status/phase", "Running");
        expect(|| doctor(&[]), &[]);

        kube.run("create secret generic key --from-literal=word=swordfish");
        kube.run("create service clusterip db --tcp=5432");
        let secret = json!([{"name": "WORD", "valueFrom": {"secretKeyRef": {"name": "key", "key": "word"}}}]);
        let literal = json!([{"name": "DB_PASSWORD", "value": "marmalade"}]);
        let claim = json!([{"name": "data", "persistentVolumeClaim": {"claimName": "absent"}}]);
        let others = [
            pod(
                "greedy",
                "true",
                json!({"container": {"resources": {"requests": {"cpu": "900"}}}}),
            ),
            pod("second", "true", port),
            pod("claimant", "true", json!({"volumes": claim})),
            pod("private", "echo $WORD; exit 3", json!({"container": {"env": secret}})),
            pod(
                "public",
                "echo the $DB_PASSWORD is off; exit 4",
                json!({"container": {"env": literal}}),
            ),
            pod("client", "echo dial db:5432: connection refused; exit 1", json!({})),
            pod(
                "old",
                "echo 'app: error while loading shared libraries: libz.so.1: cannot open shared object file'; exit 1",
                json!({"restartPolicy": "Always"}),
            ),
        ];
        kube.apply(list((0..9).map(|at| needing_settings(&format!("web-{at}"))).chain(others)));
        let nine: &[&str] = &["config-missing | confirmed", "\"settings\" not found", "9 pods"];
        expect(
            || doctor(&[]),
            &[
                nine,
                &["pod-unschedulable", "the pod asks for 900", "lower the pod's request for cpu"],
                &["host-port-taken", "8080 to default/holder", "default/second"],
                &["pod-unschedulable", "its claim default/absent does not exist"],
                &["unknown", "exits with 3", "is not quoted"],
                &["unknown", "exits with 4", "the [redacted] is off"],
                &["service-has-no-endpoints", "default/db", "app=db"],
                &["missing-library | confirmed", "libz.so.1"],
            ],
        );
        let (_, printed, warnings) = parts(doctor(&[]).output().unwrap());
        assert!(!["swordfish", "marmalade"].iter().any(|it| printed.contains(it)), "{printed}");
        assert_eq!(warnings, "");
        expect(|| doctor(&["pod/web-3"]), &[nine]);
        expect(|| doctor(&["holder"]), &[]);
        expect(|| doctor(&["-n", "kube-public"]), &[]);
        assert_eq!(parts(doctor(&["absent"]).output().unwrap()).0, 2);

        // The toleration that it offers is one that works.
        kube.run("taint node dev-node-0 team=blue:NoSchedule");
        kube.apply(pod("shy", "sleep 600", json!({})));
        expect(
            || doctor(&["shy"]),
            &[&["pod-unschedulable", "has the taint team=blue:NoSchedule"]],
        );
        let fix = findings(&mut doctor(&["shy"])).0.remove(0);
        let patch = format!("spec: {{{}}}", fix.split('`').nth(1).unwrap());
        kube.run("delete pod shy");
        let mut tolerant: Value = serde_saphyr::from_str(&patch).unwrap();
        kube.apply(pod("shy", "sleep 600", tolerant["spec"].take()));
        kube.await_field("pod/shy", "/status/phase", "Running");

        // A user who may list one namespace's pods, and nothing else.
        kube.run("create serviceaccount guest");
        let limited = scratch().join("kubeconfig");
        let mut config: Value =
            serde_json::from_str(&kube.run("config view --raw -o json")).unwrap();
        config["users"][0]["user"] = json!({"token": kube.run("create token guest").trim()});
        std::fs::write(&limited, config.to_string()).unwrap();
        let guest = |arguments: &[&str]| {
            let mut command = host.berth(&["doctor"]);
            command.args(arguments).env("KUBECONFIG", &limited);
            command
        };
        let (status, _, complaint) = parts(guest(&[]).output().unwrap());
        assert!(status == 2 && complaint.contains("forbidden"), "{complaint}");
        kube.run("create role reader --verb=list --resource=pods");
        kube.run("create rolebinding reader --role=reader --serviceaccount=default:guest");
        berth_rig::eventually("the role to hold", || match parts(guest(&[]).output().unwrap()) {
            (1, ..) => Ok(()),
            (.., complaint) => Err(complaint),
        });
        let warnings = expect(|| guest(&["web-0"]), &[nine]);
        assert!(["nodes", "events", "logs"].iter().all(|it| warnings.contains(it)), "{warnings}");
        expect(|| guest(&["greedy"]), &[&["pod-unschedulable", "default/greedy"]]);

        run(&mut host.berth(&["cluster", "stop", "dev"]));
        expect(|| guest(&[]), &[&["api-unreachable"]]);
    });
}

#[test]
fn examines_the_pods_of_berth_run_and_changes_nothing() {
    sealed(|| {
        let host = Host::new();
        let absent = pod("lost", "", json!({"container": {"command": ["absent"]}}));
        let failing = pod("failing", "echo the gizmo broke; exit 3", json!({}));
        host.apply(list([
            needing_settings("web"),
            absent,
            failing,
            pod("well", "sleep 600", json!({})),
        ]));
        host.await_running("well");
        let doctor = || host.berth(&["doctor"]);
        expect(
            doctor,
            &[
                &["config-missing", "default/web"],
                &["command-not-found", "default/lost"],
                &["unknown", "exits with 3", "the gizmo broke", "`berth logs -n default failing"],
            ],
        );
        let examine_host = || host.berth(&["doctor", "--host"]);
        expect(examine_host, &[]);
        berth_rig::sh(
            "nft 'add table ip wall; add chain ip wall out { type filter hook forward priority 0; policy drop; }'",
        );
        expect(examine_host, &[&["host-firewall-rejects-pod-traffic", "the table wall"]]);

        kill(&["daemon"]);
        for _ in 0..2 {
            expect(doctor, &[&["node-unreachable", "is down"]]);
        }
    });
}
