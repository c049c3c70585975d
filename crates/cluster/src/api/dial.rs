//! Clients that need no kubeconfig, and never take a proxy.

use std::net::SocketAddr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_fault::{Code, Fault, OrFault};
use kube::config::AuthInfo;
use kube::{Client, Config};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

use super::Api;
use crate::pki::Pair;

/// Every API server's certificate has this name, whichever address leads to it.
pub const SERVER_NAME: &str = "kubernetes";

/// Whom to trust, and who to be.
#[derive(Clone, Default)]
pub struct Caller {
    /// In PEM. With `None`, any server will do, so nothing that it says may be believed.
    authority: Option<String>,
    user: AuthInfo,
}

impl Caller {
    pub fn anonymous(authority: &str) -> Self {
        Self { authority: Some(authority.into()), ..Self::default() }
    }

    pub fn with_token(authority: &str, token: String) -> Self {
        let user = AuthInfo { token: Some(token.into()), ..AuthInfo::default() };
        Self { user, ..Self::anonymous(authority) }
    }

    pub fn with_certificate(authority: &str, pair: &Pair) -> Self {
        let user = AuthInfo {
            client_certificate_data: Some(BASE64_STANDARD.encode(&pair.certificate)),
            client_key_data: Some(BASE64_STANDARD.encode(&pair.key).into()),
            ..AuthInfo::default()
        };
        Self { user, ..Self::anonymous(authority) }
    }

    pub fn api(&self, server: impl Into<SocketAddr>) -> Result<Api, Fault> {
        self.client(server.into(), Some(SERVER_NAME)).map(Api::from)
    }

    /// The server's certificate must have `name`, or else its address.
    pub fn client(&self, server: SocketAddr, name: Option<&str>) -> Result<Client, Fault> {
        let (code, failed) =
            (Code::ApiUnreachable, || format!("cannot make a client for {server}"));
        let mut config = Config::new(format!("https://{server}").parse().or_fault(code, failed)?);
        let pem = self.authority.as_deref().unwrap_or_default().as_bytes();
        config.root_cert =
            Some(CertificateDer::pem_slice_iter(pem).flatten().map(|der| der.to_vec()).collect());
        config.accept_invalid_certs = self.authority.is_none();
        config.tls_server_name = name.map(String::from);
        config.auth_info = self.user.clone();
        config.connect_timeout = Some(Duration::from_secs(5));
        config.default_retry = false;
        Client::try_from(config).or_fault(code, failed)
    }
}
