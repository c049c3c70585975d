//! `berth run`, and the commands that work on what it has started.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use berth_rig::images::BUSYBOX;
use berth_rig::{HOST_ADDRESS, eventually, run, scratch, sealed, sh};
use serde_json::json;

use crate::footprint::{assert_leaves, footprint};
use crate::host::{Host, feed, parts, pod, shell, succeeded};

const HELLO: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/hello.yaml");

const APP: &str = "\
apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {greeting: hello}
---
apiVersion: v1
kind: Secret
metadata: {name: login}
stringData: {password: hunter2}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: web}
spec:
  replicas: 2
  selector: {matchLabels: {app: web}}
  template:
    metadata: {labels: {app: web}}
    spec:
      terminationGracePeriodSeconds: 0
      containers:
        - name: web
          image: localhost/busybox:test
          command: [sh, -c, 'trap exit TERM; echo $(WORDS); httpd -f -p 80 -h /settings & wait']
          env:
            - {name: PASSWORD, valueFrom: {secretKeyRef: {name: login, key: password}}}
            - {name: WORDS, value: 'it is $(PASSWORD)'}
          volumeMounts:
            - {name: settings, mountPath: /settings}
      volumes:
        - {name: settings, configMap: {name: settings}}
";

/// The names and addresses of the pods, once there are `count` and all of them run.
fn await_replicas(host: &Host, count: usize) -> Vec<(String, String)> {
    eventually("the replicas", || {
        let table = run(&mut host.berth(&["get", "pods", "-o", "wide"]));
        let rows: Vec<Vec<&str>> =
            table.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
        let running =
            rows.len() == count && rows.iter().all(|row| row[1..4] == ["1/1", "Running", "0"]);
        running
            .then(|| rows.iter().map(|row| (row[0].into(), row[5].into())).collect())
            .ok_or(table.clone())
    })
}

#[test]
fn the_example_answers_and_leaves_nothing() {
    sealed(|| {
        let before = footprint();
        // Too long for a socket's path, and with all that an overlay's options cannot hold.
        let host = Host { state: scratch().join(format!("a b,c:d\\{}", "e".repeat(120))) };
        let (status, stdout, stderr) = parts(host.berth(&["run", "-f", HELLO]).output().unwrap());
        assert_eq!(status, 0, "{stderr}");
        assert!(stdout.contains("[client] Hello from server at 10."), "{stdout}");
        assert!(stderr.contains("service/hello is at hello.default:80 for pods, 10."), "{stderr}");
        for name in ["server", "client"] {
            assert!(stderr.contains(&format!("pod/{name} started in ")), "{stderr}");
        }
        assert_leaves(&before);
    });
}

#[test]
fn a_foreground_run_succeeds_only_if_every_pod_does() {
    sealed(|| {
        let host = Host::new();
        assert_eq!(succeeded(host.run(pod("one", "printf 'a\\nb'", json!({})))), "a\nb");

        let both = format!(
            "{}\n{}",
            pod("good", "echo fine", json!({})),
            pod("bad", "echo oops >&2; exit 7", json!({}))
        );
        let (status, stdout, stderr) = parts(host.run(both));
        assert_eq!(status, 1);
        assert!(stdout.contains("[good] fine\n") && stdout.contains("[bad] oops\n"), "{stdout}");
        assert!(stderr.contains("pod/bad failed: main exited with 7 (Error)"), "{stderr}");

        // Every run's output is shown, however soon the next one follows.
        let volume = json!({"volumes": [{"name": "kept"}], "restartPolicy": "OnFailure",
            "container": {"volumeMounts": [{"name": "kept", "mountPath": "/kept"}]}});
        let twice = pod(
            "twice",
            "test -e /kept/tried && echo second && exit; touch /kept/tried; echo first; exit 1",
            volume,
        );
        assert_eq!(succeeded(host.run(twice)), "first\nsecond\n");

        let lacking = json!({"container": {"envFrom": [{"configMapRef": {"name": "absent"}}]},
            "initContainers": [{"name": "proxy", "image": BUSYBOX, "restartPolicy": "Always", "command": shell("sleep 600")}]});
        let (status, _, stderr) = parts(host.run(pod("held", "true", lacking)));
        assert_eq!(status, 1);
        let cause = "CreateContainerConfigError: configmap \"absent\" not found.";
        assert!(stderr.contains(cause) && stderr.contains("Fix: create it"), "{stderr}");
    });
}

