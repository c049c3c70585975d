//! Calls to a node's kubelet API.
//!
//! They go straight to the node, which checks a narrow right such as `nodes/stats`. The API
//! server's proxy would take `nodes/proxy`, which also runs commands in any pod.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use hyper::{Method, Request};
use k8s_openapi::api::core::v1::Node;
use kube::{Client, Config, ResourceExt};

/// The cluster's own authority must have signed each node's certificate.
#[derive(Clone)]
pub struct Kubelets(Arc<Config>);

impl Kubelets {
    pub fn new(mut config: Config) -> Self {
        (config.tls_server_name, config.proxy_url, config.default_retry) = (None, None, false);
        Self(config.into())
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
        let address = address(node).ok_or_else(|| failed("it has no InternalIP or port".into()))?;
        let mut config = Config::clone(&self.0);
        config.cluster_url = format!("https://{address}").parse().expect("an address makes a URL");
        let call = async {
            let request = Request::builder().method(method).uri(path).body(Vec::new());
            let client = Client::try_from(config)?;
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
