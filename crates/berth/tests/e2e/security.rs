//! A pod's security settings: seccomp, AppArmor, sysctls, and its PID and user namespaces.

use std::os::unix::fs::MetadataExt;

use berth_rig::{eventually, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, kill, parts, pids, pod, succeeded};
use crate::strace::Injection;

/// Prints the fields of the shell's own status that `pattern` names, as `Name: value`.
fn status(pattern: &str) -> String {
    format!("awk '/^({pattern}):/ {{ print $1, $2 }}' /proc/self/status")
}

/// A pod that is held, or fails, with `expected` in what `berth run` says.
#[track_caller]
pub fn check_refused(host: &Host, patch: Value, expected: &str) {
    let (status, output, errors) = parts(host.run(pod("refused", "echo ran", patch)));
    assert_eq!((status, output.as_str()), (1, ""), "{errors}");
    assert!(errors.contains(expected), "{errors}");
}

/// Repeats `script` in a pod until it succeeds, and returns what it then printed.
#[track_caller]
fn await_success(host: &Host, name: &str, script: &str) -> String {
    eventually(script, || {
        match parts(host.berth(&["exec", name, "--", "sh", "-c", script]).output().unwrap()) {
            (0, output, _) => Ok(output),
            (_, output, errors) => Err(output + &errors),
        }
    })
}

/// What `script` prints as a container's command, which it must also print when exec'd.
#[track_caller]
fn run_and_exec(host: &Host, name: &str, script: &str, patch: Value) -> String {
    let command = format!("({script}) >/tmp/new; mv /tmp/new /tmp/out; sleep 600");
    host.apply(pod(name, &command, patch));
    host.await_running(name);
    let output = await_success(host, name, "cat /tmp/out");
    assert_eq!(host.exec(name, script), output);
    output
}

fn context(security: Value) -> Value {
    json!({"container": {"securityContext": security}})
}

#[test]
fn the_default_seccomp_profile_confines_every_process() {
    sealed(|| {
        let host = Host::new();
        let check = |name, security: Value, expected: &str| {
            let mut patch = context(security);
            patch["securityContext"] = json!({"seccompProfile": {"type": "RuntimeDefault"}});
            let script = format!("{}; unshare -U true 2>&1 || true", status("NoNewPrivs|Seccomp"));
            assert_eq!(run_and_exec(&host, name, &script, patch), expected, "{name}");
        };
        let denied = "unshare: unshare(0x10000000): Operation not permitted\n";
        check("root", json!({}), &format!("NoNewPrivs: 0\nSeccomp: 2\n{denied}"));
        let locked = json!({"runAsUser": 1000, "allowPrivilegeEscalation": false});
        check("locked", locked, &format!("NoNewPrivs: 1\nSeccomp: 2\n{denied}"));
        check(
            "admin",
            json!({"capabilities": {"add": ["SYS_ADMIN"]}}),
            "NoNewPrivs: 0\nSeccomp: 2\n",
        );
        check("privileged", json!({"privileged": true}), "NoNewPrivs: 0\nSeccomp: 0\n");
        // The capability that installs the filter does not outlive the launch.
        assert_eq!(host.exec("root", &status("CapPrm")), "CapPrm: 00000000a80425fb\n");
    });
}

#[test]
fn a_local_seccomp_profile_applies_or_holds_the_container() {
    sealed(|| {
        let host = Host::new();
        let local = |name| {
            context(json!({"seccompProfile": {"type": "Localhost", "localhostProfile": name}}))
        };
        let rule =
            json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28});
        let profile = json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]});
        sh(&format!(
            "mkdir -p /var/lib/kubelet/seccomp; cd /var/lib/kubelet/seccomp
            echo '{profile}' >full.json; echo '{{}}' >bad.json"
        ));
        assert_eq!(
            run_and_exec(&host, "local", "mkdir /x 2>&1 || true", local("full.json")),
            "mkdir: can't create directory '/x': No space left on device\n"
        );
        check_refused(&host, local("none.json"), "seccomp/none.json. Evidence: No such file");
        check_refused(&host, local("bad.json"), "missing field `defaultAction`");
    });
}

