//! Each way in which a plugin fails, on one node: the pod and the node say why, and recover.

use berth_rig::{eventually, require, sealed};
use serde_json::{Value, json};

use super::{REFERENCE, Site, assert_has, pod};
use crate::host::{Host, pids};

const CONFIG: &str = "/etc/cni/net.d/10-pods.conflist";
const LEASES: &str = "/var/lib/cni/networks/pods";

#[test]
fn a_broken_plugin_is_explained_and_holds_no_pod_for_ever() {
    sealed(|| {
        require("setpriv", "util-linux");
        let flags = ["--network=cni", "--no-services", "--no-dns", "--no-ingress"];
        let site = Site::create(Host::new(), &flags);
        site.sh("mkdir /run/shim; touch /run/shim/fault /run/shim/calls");
        site.install("/opt/cni/bin/shim", include_str!("shim"));

        programs_that_cannot_run(&site);
        nothing_serves_the_api_address(&site);
        calls_have_what_plugins_expect(&site);
        real_errors_are_shown(&site);
        a_call_that_hangs(&site);
        a_del_is_owed(&site);
        a_full_range_leaves_the_node_ready(&site);
        forwarding_is_turned_off(&site);

        site.kube.run("delete pods --all");
        site.await_sh(&format!("! ls {LEASES} /run/netns | grep '^10\\|^cni-'"));
        let records = site.host.state.join("clusters/dev/nodes/dev-node-0/cni");
        site.await_sh(&format!("! ls {} | grep json", records.display()));
        each_add_follows_a_del(&site.sh("cat /run/shim/calls"));
    });
}

fn chain(version: &str, subnet: &str, kinds: &[Value]) -> String {
    let mut plugins = kinds.to_vec();
    plugins[0]["ipam"] =
        json!({"type": "host-local", "subnet": subnet, "routes": [{"dst": "0.0.0.0/0"}]});
    json!({"cniVersion": version, "name": "pods", "plugins": plugins}).to_string()
}

fn use_shim(site: &Site) {
    let capabilities =
        json!({"io.kubernetes.cri.pod-annotations": true, "cgroupPath": true, "dns": true});
    let shim = json!({"type": "shim", "capabilities": capabilities});
    site.install(CONFIG, chain("1.1.0", "10.244.0.0/24", &[shim]));
}

/// Gives the shim a script to run before each `verbs`.
fn inject(site: &Site, verbs: &str, script: &str) {
    site.install("/run/shim/fault", format!("case $CNI_COMMAND in {verbs}) {script};; esac"));
}

fn heal(site: &Site) {
    site.install("/run/shim/fault", "");
}

fn reference(name: &str) -> Vec<u8> {
    std::fs::read(format!("{REFERENCE}/{name}")).unwrap()
}

/// The real plugin, with the first `old` in it changed to `new`.
fn patched(name: &str, old: &[u8], new: &[u8]) -> Vec<u8> {
    let mut program = reference(name);
    let at = program.windows(old.len()).position(|found| found == old).unwrap();
    program[at..at + new.len()].copy_from_slice(new);
    program
}

