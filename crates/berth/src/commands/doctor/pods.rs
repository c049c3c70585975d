//! `berth doctor [POD]`: the pods of a cluster, or those of `berth run`.

use berth_doctor::cluster::{self, LOG_LINES, Log, Scope, Snapshot, Unread};
use berth_doctor::{Finding, redact};
use berth_fault::{Code, Fault};
use berth_node::LogOptions;
use berth_node::source::files::Client;
use tokio::io::AsyncReadExt;

use super::{Args, warn};
use crate::{Context, Usage, local, pod_name, remote, summary};

/// Whether there is any place to look for pods.
pub fn exist(args: &Args, context: &Context) -> bool {
    !args.place.is_local() || has_kubeconfig() || Client::new(local::folder(context)).has_work()
}

fn has_kubeconfig() -> bool {
    std::env::home_dir().is_some_and(|home| home.join(".kube/config").exists())
}

pub async fn examine(args: &Args, context: &Context) -> Result<Vec<Finding>, Usage> {
    let client = match has_kubeconfig() && !Client::new(local::folder(context)).has_work() {
        true => args.place.connect(context).await.map(Some),
        false => args.place.client(context).await,
    };
    let client = client.map_err(|error| Usage(redact(&remote::explain(&error))))?;
    let namespace =
        client.as_ref().map_or(args.place.local_namespace(), |it| it.default_namespace());
    let scope = match &args.pod {
        Some(pod) => Scope::Pod { namespace: namespace.into(), name: pod_name::bare(pod).into() },
        None if args.place.names_namespace() && !args.all_namespaces => {
            Scope::Namespace(namespace.into())
        }
        None => Scope::Cluster,
    };
    let snapshot = match &client {
        Some(client) => of_cluster(client, &scope).await?,
        None => of_daemon(&daemon(context)?, &scope).await,
    };
    let snapshot = match snapshot {
        Ok(snapshot) => snapshot,
        Err(fault) => return Ok(vec![Finding::confirmed(fault)]),
    };
    snapshot.gaps.iter().for_each(|gap| warn(gap));
    let findings = snapshot.findings(&scope);
    match (&scope, snapshot.pods().iter().find(|pod| scope.covers(pod))) {
        (Scope::Pod { name, .. }, None) => {
            return Err(Usage(format!(
                "there is no pod {name:?} in the namespace {namespace}; for a log, use --file"
            )));
        }
        (Scope::Pod { name, .. }, Some(pod))
            if findings.is_empty() && summary::phase(pod) == "Pending" =>
        {
            warn(&format!("{name} is still starting, and nothing has failed so far"));
        }
        (Scope::Namespace(_), None) => warn(&format!("the namespace {namespace} has no pods")),
        _ => {}
    }
    Ok(findings)
}

/// A server that refuses the user is wrong usage. One that does not answer is a finding.
async fn of_cluster(
    client: &kube::Client,
    scope: &Scope,
) -> Result<Result<Snapshot, Fault>, Usage> {
    match cluster::gather(client, scope).await {
        Ok(snapshot) => Ok(Ok(snapshot)),
        Err(Unread::Refused(why)) => Err(Usage(redact(&format!("cannot read the pods: {why}")))),
        Err(Unread::Unanswered(why)) => {
            let fix = "check the kubeconfig's server, and that the cluster is up; on a node of its \
                control plane, run `berth doctor --host`";
            Ok(Err(Fault::new(Code::ApiUnreachable, "the API server cannot be reached")
                .evidence(why)
                .fix(fix)))
        }
    }
}

fn daemon(context: &Context) -> Result<Client, Usage> {
    let (folder, others) =
        (local::folder(context), "give --cluster, --kubeconfig, --host, --file or --binary");
    if !rustix::process::geteuid().is_root() && folder.path().exists() {
        return Err(Usage(format!("the pods of `berth run` need root: use sudo, or {others}")));
    }
    let client = Client::new(folder);
    match client.has_work() {
        true => Ok(client),
        false => {
            Err(Usage(format!("`berth run` has no pods, and there is no kubeconfig: {others}")))
        }
    }
}

/// Any other command would restart a daemon that has died, but the doctor changes nothing.
async fn of_daemon(daemon: &Client, scope: &Scope) -> Result<Snapshot, Fault> {
    if !daemon.is_up().await {
        let summary =
            "the daemon behind `berth run` is down, so nothing starts or restarts its pods";
        return Err(
            Fault::new(Code::NodeUnreachable, summary).fix("run `berth get pods`, which starts it")
        );
    }
    let mut snapshot = Snapshot::new(daemon.watch().await?.next().await?.cloned().collect());
    snapshot.is_of_files = true;
    for log in snapshot.wanted_logs(scope) {
        let Log { namespace, pod, container, previous, .. } = &log;
        let options = LogOptions {
            previous: *previous,
            tail_lines: Some(LOG_LINES.into()),
            ..<_>::default()
        };
        let mut text = Vec::new();
        // A container that never started has none.
        if let Ok(mut reader) = daemon.logs(namespace, pod, container, &options).await
            && reader.read_to_end(&mut text).await.is_ok()
        {
            snapshot.add_log(log, &text);
        }
    }
    Ok(snapshot)
}