/// A sealed host never has AppArmor, since its `/sys` has no securityfs.
#[test]
fn a_setting_that_cannot_be_enforced_holds_the_container() {
    sealed(|| {
        let host = Host::new();
        let apparmor = json!({"securityContext": {"appArmorProfile": {"type": "RuntimeDefault"}}});
        check_refused(&host, apparmor, "cannot enforce securityContext.appArmorProfile");
        let high = json!({"hostUsers": false, "securityContext": {"runAsUser": 70000}});
        check_refused(&host, high, "70000 does not exist in the pod");
        check_refused(
            &host,
            json!({"runtimeClassName": "kata"}),
            r#"RuntimeClass "kata" not found"#,
        );
    });
}

#[test]
fn an_unknown_capability_adds_nothing() {
    sealed(|| {
        let lists = json!({"drop": ["ALL"], "add": ["chown", "TELEPORT", "CAP_NET_ADMIN"]});
        let manifest = pod("typo", &status("CapEff"), context(json!({"capabilities": lists})));
        assert_eq!(succeeded(Host::new().run(manifest)), "CapEff: 0000000000000001\n");
    });
}

#[test]
fn safe_sysctls_are_set_and_others_fail_the_pod() {
    sealed(|| {
        let host = Host::new();
        let with = |sysctls: &[(&str, &str)]| {
            let list = sysctls.iter().map(|(name, value)| json!({"name": name, "value": value}));
            json!({"securityContext": {"sysctls": Vec::from_iter(list)}})
        };
        let read = "cd /proc/sys; cat kernel/shm_rmid_forced net/ipv4/ping_group_range";
        let before = sh(read);
        for host_users in [true, false] {
            let mut patch =
                with(&[("kernel.shm_rmid_forced", "1"), ("net/ipv4/ping_group_range", "5 7")]);
            patch["hostUsers"] = host_users.into();
            assert_eq!(succeeded(host.run(pod("safe", read, patch))), "1\n5\t7\n");
        }
        assert_eq!(sh(read), before);
        let invalid = with(&[("net.ipv4.tcp_syncookies", "yes")]);
        check_refused(&host, invalid, r#"cannot set the sysctl net.ipv4.tcp_syncookies to "yes""#);

        let manifest = pod("unsafe", "true", with(&[("kernel.msgmax", "1")]));
        _ = crate::host::feed(&mut host.berth(&["apply", "-f", "-"]), manifest.to_string());
        let failed = host.await_field("unsafe", "/status/phase", "Failed");
        assert_eq!(failed["status"]["reason"], "SysctlForbidden");
    });
}

#[test]
fn a_shared_pid_namespace_has_an_init_that_shows_nothing() {
    sealed(|| {
        let host = Host::new();
        let patch = json!({
            "shareProcessNamespace": true,
            "restartPolicy": "Always",
            "container": {"securityContext": {"capabilities": {"add": ["SYS_PTRACE"]}}},
        });
        let mut manifest = pod("shared", "sleep 601", patch);
        let mut peer = pod("", "sleep 602", json!({}))["spec"]["containers"][0].take();
        peer["name"] = "peer".into();
        manifest["spec"]["containers"].as_array_mut().unwrap().push(peer);
        host.apply(&manifest);
        host.await_running("shared");
        let sees_both = || {
            await_success(&host, "shared", "ps -o args | grep -cx 'sleep 60[12]' | grep -x 2");
        };
        sees_both();

        let init = "ls -A /proc/1/root/ /proc/1/fd; grep CapPrm /proc/1/status; cat /proc/1/environ
            for kind in net ipc uts; do [ /proc/1/ns/$kind -ef /proc/self/ns/$kind ]; done";
        let nothing = "/proc/1/fd:\n\n/proc/1/root/:\npause\nCapPrm:\t0000000000000000\n";
        assert_eq!(host.exec("shared", init), nothing);
        // An orphan is adopted, and leaves no zombie.
        let orphan = host.exec("shared", "sleep 603 >/dev/null 2>&1 & echo $!");
        let orphan = orphan.trim();
        host.exec("shared", &format!("grep -x 'PPid:.1' /proc/{orphan}/status; kill {orphan}"));
        await_success(&host, "shared", &format!("[ ! -e /proc/{orphan} ]"));

        // Its death takes the containers, which come back with a new one.
        kill(&["/pause"]);
        for index in 0..2 {
            let container = format!("/status/containerStatuses/{index}");
            host.await_field("shared", &format!("{container}/restartCount"), 1);
            host.await_field("shared", &format!("{container}/ready"), true);
        }
        sees_both();

        let second = pids(&["/pause"]);
        kill(&["daemon"]);
        kill(&["berth", "keeper"]);
        host.await_running("shared");
        sees_both();
        assert_eq!(pids(&["/pause"]), second);

        // One that dies as it starts costs no container a run.
        let stillborn = Injection::new(pids(&["daemon"])[0], true, "pivot_root", "signal=KILL");
        let once = pod("once", "sleep 604", json!({"shareProcessNamespace": true}));
        host.apply(&once);
        let waiting = "/status/containerStatuses/0/state/waiting/reason";
        host.await_field("once", waiting, "SandboxSetupFailed");
        drop(stillborn);
        host.await_running("once");
        host.delete(&once);

        host.delete(&manifest);
        assert_eq!(pids(&["/pause"]), [0; 0]);
    });
}

#[test]
fn a_pod_with_its_own_users_is_root_only_of_itself() {
    sealed(|| {
        let (host, volume) = (Host::new(), scratch());
        let patch = json!({
            "hostUsers": false,
            "volumes": [
                {"name": "disk", "hostPath": {"path": volume}},
                {"name": "memory", "emptyDir": {"medium": "Memory"}},
            ],
            "container": {
                "tty": true,
                "securityContext": {"capabilities": {"add": ["SYS_ADMIN", "NET_ADMIN"]}},
                "volumeMounts": [
                    {"name": "disk", "mountPath": "/data"},
                    {"name": "memory", "mountPath": "/data/memory"},
                ],
            },
        });
        let script = "set -e; id -u; echo >>/etc/passwd; touch /new /data/new /data/memory/new
            chown 7:8 /data/new
            stat -c %u:%g / /bin/busybox /etc/passwd /etc/hosts /dev/null /data/memory/new | uniq
            ip link set lo mtu 1400; mount -t tmpfs tmpfs /dev/shm; hostname other
            umount /proc/sys 2>/dev/null || echo locked";
        assert_eq!(run_and_exec(&host, "first", script, patch), "0\n0:0\nlocked\n");
        let written = std::fs::metadata(volume.join("new")).unwrap();
        assert_eq!((written.uid(), written.gid()), (7, 8));
        assert_eq!(host.exec("first", "stat -c %u:%g /dev/pts/0"), "0:5\n");

        let first_id = |name| {
            let map = host.exec(name, "cat /proc/self/uid_map");
            let map: Vec<u32> = map.split_whitespace().map(|id| id.parse().unwrap()).collect();
            assert_eq!((map.len(), map[0], map[2]), (3, 0, 65536));
            map[1]
        };
        let first = first_id("first");
        assert!(first >= 65536);
        kill(&["daemon"]);
        let mut unmasked = context(json!({"procMount": "Unmasked", "runAsUser": 1000}));
        unmasked["hostUsers"] = false.into();
        unmasked["shareProcessNamespace"] = true.into();
        let script = "id -u; grep -c ' /proc' /proc/self/mounts; cat /proc/1/comm";
        assert_eq!(run_and_exec(&host, "second", script, unmasked), "1000\n1\npause\n");
        assert!(first_id("second").abs_diff(first) >= 65536);
        assert_eq!(first_id("first"), first);
        assert_eq!(
            sh(&format!("find {} -name busybox -type f ! -uid 0", host.state.display())),
            ""
        );
    });
}