fn programs_that_cannot_run(site: &Site) {
    site.start("first");
    let held = |reason, words: &[&str]| {
        site.await_held("first", reason, words);
        // The node may still show the fault before, under the same reason.
        eventually(&format!("the node to give {words:?}"), || {
            let message = site.await_condition("Ready", "False", reason);
            words.iter().all(|word| message.contains(word)).then_some(()).ok_or(message)
        });
    };
    site.install(CONFIG, "{\"name\": \"pods\",}");
    held("CniConfigInvalid", &[CONFIG, "trailing comma at line 1"]);
    site.install(CONFIG, chain("1.0.0", "10.244.0.0/24", &[json!({"type": "ptp"})]));
    held("CniPluginNotInBinDir", &["ptp is not in /opt/cni/bin", "it is at /usr/lib/cni/ptp"]);

    let mut foreign = reference("ptp");
    foreign[18..20].copy_from_slice(&243_u16.to_le_bytes());
    for (program, reason, words) in [
        (patched("ptp", b"/ld-linux", b"/ld-other"), "CniBinaryMissingLoader", &["/ld-other"][..]),
        (foreign, "WrongArchitecturePlugin", &["riscv64", std::env::consts::ARCH]),
        (patched("ptp", b"libc.so.6", b"libq.so.6"), "MissingLibrary", &["libq.so.6"]),
        (patched("ptp", b"GLIBC_2.34", b"GLIBC_2.99"), "LibcTooOld", &["2.99", "2.3"]),
        (b"#!/bin/sh\r\nexit 0\r\n".into(), "CniBinaryMissingLoader", &["carriage return"]),
        (b"#!/usr/bin/python9\n".into(), "CniBinaryMissingLoader", &["/usr/bin/python9"]),
    ] {
        site.install("/opt/cni/bin/ptp", program);
        site.await_held("first", reason, words);
        site.await_condition("Ready", "False", reason);
    }
    // A plugin's own delegate, of which Go would say only "no such file or directory".
    site.install("/opt/cni/bin/host-local", patched("host-local", b"/ld-linux", b"/ld-other"));
    site.install("/opt/cni/bin/ptp", reference("ptp"));
    held("CniBinaryMissingLoader", &["/opt/cni/bin/host-local exists", "/ld-other"]);
    site.await_event("first", "FailedCreatePodSandBox", &["host-local exists"]);
    assert_has(&site.kube.run("describe pod first"), &["host-local exists", "Fix: use a static"]);

    site.install("/opt/cni/bin/host-local", reference("host-local"));
    site.await_running("first");
    site.await_condition("Ready", "True", "KubeletReady");

    // With a pod that works, the node turns others away and stays Ready. That pod can still go.
    site.sh("chmod -x /opt/cni/bin/ptp");
    site.await_condition("NetworkUnavailable", "True", "ProgramNotExecutable");
    site.await_condition("Ready", "True", "KubeletReady");
    site.kube.run("delete pod first");
    site.await_condition("Ready", "False", "ProgramNotExecutable");
    site.sh(&format!("ls {LEASES}/10.*; chmod +x /opt/cni/bin/ptp"));
    site.await_sh(&format!("! ls {LEASES} | grep ^10"));
    site.await_condition("NetworkUnavailable", "False", "Repaired");
}

