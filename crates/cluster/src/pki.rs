//! A cluster's certificate authorities, and the certificates and kubeconfigs that they sign.
//!
//! Only the authorities and the service account key last. A supervisor or an agent issues every
//! other certificate as it starts, so each one names the addresses of that run.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_fault::{Code, Fault};
use berth_state::Durability;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};

use crate::files::{self, OrCannot, PRIVATE};

pub const LIFETIME: Duration = Duration::from_hours(10 * 365 * 24);
/// Lets the clock step back a little after a certificate is made.
const BACKDATING: Duration = Duration::from_hours(1);

const LASTING: [&str; 8] = [
    "ca.crt",
    "ca.key",
    "etcd-ca.crt",
    "etcd-ca.key",
    "front-proxy-ca.crt",
    "front-proxy-ca.key",
    "service-account.key",
    "service-account.pub",
];

/// The text of each file that makes a control plane the one that it is.
pub type Authorities = BTreeMap<String, String>;

/// Each authority vouches for one kind of peer, so a certificate opens only the door it is for.
#[derive(Clone, Copy, Debug)]
pub enum Authority {
    /// The API server, its clients and the nodes.
    Cluster,
    /// etcd, and the API server as its only client.
    Etcd,
    /// The API server, when it speaks for a user to an aggregated API.
    FrontProxy,
}

impl Authority {
    fn stem(self) -> &'static str {
        match self {
            Self::Cluster => "ca",
            Self::Etcd => "etcd-ca",
            Self::FrontProxy => "front-proxy-ca",
        }
    }
}

/// Who a certificate says that its holder is.
#[derive(Clone, Debug)]
pub struct Identity {
    name: String,
    group: Option<&'static str>,
    /// The hostnames and addresses that it may serve.
    hosts: Vec<String>,
    client: bool,
}

impl Identity {
    pub fn client(name: &str) -> Self {
        Self { name: name.into(), group: None, hosts: Vec::new(), client: true }
    }

    pub fn administrator(name: &str) -> Self {
        Self { group: Some("system:masters"), ..Self::client(name) }
    }

    pub fn node(name: &str) -> Self {
        Self { group: Some("system:nodes"), ..Self::client(&format!("system:node:{name}")) }
    }

    pub fn server(name: &str, hostnames: &[&str], addresses: &[Ipv4Addr]) -> Self {
        let hostnames = hostnames.iter().map(ToString::to_string);
        let hosts = hostnames.chain(addresses.iter().map(ToString::to_string)).collect();
        Self { hosts, client: false, ..Self::client(name) }
    }

    /// A member of etcd, which dials its peers with the certificate that it serves.
    pub fn peer(name: &str, address: Ipv4Addr) -> Self {
        Self { client: true, ..Self::server(name, &[], &[address]) }
    }

    /// The node `name` as a server, in the form that Kubernetes' own signer wants.
    pub fn kubelet(name: &str, address: Ipv4Addr) -> Self {
        Self { hosts: vec![name.into(), address.to_string()], client: false, ..Self::node(name) }
    }

    /// A new key, and in place of its certificate a request for another authority to sign.
    pub fn request(&self) -> Result<Pair, Fault> {
        let request = || {
            let key = KeyPair::generate()?;
            Ok(Pair {
                certificate: self.params(LIFETIME)?.serialize_request(&key)?.pem()?,
                key: key.serialize_pem(),
            })
        };
        request().map_err(unsigned)
    }

    fn params(&self, lifetime: Duration) -> Result<CertificateParams, rcgen::Error> {
        let mut params = CertificateParams::new(self.hosts.clone())?;
        params.distinguished_name = DistinguishedName::new();
        if let Some(group) = self.group {
            params.distinguished_name.push(DnType::OrganizationName, group);
        }
        params.distinguished_name.push(DnType::CommonName, self.name.as_str());
        params.not_before = (SystemTime::now() - BACKDATING).into();
        params.not_after = (SystemTime::now() + lifetime).into();
        Ok(params)
    }
}

/// A certificate and its key, in PEM.
pub struct Pair {
    pub certificate: String,
    pub key: String,
}

