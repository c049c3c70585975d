//! The nodes' ports, which all tenants share.

use berth_rig::{eventually, require};
use serde_json::json;

use super::{Estate, address_of, await_event, await_output, await_page, server, service};
use crate::host::pids;

#[track_caller]
pub fn await_from_outside(address: &str, word: &str) {
    await_output(
        require("curl", "curl").args(["-sm5", "-w", "\\n", address]),
        &format!("{word}\n\n"),
    );
}

/// Leaves the node port 30080 with `a`, and `b` wanting it.
pub fn check(estate: &Estate) {
    let Estate { system, a, b, .. } = estate;
    let (here, there) = (estate.node_address(0), estate.node_address(1));
    let on_port = |name, port: u16| {
        let ports = json!([{"port": 80, "nodePort": port}]);
        service(name, json!({"type": "NodePort", "selector": {"app": "web"}, "ports": ports}))
    };
    a.apply(on_port("front", 30080));
    for address in ["127.0.0.1:8080".into(), format!("{here}:30080"), format!("{there}:30080")] {
        await_from_outside(&address, "a");
    }
    b.apply(on_port("front", 30080));
    await_event(
        b,
        "dev-node-0",
        "rule node-ports forbids the port 30080/TCP of this node. Evidence: another tenant has it; the Service default/front wants it",
    );
    await_from_outside(&format!("{here}:30080"), "a");
    await_page(b, &format!("{there}:30080"), "b");
    await_page(system, &format!("{there}:30080"), "a");

    // The operator comes first, and the tenant has the port back afterwards.
    b.apply(on_port("side", 30081));
    await_from_outside(&format!("{here}:30081"), "b");
    system.apply(on_port("side", 30081));
    await_from_outside(&format!("{here}:30081"), "system");
    await_event(b, "dev-node-0", "the port 30081/TCP");
    system.run("delete service side");
    await_from_outside(&format!("{here}:30081"), "b");

    let holding = |name, word, port: u16| {
        server(
            name,
            1,
            word,
            json!({"container": {"ports": [{"containerPort": 80, "hostPort": port}]}}),
        )
    };
    a.apply(holding("holder", "a", 9000));
    await_from_outside(&format!("{there}:9000"), "a");
    await_page(a, &format!("{there}:9000"), "a");
    for (name, port, why) in [
        ("holder", 9000, "another tenant has it"),
        ("kubelet", 10250, "the node itself uses it"),
        ("low", 22, "the tenant is granted 1024-65535"),
    ] {
        b.apply(holding(name, "b", port));
        await_event(b, name, &format!("forbids the port {port}/TCP of this node. Evidence: {why}"));
        assert_eq!(b.get(&format!("pod/{name}"))["status"]["phase"], "Pending");
    }
    a.run("delete pod holder");
    address_of(b, "holder");
    await_from_outside(&format!("{there}:9000"), "b");
    b.run("delete pod holder kubelet low");
}

/// A new grant reaches the tenant's API server, under the kubeconfig that it had.
pub fn check_a_new_grant(Estate { system, b, .. }: &Estate) {
    system.run(r#"patch tenant b --type=merge -p {"spec":{"ports":["31000-31001"]}}"#);
    eventually("a new API server", || {
        pids(&["--service-node-port-range=31000-31001"]).pop().ok_or(String::new())
    });
    let create = "create service nodeport granted --tcp=80 --node-port=30500";
    await_output(
        &mut b.kubectl(&create.split(' ').collect::<Vec<_>>()),
        "The range of valid ports is 31000-31001",
    );
    b.apply(server("regranted", 0, "b", json!({})));
    address_of(b, "regranted");
}