fn nothing_serves_the_api_address(site: &Site) {
    let cause = "nothing on the node serves 10.96.0.1:443";
    site.await_event(
        "dev-node-0",
        "ServiceProxyMissing",
        &[cause, "--no-services", "itself answers"],
    );
    // As a node's firewall or router does, in silence.
    site.sh("nft add table t; nft add chain t lost '{ type filter hook output priority 0; }'
             nft add rule t lost ip daddr 10.96.0.1 drop");
    let dial = "timeout 1 bash -c ': </dev/tcp/10.96.0.1/443'";
    inject(site, "ADD", &format!("{dial} || fail 999 'dial tcp 10.96.0.1:443: i/o timeout'"));
    use_shim(site);
    site.await_event("dev-node-0", "CniConfigLoaded", &["shim, CNI 1.1.0"]);
    site.start("anchor");
    site.await_held("anchor", "ServiceProxyMissing", &[cause, "failed ADD: dial tcp"]);
    site.await_condition("Ready", "False", "ServiceProxyMissing");
    inject(site, "ADD", ": </dev/tcp/10.96.0.1/443");
    site.await_held("anchor", "ServiceProxyMissing", &[cause, "shim is not answering ADD"]);

    let server =
        site.kube.run("get endpointslice kubernetes -o jsonpath={.endpoints[0].addresses[0]}");
    site.sh(&format!(
        "nft add chain t proxy '{{ type nat hook output priority -100; }}'
         nft add rule t proxy ip daddr 10.96.0.1 tcp dport 443 dnat to {server}:6443"
    ));
    site.await_running("anchor");
    site.await_event("dev-node-0", "ServiceProxyFound", &["10.96.0.1:443"]);
    heal(site);
    assert_has(&site.exec("anchor", "cat /etc/resolv.conf"), &["nameserver 10.96.0.10"]);
    assert_eq!(site.sh("ss -Hlun; nft list ruleset | grep '10.96.0.10' || true"), "");
}

fn calls_have_what_plugins_expect(site: &Site) {
    let last = |call| -> Value {
        serde_json::from_str(&site.sh(&format!("cat /run/shim/{call}.json"))).unwrap()
    };
    let uid = site.kube.get("pod/anchor")["metadata"]["uid"].take();
    let (uid, environment) = (uid.as_str().unwrap(), site.sh("cat /run/shim/ADD.anchor.env"));
    let id = environment.lines().find_map(|line| line.strip_prefix("CNI_CONTAINERID=")).unwrap();
    let arguments = format!(
        "CNI_ARGS=IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=anchor;\
         K8S_POD_INFRA_CONTAINER_ID={id};K8S_POD_UID={uid}\n"
    );
    assert_has(&environment, &[&arguments, &format!("CNI_NETNS=/var/run/netns/cni-{id}\n")]);
    assert!(!environment.contains("PROXY"), "{environment}");
    let given = last("ADD.anchor")["runtimeConfig"].take();
    assert_eq!(given["dns"]["servers"], json!(["10.96.0.10"]));
    assert_has(given["cgroupPath"].as_str().unwrap(), &[uid]);
    assert_has(&given["io.kubernetes.cri.pod-annotations"].to_string(), &["last-applied"]);

    site.sh("rm /run/shim/GC.json");
    site.kill_daemon();
    site.await_sh("[ -s /run/shim/GC.json -a -s /run/shim/CHECK.anchor.json ]");
    assert_eq!(
        last("GC")["cni.dev/valid-attachments"],
        json!([{"containerID": id, "ifname": "eth0"}])
    );
    assert_has(&last("CHECK.anchor")["prevResult"]["ips"].to_string(), &["10.244.0."]);

    inject(site, "STATUS", "fail 50 'the agent is still starting'");
    let message = site.await_condition("NetworkUnavailable", "True", "CniPluginFailed");
    assert_has(&message, &["shim failed STATUS: the agent is still starting"]);
    heal(site);
    site.await_condition("NetworkUnavailable", "False", "Repaired");
}

fn real_errors_are_shown(site: &Site) {
    let unprivileged = "ptp setpriv --bounding-set=-net_admin --inh-caps=-net_admin; exit";
    let cases = [
        (
            "ptp env; fail 100 'port 7 was not found'",
            "CniOutputMalformed",
            "result, then failed ADD: port 7",
        ),
        ("ptp env >/dev/null", "CniRepeatedAdd", "duplicate allocation is not allowed"),
        (unprivileged, "CniAgentLacksPrivilege", "operation not permitted"),
        ("echo 'panic: nil map' >&2; exit 2", "CniPluginFailed", "failed ADD: panic: nil map"),
        ("echo done; exit", "CniOutputMalformed", "printed no result for ADD: done"),
        ("head -c 30000000 /dev/zero | tr '\\0' x; exit 1", "CniPluginFailed", "xxx ... xxx"),
    ];
    inject(site, "ADD", cases[0].0);
    site.start("second");
    for (script, reason, words) in cases {
        inject(site, "ADD", script);
        site.await_held("second", reason, &[words]);
    }
    heal(site);
    site.await_running("second");
}

fn a_call_that_hangs(site: &Site) {
    let await_no_sleeper = || {
        eventually("the plugin's child to be killed", || match pids(&["sleep", "601"]) {
            found if found.is_empty() => Ok(()),
            found => Err(format!("{found:?}")),
        })
    };
    inject(site, "ADD", "[ $pod = bystander ] || { echo 'asking the agent' >&2; sleep 601; }");
    let words = ["shim is not answering ADD", "waiting for the program sleep", "asking the agent"];
    ["stuck", "bystander"].into_iter().for_each(|name| site.start(name));
    site.await_running("bystander");
    site.await_held("stuck", "CniPluginHangs", &words);
    site.kube.run("delete pod stuck");
    await_no_sleeper();

    // The next daemon ends the call that the last one left, and a new program ends its own.
    site.start("patient");
    site.await_held("patient", "CniPluginHangs", &words);
    let stray = pids(&["sleep", "601"]);
    site.kill_daemon();
    eventually("another ADD in place of the stray one", || match pids(&["sleep", "601"]) {
        found if found.len() == 1 && found != stray => Ok(()),
        found => Err(format!("{found:?}")),
    });
    heal(site);
    site.install("/opt/cni/bin/shim", include_str!("shim"));
    site.await_running("patient");
    await_no_sleeper();
}

fn a_del_is_owed(site: &Site) {
    let address = site.await_running("second");
    inject(site, "DEL", "[ $pod = second ] && fail 11 'the agent is busy'; sleep 602");
    site.kube.run("delete pod second patient");
    site.await_event(
        "dev-node-0",
        "CniPluginFailed",
        &["default/second has gone", "agent is busy"],
    );
    site.await_event("dev-node-0", "CniPluginHangs", &["default/patient has gone"]);

    // The debt outlasts the daemon, and holds back a pod of the same name.
    site.kill_daemon();
    site.start("second");
    site.await_held("second", "CniPluginFailed", &["failed DEL: the agent is busy", "to forgo"]);
    site.sh(&format!("ls {LEASES}/{address}"));
    heal(site);
    site.await_running("second");
    site.sh(&format!("! ls {LEASES}/{address}"));
    assert_has(&site.sh("cat /run/shim/DEL.second.json"), &["prevResult", &address]);
    site.install("/opt/cni/bin/shim", include_str!("shim"));
    site.await_event("dev-node-0", "PodNetworkReleased", &["default/patient"]);
}

fn a_full_range_leaves_the_node_ready(site: &Site) {
    // A mistake in the config fails the DEL too, until the config is corrected.
    site.install(CONFIG, chain("0.4.0", "10.244.9.0/33", &[json!({"type": "ptp"})]));
    site.await_event("dev-node-0", "CniConfigLoaded", &["ptp, CNI 0.4.0"]);
    site.start("only");
    site.await_held("only", "CniPluginFailed", &["invalid CIDR address", "DEL that must precede"]);
    site.install(CONFIG, chain("1.0.0", "10.244.9.0/30", &[json!({"type": "ptp"})]));
    assert_eq!(site.await_running("only"), "10.244.9.2");

    for name in ["extra", "spare"] {
        site.start(name);
        site.await_held(name, "AddressRangeFull", &["10.244.9.1-10.244.9.2"]);
    }
    site.await_condition("Ready", "True", "KubeletReady");
    site.await_condition("NetworkUnavailable", "False", "Repaired");
    site.kube.run("delete pod spare");
    site.kube.run("delete pod only");
    assert_eq!(site.await_running("extra"), "10.244.9.2");
}

fn forwarding_is_turned_off(site: &Site) {
    let configure = |forwarding: &str| {
        let tuning = json!({"type": "tuning", "sysctl": {"net.ipv4.ip_forward": forwarding}});
        site.install(CONFIG, chain("1.0.0", "10.244.8.0/24", &[json!({"type": "ptp"}), tuning]));
    };
    site.install("/opt/cni/bin/tuning", reference("tuning"));
    configure("0");
    site.await_event("dev-node-0", "CniConfigLoaded", &["ptp, tuning"]);
    let route = "grep -q 1 /proc/sys/net/ipv4/ip_forward || exit 1; sleep 600";
    let sysctls = json!({"sysctls": [{"name": "net.ipv4.ip_forward", "value": "1"}]});
    let asking = pod("asking", route, json!({"securityContext": sysctls}));
    let silent = pod("silent", route, json!({"restartPolicy": "Always"}));
    site.kube.apply(format!("{asking}\n{silent}"));
    site.await_event("asking", "PodIpForwardOff", &["is on, as the pod asks"]);
    site.await_event(
        "silent",
        "PodIpForwardOff",
        &["(ptp, tuning) turned it off", "allow_ip_forwarding"],
    );
    site.await_running("asking");
    assert_eq!(site.exec("asking", "cat /proc/sys/net/ipv4/ip_forward"), "1\n");

    site.kube.await_field(
        "pod/silent",
        "/status/containerStatuses/0/state/waiting/reason",
        "CrashLoopBackOff",
    );
    configure("1");
    site.await_event("silent", "SandboxChanged", &["new sandbox"]);
    site.kube.await_field("pod/silent", "/status/containerStatuses/0/ready", true);
    assert_eq!(site.exec("silent", "cat /proc/sys/net/ipv4/ip_forward"), "1\n");
    assert_eq!(site.events("asking", "SandboxChanged"), "");
}

fn each_add_follows_a_del(calls: &str) {
    let mut added = std::collections::BTreeSet::new();
    for (verb, pod) in calls.lines().filter_map(|line| line.split_once(' ')) {
        match verb {
            "ADD" => assert!(added.insert(pod), "{pod} was added twice:\n{calls}"),
            "DEL" => _ = added.remove(pod),
            _ => {}
        }
    }
    assert!(added.is_empty() && calls.matches("ADD second").count() > 6, "{calls}");
}