impl Pair {
    /// A kubeconfig that holds this credential, and refers to no other file.
    pub fn kubeconfig(
        &self,
        cluster: &impl Display,
        server: SocketAddr,
        authority: &str,
    ) -> String {
        let [authority, certificate, key] =
            [authority, &self.certificate, &self.key].map(|pem| BASE64_STANDARD.encode(pem));
        format!(
            "\
apiVersion: v1
kind: Config
current-context: berth-{cluster}
contexts:
  - name: berth-{cluster}
    context:
      cluster: berth-{cluster}
      user: berth-{cluster}
clusters:
  - name: berth-{cluster}
    cluster:
      server: https://{server}
      certificate-authority-data: {authority}
users:
  - name: berth-{cluster}
    user:
      client-certificate-data: {certificate}
      client-key-data: {key}
"
        )
    }

    fn authority(name: &str) -> Result<Self, rcgen::Error> {
        let mut params = Identity::client(name).params(LIFETIME)?;
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::DigitalSignature];
        let key = KeyPair::generate()?;
        Ok(Self { certificate: params.self_signed(&key)?.pem(), key: key.serialize_pem() })
    }

    fn sign(&self, identity: &Identity, lifetime: Duration) -> Result<Self, rcgen::Error> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let mut params = identity.params(lifetime)?;
        params.is_ca = IsCa::ExplicitNoCa;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        if identity.client {
            params.insert_extended_key_usage(ExtendedKeyUsagePurpose::ClientAuth);
        }
        if !identity.hosts.is_empty() {
            params.insert_extended_key_usage(ExtendedKeyUsagePurpose::ServerAuth);
        }
        let key = KeyPair::generate()?;
        Ok(Self { certificate: params.signed_by(&key, &issuer)?.pem(), key: key.serialize_pem() })
    }
}

/// A folder of `STEM.crt` and `STEM.key` files.
#[derive(Debug)]
pub struct Pki {
    folder: PathBuf,
    lifetime: Duration,
}

impl Pki {
    /// Makes new authorities and a new service account key in `folder`.
    pub fn create(folder: &Path) -> Result<Self, Fault> {
        files::make_folder(folder, PRIVATE)?;
        let pki = Self::at(folder);
        for authority in [Authority::Cluster, Authority::Etcd, Authority::FrontProxy] {
            let pair = Pair::authority(&format!("berth-{}", authority.stem())).map_err(unsigned)?;
            pki.save(authority.stem(), &pair, Durability::Durable)?;
        }
        let key = KeyPair::generate().map_err(unsigned)?;
        let write =
            |file, pem: String| files::write_secret(&pki.path(file), &pem, Durability::Durable);
        write("service-account.key", key.serialize_pem())?;
        write("service-account.pub", key.public_key_pem())?;
        Ok(pki)
    }

    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.into(), lifetime: LIFETIME }
    }

    /// The same, issuing certificates that are good for `lifetime`.
    pub fn lasting(self, lifetime: Duration) -> Self {
        Self { lifetime, ..self }
    }

    /// The files that last, by name.
    pub fn export(&self) -> Result<Authorities, Fault> {
        let read = |file: &str| {
            let path = self.path(file);
            Ok((file.into(), std::fs::read_to_string(&path).or_cannot("read", &path)?))
        };
        LASTING.into_iter().map(read).collect()
    }

    /// Makes `folder` the same authority as the one that gave `files`.
    pub fn import(folder: &Path, files: &Authorities) -> Result<(), Fault> {
        files::make_folder(folder, PRIVATE)?;
        LASTING.into_iter().try_for_each(|file| {
            let missing =
                || Fault::new(Code::StateUnusable, format!("the authorities lack {file}"));
            files::write_secret(
                &folder.join(file),
                files.get(file).ok_or_else(missing)?,
                Durability::Durable,
            )
        })
    }

    pub fn path(&self, file: &str) -> PathBuf {
        self.folder.join(file)
    }

    /// Writes `STEM.crt` and `STEM.key` for `identity`.
    pub fn issue(
        &self,
        stem: &str,
        authority: Authority,
        identity: &Identity,
    ) -> Result<(), Fault> {
        self.save(stem, &self.sign(authority, identity)?, Durability::Volatile)
    }

    /// A new credential for `identity`, which is written nowhere.
    pub fn sign(&self, authority: Authority, identity: &Identity) -> Result<Pair, Fault> {
        self.load(authority)?.sign(identity, self.lifetime).map_err(unsigned)
    }

    pub fn certificate(&self, authority: Authority) -> Result<String, Fault> {
        Ok(self.load(authority)?.certificate)
    }

    /// A kubeconfig that holds a new credential for `identity`, and refers to no other file.
    pub fn kubeconfig(
        &self,
        cluster: &impl Display,
        server: SocketAddr,
        identity: &Identity,
    ) -> Result<String, Fault> {
        let pair = self.sign(Authority::Cluster, identity)?;
        Ok(pair.kubeconfig(cluster, server, &self.certificate(Authority::Cluster)?))
    }

    pub fn save(&self, stem: &str, pair: &Pair, durability: Durability) -> Result<(), Fault> {
        files::write_secret(&self.path(&format!("{stem}.key")), &pair.key, durability)?;
        files::write_secret(&self.path(&format!("{stem}.crt")), &pair.certificate, durability)
    }

    fn load(&self, authority: Authority) -> Result<Pair, Fault> {
        let read = |extension| {
            let path = self.path(authority.stem()).with_extension(extension);
            std::fs::read_to_string(&path).or_cannot("read", &path)
        };
        Ok(Pair { certificate: read("crt")?, key: read("key")? })
    }
}

