use crate::host::{Host, feed, parts, pod};
use crate::kube::Kube;
use berth_rig::sealed;
use serde_json::json;
#[test]
fn exec() {
    sealed(|| {
        let host = Host::new();
        let kube = Kube::create(&host);
        kube.apply(pod("box", "sleep 1000", json!({})));
        kube.await_field("pod/box", "/status/phase", "Running");
        for websockets in ["true", "false"] {
            let mut exec =
                kube.kubectl(&["exec", "-i", "box", "--", "sh", "-c", "cat; echo no >&2; exit 3"]);
            exec.env("KUBECTL_REMOTE_COMMAND_WEBSOCKETS", websockets);
            let expected = (3, "yes".into(), "no\ncommand terminated with exit code 3\n".into());
            assert_eq!(parts(feed(&mut exec, "yes")), expected);
        }
    });
}
