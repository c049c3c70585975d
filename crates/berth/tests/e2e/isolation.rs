//! Our launcher beside runc and crun, and what a hostile image or volume cannot make it do.

use std::collections::BTreeSet;
use std::path::Path;

use berth_rig::{images, require, run, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, parts, pod, succeeded};
use crate::security::check_refused;

/// Prints what a process can see of its confinement, one fact to a line.
const SURVEY: &str = r#"
    awk '{ for (i = 7; $i != "-"; i++); print "mount", $5, $(i + 1), $6 }' /proc/self/mountinfo
    grep -E '^(Umask|[UG]id|Groups|Cap|NoNewPrivs|Seccomp:|SigBlk)' /proc/self/status
    for file in /dev/*; do stat -c "device %N %F %a %u:%g %t,%T" $file; done
    sed 's/^/limit /' /proc/self/limits
    for fd in $(ls /proc/$$/fd); do stat -Lc "descriptor $fd %F" /proc/$$/fd/$fd 2>/dev/null; done
    env | sed 's/^/variable /'
    echo process $$ $(cut -d' ' -f5,6 /proc/$$/stat) $(pwd) $(hostname) $(cat /proc/$$/oom_score_adj)
    cd /sys/fs/cgroup; echo memory $(cat memory.max memory/memory.limit_in_bytes 2>/dev/null)
    for device in '1 3' '1 11' '10 200'; do
        rm -f /tmp/node; mknod /tmp/node c $device 2>/dev/null && (: </tmp/node) 2>/dev/null &&
            echo may open $device
    done
    true"#;

/// The facts that hold only under our launcher, and those that hold only under runc.
fn differences(host: &Host, security: &Value, terminal: bool) -> [Vec<String>; 2] {
    let [ours, theirs] = ["berth", "runc"].map(|class| {
        let patch = json!({
            "runtimeClassName": class,
            "volumes": [{"name": "data", "emptyDir": {}}],
            "container": {
                "command": ["sh", "-c", SURVEY],
                "securityContext": security,
                "tty": terminal,
                "resources": {"limits": {"memory": "256Mi"}},
                "volumeMounts": [
                    {"name": "data", "mountPath": "/data"},
                    {"name": "data", "mountPath": "/part", "subPath": "part", "readOnly": true},
                ],
            },
        });
        let facts = succeeded(host.run(pod("survey", "", patch)));
        assert!(
            facts.contains("mount /proc proc") && facts.contains("memory 268435456"),
            "{facts}"
        );
        BTreeSet::from_iter(facts.lines().map(String::from))
    });
    [ours.difference(&theirs), theirs.difference(&ours)].map(|only| only.cloned().collect())
}

#[test]
fn a_process_sees_under_our_launcher_what_it_sees_under_runc() {
    sealed(|| {
        require("runc", "runc");
        let host = Host::new();
        let restricted = json!({
            "runAsUser": 1000,
            "runAsGroup": 2000,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"], "add": ["NET_BIND_SERVICE"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        });
        let privileged = json!({"privileged": true});
        for (security, terminal) in
            [(json!({}), false), (json!({}), true), (restricted, false), (privileged, false)]
        {
            let [mut ours, mut theirs] = differences(&host, &security, terminal);
            // Most releases of runc let every container open /dev/net/tun.
            theirs.retain(|fact| fact != "may open 10 200");
            // Where we differ on a mask or on the cgroups' tmpfs, ours is read-only.
            ours.retain(|fact| {
                let ["mount", point, _, flags] = fact.split(' ').collect::<Vec<_>>()[..] else {
                    return true;
                };
                let is_deliberate = flags.starts_with("ro,")
                    && (point == "/sys/fs/cgroup" || point.starts_with("/proc/"));
                let counterpart = |fact: &mut String| fact.starts_with(&format!("mount {point} "));
                !is_deliberate || theirs.extract_if(.., counterpart).count() == 0
            });
            assert_eq!([ours, theirs], [[""; 0]; 2], "ours, then runc's, with {security}");
        }
    });
}

fn check_runtime(name: &str) {
    require(name, name);
    let host = Host::new();
    let with = |container: Value| json!({"runtimeClassName": name, "container": container});
    let cgroups = || sh("find /sys/fs/cgroup -type d | sort");
    let before = cgroups();

    let manifest = pod("exits", "echo out; echo err >&2; exit 7", with(json!({})));
    let (status, output, errors) = parts(host.run(manifest));
    assert!(status != 0 && errors.contains("exited with 7"), "{errors}");
    assert!(output.contains("out\n") && (output + &errors).contains("err\n"), "{errors}");
    let terminal = with(json!({"tty": true, "stdin": true, "command": ["tty"]}));
    assert_eq!(succeeded(host.run(pod("terminal", "", terminal))).trim(), "/dev/pts/0");
    let absent = with(json!({"command": ["absent"]}));
    check_refused(&host, absent, &format!("{name} cannot start the container"));

    let confined = json!({"securityContext": {"seccompProfile": {"type": "RuntimeDefault"}}});
    let mut manifest = pod("stays", "sleep 600", with(confined));
    manifest["spec"]["shareProcessNamespace"] = true.into();
    host.apply(&manifest);
    host.await_running("stays");
    let script =
        "cat /proc/1/comm; grep -h Seccomp: /proc/[0-9]*/status 2>/dev/null | sort | uniq -u";
    assert_eq!(host.exec("stays", script), "pause\nSeccomp:\t0\n", "only the init is unfiltered");
    host.delete(&manifest);
    assert_eq!(cgroups(), before);
    assert_eq!(
        sh(&format!("find {} -name config.json -path '*runtime*'", host.state.display())),
        ""
    );
    assert!(!Path::new("/run").join(name).exists());
}

