//! The kubelet API's certificate, and the authority that it trusts to name its callers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use berth_image::tls_provider;
use berth_state::Durability;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use tokio_rustls::TlsAcceptor;

use crate::node::Node;

pub struct Credentials(Arc<ServerConfig>);

impl Credentials {
    /// With no `certificate` (and key), the node signs its own, as a kubelet does.
    pub fn load(
        node: &Node,
        certificate: Option<(PathBuf, PathBuf)>,
        authority: Option<PathBuf>,
        cluster: &kube::Config,
    ) -> Result<Self, Fault> {
        let (certificate, key) = match certificate {
            Some(files) => files,
            None => self_signed(node).map(|file| (file.clone(), file))?,
        };
        let authorities = match &authority {
            Some(file) => certificates(file)?,
            None => cluster.root_cert.iter().flatten().cloned().map(CertificateDer::from).collect(),
        };
        let private = PrivateKeyDer::from_pem_file(&key)
            .or_fault(Code::NodeUnreachable, || unreadable(&key))?;
        Self::new(certificates(&certificate)?, private, authorities)
            .or_fault(Code::NodeUnreachable, || unreadable(&certificate))
    }

    /// Those for one tenant's kubelet API.
    pub fn granted(granted: &berth_tenancy::Credentials) -> Result<Self, Fault> {
        let load = || -> Result<Self, Box<dyn std::error::Error>> {
            let all = |pem: &str| {
                CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<_, _>>()
            };
            let key = PrivateKeyDer::from_pem_slice(granted.serving_key.as_bytes())?;
            Ok(Self::new(all(&granted.serving_certificate)?, key, all(&granted.authority)?)?)
        };
        let unusable = Fault::new(Code::TenantUnavailable, "cannot use its certificates");
        load().map_err(|error| unusable.caused_by(&*error))
    }

    fn new(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
        authorities: Vec<CertificateDer<'static>>,
    ) -> Result<Self, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(authorities);
        // A caller with no certificate may still have a token. With no authority, all need one.
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.into(), tls_provider())
            .allow_unauthenticated()
            .build();
        let verifier = verifier.unwrap_or_else(|_| WebPkiClientVerifier::no_client_auth());
        let config = ServerConfig::builder_with_provider(tls_provider())
            .with_safe_default_protocol_versions()?;
        Ok(Self(config.with_client_cert_verifier(verifier).with_single_cert(chain, key)?.into()))
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        self.0.clone().into()
    }
}

fn unreadable(file: &Path) -> String {
    format!("cannot use {} for the kubelet API", file.display())
}

fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>, Fault> {
    CertificateDer::pem_file_iter(file)
        .and_then(Iterator::collect)
        .or_fault(Code::NodeUnreachable, || unreadable(file))
}

/// One file with the certificate and its key, made once.
fn self_signed(node: &Node) -> Result<PathBuf, Fault> {
    let path = node.folder.path().join("kubelet.pem");
    if !path.exists() {
        let made =
            rcgen::generate_simple_self_signed([node.name.clone(), node.address.to_string()]);
        let made = made
            .or_fault(Code::NodeUnreachable, || "cannot make a certificate for the kubelet API")?;
        let pem = made.cert.pem() + &made.signing_key.serialize_pem();
        berth_state::write_atomic(&path, pem.as_bytes(), 0o600, Durability::Durable)
            .or_fault(Code::StateUnusable, || unreadable(&path))?;
    }
    Ok(path)
}
