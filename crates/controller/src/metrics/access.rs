//! Who may read metrics. Only the API server gets a connection, so its headers can be believed
//! about who is asking; it is then asked whether that user may.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::Path;

use axum::http::HeaderMap;
use berth_fault::{Code, Fault, OrFault};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio::net::TcpStream;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use super::Serving;

#[derive(Clone)]
pub struct Door {
    acceptor: TlsAcceptor,
    front_proxy: String,
}

impl Door {
    pub fn new(serving: &Serving) -> Result<Self, Fault> {
        let Serving { certificate, key, front_proxy_authority: authority, .. } = serving;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates(authority)?);
        let provider = CryptoProvider::get_default().expect("the binary installs one");
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone());
        let verifier = usable(authority, verifier.build())?;
        let private = usable(key, PrivateKeyDer::from_pem_file(key))?;
        let config = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .expect("the provider supports them")
            .with_client_cert_verifier(verifier)
            .with_single_cert(certificates(certificate)?, private);
        let acceptor = std::sync::Arc::new(usable(certificate, config)?).into();
        Ok(Self { acceptor, front_proxy: serving.front_proxy_name.clone() })
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.acceptor.clone()
    }

    /// False for anyone but the front proxy.
    pub fn admits(&self, stream: &TlsStream<TcpStream>) -> bool {
        let is_front_proxy = || {
            let peer = stream.get_ref().1.peer_certificates()?.first()?;
            let (_, peer) = x509_parser::parse_x509_certificate(peer).ok()?;
            let name = peer.subject().iter_common_name().next()?.as_str().ok()?;
            Some(name == self.front_proxy)
        };
        is_front_proxy().unwrap_or_default()
    }
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Fault> {
    usable(file, CertificateDer::pem_file_iter(file).and_then(Iterator::collect))
}

fn usable<T>(file: &Path, read: Result<T, impl Error>) -> Result<T, Fault> {
    read.or_fault(Code::ControllerStartFailed, || format!("cannot use {}", file.display()))
}

/// Whether the user whom `headers` name may do `what`.
pub async fn allows(
    client: &Client,
    headers: &HeaderMap,
    what: ResourceAttributes,
) -> kube::Result<bool> {
    let spec = SubjectAccessReviewSpec { resource_attributes: Some(what), ..caller(headers) };
    if spec.user.is_none() {
        return Ok(false);
    }
    let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
    let review = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok(review.status.is_some_and(|status| status.allowed))
}

fn caller(headers: &HeaderMap) -> SubjectAccessReviewSpec {
    let values = |name: &str| -> Vec<String> {
        let values = headers.get_all(name).into_iter();
        values.map(|value| String::from_utf8_lossy(value.as_bytes()).into()).collect()
    };
    let extra = headers.keys().filter_map(|name| {
        // The key is percent-encoded, since a header's name cannot hold a slash.
        let key = name.as_str().strip_prefix("x-remote-extra-")?;
        let (key, _) = serde_urlencoded::from_str::<Vec<(String, String)>>(key).ok()?.pop()?;
        Some((key, values(name.as_str())))
    });
    SubjectAccessReviewSpec {
        user: values("x-remote-user").pop(),
        uid: values("x-remote-uid").pop(),
        groups: Some(values("x-remote-group")),
        extra: Some(BTreeMap::from_iter(extra)),
        ..SubjectAccessReviewSpec::default()
    }
}