#[test]
fn a_runtime_class_selects_runc() {
    sealed(|| check_runtime("runc"));
}

#[test]
fn a_runtime_class_selects_crun() {
    sealed(|| check_runtime("crun"));
}

const HOSTILE: &str = "localhost/hostile:test";

/// Imports busybox with a further layer, which `script` fills from its top.
fn import_hostile(host: &Host, script: &str) {
    let work = scratch();
    sh(&format!(
        "cd {}; mkdir -p root/bin; cd root; cp /bin/busybox bin; bin/busybox --install bin
        {script}; tar -cf ../layer.tar .",
        work.display()
    ));
    let layout = images::Layout::new(&work.join("layout"), HOSTILE);
    layout.add_layer(&work.join("layer.tar"));
    layout.save(&work.join("image.tar"));
    run(host.berth(&["image", "import"]).arg(work.join("image.tar")));
}

#[test]
fn symlinks_lead_nothing_to_the_host() {
    sealed(|| {
        let (host, outside, volume) = (Host::new(), scratch(), scratch());
        let (outside, volume) = (outside.display(), volume.display());
        let links = format!(
            "ln -s {outside} absolute; ln -s ../../../../../../../../../../../..{outside} relative
            ln -s {outside}/secret file; ln -s /proc/self/root{outside} magic"
        );
        sh(&format!("echo host >{outside}/secret; cd {volume}; {links}"));
        import_hostile(&host, &links);
        let patch = |mut container: Value| {
            container["image"] = HOSTILE.into();
            let volumes = json!([
                {"name": "empty", "emptyDir": {}},
                {"name": "links", "hostPath": {"path": volume.to_string()}},
            ]);
            json!({"volumes": volumes, "container": container})
        };

        // Each link is followed within the container, where the host's secret is not.
        let links = json!({"name": "links", "mountPath": "/volume"});
        for link in ["/absolute", "/relative", "/volume/absolute", "/volume/relative"] {
            let container = json!({
                "volumeMounts": [links, {"name": "empty", "mountPath": format!("{link}/mount")}],
                "workingDir": format!("{link}/work"),
                "terminationMessagePath": "/file",
            });
            let script = "pwd -P; ls ..; cat /file; echo pod >/file; touch here ../mount/here";
            let output = succeeded(host.run(pod("follows", script, patch(container))));
            assert_eq!(output, format!("{outside}/work\nmount\nsecret\nwork\n"), "{link}");
        }
        for link in ["absolute", "relative", "relative/new", "file", "magic"] {
            let mount = json!({"name": "links", "mountPath": "/part", "subPath": link});
            check_refused(&host, patch(json!({"volumeMounts": [mount]})), "cannot use the subPath");
        }
        for (container, expected) in [
            (json!({"workingDir": "/magic"}), "working directory"),
            (json!({"workingDir": "/proc/self/cwd"}), "working directory"),
            (json!({"terminationMessagePath": "/magic/secret"}), "cannot mount at"),
            (
                json!({"volumeMounts": [{"name": "empty", "mountPath": "/magic"}]}),
                "cannot mount at",
            ),
        ] {
            check_refused(&host, patch(container), expected);
        }
        assert_eq!(sh(&format!("cd {outside}; ls -A; cat secret")), "secret\nhost\n");
    });
}

#[test]
fn an_image_cannot_move_proc_from_under_its_masks() {
    sealed(|| {
        let host = Host::new();
        import_hostile(&host, "mkdir elsewhere; ln -s elsewhere proc");
        check_refused(&host, json!({"container": {"image": HOSTILE}}), "has a symlink there");
    });
}

#[test]
fn a_container_cannot_run_berth_itself() {
    sealed(|| {
        let host = Host::new();
        import_hostile(&host, "echo '#!/proc/self/exe --version' >script; chmod +x script");
        host.apply(pod("target", "sleep 600", json!({"container": {"image": HOSTILE}})));
        host.await_running("target");
        for program in ["/proc/self/exe", "/script"] {
            let expected = format!("cannot execute {program}. Evidence: Permission denied");
            let container = json!({"image": HOSTILE, "command": [program, "--version"]});
            check_refused(&host, json!({"container": container}), &expected);
            let exec = host.berth(&["exec", "target", "--", program, "--version"]).output();
            let (status, _, errors) = parts(exec.unwrap());
            assert!(status != 0 && errors.contains("Permission denied"), "{errors}");
        }
    });
}
