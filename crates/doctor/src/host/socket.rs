//! Whether the runtime answers on its socket, and in a way that the kubelet can use.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;

use berth_fault::{Code, Fault};
use serde_json::Value;

use super::Examination;
use super::cri::{self, Client, Failure};
use super::kubelet::Kubelet;
use super::runtime::{self, Runtime};
use crate::{Finding, log};

const V1: &str = "runtime.v1.RuntimeService/Version";
const V1ALPHA2: &str = "runtime.v1alpha2.RuntimeService/Version";
/// `StatusRequest { verbose: true }`.
const VERBOSE: [u8; 2] = [0x08, 1];

/// If the runtime serves the CRI, the config that it runs with, which is null if it does not say.
pub async fn examine(
    runtime: &Runtime,
    kubelet: Option<&Kubelet>,
    exam: &mut Examination,
) -> Option<Value> {
    let ask = async {
        let client =
            Client::connect(&runtime.socket).await.map_err(|error| unreachable(runtime, &error))?;
        match client.call(V1, &[]).await {
            Ok(version) => Ok((client, version)),
            Err(Failure::UnknownService) => Err(without_v1(runtime, &client).await),
            Err(Failure::Refused(why)) => Err(unreachable(runtime, &io::Error::other(why))),
            Err(Failure::Broken(error)) => Err(unreachable(runtime, &error)),
        }
    };
    let (client, version) = ask.await.map_err(|fault| exam.confirm([fault])).ok()?;
    if let (Some(kubelet), Err(Failure::UnknownService)) =
        (kubelet, client.call(V1ALPHA2, &[]).await)
        && kubelet.lacks_cri_v1()
    {
        let summary = format!(
            "{} serves only the CRI's v1, and the kubelet speaks only v1alpha2",
            release(&version)
        );
        exam.confirm([Fault::new(Code::CriPluginDisabled, summary)
            .evidence("the kubelet's program has no runtime.v1.RuntimeService")
            .fix("upgrade the kubelet, or use containerd 1.6 or 1.7, which serve both")]);
    }
    let status =
        client.call("runtime.v1.RuntimeService/Status", &VERBOSE).await.unwrap_or_default();
    let config = cri::field(&status, 2).find(|entry| cri::text(entry, 1) == "config");
    let config = config
        .and_then(|entry| serde_json::from_str(&cri::text(entry, 2)).ok())
        .unwrap_or_default();
    // A runtime that has this call tells the kubelet which driver to use.
    let tells_driver = client.call("runtime.v1.RuntimeService/RuntimeConfig", &[]).await.is_ok();
    exam.findings
        .extend(kubelet.and_then(|kubelet| drivers(runtime, &config, kubelet, tells_driver)));
    Some(config)
}

fn release(version: &[u8]) -> String {
    format!("{} {}", cri::text(version, 2), cri::text(version, 3))
}

fn unreachable(runtime: &Runtime, error: &io::Error) -> Fault {
    let (name, socket) = (runtime.name, runtime.socket.display());
    let (summary, fix) = match error.kind() {
        ErrorKind::PermissionDenied => (
            format!("the runtime's socket {socket} is closed to this user"),
            "run the client, and the doctor, as root; or give the socket a group that this user is \
             in (`gid` under `[grpc]` in containerd's config)"
                .into(),
        ),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused if runtime.runs => (
            format!("{name} runs, but not at {socket}, where its clients look for it"),
            format!("point the kubelet's `containerRuntimeEndpoint` at the socket that {name} serves"),
        ),
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => (
            format!("the container runtime is down, and nothing serves {socket}"),
            format!("run `systemctl start {name}`; if that fails, `journalctl -u {name} | berth doctor`"),
        ),
        _ => (
            format!("the runtime at {socket} does not answer"),
            format!("read `journalctl -u {name}`, and restart it"),
        ),
    };
    let mut fault = Fault::new(Code::CriSocketUnreachable, summary).caused_by(error).fix(fix);
    if let (ErrorKind::PermissionDenied, Ok(file)) = (error.kind(), runtime.socket.metadata()) {
        let (mode, user) = (file.mode() & 0o777, rustix::process::geteuid().as_raw());
        fault = fault.evidence(format!(
            "it belongs to {}:{} with the mode {mode:o}, and this is user {user}",
            file.uid(),
            file.gid()
        ));
    }
    fault
}

