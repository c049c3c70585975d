//! `berth cluster`: creating, using and deleting a cluster, and what each leaves on the host.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use berth_rig::{eventually, images, run, scratch, sealed, sh};

use crate::download::{cache, failure};
use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, kill, pids};

/// The user who typed `sudo`.
const USER: u32 = 4321;

#[test]
fn a_cluster_serves_its_user_recovers_and_leaves_nothing() {
    sealed(|| {
        sh("mount -t tmpfs separate /srv; echo from the host >/srv/file");
        let before = footprint();
        let home = scratch();
        fs::set_permissions(&home, Permissions::from_mode(0o755)).unwrap();
        let state = State(home.join(r"ada's, a:b\c"));

        // A proxy that is not there, which nothing inside the cluster may use.
        let mut create = state.cluster(&["create", "dev"]);
        create.env("HTTPS_PROXY", "http://127.0.0.1:9");
        let advice = run(create.envs(["SUDO_UID", "SUDO_GID"].map(|id| (id, USER.to_string()))));
        let next = advice.lines().last().unwrap();
        let kubectl = next.strip_suffix("get nodes").unwrap();
        let kubectl = |arguments: &str| as_user(&format!("{kubectl}{arguments}"));
        assert_eq!(words(&run(&mut as_user(next)))[5..7], ["dev-node-0", "Ready"]);
        let spec =
            run(&mut kubectl("get node dev-node-0 -o 'jsonpath={.spec.podCIDR}{.spec.taints}'"));
        assert_eq!(spec, "10.244.0.0/24");
        run(&mut kubectl("get serviceaccount/default configmap/kube-root-ca.crt"));

        check_files_and_listing(&state);
        check_the_nodes_rights(&kubectl);
        check_the_nodes_host(&state);
        let again = failure(&mut state.cluster(&["create", "dev"]));
        assert!(again.contains("berth cluster delete dev"), "{again}");

        check_recovery(&state, &kubectl);

        let leases = || fs::read_dir(state.0.join("images/leases")).unwrap().count();
        assert_ne!(leases(), 0);
        run(&mut state.exec("sleep 600 >/dev/null 2>&1 &"));
        for _ in 0..2 {
            run(&mut state.cluster(&["delete", "dev"]));
        }
        assert!(!state.folder().exists());
        assert_eq!(leases(), 0);
        assert_leaves(&before);
    });
}

fn check_files_and_listing(state: &State) {
    let access = |name| {
        let file = state.folder().join(name).metadata().unwrap();
        (file.uid(), file.mode() & 0o777)
    };
    assert_eq!(access("kubeconfig"), (USER, 0o600));
    for private in ["pki", "etcd", "nodes", "hosts"] {
        assert_eq!(access(private), (0, 0o700), "{private}");
    }
    let kubeconfig = run(&mut state.cluster(&["kubeconfig", "dev"]));
    assert_eq!(kubeconfig, fs::read_to_string(state.folder().join("kubeconfig")).unwrap());
    let row = state.row();
    assert_eq!(row[..3], ["dev", "1", "running"]);
    assert!(row[3].starts_with("https://127.0.0.1:") && kubeconfig.contains(&row[3]), "{row:?}");
}

fn check_the_nodes_rights(kubectl: &dyn Fn(&str) -> Command) {
    let may = |what: &str| {
        let question =
            format!("auth can-i -A {what} --as system:node:dev-node-0 --as-group system:nodes");
        String::from_utf8(kubectl(&question).output().unwrap().stdout).unwrap()
    };
    assert!(may("watch endpointslices").starts_with("yes"));
    assert!(may("list secrets").starts_with("no"));
    // The API server verifies the node's certificate, and the node verifies the API server's.
    assert_eq!(run(&mut kubectl("get --raw /api/v1/nodes/dev-node-0/proxy/healthz")).trim(), "ok");
}