/// When the first certificate in `pem` begins and ends, in Unix time.
pub fn validity(pem: &str) -> Option<(i64, i64)> {
    let (_, pem) = x509_parser::pem::parse_x509_pem(pem.as_bytes()).ok()?;
    let validity = pem.parse_x509().ok()?.validity().clone();
    Some((validity.not_before.timestamp(), validity.not_after.timestamp()))
}

pub fn unix_time() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().cast_signed()
}

fn unsigned(error: rcgen::Error) -> Fault {
    Fault::new(Code::ClusterStartFailed, "cannot make a certificate").caused_by(&error)
}

#[cfg(test)]
mod tests {
    use x509_parser::pem::parse_x509_pem;

    use super::*;

    /// The subject, whether it may dial and serve, and the authorities whose signature it bears.
    fn describe(authority: Authority, identity: &Identity) -> String {
        let folder = tempfile::tempdir().unwrap();
        let pki = Pki::create(folder.path()).unwrap();
        pki.issue("leaf", authority, identity).unwrap();
        let read = |stem: &str| {
            parse_x509_pem(&std::fs::read(pki.path(&format!("{stem}.crt"))).unwrap()).unwrap().1
        };
        let leaf = read("leaf");
        let leaf = leaf.parse_x509().unwrap();
        assert!(!leaf.is_ca());
        let signed = |stem: &&str| {
            leaf.verify_signature(Some(read(stem).parse_x509().unwrap().public_key())).is_ok()
        };
        let signers: Vec<_> =
            ["ca", "etcd-ca", "front-proxy-ca"].into_iter().filter(signed).collect();
        let usage = leaf.extended_key_usage().unwrap().unwrap().value;
        let (dials, serves) = (usage.client_auth, usage.server_auth);
        format!("{} dials={dials} serves={serves} {signers:?}", leaf.subject())
    }

    #[test]
    fn a_certificate_is_good_for_one_role() {
        assert_eq!(
            describe(Authority::Cluster, &Identity::node("dev-node-0")),
            r#"O=system:nodes, CN=system:node:dev-node-0 dials=true serves=false ["ca"]"#
        );
        assert_eq!(
            describe(Authority::Cluster, &Identity::server("api", &["localhost"], &[])),
            r#"CN=api dials=false serves=true ["ca"]"#
        );
        assert_eq!(
            describe(Authority::Etcd, &Identity::peer("etcd", Ipv4Addr::LOCALHOST)),
            r#"CN=etcd dials=true serves=true ["etcd-ca"]"#
        );
    }
}
