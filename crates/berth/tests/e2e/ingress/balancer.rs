//! Which LoadBalancer Services get which addresses.

use berth_rig::eventually;
use serde_json::{Value, json};

use super::{await_output, await_warning, curl};
use crate::kube::Kube;

/// Leaves the Service `second` with port 80.
pub fn check(kube: &Kube) {
    let create = |name: &str, port: u16, mut spec: Value| {
        spec["type"] = "LoadBalancer".into();
        spec["selector"] = json!({"app": "web"});
        spec["ports"] = json!([{"port": port, "targetPort": 8080}]);
        let metadata = json!({"name": name});
        kube.apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}),
        );
    };
    create("classed", 80, json!({"loadBalancerClass": "example.com/other"}));
    create("first", 80, json!({}));
    await_addresses(kube, "service/first", &[0, 1]);
    await_output(&mut curl("http://localhost:8080"), "Hello from web");

    create("second", 80, json!({}));
    create("kubelet", 10250, json!({}));
    create("local", 81, json!({"externalTrafficPolicy": "Local"}));
    await_warning(kube, "second", "the Service default/first has port 80/TCP");
    await_warning(kube, "kubelet", "the kubelet API has port 10250/TCP");
    await_addresses(kube, "service/local", &[1]);
    for pending in ["service/second", "service/kubelet", "service/classed"] {
        await_addresses(kube, pending, &[]);
    }

    kube.run(r#"patch service/first -p {"spec":{"type":"ClusterIP"}}"#);
    await_addresses(kube, "service/second", &[0, 1]);
    await_addresses(kube, "service/first", &[]);

    let exclude = "label node/dev-node-1 node.kubernetes.io/exclude-from-external-load-balancers";
    kube.run(&format!("{exclude}="));
    await_addresses(kube, "service/second", &[0]);
    await_addresses(kube, "service/local", &[]);
    kube.run(&format!("{exclude}-"));
}

/// Waits until the status of `object` has the addresses of the nodes with these numbers.
#[track_caller]
pub fn await_addresses(kube: &Kube, object: &str, nodes: &[u8]) {
    let own = r#"-ojsonpath={.status.addresses[?(@.type=="InternalIP")].address}"#;
    let address = |number| kube.run(&format!("get node/dev-node-{number} {own}"));
    let expected = Vec::from_iter(nodes.iter().map(address)).join(" ");
    eventually(&format!("{object} to have the addresses {expected:?}"), || {
        let found =
            kube.run(&format!("get {object} -ojsonpath={{.status.loadBalancer.ingress[*].ip}}"));
        (found == expected).then_some(()).ok_or(found)
    });
}
