//! `kubectl logs`, with each of its flags.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use berth_rig::eventually;
use berth_rig::images::BUSYBOX;
use jiff::Timestamp;
use serde_json::json;

use super::start;
use crate::host::{parts, pod, shell};
use crate::kube::Kube;

pub fn check(kube: &Kube) {
    selects_lines(kube);
    shows_the_previous_run(kube);
    follows_across_rotation(kube);
}

fn selects_lines(kube: &Kube) {
    let other =
        |name: &str, script| json!({"name": name, "image": BUSYBOX, "command": shell(script)});
    let script =
        "echo one; until [ -e /tmp/go ]; do sleep 0.1; done; sleep 1; echo two; printf three";
    let mut talker =
        pod("talker", script, json!({"initContainers": [other("init", "echo zero >&2")]}));
    talker["spec"]["containers"].as_array_mut().unwrap().push(other("silent", "sleep 999"));
    start(kube, talker);
    // kubectl's times are whole seconds, so a whole second must part the first line from the next.
    assert_eq!(kube.run("logs talker -c main --follow --limit-bytes=4"), "one\n");
    release(kube, "talker");
    kube.await_field("pod/talker", "/status/containerStatuses/0/state/terminated/exitCode", 0);

    let logs = |flags: &str| kube.run(format!("logs talker -c main {flags}").trim());
    let stamped = logs("--timestamps");
    let (times, lines): (Vec<_>, Vec<_>) =
        stamped.lines().filter_map(|line| line.split_once(' ')).unzip();
    assert_eq!(lines, ["one", "two", "three"]);
    assert!(times.iter().map(|time| time.parse::<Timestamp>().unwrap()).is_sorted());
    for (flags, expected) in [
        ("", "one\ntwo\nthree"),
        ("--follow", "one\ntwo\nthree"),
        ("--tail=2", "two\nthree"),
        ("--tail=0", ""),
        ("--tail=99", "one\ntwo\nthree"),
        ("--limit-bytes=5", "one\nt"),
        ("--tail=2 --limit-bytes=5", "two\nt"),
        ("--since=2000000h", "one\ntwo\nthree"),
        (&format!("--since-time={}", times[1]), "two\nthree"),
    ] {
        assert_eq!(logs(flags), expected, "{flags}");
    }
    eventually("the lines to age", || {
        Some(logs("--since=1s")).filter(|log| !log.is_empty()).map_or(Ok(()), Err)
    });
    // kubectl takes the containers in no fixed order.
    let all = kube.run("logs talker --all-containers");
    assert!(["zero\none\ntwo\nthree", "one\ntwo\nthreezero\n"].contains(&all.as_str()), "{all}");

    // It has ended for good while its pod runs on, so no run came before.
    let previous = kube.kubectl(&["logs", "talker", "-c", "main", "--previous"]).output();
    let (status, _, error) = parts(previous.unwrap());
    assert!(status == 1 && error.contains("previous terminated container"), "{error}");
}

fn shows_the_previous_run(kube: &Kube) {
    let script =
        "[ -e /kept/ran ] || { touch /kept/ran; echo first; exit 1; }; echo second; sleep 999";
    let patch = json!({
        "restartPolicy": "Always",
        "volumes": [{"name": "kept", "emptyDir": {}}],
        "container": {"volumeMounts": [{"name": "kept", "mountPath": "/kept"}]},
    });
    kube.apply(pod("crasher", script, patch));
    kube.await_field("pod/crasher", "/status/containerStatuses/0/restartCount", 1);
    assert_eq!(kube.run("logs crasher --previous"), "first\n");
    assert_eq!(kube.run("logs crasher --follow --limit-bytes=7"), "second\n");
}

/// 24 MB of lines fill two files, and begin a third.
fn follows_across_rotation(kube: &Kube) {
    const LINES: usize = 24_000;
    let script = format!(
        "echo ready; until [ -e /tmp/go ]; do sleep 0.1; done; \
         awk 'BEGIN {{ for (n = 0; n < {LINES}; n++) printf \"%0999d\\n\", n }}'"
    );
    start(kube, pod("flood", &script, json!({})));
    let mut kubectl =
        kube.kubectl(&["logs", "-f", "flood"]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(kubectl.stdout.take().unwrap()).lines().map(Result::unwrap);
    assert_eq!(lines.next().unwrap(), "ready");
    release(kube, "flood");
    assert!(lines.map(|line| line.parse::<usize>().unwrap()).eq(0..LINES), "lines were lost");
    assert!(kubectl.wait().unwrap().success());

    let tail = kube.run("logs flood --tail=6000");
    assert!(tail.lines().map(|line| line.parse::<usize>().unwrap()).eq(LINES - 6000..LINES));
}

/// Makes `/tmp/go`. The container may then end, and take the command with it before it has.
fn release(kube: &Kube, pod: &str) {
    kube.kubectl(&["exec", pod, "-c", "main", "--", "touch", "/tmp/go"]).output().unwrap();
}
