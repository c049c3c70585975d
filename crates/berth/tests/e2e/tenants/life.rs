//! Tenants as the operator meets them: listed, out of order, restarted, moved and deleted.

use berth_rig::{eventually, run, sh};
use serde_json::json;

use super::ports::await_from_outside;
use super::{Estate, WEB, address_of, await_output, await_page, in_pod, server};
use crate::host::{feed, kill, parts, pids};

pub fn check(estate: &Estate) {
    commands_explain(estate);
    the_store_keeps_them_apart(estate);
    one_that_hangs_holds_up_no_other(estate);
    they_outlast_a_stop(estate);
    a_pool_is_taken_away(estate);
    deletion_leaves_nothing(estate);
}

fn commands_explain(estate: &Estate) {
    let rows = |arguments, columns| {
        let table = estate.berth(arguments);
        let cut = |line: &str| Vec::from_iter(line.split_whitespace().take(columns)).join(" ");
        Vec::from_iter(table.lines().map(cut))
    };
    assert_eq!(
        rows("tenant list", 4),
        ["NAME STATUS POOLS NODES", "a Ready <all> 2", "b Ready <all> 2", "system Ready <all> 2"]
    );
    assert_eq!(
        rows("get pods web -AT --cluster dev", 3),
        ["TENANT NAMESPACE NAME", "a default web", "b default web", "system default web"]
    );
    assert_eq!(estate.berth("exec web --cluster dev --tenant b -- cat /tmp/index.html"), "b\n");
    assert!(
        estate.berth("cluster kubeconfig dev --tenant b").contains("current-context: berth-dev-b")
    );

    let lan = estate.node_address(0).rsplit_once('.').unwrap().0.to_owned();
    for (arguments, status, words) in [
        ("tenant delete system --yes", 2, "cannot be deleted"),
        ("tenant delete a", 2, "add --yes to confirm"),
        ("tenant delete nobody --yes", 1, "there is no tenant nobody"),
        ("tenant create a", 1, "already exists"),
        ("tenant create ../c", 2, "cannot name a tenant"),
        ("tenant create c --pools pool-2", 2, "the pools are pool-0, pool-1"),
        ("tenant create c --subnet red=10.244.0.0/24", 2, "overlaps the pod range"),
        (
            &format!("tenant create c --pod-range {lan}.0/24"),
            1,
            "overlaps the nodes' own addresses",
        ),
        ("tenant delete c --yes", 0, ""),
        ("get pods --tenant a", 2, "tenants belong to a cluster"),
    ] {
        let (found, _, said) = parts(estate.command(arguments).output().unwrap());
        assert!(found == status && said.contains(words), "{arguments}: {found}: {said}");
    }
    let mut named = server("named", 0, "a", json!({}));
    named["metadata"]["tenant"] = "a".into();
    for (arguments, words) in [
        ("apply -f - --cluster dev --tenant b", "but --tenant is"),
        ("run -f -", "it needs a tenant"),
    ] {
        let (status, _, said) = parts(feed(&mut estate.command(arguments), named.to_string()));
        assert!(status == 2 && said.contains(words), "{said}");
    }
    await_output(&mut estate.system.kubectl(&["delete", "tenant", "system"]), "cannot be deleted");

    // A mistake in an edit is named, and costs the tenant nothing.
    estate.grant("a", json!({"quota": {"memory": "plenty"}}));
    assert!(estate.berth("get tenant a --cluster dev").contains("the memory quota, \"plenty\""));
    await_page(&estate.a, WEB, "a");
    estate.grant("a", json!({"quota": null}));
}

/// What etcd answers to `tenant`'s own certificate, when it asks for the keys of `whose`.
fn keys(estate: &Estate, tenant: &str, whose: &str) -> String {
    let (first, end) = (format!("/tenants/{whose}/"), format!("/tenants/{whose}0"));
    let field =
        |tag, text: &str| [&[tag, u8::try_from(text.len()).unwrap()], text.as_bytes()].concat();
    // A RangeRequest, for the keys alone.
    let message = [field(0x0a, &first), field(0x12, &end), vec![0x40, 1]].concat();
    let frame = [vec![0, 0, 0, 0, u8::try_from(message.len()).unwrap()], message].concat();
    let mut curl = std::process::Command::new("nsenter");
    curl.arg(format!("--net=/proc/{}/ns/net", pids(&["--auto-compaction-retention=5m"])[0]));
    curl.current_dir(estate.host.state.join(format!("clusters/dev/tenants/{tenant}/pki")));
    curl.args(
        "curl -si --http2 --cacert etcd-ca.crt --cert etcd-client.crt --key etcd-client.key"
            .split(' '),
    );
    curl.args(["-Hcontent-type:application/grpc", "--data-binary", "@-"]);
    parts(feed(curl.arg("https://127.0.0.1:2479/etcdserverpb.KV/Range"), frame)).1
}

