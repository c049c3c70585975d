//! A node is cut off, its pods are replaced, and when it is back it catches up.

use berth_rig::{eventually, run};
use serde_json::{Value, json};

use super::{App, NODES};
use crate::host::{Host, feed, pids, succeeded};

const LOST: &str = NODES[2];

/// Silent, as a dead switch is: nobody is told that the node has gone.
const CUT: &str = "table ip cut {
    chain in { type filter hook prerouting priority -500; iifname eth0 drop; }
    chain out { type filter hook postrouting priority 500; oifname eth0 drop; }
}";

pub fn check(host: &Host, app: &App) {
    let nft = |script: &str| {
        succeeded(feed(
            &mut host.berth(&["cluster", "exec", "dev", LOST, "--", "nft", "-f", "-"]),
            script,
        ))
    };
    // httpd forks for each request, so there may be more for a moment.
    let await_servers = |count: usize| {
        eventually(&format!("{count} servers"), || match pids(&["httpd", "-f", "-p", "8080"]) {
            found if found.len() == count => Ok(()),
            found => Err(format!("{found:?}")),
        })
    };
    let answers_of =
        |nodes: &[&str]| nodes.iter().map(|node| format!("v2 {node}")).collect::<Vec<_>>();
    app.await_answers(LOST, &answers_of(&NODES));

    nft(CUT);
    let ready = "--for=jsonpath={.status.conditions[?(@.type==\"Ready\")].status}";
    app.kube.run(&format!("wait node/{LOST} {ready}=Unknown --timeout=120s"));
    eventually("its pod to be evicted and replaced", || {
        let pods = app.pods();
        let serves = |pod: &&Value| {
            pod["metadata"]["deletionTimestamp"].is_null() && pod["status"]["phase"] == "Running"
        };
        let elsewhere = pods.iter().filter(serves).filter(|pod| pod["spec"]["nodeName"] != LOST);
        (elsewhere.count() == 3).then_some(()).ok_or(format!("{pods:?}"))
    });
    // Its own pod runs on, beside the replacement.
    await_servers(4);
    app.await_answers(NODES[0], &answers_of(&NODES[..2]));
    let late = json!({"selector": {"app": "web"}, "ports": [{"port": 80, "targetPort": 8080}]});
    app.kube.apply(
        json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "late"}, "spec": late}),
    );

    nft("delete table ip cut");
    app.kube.run(&format!("wait node/{LOST} {ready}=True --timeout=120s"));
    await_servers(3);
    eventually("the evicted pod to go", || match app.pods() {
        pods if pods.iter().all(|pod| pod["spec"]["nodeName"] != LOST) => Ok(()),
        pods => Err(format!("{pods:?}")),
    });
    app.await_answers(LOST, &answers_of(&NODES[..2]));
    let dial_late = "timeout 60 sh -c 'until wget -qO- late; do sleep 0.1; done'";
    assert!(run(&mut app.on(LOST, dial_late)).starts_with("v2 "));
    let bystander =
        app.kube.await_field(&format!("pod/on-{LOST}"), "/status/containerStatuses/0/ready", true);
    assert_eq!(bystander["status"]["containerStatuses"][0]["restartCount"], 0);
    app.kube.run(&format!("wait pod/on-{LOST} --for=condition=Ready --timeout=60s"));
}
