//! A tenant's control plane, run beside that of `system`.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_state::Durability;
use berth_tenancy::{Credentials, NAMESPACE, Tenant};
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::enrol::GRANTED;
use super::life::Plane;
use super::record::{Kept, log_prefix};
use super::{Host, store, unavailable};
use crate::api::Api;
use crate::files::{self, OrCannot, PRIVATE};
use crate::pki::{Authority, Identity, Pki};
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, SCHEDULER};
use crate::sockets::{self, Socket};
use crate::spec::api_port;
use crate::supervisor::control_plane::ControlPlane;
use crate::supervisor::controller::CONTROLLER;
use crate::supervisor::ports::{self, Destination, Hosts};
use crate::supervisor::services::Services;
use crate::supervisor::stage::Stage;

/// A tenant that asks too much of its control plane has only that restarted.
const MEMORY_LIMIT: u64 = 4 << 30;

pub async fn start(host: &Host, kept: &mut Kept) -> Result<Plane, Fault> {
    let (stage, store) = (stage(host, kept).await?, host.store().await?);
    if !kept.is_founded {
        Pki::create(&stage.folder.join("pki"))?;
        store.admit(&kept.name).await?;
        kept.is_founded = true;
    }
    let address = SocketAddrV4::new(*host.plane.address.ip(), kept.id.api_port());
    let plane = ControlPlane {
        stage,
        name: format!("{}-{}", host.plane.name, kept.name),
        address,
        metrics_port: kept.id.metrics_port(),
        etcd: store::ADDRESS,
        front: address,
        pod_range: kept.spec.pod_range,
        service_range: kept.spec.service_range,
        ..host.plane.clone()
    };
    plane.issue_credentials()?;
    store.issue(&kept.name, &plane.stage.pki())?;

    kept.server = Some(plane.address);
    let (local, forwarder) = match plane.is_local {
        true => forward(&plane, kept).map(|(local, task)| (local, Some(task)))?,
        false => (plane.address.into(), None),
    };
    host.keep(kept)?;
    let admin = plane.stage.pki().kubeconfig(
        &plane.name,
        local,
        &Identity::administrator("berth-admin"),
    )?;
    write_kubeconfig(host, kept, &admin)?;
    publish_kubeconfig(host, kept, &admin).await?;

    let mut services = Services::new(host.home.clone(), &log_prefix(&kept.name));
    services.start(API_SERVER, api_server(&plane, host, kept)?)?;
    // Ahead of its roles, since the API server may need it to call a webhook as it starts.
    let mut controller = plane.berth_controller()?;
    controller.args(["--egress-socket=run/egress.sock", "--granted-nodes", GRANTED]);
    services.start(CONTROLLER, controller)?;
    services
        .wait_for(API_SERVER, "listen", || plane.stage.is_listening(plane.address.into()))
        .await?;
    let mut api = Api::connect(&admin).await?;
    api.is_established = !kept.nodes.is_empty();
    services.wait_for(API_SERVER, "become ready", || api.is_ready()).await?;
    services.start(CONTROLLER_MANAGER, trimmed(plane.controller_manager()?))?;
    services.start(SCHEDULER, trimmed(plane.scheduler()?))?;

    let manifests = [
        plane.node_manifests(host.mutates),
        berth_tenancy::TENANT_MANIFESTS.into(),
        plane.controller_manifests(),
    ]
    .join("---\n");
    services.wait_for(API_SERVER, "accept berth's objects", || api.apply(&manifests)).await?;
    plane.announce_controller(&mut services, &api).await?;
    services.keep_running();
    Ok(Plane { api, _services: services, _forwarder: forwarder })
}

/// Leads a port of the host's loopback address to its API server.
fn forward(
    plane: &ControlPlane,
    kept: &mut Kept,
) -> Result<(SocketAddr, AbortOnDropHandle<()>), Fault> {
    // If another program has taken its port meanwhile, a new kubeconfig is better than no tenant.
    let listener = sockets::listen(&api_port(kept.port.unwrap_or(0)))
        .or_else(|_| sockets::listen(&api_port(0)))?;
    let local = listener.local_addr().or_fault(Code::TenantUnavailable, || "cannot listen")?;
    kept.port = Some(local.port());
    let to = Destination {
        network: plane.stage.network.clone(),
        hosts: Hosts::One(*plane.address.ip()),
        port: plane.address.port(),
    };
    Ok((local, ports::forward(Socket::Tcp(listener), to)?))
}