fn the_store_keeps_them_apart(estate: &Estate) {
    assert!(keys(estate, "a", "a").contains("/tenants/a/pods/default/web"));
    let theirs = keys(estate, "a", "b");
    assert!(theirs.contains("permission denied") && !theirs.contains("/tenants/b/"), "{theirs}");
}

/// With `a`'s API server stopped, a new daemon serves `b` and still keeps `a`'s room and port.
fn one_that_hangs_holds_up_no_other(estate: &Estate) {
    let Estate { a, b, .. } = estate;
    a.apply(server(
        "held",
        0,
        "a",
        json!({"container": {"resources": {"requests": {"cpu": "300m"}}}}),
    ));
    address_of(a, "held");
    let api_server = pids(&["--etcd-prefix=/tenants/a/"])[0];
    sh(&format!("kill -STOP {api_server}"));
    kill(&["--node-name", "dev-node-0"]);

    let whole = b.get("node/dev-node-0")["status"]["capacity"]["cpu"].take();
    b.apply(server(
        "whole",
        0,
        "b",
        json!({"container": {"resources": {"requests": {"cpu": whole}}}}),
    ));
    b.await_field("pod/whole", "/status/reason", "OutOfcpu");
    b.apply(server("meanwhile", 0, "meanwhile", json!({})));
    await_page(b, &address_of(b, "meanwhile"), "meanwhile");
    await_from_outside(&format!("{}:30080", estate.node_address(0)), "a");

    sh(&format!("kill -CONT {api_server}"));
    await_page(a, "web", "a");
    assert_eq!(a.get("pod/client")["status"]["containerStatuses"][0]["restartCount"], 0);
    // As a reload of the host's firewall would.
    estate.berth("cluster exec dev node-0 -- nft flush ruleset");
    await_output(
        &mut in_pod(a, "client", "nc -w2 10.96.0.1 443 </dev/null && echo reached"),
        "reached",
    );
}

fn they_outlast_a_stop(estate: &Estate) {
    estate.berth("cluster stop dev");
    estate.berth("cluster start dev");
    assert_eq!(estate.berth("tenant list").matches("Ready").count(), 3);
    for (name, kube) in estate.all() {
        await_page(kube, "web", name);
    }
    await_page(&estate.b, "10.50.0.1", "moved");
    await_output(&mut in_pod(&estate.b, "keeper", "cat /data/secret"), "kept");
}

/// What the nodes have of `b` on disk.
fn files(estate: &Estate) -> String {
    sh(&format!(
        "cd {}/clusters/dev; find nodes/*/pods nodes/*/volumes nodes/*/tenants tenants logs -maxdepth 3 | grep -E '/b(_|/|$)|tenant-b' || true",
        estate.host.state.display()
    ))
}

fn a_pool_is_taken_away(estate: &Estate) {
    estate.grant("b", json!({"pools": ["pool-1"]}));
    await_output(
        &mut estate.b.kubectl(&["get", "nodes", "-o", "jsonpath=[{.items[*].metadata.name}]"]),
        "[dev-node-1]",
    );
    eventually("its pods there to go", || match files(estate) {
        left if left.contains("node-0/pods") => Err(left),
        _ => Ok(()),
    });
    assert_eq!((pids(&["-r", "b-client"]).len(), pids(&["-r", "b-web"]).len()), (0, 1));
    assert!(files(estate).contains("/secret"), "its volume has gone too");
}

fn deletion_leaves_nothing(estate: &Estate) {
    assert!(estate.berth("image list").contains("/private:1"));
    estate.berth("tenant delete b --yes");
    assert_eq!(files(estate), "");
    assert_eq!([pids(&["-r", "b-web"]), pids(&["--etcd-prefix=/tenants/b/"])], [[0; 0]; 2]);
    assert_eq!(sh("find /sys/fs/cgroup -name tenant-b"), "");
    assert!(!estate.berth("image list").contains("/private:1"));
    let links = run(&mut estate.command("cluster exec dev node-1 -- ls /sys/class/net"));
    assert_eq!(
        links.lines().filter(|link| link.starts_with('t') && link.len() == 13).count(),
        1,
        "{links}"
    );
    await_page(&estate.a, "web", "a");

    // A new tenant of that name inherits nothing.
    estate.berth("tenant create b --pools pool-0");
    assert_eq!(estate.b.run("get pods,pv -A -o name"), "");
    assert_eq!(estate.b.run("get nodes -o name"), "node/dev-node-0\n");
}
