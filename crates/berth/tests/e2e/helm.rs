//! Real software under real controllers: a Helm chart, Jobs and a CronJob. `make test-helm` runs it.

use std::io::Write;
use std::net::TcpStream;

use berth_rig::{eventually, images, require, run, scratch, sealed};
use serde_json::{Value, json};

use crate::host::{Host, pod};
use crate::kube::Kube;
use crate::streams::Listener;

#[test]
#[ignore = "needs Helm, and waits for a whole minute to come: run `make test-helm`"]
fn charts_jobs_and_cron_jobs_run_unchanged() {
    sealed(|| {
        let host = Host::new();
        run(host.berth(&["image", "import"]).arg(images::nginx_archive()));
        let kube = Kube::create(&host);
        // First, so that its minute passes while the rest runs.
        kube.apply(cron_job());
        a_chart_installs_upgrades_and_rolls_back(&kube);
        jobs_complete_or_fail(&kube);
        a_cron_job_runs(&kube);
    });
}

fn a_chart_installs_upgrades_and_rolls_back(kube: &Kube) {
    let folder = scratch();
    let helm = |arguments: &str| {
        let mut helm = require("helm", "kubernetes-helm, from conda-forge");
        helm.env("KUBECONFIG", &kube.kubeconfig).env("HOME", &folder).current_dir(&folder);
        run(helm.args(arguments.split(' ')))
    };
    let (repository, tag) = images::NGINX.split_once(':').unwrap();
    let image = format!("--set image.repository={repository},image.tag={tag}");
    let wait = "--wait --timeout=2m";

    helm("create web");
    helm(&format!("install web ./web {image} {wait}"));
    serves(kube, 1, Value::Null);
    helm(&format!("upgrade web ./web {image},replicaCount=2,podLabels.edition=second {wait}"));
    serves(kube, 2, "second".into());
    helm(&format!("rollback web 1 {wait}"));
    serves(kube, 1, Value::Null);

    helm(&format!("uninstall web {wait}"));
    await_pods(kube, "app.kubernetes.io/instance=web", <[Value]>::is_empty);
}

/// Only pods of that edition are left. They pass the chart's probes, and serve nginx's page.
fn serves(kube: &Kube, replicas: usize, edition: Value) {
    let is_ready = |pod: &Value| {
        let container = &pod["status"]["containerStatuses"][0];
        pod["metadata"]["labels"]["edition"] == edition
            && container["ready"] == true
            && container["restartCount"] == 0
    };
    let pods = await_pods(kube, "app.kubernetes.io/instance=web", |pods| {
        pods.len() == replicas && pods.iter().all(is_ready)
    });
    assert!(kube.run(&format!("logs {}", name(&pods[0]))).contains("kube-probe/"));

    let forward = Listener::start(&mut kube.kubectl(&["port-forward", "service/web", ":80"]));
    let mut socket = TcpStream::connect(forward.address).unwrap();
    socket.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let page = std::io::read_to_string(socket).unwrap();
    assert!(page.starts_with("HTTP/1.1 200") && page.contains("Welcome to nginx"), "{page}");
}

fn jobs_complete_or_fail(kube: &Kube) {
    let job = |name, script, mut spec: Value| {
        spec["template"] = json!({"spec": pod(name, script, json!({}))["spec"]});
        json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": name}, "spec": spec})
    };
    let indexed = json!({"completions": 3, "parallelism": 2, "completionMode": "Indexed"});
    kube.apply(job("count", "echo part $JOB_COMPLETION_INDEX", indexed));
    kube.apply(job("doomed", "exit 4", json!({"backoffLimit": 1})));

    kube.run("wait --for=condition=Complete --timeout=2m job/count");
    let log = kube.run("logs -l job-name=count");
    let mut parts: Vec<_> = log.lines().collect();
    parts.sort_unstable();
    assert_eq!(parts, ["part 0", "part 1", "part 2"]);

    kube.run("wait --for=condition=Failed --timeout=2m job/doomed");
    let codes = "jsonpath={.items[*].status.containerStatuses[0].state.terminated.exitCode}";
    assert_eq!(kube.run(&format!("get pods -l job-name=doomed -o {codes}")), "4 4");
}

fn cron_job() -> Value {
    let spec = &pod("clock", "echo tick", json!({}))["spec"];
    let template = json!({"metadata": {"labels": {"app": "clock"}}, "spec": spec});
    json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": {"name": "clock"},
        "spec": {"schedule": "* * * * *", "jobTemplate": {"spec": {"template": template}}},
    })
}

fn a_cron_job_runs(kube: &Kube) {
    kube.run("wait --for=jsonpath={.status.lastSuccessfulTime} --timeout=2m cronjob/clock");
    let has_run = |pod: &Value| pod["status"]["phase"] == "Succeeded";
    let pods = await_pods(kube, "app=clock", |pods| pods.iter().any(has_run));
    let pod = pods.iter().find(|pod| has_run(pod)).unwrap();
    assert_eq!(kube.run(&format!("logs {}", name(pod))), "tick\n");
}

#[track_caller]
fn await_pods(kube: &Kube, selector: &str, wanted: impl Fn(&[Value]) -> bool) -> Vec<Value> {
    eventually(&format!("the pods of {selector}"), || {
        let list: Value =
            serde_json::from_str(&kube.run(&format!("get pods -l {selector} -o json"))).unwrap();
        let pods = list["items"].as_array().unwrap();
        wanted(pods).then(|| pods.clone()).ok_or_else(|| kube.run("get pods"))
    })
}

fn name(pod: &Value) -> &str {
    pod["metadata"]["name"].as_str().unwrap()
}