fn check_the_nodes_host(state: &State) {
    assert_eq!(run(&mut state.exec("uname -n; cat /srv/file")), "dev-node-0\nfrom the host\n");
    assert_eq!(run(&mut state.exec("cat /etc/resolv.conf")), sh("cat /etc/resolv.conf"));
    let links = run(&mut state.exec("ls /sys/class/net"));
    assert!(links.contains("eth0") && !links.contains("nowhere"), "{links}");

    for folder in ["/srv", "/run", "/var/lib", "/var/lib/kubelet", "/dev/shm"] {
        let file = format!("{folder}/written-on-a-berth-node");
        run(&mut state.exec(&format!("echo own >{file}")));
        assert_eq!(run(&mut state.exec(&format!("cat {file}"))), "own\n");
        assert!(!Path::new(&file).exists(), "{file} is on the real host");
    }
    run(&mut state
        .exec("mount -t tmpfs on-the-node /srv; grep -q ' / / .* shared:' /proc/self/mountinfo"));
    assert!(!sh("cat /proc/mounts").contains("on-the-node"));

    let exit = ["exec", "dev", "dev-node-0", "--", "sh", "-c", "exit 7"];
    assert_eq!(state.cluster(&exit).status().unwrap().code(), Some(7));
    let unknown = failure(&mut state.cluster(&["exec", "dev", "node-1", "--", "true"]));
    assert!(unknown.contains("dev-node-0"), "{unknown}");
}

fn check_recovery(state: &State, kubectl: &dyn Fn(&str) -> Command) {
    let host = Host { state: state.0.clone() };
    run(host.berth(&["image", "import"]).arg(images::busybox_archive(&scratch())));
    run(&mut kubectl(&format!(
        "run kept --image {} -- sh -c 'echo alive; sleep 700'",
        images::BUSYBOX
    )));
    let await_logs = || {
        eventually("the pod's logs", || {
            let output = kubectl("logs kept --request-timeout=5s").output().unwrap();
            let reason = String::from_utf8_lossy(&output.stderr).into_owned();
            (output.stdout == b"alive\n").then_some(()).ok_or(reason)
        });
    };
    await_logs();
    let container =
        eventually("its process", || pids(&["sleep", "700"]).pop().ok_or(String::new()));
    run(&mut state.exec("touch /run/kept"));

    for program in ["--data-dir=etcd", "--anonymous-auth=false", "--node-name"] {
        kill(&[program]);
    }
    // This takes etcd's data, a new API server and a new node daemon.
    await_logs();
    assert_eq!(pids(&["sleep", "700"]), [container]);
    let daemon = pids(&["--node-name"])[0];
    assert!(Path::new(&format!("/proc/{daemon}/root/run/kept")).exists());
}

#[test]
fn a_failed_or_interrupted_create_leaves_only_its_logs() {
    sealed(|| {
        let (before, state) = (footprint(), State(scratch()));
        let check = |message: String, expected: &[&str]| {
            assert!(expected.iter().all(|part| message.contains(part)), "{message}");
            assert_eq!(sh(&format!("ls -A {}", state.folder().display())), "logs\n");
            assert!(state.row().is_empty());
            assert_leaves(&before);
        };

        let died = failure(&mut state.create_with_etcd("echo the disk is on fire >&2; exit 3"));
        check(died, &["etcd exited", "exit status: 3", "the disk is on fire"]);

        let copy = scratch();
        run(state.cluster(&["logs", "dev"]).arg(&copy));
        assert_eq!(fs::read_to_string(copy.join("etcd.log")).unwrap(), "the disk is on fire\n");

        let late = failure(state.create_with_etcd("exec /bin/sleep 600").args(["--timeout", "1s"]));
        check(late, &["timed out after 1s while creating dev"]);

        let create = state.start_stuck();
        sh(&format!("kill -INT {}", create.id()));
        let output = create.wait_with_output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        check(String::from_utf8(output.stderr).unwrap(), &["Starting etcd", "interrupted"]);
    });
}

