//! A virtual node's kubelet API. It refuses every request and reveals nothing, so it need not know
//! who asks.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::http::{StatusCode, Uri};
use berth_fault::{Code, Fault, OrFault};
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde_json::json;
use tokio::net::TcpListener;

pub struct Kubelet {
    pub address: SocketAddrV4,
    listener: TcpListener,
    tls: ServerConfig,
}

impl Kubelet {
    /// With no `certificate` (and key), it signs its own. Port 0 is any that is free.
    pub async fn listen(
        address: Ipv4Addr,
        port: u16,
        certificate: Option<(PathBuf, PathBuf)>,
    ) -> Result<Self, Fault> {
        let tls = tls(address, certificate.as_ref()).map_err(|error| {
            let files =
                certificate.map(|(one, key)| format!("{} with {}", one.display(), key.display()));
            let summary =
                format!("cannot use {} for the kubelet API", files.unwrap_or("TLS".into()));
            Fault::new(Code::NodeUnreachable, summary).caused_by(&*error)
        })?;
        let listener = berth_node::elsewhere::listen(address, port).await?;
        let bound = listener.local_addr();
        let port =
            bound.or_fault(Code::NodeUnreachable, || "cannot find the kubelet API's port")?.port();
        Ok(Self { address: SocketAddrV4::new(address, port), listener, tls })
    }

    /// Never returns.
    pub async fn serve(self, provider: &'static str) {
        let routes = Router::new().fallback(move |uri: Uri| async move { refusal(provider, &uri) });
        berth_daemon::accept_tls(self.listener, Arc::new(self.tls).into(), move |stream, _| {
            let service = TowerToHyperService::new(routes.clone());
            berth_daemon::serve_http1(stream, service, std::future::pending())
        })
        .await;
    }
}

fn refusal(provider: &str, uri: &Uri) -> (StatusCode, String) {
    let feature = match uri.path().split('/').nth(1) {
        Some("containerLogs") => "logs",
        Some("exec" | "run") => "exec",
        Some("attach") => "attach",
        Some("portForward") => "port-forward",
        Some("stats" | "metrics") => "metrics",
        _ => "the kubelet API",
    };
    let summary = format!("the {provider} provider does not support {feature}");
    let fault =
        Fault::new(Code::ProviderLacksPodFeature, summary).fix("run the pod on a real node");
    // The API server passes on the text of a refused log, and the Status of a refused stream.
    let status = json!({"apiVersion": "v1", "kind": "Status", "status": "Failure", "code": 400, "message": fault.to_string()});
    (
        StatusCode::BAD_REQUEST,
        if feature == "logs" { fault.to_string() } else { status.to_string() },
    )
}

fn tls(
    address: Ipv4Addr,
    files: Option<&(PathBuf, PathBuf)>,
) -> Result<ServerConfig, Box<dyn Error>> {
    let (chain, key) = match files {
        Some((certificate, key)) => (
            CertificateDer::pem_file_iter(certificate)?.collect::<Result<_, _>>()?,
            PrivateKeyDer::from_pem_file(key)?,
        ),
        None => {
            let made = rcgen::generate_simple_self_signed([address.to_string()])?;
            (vec![made.cert.der().clone()], made.signing_key.into())
        }
    };
    let config = ServerConfig::builder_with_provider(berth_image::tls_provider());
    Ok(config
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?)
}