fn api_server(plane: &ControlPlane, host: &Host, kept: &Kept) -> Result<Command, Fault> {
    let egress = plane.stage.folder.join("run/egress.yaml");
    files::write_secret(&egress, include_str!("egress.yaml"), Durability::Volatile)?;
    let (mut command, node_ports) =
        (trimmed(plane.api_server(host.mutates)?), kept.spec.node_ports());
    command.args([
        "--egress-selector-config-file=run/egress.yaml",
        &format!("--service-node-port-range={}-{}", node_ports.first, node_ports.last),
        &format!("--etcd-prefix={}", store::prefix(&kept.name)),
        // That is for the whole store, which does it by itself.
        "--etcd-compaction-interval=0",
    ]);
    Ok(command)
}

/// The controller manager deletes the folder of a released hostPath volume, whose path the tenant
/// has chosen. None of the three has any other reason to write.
fn trimmed(mut command: Command) -> Command {
    berth_runtime::forbid_writes(command.env("GOGC", "30"));
    command
}

/// Its folder and an empty cgroup.
pub async fn stage(host: &Host, kept: &Kept) -> Result<Stage, Fault> {
    let stage = end_programs(host, kept).await?;
    files::make_folder(&stage.folder.join("run/volume-plugins"), PRIVATE)?;
    let limit = || {
        stage.cgroup.create_branch()?;
        stage.cgroup.limit(&serde_json::from_value(json!({"memory": {"limit": MEMORY_LIMIT}}))?)
    };
    limit().or_fault(Code::CgroupUnusable, || "cannot make a cgroup for its control plane")?;
    Ok(stage)
}

async fn end_programs(host: &Host, kept: &Kept) -> Result<Stage, Fault> {
    let cgroup = host.plane.stage.cgroup.child(&format!("tenant-{}", kept.name));
    let stage = Stage {
        folder: host.folder(&kept.name),
        cgroup: cgroup.clone(),
        ..host.plane.stage.clone()
    };
    let ended = crate::supervisor::running::blocking(move || cgroup.destroy()).await;
    ended.map(|()| stage).or_fault(Code::CgroupUnusable, || "cannot end its control plane")
}

/// Ends the tenant's programs, and erases what it has in the store.
pub async fn end(host: &Host, kept: &Kept) -> Result<(), Fault> {
    end_programs(host, kept).await?;
    if kept.spec.external { Ok(()) } else { host.store().await?.erase(&kept.name).await }
}

pub fn credentials(
    host: &Host,
    kept: &Kept,
    node: &str,
    address: Ipv4Addr,
) -> Result<Credentials, Fault> {
    let pki = Pki::at(&host.folder(&kept.name).join("pki"));
    let client = pki.sign(Authority::Cluster, &Identity::node(node))?;
    let serving = pki.sign(Authority::Cluster, &Identity::kubelet(node, address))?;
    Ok(Credentials {
        authority: pki.certificate(Authority::Cluster)?,
        server_name: None,
        client_certificate: client.certificate,
        client_key: client.key,
        serving_certificate: serving.certificate,
        serving_key: serving.key,
    })
}

/// For whoever has the cluster's own.
pub fn write_kubeconfig(host: &Host, kept: &Kept, text: &str) -> Result<(), Fault> {
    let (path, own) = (host.folder(&kept.name).join("kubeconfig"), host.home.kubeconfig_file());
    let owner = own.metadata().or_cannot("read", &own)?;
    files::write_secret(&path, text, Durability::Volatile)?;
    files::give(&path, Some((owner.uid(), owner.gid())))
}

async fn publish_kubeconfig(host: &Host, kept: &Kept, text: &str) -> Result<(), Fault> {
    let secret = json!({
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": Tenant::secret(&kept.name), "namespace": NAMESPACE},
        "data": {Tenant::KUBECONFIG: k8s_openapi::ByteString(text.into())},
    });
    let applied = Api::from(host.system.clone()).apply(&secret.to_string()).await;
    applied.map_err(|why| unavailable("cannot store its kubeconfig").evidence(why))
}