#[test]
fn a_broken_cluster_can_be_deleted_and_its_namesake_is_left_alone() {
    sealed(|| {
        let before = footprint();
        let [kept, broken] = [State(scratch()), State(scratch())];
        let abandon = |state: &State| {
            let mut create = state.start_stuck();
            create.kill().and_then(|()| create.wait()).unwrap();
        };
        abandon(&kept);
        let with_one = footprint();
        assert_ne!(with_one, before);
        abandon(&broken);

        kill(&[broken.0.to_str().unwrap(), "cluster", "supervise"]);
        eventually("it to show as stopped", || match broken.row() {
            row if row[2] == "stopped" => Ok(()),
            row => Err(row.join(" ")),
        });
        sh(&format!("cd {}; rm -r run pki; echo damaged >cluster.json", broken.folder().display()));
        assert_eq!(broken.row()[2], "unreadable");
        run(&mut broken.cluster(&["delete", "dev"]));
        assert_leaves(&with_one);
        assert_eq!(kept.row()[2], "starting");

        run(&mut kept.cluster(&["delete", "dev"]));
        assert_leaves(&before);
    });
}

#[test]
fn bad_requests_are_refused_before_anything_is_made() {
    sealed(|| {
        let state = State(scratch());
        let misnamed = state.cluster(&["create", "../Dev"]).output().unwrap();
        assert_eq!(misnamed.status.code(), Some(2));
        let mut create = state.cluster(&["create", "dev"]);
        let missing = failure(create.env("BERTH_CONTROL_PLANE_DIR", scratch()));
        assert!(missing.contains("no executable etcd, kube-apiserver"), "{missing}");
        let unknown = failure(&mut state.cluster(&["kubeconfig", "dev"]));
        assert!(unknown.contains("no cluster named dev"), "{unknown}");
        assert!(!state.0.join("clusters").exists());
    });
}

/// A state folder, whose one cluster is `dev`.
struct State(PathBuf);

impl State {
    /// Under the strictest umask, which must not lock the user out.
    fn cluster(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", r#"umask 077; exec "$0" cluster "$@""#, env!("CARGO_BIN_EXE_berth")]);
        command.args(arguments).env("BERTH_STATE_DIR", &self.0).env("BERTH_CACHE_DIR", cache());
        command
    }

    fn exec(&self, script: &str) -> Command {
        self.cluster(&["exec", "dev", "node-0", "--", "sh", "-ec", script])
    }

    fn folder(&self) -> PathBuf {
        self.0.join("clusters/dev")
    }

    /// The cells under the header of `cluster list`.
    fn row(&self) -> Vec<String> {
        words(&run(&mut self.cluster(&["list"]))).into_iter().skip(4).collect()
    }

    /// A create whose control plane is a shell script, and so costs nothing.
    fn create_with_etcd(&self, script: &str) -> Command {
        let folder = scratch();
        for program in ["etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
            fs::write(folder.join(program), format!("#!/bin/sh\n{script}\n")).unwrap();
            fs::set_permissions(folder.join(program), Permissions::from_mode(0o755)).unwrap();
        }
        let mut command = self.cluster(&["create", "dev", "--control-plane-dir"]);
        command.arg(folder);
        command
    }

    /// Starts a create, and returns once it is waiting for an etcd that will never listen.
    fn start_stuck(&self) -> Child {
        let mut command =
            self.create_with_etcd("mkfifo fifo; exec 3<>fifo; echo stuck; read _ <&3");
        let create = command.stderr(Stdio::piped()).spawn().unwrap();
        eventually("etcd to start", || {
            let log = fs::read_to_string(self.folder().join("logs/etcd.log")).unwrap_or_default();
            if log == "stuck\n" { Ok(()) } else { Err(log) }
        });
        create
    }
}

fn as_user(script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", script]).uid(USER).gid(USER).current_dir("/");
    command
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(String::from).collect()
}
