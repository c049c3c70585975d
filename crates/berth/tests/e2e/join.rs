//! `berth node` on a control plane that berth did not create, with only a node's rights.

use std::fs::File;
use std::path::Path;
use std::process::{Child, Stdio};

use berth_rig::{HOST_ADDRESS, eventually, require, run, scratch, sealed};
use serde_json::json;

use crate::host::{Host, feed, parts, pod, succeeded};
use crate::kube::{self, Kube};

/// Upstream's programs, with certificates by openssl and no range for the node's pods.
const CONTROL_PLANE: &str = r#"
key() { openssl ecparam -name prime256v1 -genkey -noout -out $1.key; }
key ca; openssl req -x509 -key ca.key -subj /CN=ca -out ca.crt
identity() {
    key $1
    openssl req -x509 -key $1.key -subj $2 -out $1.crt -CA ca.crt -CAkey ca.key \
        -addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:$ADDRESS
    printf '{"current-context": "c", "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": "https://%s:6443", "certificate-authority": "ca.crt"}}],
        "users": [{"name": "u", "user": {"client-certificate": "%s.crt", "client-key": "%s.key"}}]}' $ADDRESS $1 $1 >$1.conf
}
identity admin /O=system:masters/CN=admin
identity node /O=system:nodes/CN=system:node:worker
$PROGRAMS/etcd --data-dir=/run/etcd >etcd.log 2>&1 &
$PROGRAMS/kube-apiserver --etcd-servers=http://127.0.0.1:2379 --service-cluster-ip-range=10.96.0.0/16 \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --client-ca-file=ca.crt \
    --tls-cert-file=admin.crt --tls-private-key-file=admin.key --kubelet-preferred-address-types=InternalIP \
    --kubelet-client-certificate=admin.crt --kubelet-client-key=admin.key --service-account-issuer=https://test \
    --service-account-key-file=ca.key --service-account-signing-key-file=ca.key >api.log 2>&1 &
"#;

/// Leaves the kubeconfig of the node `worker` in `folder`, as `node.conf`.
pub fn start_control_plane(host: &Host, folder: &Path) -> Kube {
    let kube = Kube { kubeconfig: folder.join("admin.conf"), programs: kube::programs(host) };
    require("openssl", "openssl");
    let mut script = std::process::Command::new("sh");
    script.args(["-ec", CONTROL_PLANE]).current_dir(folder).env("PROGRAMS", &kube.programs);
    run(script.env("ADDRESS", HOST_ADDRESS.to_string()));
    eventually("the API server", || {
        match parts(kube.kubectl(&["create", "serviceaccount", "default"]).output().unwrap()) {
            (0, ..) => Ok(()),
            (.., stderr) => Err(stderr),
        }
    });
    kube.run("create configmap kube-root-ca.crt --from-literal=ca.crt=none");
    kube
}

fn start_node(host: &Host, folder: &Path) -> Child {
    let log = File::options().create(true).append(true).open(folder.join("node.log")).unwrap();
    let mut node = host.berth(&["node", "--cluster-dns", "10.96.0.53"]);
    node.args(["--cluster-domain", "corp.test", "--kubeconfig"]);
    node.arg(folder.join("node.conf")).stdout(Stdio::null()).stderr(log).spawn().unwrap()
}

fn stop(mut node: Child) {
    node.kill().unwrap();
    node.wait().unwrap();
}

#[test]
fn a_node_joins_a_foreign_control_plane() {
    sealed(|| {
        let (host, folder) = (Host::new(), scratch());
        let kube = start_control_plane(&host, &folder);
        let ready = || {
            kube.run(
                r#"get nodes -o jsonpath={.items[*].status.conditions[?(@.type=="Ready")].reason}"#,
            )
        };
        let await_ready = |reason: &str| {
            eventually(reason, || Some(ready()).filter(|found| found == reason).ok_or_else(ready))
        };
        let bound = |name: &str, mut patch: serde_json::Value| {
            patch["nodeName"] = "worker".into();
            pod(name, "echo joined; sleep 600", patch)
        };

        // With no range the node says so, and still runs a pod on the host's network.
        let node = start_node(&host, &folder);
        await_ready("NodeHasNoPodCidr");
        kube.apply(format!(
            "{}\n{}",
            bound("host", json!({"hostNetwork": true})),
            bound("own", json!({}))
        ));
        kube.await_field("pod/host", "/status/podIP", HOST_ADDRESS.to_string());
        kube.await_field(
            "pod/own",
            "/status/containerStatuses/0/state/waiting/reason",
            "NodeHasNoPodCidr",
        );
        eventually("the missing role to be named", || {
            let events = kube.run("get events");
            events.contains("berth manifests | kubectl apply -f -").then_some(()).ok_or(events)
        });

        kube.run(r#"patch node worker -p {"spec":{"podCIDR":"10.244.7.0/24"}}"#);
        await_ready("KubeletReady");
        let own = kube.await_field("pod/own", "/status/phase", "Running");
        assert!(own["status"]["podIP"].as_str().unwrap().starts_with("10.244.7."));
        eventually("its log", || {
            Some(kube.run("logs own")).filter(|log| log == "joined\n").ok_or(String::new())
        });
        // Nothing would translate the cluster's DNS address, and the host's server is on loopback.
        assert_eq!(kube.run("exec own -- cat /etc/resolv.conf"), "nameserver 10.244.7.1\n");

        // With the role, the node learns the service range, and keeps it off the default route.
        succeeded(feed(
            &mut kube.kubectl(&["apply", "-f", "-"]),
            run(&mut host.berth(&["manifests"])),
        ));
        eventually("the service range", || {
            let rules = run(require("nft", "nftables").args(["list", "ruleset"]));
            rules.contains("10.96.0.0/16").then_some(()).ok_or(rules)
        });

        // A pod that is deleted while the daemon is down is cleared away by the next one.
        stop(node);
        kube.run("delete pod host --force --grace-period=0");
        let node = start_node(&host, &folder);
        eventually("the orphan to go", || {
            match std::fs::read_dir(host.state.join("node/pods")).unwrap().count() {
                1 => Ok(()),
                count => Err(format!("{count} folders")),
            }
        });
        assert_eq!(
            kube.get("pod/own")["status"]["containerStatuses"],
            own["status"]["containerStatuses"]
        );

        // The node registers again, and moves to a new range once the old one's pods are gone.
        kube.run("delete node worker");
        kube.await_field("node/worker", "/metadata/name", "worker");
        kube.run(r#"patch node worker -p {"spec":{"podCIDR":"10.244.8.0/24"}}"#);
        await_ready("AddressRangeCollides");
        kube.run("delete pod own");
        kube.apply(bound("moved", json!({"tolerations": [{"operator": "Exists"}]})));
        let moved = kube.await_field("pod/moved", "/status/phase", "Running");
        assert!(moved["status"]["podIP"].as_str().unwrap().starts_with("10.244.8."));
        eventually("the cluster's own address and domain", || {
            let nslookup = ["exec", "moved", "--", "nslookup", "kubernetes.default.svc.corp.test"];
            let (_, found, _) = parts(kube.kubectl(&nslookup).output().unwrap());
            (found.contains("10.96.0.53") && found.contains("10.96.0.1")).then_some(()).ok_or(found)
        });
        stop(node);
    });
}
