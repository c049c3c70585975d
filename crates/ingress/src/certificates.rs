//! The certificate for each name that a client may ask for.

use std::collections::HashMap;
use std::sync::Arc;

use berth_daemon::Name;
use berth_fault::{Code, Fault, OrFault};
use k8s_openapi::api::core::v1::Secret;
use k8s_openapi::api::networking::v1::IngressSpec;
use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;
use tokio_rustls::TlsAcceptor;

use crate::follow::Tables;
use crate::hosts::{self, ANY};

/// What a Secret holds, or why it cannot be served.
pub struct Certificate(Result<Arc<CertifiedKey>, String>);

/// A usable certificate has only one key.
impl PartialEq for Certificate {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(|usable| &usable.cert) == other.0.as_ref().map(|usable| &usable.cert)
    }
}

impl Certificate {
    pub fn of(secret: Secret) -> Option<Self> {
        let data = secret.data.unwrap_or_default();
        let [chain, key] = ["tls.crt", "tls.key"].map(|key| {
            let pem = data.get(key).map_or(&[][..], |bytes| &bytes.0[..]);
            pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem)
        });
        Some(Self(load(chain, key)))
    }
}

fn load(chain: &[u8], key: &[u8]) -> Result<Arc<CertifiedKey>, String> {
    let chain: Result<Vec<_>, _> = CertificateDer::pem_slice_iter(chain).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty());
    let chain = chain.ok_or("tls.crt has no certificate in PEM")?;
    // The parser's own error would quote from the key.
    let key = PrivateKeyDer::from_pem_slice(key)
        .map_err(|_| "tls.key has no unencrypted private key in PEM")?;
    match CertifiedKey::from_der(chain, key, provider()) {
        Ok(usable) => Ok(usable.into()),
        Err(rustls::Error::InconsistentKeys(_)) => {
            Err("tls.key is not the key of the first certificate in tls.crt".into())
        }
        Err(error) => Err(error.to_string()),
    }
}

fn provider() -> &'static Arc<CryptoProvider> {
    CryptoProvider::get_default().expect("the binary installs one")
}

#[derive(Debug, Default)]
pub struct Certificates(HashMap<String, Arc<CertifiedKey>>);

impl Certificates {
    /// Where Ingresses name the same host, the first with a usable certificate wins.
    pub fn add<'a>(
        &mut self,
        namespace: &str,
        ingress: &IngressSpec,
        secret: impl Fn(&Name) -> Option<&'a Certificate>,
    ) -> Vec<(Name, Fault)> {
        let mut faults = Vec::new();
        for tls in ingress.tls.iter().flatten() {
            let Some(name) = secret_name(namespace, &tls.secret_name) else { continue };
            let usable = match usable(&name, secret(&name)) {
                Ok(usable) => usable,
                Err(fault) => {
                    faults.push((name, fault));
                    continue;
                }
            };
            // With no hosts of its own, it is for those of the rules.
            let mut hosts = tls.hosts.clone().unwrap_or_default();
            if hosts.is_empty() {
                let rules = ingress.rules.iter().flatten();
                hosts.extend(rules.map(|rule| rule.host.clone().unwrap_or(ANY.into())));
            }
            if hosts.is_empty() {
                hosts.push(ANY.into());
            }
            for host in hosts {
                self.0.entry(host).or_insert_with(|| usable.clone());
            }
        }
        faults
    }

    fn find(&self, host: &str) -> Option<&Arc<CertifiedKey>> {
        hosts::matching(&self.0, host).into_iter().flatten().next()
    }
}

pub fn secret_name(namespace: &str, written: &Option<String>) -> Option<Name> {
    written.as_ref().filter(|name| !name.is_empty()).map(|name| Name::new(namespace, name))
}

fn usable(name: &Name, found: Option<&Certificate>) -> Result<Arc<CertifiedKey>, Fault> {
    let unusable = |summary: String| {
        Fault::new(Code::IngressCertificateUnusable, summary).fix(format!(
            "make it with: kubectl -n {} create secret tls {} --cert=FILE --key=FILE",
            name.namespace, name.name
        ))
    };
    let found = found.ok_or_else(|| unusable(format!("there is no Secret {name}")))?;
    found.0.clone().map_err(|why| unusable(format!("cannot use the Secret {name}")).evidence(why))
}

