//! A control plane that a tenant has brought. berth knows it only by an administrator's kubeconfig.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_daemon::patiently;
use berth_fault::Fault;
use berth_state::Durability;
use berth_tenancy::{Credentials, NAMESPACE, Tenant};

use k8s_openapi::api::core::v1::Secret;

use kube::config::Kubeconfig;
use serde_json::json;

use super::enrol::{GRANTED, ask};
use super::life::Plane;
use super::record::{Kept, log_prefix};
use super::{Host, hosted, unavailable};
use crate::api::{Api, Signer};
use crate::files::{self, OrCannot};
use crate::pki::{Identity, Pair};
use crate::process::own_executable;
use crate::supervisor::controller::CONTROLLER;
use crate::supervisor::services::Services;

/// The controller's copy, which names the server by its address.
const KUBECONFIG: &str = "run/kubeconfig";

/// Gives the control plane what berth's nodes need, and runs berth's controller for it.
pub async fn reach(host: &Host, kept: &mut Kept) -> Result<Plane, Fault> {
    let stage = hosted::stage(host, kept).await?;
    let secret = Tenant::secret(&kept.name);
    let secrets = kube::Api::<Secret>::namespaced(host.system.clone(), NAMESPACE);
    let found = patiently(secrets.get(&secret))
        .await
        .ok()
        .and_then(|it| it.data?.remove(Tenant::KUBECONFIG));
    let text = found.and_then(|bytes| String::from_utf8(bytes.0).ok()).ok_or_else(|| {
        unavailable(format!("the Secret {NAMESPACE}/{secret} has no {}", Tenant::KUBECONFIG))
            .fix("put an administrator's kubeconfig there")
    })?;
    let (server, pinned) = pin(&text).await?;
    if let Some(range) = kept.spec.ranges().find(|range| range.contains(server.ip())) {
        return Err(unavailable(format!("its API server, {server}, is inside its VPC's {range}"))
            .fix("create the tenant with other ranges"));
    }
    hosted::write_kubeconfig(host, kept, &text)?;
    files::write_secret(&stage.folder.join(KUBECONFIG), &pinned, Durability::Volatile)?;

    let mut api = Api::connect(&pinned).await?;
    api.is_established = !kept.nodes.is_empty();
    let manifests =
        [crate::MANIFESTS, berth_tenancy::TENANT_MANIFESTS, berth_controller::MANIFESTS]
            .join("---\n");
    ask(api.apply(&manifests), "create berth's objects").await?;
    kept.server = Some(server);
    host.keep(kept)?;

    let mut controller = stage.confine(CONTROLLER, Command::new(own_executable()?))?;
    controller.args(["controller", "--kubeconfig", KUBECONFIG, "--granted-nodes", GRANTED]);
    let mut services = Services::new(host.home.clone(), &log_prefix(&kept.name));
    services.start(CONTROLLER, controller)?;
    services.keep_running();
    Ok(Plane { api, _services: services, _forwarder: None })
}

/// The server's address, and the kubeconfig with that in place of its name. So the tenant's DNS
/// cannot later send a node elsewhere.
async fn pin(text: &str) -> Result<(SocketAddrV4, String), Fault> {
    let unusable = |why: String| {
        unavailable("cannot use its kubeconfig")
            .evidence(why)
            .fix("delete the tenant, and create it with another")
    };
    let mut kubeconfig = berth_tenancy::portable(text).map_err(unusable)?;
    let cluster =
        only_cluster(&mut kubeconfig).ok_or_else(|| unusable("it has no cluster".into()))?;
    let url: hyper::Uri = cluster.server.as_deref().unwrap_or_default().parse().unwrap_or_default();
    let name = url.host().filter(|_| url.scheme_str() == Some("https") && url.path() == "/");
    let name =
        name.ok_or_else(|| unusable(format!("its server, {url}, is not https://HOST[:PORT]")))?;
    let found = tokio::net::lookup_host((name, url.port_u16().unwrap_or(443))).await;
    let server = found.into_iter().flatten().find_map(crate::sockets::ipv4);
    let is_remote =
        |ip: &Ipv4Addr| !(ip.is_loopback() || ip.is_link_local() || ip.is_unspecified());
    let server = server.filter(|server| is_remote(server.ip()));
    let server = server.ok_or_else(|| {
        unusable(format!("its server, {name}, has no IPv4 address that a node could reach"))
    })?;
    cluster.tls_server_name.get_or_insert(name.into());
    cluster.server = Some(format!("https://{server}"));
    Ok((server, json!(kubeconfig).to_string()))
}

fn only_cluster(kubeconfig: &mut Kubeconfig) -> Option<&mut kube::config::Cluster> {
    kubeconfig.clusters.first_mut()?.cluster.as_mut()
}

pub async fn credentials(
    host: &Host,
    kept: &Kept,
    api: &Api,
    node: &str,
    address: Ipv4Addr,
) -> Result<Credentials, Fault> {
    let path = host.folder(&kept.name).join(KUBECONFIG);
    let text = std::fs::read_to_string(&path).or_cannot("read", &path)?;
    let cluster = Kubeconfig::from_yaml(&text)
        .ok()
        .and_then(|mut all| only_cluster(&mut all).cloned())
        .unwrap_or_default();
    let authority =
        cluster.certificate_authority_data.and_then(|data| BASE64_STANDARD.decode(data).ok());
    let (client, serving) = tokio::try_join!(
        sign(api, Identity::node(node), Signer::Client),
        sign(api, Identity::kubelet(node, address), Signer::Serving),
    )?;
    Ok(Credentials {
        authority: String::from_utf8_lossy(&authority.unwrap_or_default()).into(),
        server_name: cluster.tls_server_name,
        client_certificate: client.certificate,
        client_key: client.key,
        serving_certificate: serving.certificate,
        serving_key: serving.key,
    })
}

async fn sign(api: &Api, identity: Identity, signer: Signer) -> Result<Pair, Fault> {
    let signed = async {
        let request = api.request_certificate(&identity, signer).await?;
        api.approve(request.name(), "BerthTenant").await?;
        request.signed().await
    };
    ask(signed, &format!("have {} sign a node's certificate", signer.name())).await
}

/// Takes berth's Nodes out of it, if it answers.
pub async fn leave(api: &Api, kept: &Kept) {
    let all = futures::future::join_all(kept.nodes.keys().map(|node| api.forget_node(node)));
    _ = tokio::time::timeout(berth_daemon::CALL_TIMEOUT, all).await;
}
