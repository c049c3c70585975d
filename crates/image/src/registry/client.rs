//! The HTTP client for one endpoint: whom it trusts, who it says it is, and its proxy.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use berth_fault::{Code, Fault, chain};
use reqwest::{Certificate, Identity, RequestBuilder, Response, Url, redirect};
use rustls::crypto::CryptoProvider;

use super::Endpoint;
use super::guard::{Guard, Guest};
use crate::bridge::blocking;

/// Where Docker keeps each registry's certificates, in a folder named for its host and port.
pub const CERTS_D: &str = "/etc/docker/certs.d";

pub struct Client {
    http: reqwest::Client,
    guard: Option<Guard>,
}

/// Why a request got no response.
pub enum Unanswered {
    /// A guest's request was stopped here, and would be again.
    Refused(Fault),
    Transport(reqwest::Error),
}

impl Client {
    pub async fn open(endpoint: Endpoint, guest: Option<Guest>) -> Result<Self, Fault> {
        blocking(move || build(&endpoint, guest)).await
    }

    pub fn get(&self, url: Url) -> RequestBuilder {
        self.http.get(url)
    }

    pub fn post(&self, url: Url) -> RequestBuilder {
        self.http.post(url)
    }

    /// Every request must go through this: the builder's own `send` would pass the guard by.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, Unanswered> {
        let request = request.build().map_err(Unanswered::Transport)?;
        match &self.guard {
            Some(guard) => guard.send(&self.http, request).await,
            None => self.http.execute(request).await.map_err(Unanswered::Transport),
        }
    }
}

/// Reads the system's trust store, so it blocks.
fn build(endpoint: &Endpoint, guest: Option<Guest>) -> Result<Client, Fault> {
    tls_provider();
    let authorities = authorities(endpoint)?;
    // Client certificates are the operator's.
    let identity = if guest.is_some() { None } else { identity(endpoint)? };
    let guard = guest.map(|rule| Guard::new(rule, endpoint));
    let builder = || {
        let mut builder = reqwest::Client::builder()
            .user_agent(concat!("berth/", env!("CARGO_PKG_VERSION")))
            .connect_timeout(endpoint.stall_timeout / 3)
            .read_timeout(endpoint.stall_timeout)
            .referer(false)
            .tls_danger_accept_invalid_certs(endpoint.tls.insecure_skip_verify);
        if let Some(identity) = &identity {
            builder = builder.identity(identity.clone());
        }
        if let Some(guard) = &guard {
            builder = builder.dns_resolver(guard.clone()).redirect(redirect::Policy::none());
        }
        // To a proxy, loopback means its own machine.
        if endpoint.is_loopback() { builder.no_proxy() } else { builder }
    };
    // The first fails on a host with no trust store, which private registries do not need.
    let http = (builder().tls_certs_merge(authorities.clone()).build())
        .or_else(|_| builder().tls_certs_only(authorities).build())
        .map_err(|error| invalid(format!("cannot set up TLS for {}", endpoint.host), &error))?;
    Ok(Client { http, guard })
}

fn authorities(endpoint: &Endpoint) -> Result<Vec<Certificate>, Fault> {
    let mut authorities = Vec::new();
    for path in endpoint.tls.ca_file.iter().chain(&docker_files(endpoint, "crt")) {
        let summary = format!("{} holds no PEM certificate", path.display());
        match Certificate::from_pem_bundle(&read(path)?) {
            Ok(bundle) if !bundle.is_empty() => authorities.extend(bundle),
            _ => return Err(Fault::new(Code::RegistryConfigInvalid, summary).fix(FIX)),
        }
    }
    Ok(authorities)
}

fn identity(endpoint: &Endpoint) -> Result<Option<Identity>, Fault> {
    let configured = endpoint.tls.cert_file.clone().zip(endpoint.tls.key_file.clone());
    let dockers = || {
        docker_files(endpoint, "cert").pop().map(|cert| (cert.clone(), cert.with_extension("key")))
    };
    let Some((certificate, key)) = configured.or_else(dockers) else {
        return Ok(None);
    };
    Identity::from_pem(&[read(&certificate)?, read(&key)?].join(&b'\n')).map(Some).map_err(
        |error| {
            invalid(format!("cannot use {} with {}", certificate.display(), key.display()), &error)
        },
    )
}

fn docker_files(endpoint: &Endpoint, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(Path::new(CERTS_D).join(&endpoint.host)).into_iter().flatten();
    let paths = entries.flatten().map(|entry| entry.path());
    paths.filter(|path| path.extension().is_some_and(|found| found == extension)).collect()
}

fn read(path: &Path) -> Result<Vec<u8>, Fault> {
    fs::read(path).map_err(|error| invalid(format!("cannot read {}", path.display()), &error))
}

const FIX: &str = "correct the file, or the `tls` setting that names it in registries.yaml";

fn invalid(summary: String, error: &dyn std::error::Error) -> Fault {
    Fault::new(Code::RegistryConfigInvalid, summary).evidence(chain(error)).fix(FIX)
}

/// The process's TLS provider, which this installs if there is none yet.
pub fn tls_provider() -> Arc<CryptoProvider> {
    CryptoProvider::get_default().cloned().unwrap_or_else(|| {
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is small")]
        let provider = rustls::crypto::ring::default_provider();
        _ = provider.clone().install_default();
        provider.into()
    })
}
