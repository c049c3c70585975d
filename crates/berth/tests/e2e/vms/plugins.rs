//! VMs whose pods get their network from the reference CNI plugins.

use berth_rig::{run, sealed};
use serde_json::json;

use super::{Lab, await_text, forwards_a_port};
use crate::host::{feed, succeeded};

#[test]
fn a_vm_takes_the_network_that_a_plugin_gives() {
    sealed(|| {
        let lab = Lab::new(&["--network", "cni"]);
        run(&mut lab.on_node(&["sh", "-ec", "cp /usr/lib/cni/* /opt/cni/bin"]));
        // A bridge puts its pods on one link. Under ptp, even a neighbour is behind the gateway.
        for kind in ["bridge", "ptp"] {
            let config = json!({"cniVersion": "1.0.0", "name": "pods", "plugins": [{
                "type": kind, "isGateway": true, "hairpinMode": true, "mtu": 1400,
                "capabilities": {"ipRanges": true},
                "ipam": {"type": "host-local", "routes": [{"dst": "0.0.0.0/0"}]},
            }]});
            let install = "cd /etc/cni/net.d; cat >new; mv new 10-pods.conflist";
            succeeded(feed(&mut lab.on_node(&["sh", "-ec", install]), config.to_string()));
            let loaded = "get events --field-selector reason=CniConfigLoaded";
            await_text(&format!("{kind}, CNI 1.0.0"), || lab.kubectl(loaded));

            let probe = json!({"httpGet": {"port": 80}, "periodSeconds": 1, "timeoutSeconds": 30});
            let web = lab.start_web(json!({"container": {"readinessProbe": probe}}));
            lab.check_network(&web);
            await_text("1400", || lab.kubectl("exec client -- cat /sys/class/net/eth0/mtu"));
            forwards_a_port(&lab);
            lab.kube.run("delete pod web client --now --timeout=60s");
            run(&mut lab.on_node(&["sh", "-c", "ip link delete cni0; true"]));
        }
    });
}
