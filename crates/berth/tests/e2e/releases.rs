//! What an earlier release left, on disk or running, is taken over whole.
//!
//! `tests/fixtures` has a state folder as each release wrote it. Never change one: add another.

use std::path::PathBuf;
use std::process::Command;

use berth_rig::images::Layout;
use berth_rig::{eventually, run, scratch, sealed, sh};
use serde_json::{Value, json};

use crate::host::{Host, feed, kill, parts, pids, pod, succeeded};
use crate::kube::Kube;
use crate::strace::Injection;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const STATE: &str = "/var/lib/berth";
const IMAGE: &str = "localhost/greeting:1";

/// Adds its image's greeting to a file in `volume` at each start. Its shell is the host's, which
/// keeps a fixture small.
fn diarist(volume: Value) -> Value {
    let script = "trap 'exit 0' TERM; /bin/busybox tee -a /data/starts </greeting
        /bin/busybox sleep 600 & wait";
    let container = json!({
        "image": IMAGE,
        "command": ["/bin/busybox", "sh", "-c", script],
        "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "shell", "mountPath": "/bin/busybox"}],
    });
    let shell = json!({"name": "shell", "hostPath": {"path": "/bin/busybox"}});
    let spec =
        json!({"restartPolicy": "Always", "volumes": [volume, shell], "container": container});
    pod("diarist", "", spec)
}

const READ: [&str; 6] = ["exec", "diarist", "--", "/bin/busybox", "cat", "/data/starts"];

fn await_starts(mut read: Command, count: usize) {
    eventually(&format!("{count} starts"), || match read.output().unwrap() {
        output if output.stdout == "hello\n".repeat(count).as_bytes() => Ok(()),
        output => Err(format!("{output:?}")),
    });
}

#[test]
#[ignore = "writes a fixture: set BERTH_FIXTURE to its name, when a release changes what is stored"]
fn write_a_fixture() {
    sealed(|| {
        let name = std::env::var("BERTH_FIXTURE").expect("BERTH_FIXTURE");
        let (host, folder) = (Host { state: STATE.into() }, scratch());
        sh(&format!("cd {}; echo hello >greeting; tar -cf layer.tar greeting", folder.display()));
        let layout = Layout::new(&folder.join("layout"), IMAGE);
        layout.add_layer(&folder.join("layer.tar"));
        layout.save(&folder.join("image.tar"));
        run(host.berth(&["image", "import"]).arg(folder.join("image.tar")));

        let mut create = host.berth(&["cluster", "create", "dev", "--tenants=a", "--no-ingress"]);
        let system = Kube::bring_up(&host, create.env("DOCKER_CONFIG", "/root/.docker"));
        let claim =
            json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1"}}});
        system.apply(json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim}));
        system.apply(diarist(
            json!({"name": "data", "persistentVolumeClaim": {"claimName": "data"}}),
        ));
        system.tenant("a").run("create configmap note --from-literal=text=kept");
        await_starts(system.kubectl(&READ), 1);
        run(&mut host.berth(&["cluster", "stop", "dev"]));

        host.apply(diarist(json!({"name": "data"})));
        await_starts(host.berth(&READ), 1);
        // As a power cut leaves it.
        sh(&format!(
            "tar -C {STATE} --create --sparse --xattrs --one-file-system --numeric-owner \
                --exclude='*.sock' --exclude=clusters/dev/logs/* --exclude=daemon.log . |
                zstd -19 -o {FIXTURES}/{name}.tar.zst"
        ));
    });
}

#[test]
fn the_first_releases_state_folder_opens_whole() {
    sealed(|| {
        let host = Host { state: STATE.into() };
        sh(&format!(
            r#"mkdir {STATE}; cd {STATE}; tar --extract --xattrs --xattrs-include='*' -f {FIXTURES}/1.tar.zst
            find . -name '*.json' -type f -exec sed -i 's/"boot":"[^"]*"/"boot":"earlier"/' {{}} +"#
        ));
        assert!(run(&mut host.berth(&["image", "list"])).contains("localhost/greeting"));
        await_starts(host.berth(&READ), 2);
        assert_eq!(run(&mut host.berth(&["logs", "--previous", "diarist"])), "hello\n");

        let system = Kube::bring_up(&host, &mut host.berth(&["cluster", "start", "dev"]));
        await_starts(system.kubectl(&READ), 2);
        assert_eq!(system.run("logs --previous diarist"), "hello\n");
        system.tenant("a").await_field("configmap/note", "/data/text", "kept");
    });
}

/// The earlier release is `BERTH_EARLIER`, or else a copy of this one, which berth takes for another.
#[test]
fn an_upgrade_restarts_no_pod_and_loses_no_line() {
    sealed(|| {
        let (host, earlier) = (Host::new(), scratch().join("berth"));
        let this = PathBuf::from(env!("CARGO_BIN_EXE_berth"));
        std::fs::copy(std::env::var_os("BERTH_EARLIER").map_or(this.clone(), Into::into), &earlier)
            .unwrap();
        let apply = |manifest: Value| {
            let mut command = Command::new(&earlier);
            command.args(["apply", "-f", "-"]).env("BERTH_STATE_DIR", &host.state);
            succeeded(feed(&mut command, manifest.to_string()))
        };
        let mut web = pod("web", "httpd -f -h /etc", json!({}));
        web["metadata"]["labels"] = json!({"app": "web"});
        apply(web);
        let service = json!({"selector": {"app": "web"}, "ports": [{"port": 80}]});
        apply(
            json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "web"}, "spec": service}),
        );
        apply(pod("count", crate::recovery::COUNT, json!({})));
        let containers = || {
            ["web", "count"]
                .map(|name| host.await_running(name)["status"]["containerStatuses"].take())
        };
        let (before, keeper) = (containers(), pids(&["berth", "keeper"]));
        sh(&format!("test /proc/{}/exe -ef {}", keeper[0], earlier.display()));

        let failing = Injection::new(keeper[0], false, "execve", "error=ENOMEM");
        kill(&["daemon"]);
        let (_, _, refusal) = parts(host.berth(&["get", "pods"]).output().unwrap());
        assert!(refusal.contains("it is of another build, and failed to upgrade"), "{refusal}");
        drop(failing);

        // However long the keeper takes to come back, no other is started.
        let _slow = Injection::new(keeper[0], false, "flock", "delay_enter=1s");
        assert_eq!(containers(), before);
        assert_eq!(pids(&["berth", "keeper"]), keeper);
        crate::recovery::await_counting(&host, "count");
        sh(&format!("test /proc/{}/exe -ef {}", keeper[0], this.display()));
        host.exec("count", "timeout 60 sh -c 'until wget -qO- web/hostname; do sleep 0.1; done'");

        crate::recovery::finish("count", 3);
        host.await_field("count", "/status/containerStatuses/0/state/terminated/exitCode", 3);
    });
}
