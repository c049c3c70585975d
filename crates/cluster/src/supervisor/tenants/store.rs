//! The etcd that hosted tenants share. Each has a user, which may touch only its own prefix.
//!
//! It is not that of `system`, which must work when a tenant has filled this one. Its few calls are
//! made in gRPC by hand: each message is two or three strings.

use std::error::Error;
use std::io::{self, Write};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use berth_state::Durability;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};
use tokio_util::task::AbortOnDropHandle;

use super::Host;
use crate::files::{self, PRIVATE};
use crate::pki::{Authority, Identity, Pki};
use crate::programs::ETCD;
use crate::supervisor::ports;
use crate::supervisor::services::Services;
use crate::supervisor::stage::Stage;

pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2479);

/// Every API server watches this key, which is outside its prefix.
const COMPACTION_KEY: &str = "compact_rev_key";

/// In the folder of the tenants.
pub const FOLDER: &str = "@etcd";

const READ: u8 = 0;
const READ_WRITE: u8 = 2;

pub struct Store {
    stage: Stage,
    /// As etcd's `root`.
    tls: Arc<ClientConfig>,
    _services: Option<Services>,
}

pub fn prefix(tenant: &str) -> String {
    format!("/tenants/{tenant}/")
}

fn user(tenant: &str) -> String {
    format!("tenant-{tenant}")
}

impl Host {
    pub(super) async fn store(&self) -> Result<&Store, Fault> {
        self.store.get_or_try_init(|| Store::start(self)).await
    }
}

impl Store {
    async fn start(host: &Host) -> Result<Self, Fault> {
        let own = &host.plane.stage;
        let stage = Stage {
            folder: host.folder(FOLDER),
            cgroup: own.cgroup.child("tenants"),
            ..own.clone()
        };
        stage.cgroup.create_branch().or_fault(Code::CgroupUnusable, || "cannot make a cgroup")?;
        files::make_folder(&stage.folder, PRIVATE)?;
        if !stage.folder.join("etcd").exists() {
            Pki::create(&stage.folder.join("pki"))?;
        }
        stage.pki().issue("etcd", Authority::Etcd, &Identity::peer(ETCD, Ipv4Addr::LOCALHOST))?;
        let mut command = stage.etcd(ADDRESS)?;
        command.args(["--auto-compaction-retention=5m", "--quota-backend-bytes=8589934592"]);
        let mut services = Services::new(host.home.clone(), "tenants.");
        services.start(ETCD, command)?;

        let tls = tls(&stage.pki()).map_err(|error| {
            super::unavailable("cannot use etcd's certificates").caused_by(&*error)
        })?;
        let store = Self { stage, tls: tls.into(), _services: None };
        let lock = || async {
            store.add_user("root").await?;
            store.call("Auth/AuthEnable", &[]).await
        };
        services.wait_for(ETCD, "require users", lock).await?;
        services.keep_running();
        Ok(Self { _services: Some(services), ..store })
    }

    /// Can be repeated.
    pub async fn admit(&self, tenant: &str) -> Result<(), Fault> {
        let name = user(tenant);
        let grant = async |access: u8, keys: &[u8]| {
            let permission = [&[0x08, access], keys].concat();
            self.call("Auth/RoleGrantPermission", &[&field(1, &name), &field(2, permission)]).await
        };
        let admit = async {
            self.add_user(&name).await?;
            grant(READ_WRITE, &range(2, tenant)).await?;
            grant(READ, &field(2, COMPACTION_KEY)).await
        };
        admit
            .await
            .map_err(|why| super::unavailable("cannot give it a place in etcd").evidence(why))
    }

    /// Writes what the tenant's API server needs into its own `pki`.
    pub fn issue(&self, tenant: &str, pki: &Pki) -> Result<(), Fault> {
        let own = self.stage.pki();
        let client = own.sign(Authority::Etcd, &Identity::client(&user(tenant)))?;
        pki.save("etcd-client", &client, Durability::Volatile)?;
        files::write_secret(
            &pki.path("etcd-ca.crt"),
            &own.certificate(Authority::Etcd)?,
            Durability::Volatile,
        )
    }

    /// Can be repeated.
    pub async fn erase(&self, tenant: &str) -> Result<(), Fault> {
        let name = field(1, user(tenant));
        let erase = async {
            self.call("Auth/UserDelete", &[&name]).await?;
            self.call("Auth/RoleDelete", &[&name]).await?;
            self.call("KV/DeleteRange", &[&range(1, tenant)]).await
        };
        erase.await.map_err(|why| super::unavailable("cannot erase it from etcd").evidence(why))
    }

    /// With a role of the same name, and no password: only a certificate can name it.
    async fn add_user(&self, name: &str) -> Result<(), String> {
        self.call("Auth/UserAdd", &[&field(1, name), &field(3, [0x08, 1])]).await?;
        self.call("Auth/RoleAdd", &[&field(1, name)]).await?;
        self.call("Auth/UserGrantRole", &[&field(1, name), &field(2, name)]).await
    }