/// It chooses from the newest table at each handshake.
pub fn acceptor(tables: Tables) -> Result<TlsAcceptor, Fault> {
    let made = rcgen::generate_simple_self_signed(["berth-ingress.invalid".to_owned()])
        .or_fault(Code::IngressUnavailable, || "cannot make a self-signed certificate")?;
    let fallback = load(made.cert.pem().as_bytes(), made.signing_key.serialize_pem().as_bytes())
        .expect("rcgen makes a matching pair");
    let mut config = ServerConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()
        .expect("the provider supports them")
        .with_no_client_auth()
        .with_cert_resolver(Arc::new(Resolver { tables, fallback }));
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into(), b"http/1.0".into()];
    Ok(Arc::new(config).into())
}

#[derive(Debug)]
struct Resolver {
    tables: Tables,
    fallback: Arc<CertifiedKey>,
}

impl ResolvesServerCert for Resolver {
    fn resolve(&self, hello: ClientHello) -> Option<Arc<CertifiedKey>> {
        let table = self.tables.borrow();
        let found = table.certificates.find(hello.server_name().unwrap_or(ANY));
        Some(found.unwrap_or(&self.fallback).clone())
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::ByteString;
    use serde_json::{from_value, json};

    use super::*;

    fn pair() -> (String, String) {
        berth_image::tls_provider();
        let made = rcgen::generate_simple_self_signed(["a.test".to_owned()]).unwrap();
        (made.cert.pem(), made.signing_key.serialize_pem())
    }

    fn secret(chain: &str, key: &str) -> Certificate {
        let data = [("tls.crt", chain), ("tls.key", key)]
            .map(|(name, pem)| (name.to_owned(), ByteString(pem.into())));
        Certificate::of(Secret { data: Some(data.into()), ..Secret::default() }).unwrap()
    }

    #[test]
    fn a_pair_from_windows_is_usable_and_a_broken_one_says_why() {
        let ((chain, key), (_, other_key)) = (pair(), pair());
        let saved = |pem: &str| format!("\u{feff}{}", pem.replace('\n', "\r\n"));
        assert!(secret(&saved(&chain), &saved(&key)).0.is_ok());
        let why = |chain, key| secret(chain, key).0.unwrap_err();
        assert_eq!(why(&key, &chain), "tls.crt has no certificate in PEM");
        assert_eq!(why(&chain, ""), "tls.key has no unencrypted private key in PEM");
        assert!(why(&chain, &other_key).starts_with("tls.key is not the key of"));
    }

    #[test]
    fn a_name_gets_the_first_usable_certificate_that_fits_it_best() {
        let secrets = ["own", "wild", "ruled"].map(|name| {
            let (chain, key) = pair();
            (name, secret(&chain, &key))
        });
        let ingress = json!({"rules": [{"host": "b.example"}], "tls": [
            {"hosts": ["a.test"], "secretName": "absent"},
            {"hosts": ["a.test"], "secretName": "own"},
            {"hosts": ["a.test", "*.test"], "secretName": "wild"},
            {"secretName": "ruled"},
            {"hosts": ["c.example"]},
        ]});
        let mut table = Certificates::default();
        let faults = table.add("shop", &from_value(ingress).unwrap(), |asked| {
            secrets.iter().find(|(name, _)| *name == asked.name).map(|(_, secret)| secret)
        });
        let faults: Vec<_> = faults.into_iter().map(|(_, fault)| fault.summary).collect();
        assert_eq!(faults, ["there is no Secret shop/absent"]);
        let chosen = ["a.test", "b.test", "b.example", "c.example"].map(|host| {
            let found = Certificate(Ok(table.find(host)?.clone()));
            secrets.iter().find(|(_, secret)| *secret == found).map(|(name, _)| *name)
        });
        assert_eq!(chosen, [Some("own"), Some("wild"), Some("ruled"), None]);
    }
}
