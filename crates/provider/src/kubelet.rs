//! A virtual node's kubelet API. It refuses every request and reveals nothing, so it need not know
//! who asks.

use std::error::Error;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{StatusCode, Uri};
use berth_fault::{Code, Fault, OrFault};
use berth_image::tls_provider;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use serde_json::json;
use tokio::net::TcpListener;

use crate::lock;

pub struct Kubelet {
    pub address: SocketAddrV4,
    listener: TcpListener,
    identity: Arc<Identity>,
}

impl Kubelet {
    /// With no `certificate` (and key), it signs its own. Port 0 is any that is free.
    pub async fn listen(
        address: Ipv4Addr,
        port: u16,
        certificate: Option<(PathBuf, PathBuf)>,
    ) -> Result<Self, Fault> {
        let key = first_key(address, certificate.as_ref()).map_err(|error| {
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
        Ok(Self {
            address: SocketAddrV4::new(address, port),
            listener,
            identity: Arc::new(Identity(Mutex::new(key.into()))),
        })
    }

    /// Never returns. If `signed` gives a certificate and its key, as PEM, they are used from then.
    pub async fn serve(self, provider: &'static str, signed: impl Future<Output = Option<String>>) {
        let tls = ServerConfig::builder_with_provider(tls_provider());
        let tls = tls.with_safe_default_protocol_versions().expect("the provider supports them");
        let tls = tls.with_no_client_auth().with_cert_resolver(self.identity.clone());
        let replace = async {
            match signed.await.map(|pem| parse(pem.as_bytes())) {
                Some(Ok(key)) => *lock(&self.identity.0) = key.into(),
                Some(Err(error)) => tracing::warn!("cannot use the signed certificate: {error}"),
                None => {}
            }
        };
        let routes = Router::new().fallback(move |uri: Uri| async move { refusal(provider, &uri) });
        let accept =
            berth_daemon::accept_tls(self.listener, Arc::new(tls).into(), move |stream, _| {
                let service = TowerToHyperService::new(routes.clone());
                berth_daemon::serve_http1(stream, service, std::future::pending())
            });
        tokio::join!(replace, accept);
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

type Failure = Box<dyn Error>;

/// The present certificate.
#[derive(Debug)]
struct Identity(Mutex<Arc<CertifiedKey>>);

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(lock(&self.0).clone())
    }
}

fn first_key(
    address: Ipv4Addr,
    files: Option<&(PathBuf, PathBuf)>,
) -> Result<CertifiedKey, Failure> {
    let Some((certificate, key)) = files else {
        let made = rcgen::generate_simple_self_signed([address.to_string()])?;
        return parse((made.cert.pem() + &made.signing_key.serialize_pem()).as_bytes());
    };
    parse(&[std::fs::read(certificate)?, std::fs::read(key)?].join(&b'\n'))
}

fn parse(pem: &[u8]) -> Result<CertifiedKey, Failure> {
    let chain = CertificateDer::pem_slice_iter(pem).collect::<Result<_, _>>()?;
    Ok(CertifiedKey::from_der(chain, PrivateKeyDer::from_pem_slice(pem)?, &tls_provider())?)
}