    /// To make what exists, or to delete what does not, counts as done.
    async fn call(&self, method: &str, fields: &[&[u8]]) -> Result<(), String> {
        let exchange = tokio::time::timeout(
            berth_daemon::CALL_TIMEOUT,
            exchange(&self.stage.network, self.tls.clone(), method, fields.concat(), &mut |_| {
                Ok(())
            }),
        )
        .await;
        let answer = exchange.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let answer =
            answer.map_err(|error| format!("{method}: {}", berth_fault::chain(&*error)))?;
        let trailer = |name| answer.get(name).and_then(|it| it.to_str().ok()).unwrap_or_default();
        match (trailer("grpc-status"), trailer("grpc-message")) {
            ("0", _) => Ok(()),
            (_, said) if said.ends_with("already exists") => Ok(()),
            (_, said) if said.ends_with("not found") && method.ends_with("Delete") => Ok(()),
            (_, said) => Err(format!("{method}: {said}")),
        }
    }
}

/// Writes the whole store whose authority is `pki`, as `etcdctl snapshot save` does.
pub async fn snapshot(
    pki: &Pki,
    file: &mut (impl Write + Send),
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let (tls, mut pending) = (tls(pki).map_err(|error| error.to_string())?, Vec::new());
    let mut take = |bytes: &[u8]| {
        pending.extend(bytes);
        while let Some((&[_, a, b, c, d], rest)) = pending.split_first_chunk()
            && let Some(message) = rest.get(..u32::from_be_bytes([a, b, c, d]) as usize)
        {
            file.write_all(find_field(3, message).ok_or(io::ErrorKind::InvalidData)?)?;
            pending.drain(..5 + message.len());
        }
        Ok(())
    };
    let trailers =
        exchange(&Namespace::current()?, tls.into(), "Maintenance/Snapshot", Vec::new(), &mut take)
            .await?;
    match trailers.get("grpc-status").is_some_and(|status| status == "0") {
        true => Ok(()),
        false => Err(format!("etcd answers {:?}", trailers.get("grpc-message")).into()),
    }
}

/// Hands the answer to `take` as it comes, and returns the trailers.
async fn exchange(
    network: &Namespace,
    tls: Arc<ClientConfig>,
    method: &str,
    message: Vec<u8>,
    take: &mut (dyn FnMut(&[u8]) -> io::Result<()> + Send),
) -> Result<hyper::HeaderMap, Box<dyn Error + Send + Sync>> {
    let stream = ports::connect(network, ADDRESS).await?;
    stream.set_nodelay(true)?;
    let connector = tokio_rustls::TlsConnector::from(tls);
    let (client, connection) =
        h2::client::handshake(connector.connect(ADDRESS.ip().into(), stream).await?).await?;
    let _driver = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = hyper::Request::post(format!("https://{ADDRESS}/etcdserverpb.{method}"));
    let request = request.header("content-type", "application/grpc").header("te", "trailers");
    let (response, mut body) = client.ready().await?.send_request(request.body(())?, false)?;
    let length = u32::try_from(message.len())?.to_be_bytes();
    body.send_data([&[0][..], &length, &message].concat().into(), true)?;
    let (head, mut body) = response.await?.into_parts();
    while let Some(bytes) = body.data().await.transpose()? {
        take(&bytes)?;
        body.flow_control().release_capacity(bytes.len())?;
    }
    Ok(body.trailers().await?.unwrap_or(head.headers))
}

fn tls(pki: &Pki) -> Result<ClientConfig, Box<dyn Error>> {
    let root = pki.sign(Authority::Etcd, &Identity::client("root"))?;
    let mut authorities = RootCertStore::empty();
    authorities
        .add(CertificateDer::from_pem_slice(pki.certificate(Authority::Etcd)?.as_bytes())?)?;
    let chain = vec![CertificateDer::from_pem_slice(root.certificate.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(root.key.as_bytes())?;
    let provider = CryptoProvider::get_default().ok_or("there is no TLS provider")?;
    let config = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()?;
    let mut config =
        config.with_root_certificates(authorities).with_client_auth_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config)
}

/// A protobuf field that holds a string or a message.
fn field(number: u8, value: impl AsRef<[u8]>) -> Vec<u8> {
    let length = u8::try_from(value.as_ref().len()).ok().filter(|&length| length < 0x80);
    [&[number << 3 | 2, length.expect("a tenant's name is short")], value.as_ref()].concat()
}

/// The bytes of the field `number`, in a message whose other fields are bytes or integers.
fn find_field(number: usize, mut message: &[u8]) -> Option<&[u8]> {
    let integer = |bytes: &mut &[u8]| {
        let (digits, rest) = bytes.split_at(bytes.iter().position(|byte| byte & 0x80 == 0)? + 1);
        *bytes = rest;
        Some(digits.iter().rev().fold(0, |sum: usize, byte| sum << 7 | usize::from(byte & 0x7f)))
    };
    loop {
        let (tag, value) = (integer(&mut message)?, integer(&mut message)?);
        let (bytes, rest) = message.split_at_checked(if tag & 7 == 2 { value } else { 0 })?;
        if tag >> 3 == number {
            return Some(bytes);
        }
        message = rest;
    }
}

/// All of a tenant's keys, as the field `number` and the next. `0` is the character after `/`.
fn range(number: u8, tenant: &str) -> Vec<u8> {
    let first = prefix(tenant);
    let end = format!("{}0", first.trim_end_matches('/'));
    [field(number, first), field(number + 1, end)].concat()
}