#[test]
fn an_interrupt_stops_the_pods_gracefully_and_cleans_up() {
    sealed(|| {
        let (host, file) = (Host::new(), scratch().join("pod.json"));
        let command =
            json!(["sh", "-c", "trap 'echo goodbye; exit' TERM; echo up; sleep 600 & wait"]);
        fs::write(&file, pod("long", "", json!({"container": {"command": command}})).to_string())
            .unwrap();
        let before = footprint();
        let mut berth = host
            .berth(&["run", "-f"])
            .arg(&file)
            .process_group(0)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let (mut output, mut text) = (BufReader::new(berth.stdout.take().unwrap()), String::new());
        output.read_line(&mut text).unwrap();

        let (status, _, stderr) = parts(host.berth(&["run", "-f"]).arg(&file).output().unwrap());
        assert!(status == 1 && stderr.contains("pod/long already exists"), "{stderr}");

        // To the whole group, as a terminal sends it.
        sh(&format!("kill -INT -{}", berth.id()));
        output.read_to_string(&mut text).unwrap();
        assert_eq!((berth.wait().unwrap().code(), text.as_str()), (Some(1), "up\ngoodbye\n"));
        assert_leaves(&before);
    });
}

#[test]
fn a_deployment_is_run_changed_and_deleted() {
    sealed(|| {
        let (host, folder) = (Host::new(), scratch());
        for (index, document) in APP.split("---\n").enumerate() {
            fs::write(
                folder.join(format!("{index}.yaml")),
                format!("\u{feff}{}", document.replace('\n', "\r\n")),
            )
            .unwrap();
        }
        let before = footprint();
        let created = run(host.berth(&["run", "--detach", "-f"]).arg(&folder));
        assert_eq!(
            created,
            "configmap/settings created\nsecret/login created\ndeployment.apps/web created\n"
        );
        let pods = await_replicas(&host, 2);
        let [(first, _), (_, address)] = &pods[..] else { unreachable!() };

        let fetch = format!("timeout 5 wget -qO- http://{address}/greeting || true");
        let await_text = |expected: &str, get: &dyn Fn() -> String| {
            eventually(expected, || Some(get()).filter(|text| text == expected).ok_or_else(get));
        };
        await_text("hello", &|| host.exec(first, &fetch));
        assert_eq!(sh(&format!("curl -sm 5 http://{address}/greeting")), "hello");
        assert_eq!(run(&mut host.berth(&["logs", first])), "it is hunter2\n");
        assert_eq!(
            succeeded(feed(&mut host.berth(&["exec", "-i", first, "--", "rev"]), "abc\n")),
            "cba\n"
        );
        assert_eq!(
            host.berth(&["exec", "deploy/web", "--", "sh", "-c", "exit 9"])
                .status()
                .unwrap()
                .code(),
            Some(9)
        );
        let shown = host.pod(first);
        assert_eq!(shown["spec"]["dnsPolicy"], "ClusterFirst");
        assert_eq!(shown["status"]["hostIP"], HOST_ADDRESS.to_string());

        let changed =
            APP.replace("replicas: 2", "replicas: 3").replace("greeting: hello", "greeting: hi");
        assert_eq!(
            host.apply(&changed),
            "configmap/settings configured\nsecret/login unchanged\ndeployment.apps/web configured\n"
        );
        assert_eq!(await_replicas(&host, 3)[..2], pods);
        await_text("hi", &|| host.exec(first, &fetch));

        host.apply(changed.replace("it is", "it was"));
        eventually("the old replicas to go", || {
            host.pod(first).is_null().then_some(()).ok_or(String::new())
        });
        let (new, _) = &await_replicas(&host, 3)[0];
        await_text("it was hunter2\n", &|| run(&mut host.berth(&["logs", new])));

        assert!(host.delete(APP).ends_with("deployment.apps/web deleted\n"));
        assert_leaves(&before);
        let (status, _, stderr) = parts(feed(&mut host.berth(&["delete", "-f", "-"]), APP));
        assert!(status == 1 && stderr.contains("deployment.apps/web not found"), "{stderr}");
    });
}

