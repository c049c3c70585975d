//! The behaviour cases of `tests/cases`, and the clusters that they run on.
//!
//! The README beside the cases gives their format. `BERTH_CASES` picks some of them: a list, with
//! commas, of parts of `AREA/NAME`.

#![expect(clippy::print_stdout, reason = "the line for each case is this runner's result")]

mod case;
mod cluster;
mod images;
mod pattern;
mod shorthand;
mod trial;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;

use berth_rig::{run, scratch, sealed};
use futures::{StreamExt, stream};

use self::case::{Case, NodeKind};
use self::cluster::Cluster;
use crate::host::Host;
use crate::kube::Kube;

/// Cases mostly wait, but their pods must fit on the node together.
const AT_ONCE: usize = 24;

const FILTER: &str = "BERTH_CASES";

#[test]
fn on_berth() {
    sealed(|| {
        let host = Host::new();
        run(host.berth(&["image", "import"]).arg(images::archive(&scratch())));
        let kube = Kube::create(&host);
        run_cases(&kube.kubeconfig, Some(&kube.programs));
    });
}

#[test]
#[ignore = "needs the stock node: run `make test-stock`"]
fn on_the_stock_node() {
    let node = StockNode::start();
    let archive = images::archive(node.0.path());
    run(node.command("run").args(["ctr", "-n", "k8s.io", "images", "import"]).arg(archive));
    let status = (node.command("run").arg("env"))
        .arg(format!("{FILTER}={}", std::env::var(FILTER).unwrap_or_default()))
        .arg(std::env::current_exe().unwrap())
        .args(["cases::on_the_current_cluster", "--exact", "--ignored", "--nocapture"])
        .status();
    assert!(status.unwrap().success(), "cases failed on the stock node");
}

#[test]
#[ignore = "needs KUBECONFIG to name a throwaway cluster of one node, which has the cases' images"]
fn on_the_current_cluster() {
    let kubeconfig = std::env::var_os("KUBECONFIG").expect("KUBECONFIG is set");
    run_cases(kubeconfig.as_ref(), None);
}

/// Upstream's kubelet and containerd, sealed in namespaces of their own until this is dropped.
pub struct StockNode(tempfile::TempDir);

impl StockNode {
    pub fn start() -> Self {
        let node = Self(tempfile::tempdir_in("/var/tmp").unwrap());
        run(node.command("up").env("REF_LIFETIME", "3600"));
        node
    }

    pub fn command(&self, verb: &str) -> Command {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../../bench/reference-node");
        let mut command = Command::new(script);
        command.arg(verb).arg(self.0.path());
        command
    }
}

impl Drop for StockNode {
    fn drop(&mut self) {
        let is_down = self.command("down").status().is_ok_and(|status| status.success());
        self.0.disable_cleanup(!is_down);
    }
}

/// `programs` is the folder that has kubectl, if it is not on the PATH.
#[tokio::main(flavor = "current_thread")]
async fn run_cases(kubeconfig: &Path, programs: Option<&PathBuf>) {
    let filter = std::env::var(FILTER).unwrap_or_default();
    let mut cases = case::load().unwrap();
    cases.retain(|case| filter.split(',').any(|part| case.name.contains(part)));
    assert!(!cases.is_empty(), "no case matches {FILTER}={filter}");

    let cluster = Cluster::connect(kubeconfig, programs).await.unwrap();
    let total = cases.len();
    cases.retain(|case| match (&case.berth_only, cluster.node_kind) {
        (Some(reason), NodeKind::Stock) => {
            println!("skip   {}: {reason}", case.name);
            false
        }
        _ => true,
    });

    let (alone, together): (Vec<_>, Vec<_>) = cases.iter().partition(|case| case.alone);
    let mut failed = Vec::new();
    for (cases, at_once) in [(together, AT_ONCE), (alone, 1)] {
        let verdicts = stream::iter(cases).map(|case| judge(&cluster, case));
        failed.extend(verdicts.buffer_unordered(at_once).collect::<Vec<_>>().await);
    }
    let failed: Vec<_> = failed.into_iter().filter_map(Result::err).collect();
    let (passed, skipped) = (cases.len() - failed.len(), total - cases.len());
    println!("{total} cases: {passed} passed, {} failed, {skipped} for berth only", failed.len());
    assert!(failed.is_empty(), "to repeat the failures, set {FILTER}='{}'", failed.join(","));
}

/// Runs a case and prints its line. The error is the case's name.
async fn judge<'a>(cluster: &Cluster, case: &'a Case) -> Result<(), &'a str> {
    let began = Instant::now();
    let outcome = trial::run(cluster, case).await;
    let line = format!("{} ({} s)", case.name, began.elapsed().as_secs());
    match (&outcome, &case.differs) {
        (Ok(()), None) => println!("ok     {line}"),
        (Ok(()), Some(reason)) => println!("ok     {line}, where the nodes differ: {reason}"),
        (Err(error), _) => {
            println!("FAILED {line}\n    {}", format!("{error:#}").replace('\n', "\n    "));
        }
    }
    outcome.map_err(|_| case.name.as_str())
}
