//! Calls to a node's kubelet API.
//!
//! They go straight to the node, which checks a narrow right such as `nodes/stats`. The API
//! server's proxy would take `nodes/proxy`, which also runs commands in any pod.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::{IpAddr, SocketAddr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record};
use hyper::upgrade::Upgraded;
use hyper::{Method, Request, StatusCode, header};
use ipnet::Ipv4Net;
use k8s_openapi::api::core::v1::Node;
use kube::client::Body;
use kube::{Client, Config, ResourceExt};
use serde::{Deserialize, Serialize};

/// The cluster's own authority must have signed each node's certificate.
#[derive(Clone)]
pub struct Kubelets {
    config: Arc<Config>,
    /// The record of a tenant's [`Granted`].
    record: Option<PathBuf>,
}

/// Where a tenant's nodes are. Its Nodes say so too, but the tenant can edit those.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Granted {
    pub nodes: BTreeMap<String, Kubelet>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Kubelet {
    pub address: SocketAddrV4,
    pub pods: Option<Ipv4Net>,
    pub is_ready: bool,
}

impl Record for Granted {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Kubelets {
    pub fn new(mut config: Config, record: Option<PathBuf>) -> Self {
        (config.tls_server_name, config.proxy_url, config.default_retry) = (None, None, false);
        Self { config: config.into(), record }
    }

    /// `None` for `system`.
    pub fn granted(&self) -> Option<Granted> {
        self.record.as_deref().map(|record| Granted::load_live(record).unwrap_or_default())
    }

    /// Has the node at `kubelet` dial `target` in the tenant's VPC.
    pub async fn tunnel(
        &self,
        kubelet: SocketAddrV4,
        target: SocketAddrV4,
    ) -> Result<Upgraded, String> {
        let open = async {
            let request =
                Request::get(format!("/vpc/{target}")).header(header::CONNECTION, "upgrade");
            let request = request.header(header::UPGRADE, "tcp").body(Body::empty())?;
            let response = self.client(kubelet.into())?.send(request).await?;
            if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                let said = response.into_body().collect_bytes().await?;
                return Err(String::from_utf8_lossy(&said).into());
            }
            Ok::<_, Box<dyn Error + Send + Sync>>(hyper::upgrade::on(response).await?)
        };
        let opened = tokio::time::timeout(berth_daemon::CALL_TIMEOUT, open).await;
        opened
            .map_err(|_| format!("{kubelet} gave no answer"))?
            .map_err(|error| berth_fault::chain(&*error))
    }

    fn client(&self, address: SocketAddr) -> kube::Result<Client> {
        let cluster_url = format!("https://{address}").parse().expect("an address makes a URL");
        // A tunnel may be idle for any time.
        let mut config = Config::clone(&self.config);
        (config.cluster_url, config.read_timeout) = (cluster_url, None);
        Client::try_from(config)
    }

    /// Returns the answer's body. Each call has its own connection, so idle nodes cost nothing.
    pub async fn call(
        &self,
        node: &Node,
        method: Method,
        path: &str,
        patience: Duration,
    ) -> Result<String, Fault> {
        let summary = format!("the node {} did not serve {method} {path}", node.name_any());
        let failed =
            |evidence: String| Fault::new(Code::NodeUnreachable, &summary).evidence(evidence);
        let address = match self.granted() {
            Some(granted) => granted
                .nodes
                .get(&node.name_any())
                .map(|it| it.address.into())
                .ok_or("it does not serve this tenant"),
            None => address(node).ok_or("it has no InternalIP or port"),
        };
        let address = address.map_err(|why| failed(why.into()))?;
        let call = async {
            let request = Request::builder().method(method).uri(path).body(Vec::new());
            let client = self.client(address)?;
            client.request_text(request.map_err(kube::Error::HttpError)?).await
        };
        let answer = (tokio::time::timeout(patience, call).await)
            .map_err(|_| failed(format!("{address} gave no answer in {patience:?}")))?;
        answer.map_err(|error| crate::failure(Code::NodeUnreachable, summary.clone(), &error))
    }
}

fn address(node: &Node) -> Option<SocketAddr> {
    let status = node.status.as_ref()?;
    let own = status.addresses.iter().flatten().find(|address| address.type_ == "InternalIP")?;
    let port = status.daemon_endpoints.as_ref()?.kubelet_endpoint.as_ref()?.port;
    Some((own.address.parse::<IpAddr>().ok()?, port.try_into().ok()?).into())
}