#[test]
fn bad_input_is_named_and_nothing_is_applied() {
    sealed(|| {
        let (host, file) = (Host::new(), scratch().join("app.yaml"));
        let before = footprint();
        let ingress = "---\napiVersion: networking.k8s.io/v1\nkind: Ingress\n";
        let service = "---\napiVersion: v1\nkind: Service\nmetadata: {name: web}\n\
            spec: {ipFamilies: [IPv6], ports: [{port: 80}]}\n";
        for (text, expected) in [
            (
                APP.replace("image:", "imagee:"),
                "app.yaml:23: spec.template.spec.containers[0].imagee: ",
            ),
            (APP.replace("volumeMounts", "volumeMount"), "\"volumeMounts\""),
            (
                APP.replace("configMap: {name: settings}", "csi: {driver: disk}"),
                "app.yaml:31: spec.template.spec.volumes[0].csi: ",
            ),
            (format!("{APP}{ingress}"), "berth cluster create"),
            (format!("{APP}{service}"), "spec.ipFamilies: berth's network has only IPv4"),
        ] {
            fs::write(&file, text).unwrap();
            for command in ["run", "apply"] {
                let (status, stdout, stderr) =
                    parts(host.berth(&[command, "-f"]).arg(&file).output().unwrap());
                assert_eq!((status, stdout.as_str()), (2, ""), "{stderr}");
                assert!(stderr.contains(expected), "{stderr}");
            }
        }
        assert_eq!(run(&mut host.berth(&["get", "pods", "-A"])), "");
        assert_leaves(&before);
    });
}

#[test]
fn two_state_folders_do_not_disturb_each_other() {
    sealed(|| {
        let (kept, other) = (Host::new(), Host::new());
        let server = pod("web", "httpd -f -p 80 -h /etc", json!({}));
        let [first, second] = [&kept, &other].map(|host| {
            host.apply(&server);
            host.await_running("web")["status"]["podIP"].as_str().unwrap().to_owned()
        });
        assert_ne!(first, second);
        other.delete(&server);
        assert_eq!(
            sh(&format!(
                "curl -s --retry 20 --retry-connrefused --retry-delay 1 http://{first}/hostname"
            )),
            "web\n"
        );
    });
}

#[test]
fn a_firewall_that_drops_forwarded_traffic_is_named_and_the_demo_is_unaffected() {
    sealed(|| {
        sh(
            "nft 'add table inet own; add chain inet own forward { type filter hook forward priority 0; policy drop; }'",
        );
        let before = footprint();
        let demo = concat!(env!("CARGO_MANIFEST_DIR"), "/../../scripts/demo");
        let shown = run(std::process::Command::new(demo).arg(env!("CARGO_BIN_EXE_berth")));
        assert!(shown.contains("[client] Hello from server"), "{shown}");
        assert_leaves(&before);
        assert_eq!(sh("cat /proc/sys/net/ipv4/ip_forward"), "0\n");

        let host = Host::new();
        let (_, _, warning) = parts(host.run(pod("one", "true", json!({}))));
        assert!(
            warning.contains("the chain forward of the table own has the policy drop"),
            "{warning}"
        );
        sh(warning.split_once("Fix: ").unwrap().1.lines().next().unwrap());
        let (status, _, stderr) = parts(host.berth(&["run", "-f", HELLO]).output().unwrap());
        assert!(status == 0 && !stderr.contains("warning"), "{stderr}");
        // The range of the Services has no links for a firewall to pass.
        run(&mut host.berth(&["apply", "-f", HELLO]));
        run(&mut host.berth(&["doctor", "--host"]));
    });
}

#[test]
fn without_root_it_says_so_in_one_line() {
    sealed(|| {
        // By descriptor, since the user may not be able to reach the build folder.
        let as_user = |arguments: &[&str]| {
            let mut command = std::process::Command::new("/proc/self/fd/0");
            command.stdin(fs::File::open(env!("CARGO_BIN_EXE_berth")).unwrap());
            parts(command.args(arguments).uid(4321).gid(4321).current_dir("/").output().unwrap())
        };
        for arguments in
            [&["run", "-f", HELLO][..], &["get", "pods"], &["cluster", "create", "dev"]]
        {
            assert_eq!(
                as_user(arguments),
                (1, String::new(), "error: this command needs root: run it with sudo\n".into())
            );
        }
        for shell in ["bash", "zsh", "fish"] {
            let (status, script, _) = as_user(&["completions", shell]);
            assert!(status == 0 && script.contains("kubeconfig"), "{shell}");
        }
        assert!(as_user(&["manifests"]).1.contains("berth:network"));
    });
}
