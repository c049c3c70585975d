//! `kubectl exec`, `kubectl cp` and `berth exec`, in the pod `box`.

use std::fs::{self, File};
use std::process::Stdio;

use berth_rig::{eventually, run, scratch};

use super::terminal::Terminal;
use super::{Client, noise};
use crate::host::{Host, feed, parts, pids};
use crate::kube::Kube;

/// Far more than all the buffers on the way hold.
const LARGE: usize = 16 << 20;

pub fn check(client: Client) {
    let outcome = parts(feed(&mut client.shell("exec -i box", "cat; echo no >&2; exit 3"), "yes"));
    assert_eq!(outcome, (3, "yes".into(), "no\ncommand terminated with exit code 3\n".into()));
    assert_eq!(run(&mut client.shell("exec box", "cat; echo no input")), "no input\n");
    assert_eq!(parts(client.shell("exec box", "kill -9 $$").output().unwrap()).0, 137);

    let (status, _, error) = parts(client.kubectl("exec box -- nonesuch").output().unwrap());
    assert!(status == 1 && error.contains("nonesuch"), "{status}: {error}");

    Terminal::run(client.kubectl("exec -it box -- sh")).use_shell();
    copies_both_ways(client);
    a_command_ends_with_its_client(client);
    a_daemon_outlives_the_command_that_started_it(client);
}

fn copies_both_ways(client: Client) {
    let (folder, inside) = (scratch(), format!("box:/tmp/{}", client.own("file")));
    fs::write(folder.join("sent"), noise(LARGE)).unwrap();
    run(client.kubectl(&format!("cp sent {inside}")).current_dir(&folder));
    run(client.kubectl(&format!("cp {inside} back")).current_dir(&folder));
    assert!(fs::read(folder.join("back")).unwrap() == noise(LARGE), "the copy differs");
}

/// Neither command reads or writes, so only the node can notice that the client has gone.
fn a_command_ends_with_its_client(client: Client) {
    let word = client.own("abandoned");
    let (script, words) = (format!("sh -c 'sleep 999; :' {word}; :"), ["sleep 999; :", &word]);
    let await_count = |count| {
        eventually(&format!("{count} such commands"), || match pids(&words) {
            found if found.len() == count => Ok(()),
            found => Err(format!("{found:?}")),
        })
    };
    // An endless input fills every buffer, and so hides the hang-up behind it. The API server's
    // translator of WebSockets is itself blind to that.
    let input =
        if client.websockets { Stdio::piped() } else { File::open("/dev/zero").unwrap().into() };
    let mut kubectl = client.shell("exec -i box", &script).stdin(input).spawn().unwrap();
    await_count(1);
    kubectl.kill().unwrap();
    kubectl.wait().unwrap();
    await_count(0);

    let terminal = Terminal::run(client.shell("exec -it box", &script));
    await_count(1);
    drop(terminal);
    await_count(0);
}

fn a_daemon_outlives_the_command_that_started_it(client: Client) {
    let pid = run(&mut client.shell("exec box", "sleep 999 & echo $!"));
    let status = run(&mut client.kubectl(&format!("exec box -- cat /proc/{}/stat", pid.trim())));
    assert!(!status.contains(") Z "), "{status}");
}

pub fn check_berth(host: &Host, kube: &Kube) {
    let exec = |flags: &[&str], script| {
        let mut command = host.berth(&["exec", "box"]);
        command.args(flags).args(["--", "sh", "-c", script]);
        command
    };
    let output =
        feed(&mut exec(&["--cluster=dev", "-i"], "cat; echo no >&2; exit 3"), noise(LARGE));
    assert_eq!((output.status.code(), &output.stderr[..]), (Some(3), &b"no\n"[..]));
    assert!(output.stdout == noise(LARGE), "the echo differs");

    let kubeconfig = kube.kubeconfig.to_str().unwrap();
    assert_eq!(run(&mut exec(&["--kubeconfig", kubeconfig], "hostname")), "box\n");
    Terminal::run(exec(&["--cluster=dev", "-it"], "sh")).use_shell();

    let mut missing = host.berth(&["exec", "box", "--cluster=dev", "--", "nonesuch"]);
    let (status, _, error) = parts(missing.output().unwrap());
    assert!(status == 1 && error.contains("nonesuch"), "{status}: {error}");
}
