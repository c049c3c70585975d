//! A tenant that brings its own control plane: here, that of another local cluster.

use berth_rig::{run, scratch, sealed, sh};
use serde_json::json;

use super::{address_of, await_event, await_output, await_page, in_pod, list, server, service};
use crate::host::{Host, parts};
use crate::kube::Kube;

#[test]
fn a_tenant_brings_its_own_control_plane() {
    sealed(|| {
        let host = Host::new();
        let system = Kube::create_with(&host, &["--nodes=2"]);
        let mut create = host.berth(&["cluster", "create", "far", "--service-range=10.100.0.0/24"]);
        run(create.env("BERTH_CONTROL_PLANE_DIR", &system.programs));
        let far = Kube {
            kubeconfig: host.state.join("clusters/far/kubeconfig"),
            programs: system.programs.clone(),
        };
        let bring = |file: &std::path::Path| {
            parts(
                host.berth(&["tenant", "create", "far", "--cluster=dev", "--external"])
                    .arg(file)
                    .output()
                    .unwrap(),
            )
        };

        let (status, _, said) = bring(&far.kubeconfig);
        assert!(status == 1 && said.contains("no IPv4 address that a node could reach"), "{said}");
        run(&mut host.berth(&["tenant", "delete", "far", "--cluster=dev", "--yes"]));

        // As saved on Windows.
        let address =
            far.run("get endpointslice kubernetes -o jsonpath={.endpoints[0].addresses[0]}");
        let file = scratch().join("far.yaml");
        let edit = format!("s|https://.*|https://{address}:6443|; s|$|\\r|");
        sh(&format!("sed '{edit}' {} >{}", far.kubeconfig.display(), file.display()));
        let (status, _, said) = bring(&file);
        assert_eq!(status, 0, "{said}");

        far.apply(list([
            server("client", 0, "far", json!({})),
            server("web", 1, "far", json!({})),
            service("web", json!({"selector": {"app": "web"}})),
            server("greedy", 0, "far", json!({"hostPID": true})),
        ]));
        address_of(&far, "client");
        await_page(&far, "web", "far");
        await_output(
            &mut in_pod(&far, "client", "nc -w5 10.100.0.1 443 </dev/null && echo reached"),
            "reached",
        );
        await_event(&far, "greedy", "the tenant rule host-namespaces");
        assert!(
            run(&mut host.berth(&["get", "pods", "-T", "--cluster=dev"])).contains("far      web")
        );

        run(&mut host.berth(&["tenant", "delete", "far", "--cluster=dev", "--yes"]));
        assert_eq!(far.run("get nodes -o name"), "node/far-node-0\n");
        assert_eq!(far.run("get service web -o name"), "service/web\n");
    });
}
