//! `kubectl attach`, and the commands that are built on it: `run` and `debug`.

use berth_rig::images::BUSYBOX;
use berth_rig::{eventually, run};
use serde_json::json;

use super::terminal::Terminal;
use super::{Client, start};
use crate::host::{feed, parts, pod, succeeded};

pub fn check(client: Client) {
    let run_once =
        |name| format!("run {} --image={BUSYBOX} --restart=Never --rm -q", client.own(name));

    // `tac` says nothing until its input has ended.
    let mut reverse = client.shell(&(run_once("pipe") + " -i"), "tac; echo no >&2; exit 5");
    let (status, output, errors) = parts(feed(&mut reverse, "one\ntwo\n"));
    assert_eq!((status, &*output), (5, "two\none\n"), "{errors}");
    assert!(errors.starts_with("no\n"), "{errors}");

    Terminal::run(client.kubectl(&(run_once("terminal") + " -it"))).use_shell();
    clients_come_and_go(client);
    debugs_a_running_container(client);
}

fn clients_come_and_go(client: Client) {
    let name = client.own("shared");
    let cat = json!({"container": {"command": ["cat"], "stdin": true}});
    start(client.kube, pod(&name, "", cat));
    for line in ["first\n", "second\n"] {
        succeeded(feed(&mut client.kubectl(&format!("attach -i {name}")), line));
    }
    eventually("both lines in the log", || {
        match run(&mut client.kubectl(&format!("logs {name}"))) {
            log if log == "first\nsecond\n" => Ok(()),
            log => Err(log),
        }
    });
}

fn debugs_a_running_container(client: Client) {
    let name = client.own("patient");
    start(client.kube, pod(&name, "echo symptom > /tmp/chart; sleep 999", json!({})));
    let debug =
        format!("debug {name} -iq --image={BUSYBOX} --profile=general -c doctor --target=main");
    // It sees its target's processes, and through them its files.
    let script = "read file; until cat /proc/1/root/$file 2> /dev/null; do sleep 0.1; done";
    let mut terminal = Terminal::run(client.shell(&debug, script));
    terminal.type_until("tmp/chart\n", "symptom");
    let status = "/status/ephemeralContainerStatuses/0/state/terminated/exitCode";
    client.kube.await_field(&format!("pod/{name}"), status, 0);
    assert_eq!(run(&mut client.kubectl(&format!("logs {name} -c doctor"))), "symptom\n");
}