async fn without_v1(runtime: &Runtime, client: &Client) -> Fault {
    let (name, config) = (runtime.name, runtime.config_path.display());
    let fault = |summary: String| {
        let evidence = format!("{} knows no runtime.v1.RuntimeService", runtime.socket.display());
        Fault::new(Code::CriPluginDisabled, summary).evidence(evidence)
    };
    if let Ok(version) = client.call(V1ALPHA2, &[]).await {
        let summary = format!(
            "{} serves only the CRI's v1alpha2, which Kubernetes dropped in 1.26",
            release(&version)
        );
        return fault(summary).fix("upgrade to containerd 1.6, CRI-O 1.22, or later");
    }
    if runtime.disables_cri() {
        return fault(format!("{name}'s CRI plugin is disabled"))
            .evidence(format!("{config} has it in disabled_plugins"))
            .fix(format!("take `cri` out of `disabled_plugins` in {config}, and restart {name}"));
    }
    match load_error(client).await {
        Some(error) => {
            let known = log::known_fault(&error).map(|it| it.fix);
            fault(format!("{name}'s CRI plugin failed to load"))
                .evidence(error)
                .fix(known.unwrap_or(format!("correct {config}, and restart {name}")))
        }
        None => fault("the runtime answers, but does not serve the CRI".into()).fix(format!(
            "restart {name} if {config} has changed, and check that the socket is its own"
        )),
    }
}

/// containerd keeps the error of each plugin that it could not start.
async fn load_error(client: &Client) -> Option<String> {
    let method = "containerd.services.introspection.v1.Introspection/Plugins";
    let plugins = client.call(method, &[]).await.ok()?;
    let is_cri =
        |plugin: &&[u8]| cri::text(plugin, 2) == "cri" || cri::text(plugin, 1).contains(".cri.");
    let error =
        cri::field(&plugins, 1).filter(is_cri).find_map(|plugin| cri::field(plugin, 7).next())?;
    Some(cri::text(error, 2))
}

fn drivers(
    runtime: &Runtime,
    live: &Value,
    kubelet: &Kubelet,
    tells_driver: bool,
) -> Option<Finding> {
    let handler = live["containerd"]["defaultRuntimeName"].as_str().filter(|_| !tells_driver)?;
    let is_systemd = runtime::find(&live["containerd"]["runtimes"][handler], "SystemdCgroup")
        == Some(&Value::Bool(true))
        || live["systemdCgroup"] == true;
    let own = if is_systemd { "systemd" } else { "cgroupfs" };
    let kubelets = kubelet.cgroup_driver.as_deref().filter(|driver| *driver != own)?;
    let (name, config) = (runtime.name, runtime.config_path.display());
    let fault = Fault::new(Code::CgroupDriverMismatch, "the kubelet and the runtime use different cgroup drivers")
        .evidence(format!("the kubelet uses {kubelets}, and {name} uses {own}"))
        .fix(format!("use systemd in both: `SystemdCgroup = true` in {config}, and `cgroupDriver: systemd` in the kubelet's config"));
    Some(Finding::confirmed(fault))
}

/// The ids of the runtime's sandboxes, in any state.
pub async fn sandboxes(runtime: &Runtime) -> Option<Vec<String>> {
    let client = Client::connect(&runtime.socket).await.ok()?;
    let list = client.call("runtime.v1.RuntimeService/ListPodSandbox", &[]).await.ok()?;
    Some(cri::field(&list, 1).map(|sandbox| cri::text(sandbox, 1)).collect())
}

#[cfg(test)]
mod tests {
    use hyper::{HeaderMap, Response};
    use tokio::net::UnixListener;

    use super::*;

    /// No package here is old enough to lack v1, so this stands in for containerd 1.5.
    async fn serve_only_v1alpha2(listener: UnixListener) {
        let mut connection =
            h2::server::handshake(listener.accept().await.unwrap().0).await.unwrap();
        while let Some(Ok((request, mut reply))) = connection.accept().await {
            if !request.uri().path().ends_with(V1ALPHA2) {
                let refusal = Response::builder().header("grpc-status", "12").body(());
                reply.send_response(refusal.unwrap(), true).unwrap();
                continue;
            }
            let mut body = reply.send_response(Response::new(()), false).unwrap();
            body.send_data(b"\0\0\0\0\x13\x12\x0acontainerd\x1a\x051.5.9"[..].into(), false)
                .unwrap();
            let status = [("grpc-status".parse().unwrap(), 0.into())];
            body.send_trailers(HeaderMap::from_iter(status)).unwrap();
        }
    }

    #[tokio::test]
    async fn names_a_runtime_that_speaks_the_old_version() {
        let folder = tempfile::tempdir().unwrap();
        let (mut runtime, mut exam) = (Runtime::default(), Examination::default());
        runtime.socket = folder.path().join("cri.sock");
        tokio::spawn(serve_only_v1alpha2(UnixListener::bind(&runtime.socket).unwrap()));
        assert_eq!(examine(&runtime, None, &mut exam).await, None);
        let [finding] = &exam.findings[..] else { panic!("{:?}", exam.findings) };
        assert_eq!(finding.code, Code::CriPluginDisabled);
        assert!(finding.summary.starts_with("containerd 1.5.9 serves only the CRI's v1alpha2"));
    }
}
