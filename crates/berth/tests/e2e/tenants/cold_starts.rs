//! Two tenants by two pools of two nodes, used the moment that they are up. `make test-tenants`
//! runs it ten times.

use berth_rig::images::{self, BUSYBOX};
use berth_rig::{require, run, scratch, sealed};
use serde_json::{Value, json};

use super::{WEB, await_output, await_page, in_pod, list, service};
use crate::host::{pod, shell};
use crate::kube::Kube;
use crate::vms::{host_with_guest, vm};

const TENANTS: [&str; 2] = ["a", "b"];

#[test]
#[ignore = "starts three control planes, four nodes and two VMs: run `make test-tenants`"]
fn no_pod_is_stuck_after_a_cold_start() {
    sealed(|| {
        let host = host_with_guest();
        let system = Kube::create_with(&host, &["--nodes=4", "--pools=2", "--tenants=a,b"]);
        let tenants = TENANTS.map(|name| (name, system.tenant(name)));
        for (name, kube) in &tenants {
            let mut machine = vm("machine", json!({}), json!({"hostname": format!("vm-{name}")}));
            machine["spec"]["containers"][0]["readinessProbe"] =
                json!({"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 30});
            kube.apply(list([
                deployment("web", name, "pool-0"),
                deployment("other", name, "pool-1"),
                machine,
                pod("client", "sleep 900", json!({})),
                service("web", json!({"selector": {"app": "web"}, "clusterIP": WEB})),
                service("other", json!({"selector": {"app": "other"}})),
                service("machine", json!({"selector": {"app": "machine"}})),
            ]));
        }
        for (name, kube) in &tenants {
            kube.run(
                "wait deployments --all --for=jsonpath={.status.readyReplicas}=4 --timeout=60s",
            );
            kube.run("wait pods --all --for=condition=Ready --timeout=120s");
            for address in [WEB, "web", "other.default.svc.cluster.local"] {
                await_page(kube, address, name);
            }
            await_page(kube, "machine", &format!("hello from vm-{name}"));
            let api = "nc -w5 kubernetes.default 443 </dev/null && echo reached";
            await_output(&mut in_pod(kube, "client", api), "reached");
            run(&mut host.berth(&["check", "--cluster=dev", "--timeout=3m", "--tenant", name]));
            assert_eq!(kube.run("get pods --field-selector status.phase!=Running -o name"), "");
        }
    });
}

fn deployment(name: &str, word: &str, pool: &str) -> Value {
    let (labels, script) =
        (json!({"app": name}), format!("echo {word} >/tmp/index.html; httpd -f -h /tmp"));
    let container = json!({"name": "main", "image": BUSYBOX, "command": shell(&script)});
    let spec = json!({"nodeSelector": {"berth/pool": pool}, "containers": [container]});
    json!({
        "apiVersion": "apps/v1",
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"replicas": 4, "selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": spec}},
    })
}

#[test]
#[ignore = "needs Helm, and boots a VM: run `make test-tenants`"]
fn a_tenant_has_helm_an_ingress_and_a_vm_at_a_fixed_address() {
    sealed(|| {
        let host = host_with_guest();
        run(host.berth(&["image", "import"]).arg(images::nginx_archive()));
        let kube = Kube::create_with(&host, &["--nodes=2", "--port=8080:80"]).tenant("a");
        run(&mut host.berth(&[
            "tenant",
            "create",
            "a",
            "--ports=80,443,31000-31099",
            "--subnet=vms=172.16.5.0/24",
        ]));
        kube.apply(list([
            vm(
                "machine",
                json!({"berth/address": "172.16.5.9"}),
                json!({"nodeName": "dev-node-1"}),
            ),
            pod("client", "sleep 900", json!({"nodeName": "dev-node-0"})),
        ]));

        let (folder, (repository, tag)) = (scratch(), images::NGINX.split_once(':').unwrap());
        let values = format!(
            "image.repository={repository},image.tag={tag},ingress.enabled=true,ingress.hosts[0].host=localhost,ingress.hosts[0].paths[0].path=/,ingress.hosts[0].paths[0].pathType=Prefix"
        );
        for arguments in
            ["create web".into(), format!("install web ./web --set {values} --wait --timeout=2m")]
        {
            let mut helm = require("helm", "kubernetes-helm, from conda-forge");
            helm.env("KUBECONFIG", &kube.kubeconfig).env("HOME", &folder).current_dir(&folder);
            run(helm.args(arguments.split(' ')));
        }
        await_output(require("curl", "curl").args(["-sm5", "localhost:8080"]), "nginx!");
        await_page(&kube, "172.16.5.9", "hello from machine");
    });
}
