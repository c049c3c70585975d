//! First contact with a cluster: its authority, which is believed only if it has the pinned key.

use std::fmt;
use std::net::SocketAddrV4;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_fault::{Code, Fault};
use berth_manifest::quoted;
use k8s_openapi::api::core::v1::ConfigMap;
use k8s_openapi::jiff::fmt::rfc2822::DateTimeParser;
use kube::config::Kubeconfig;
use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde_json::json;

use super::ask;
use crate::api::{Caller, reason};

const CLUSTER_INFO: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
const LARGEST: usize = 1 << 20;

/// The SHA-256 of an authority's public key, as kubeadm prints it (RFC 7469).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuthorityHash([u8; 32]);

impl AuthorityHash {
    fn of(certificate: &[u8]) -> Option<Self> {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate).ok()?;
        digest(&SHA256, parsed.public_key().raw).as_ref().try_into().ok().map(Self)
    }

    pub(super) fn of_pem(pem: &str) -> Option<Self> {
        Self::of(&CertificateDer::from_pem_slice(pem.as_bytes()).ok()?)
    }

    /// The one certificate of `bundle` that has this key. Any others came from a stranger.
    fn pick(self, bundle: &[u8]) -> Result<String, Vec<Self>> {
        let all: Vec<_> = CertificateDer::pem_slice_iter(bundle).flatten().collect();
        let found = all.iter().find(|der| Self::of(der) == Some(self));
        let found =
            found.ok_or_else(|| all.iter().filter_map(|der| Self::of(der)).collect::<Vec<_>>())?;
        let lines: Vec<_> = found.chunks(48).map(|line| BASE64_STANDARD.encode(line)).collect();
        Ok(format!(
            "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
            lines.join("\n")
        ))
    }
}

impl FromStr for AuthorityHash {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bytes = text
            .trim()
            .strip_prefix("sha256:")
            .and_then(|digits| hex::decode(digits).ok()?.try_into().ok());
        bytes.map(Self).ok_or_else(|| format!("{} is not sha256: and 64 hex digits", quoted(text)))
    }
}

impl fmt::Display for AuthorityHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sha256:{}", hex::encode(self.0))
    }
}

pub struct Discovery {
    /// In PEM.
    pub authority: String,
    /// How many seconds this machine's clock is ahead of the server's.
    pub skew: i64,
}

/// No credential is sent, since the server has not yet shown who it is.
pub async fn discover(server: SocketAddrV4, pin: AuthorityHash) -> Result<Discovery, Fault> {
    let client = Caller::default().api(server)?.client();
    let fetch = async {
        let request = hyper::Request::get(CLUSTER_INFO).body(kube::client::Body::empty());
        let answer =
            client.send(request.map_err(|error| error.to_string())?).await.map_err(reason)?;
        let (head, body) = answer.into_parts();
        let body =
            http_body_util::BodyExt::collect(http_body_util::Limited::new(body, LARGEST)).await;
        Ok((head, body.map_err(|error| error.to_string())?.to_bytes()))
    };
    let (head, body) = (ask(&format!("reach {server}"), fetch).await).map_err(|fault| {
        fault.fix("check the address, that its server runs, and that no firewall is in the way")
    })?;

    let bundle = authorities_in(&body).ok_or_else(|| {
        Fault::new(Code::ApiForbidden, format!("{server} does not show its authority to newcomers"))
            .evidence(format!("it answers {} for {CLUSTER_INFO}", head.status))
            .fix("join a cluster that `berth init` or kubeadm made, or use `berth node --kubeconfig`")
    })?;
    let authority = pin.pick(&bundle).map_err(|found| {
        let fault = Fault::new(Code::AuthorityMismatch, format!("{server} is not the cluster that --ca-hash names"));
        (found.iter().fold(fault, |fault, hash| fault.evidence(format!("its authority is {hash}"))))
            .fix("copy the whole command from `berth token` on a server; if it still differs, something else has that address")
    })?;
    let date = head
        .headers
        .get("date")
        .and_then(|date| DateTimeParser::new().parse_timestamp(date.as_bytes()).ok());
    Ok(Discovery {
        authority,
        skew: date.map_or(0, |date| crate::pki::unix_time() - date.as_second()),
    })
}

fn authorities_in(cluster_info: &[u8]) -> Option<Vec<u8>> {
    let text =
        serde_json::from_slice::<ConfigMap>(cluster_info).ok()?.data?.remove("kubeconfig")?;
    let cluster = Kubeconfig::from_yaml(&text).ok()?.clusters.into_iter().next()?.cluster?;
    BASE64_STANDARD.decode(cluster.certificate_authority_data?).ok()
}

/// The object that [`discover`] reads.
pub fn cluster_info(server: SocketAddrV4, authority: &str) -> String {
    let cluster = json!({
        "server": format!("https://{server}"),
        "certificate-authority-data": BASE64_STANDARD.encode(authority),
    });
    let kubeconfig = json!({"apiVersion": "v1", "kind": "Config", "clusters": [{"name": "", "cluster": cluster}]});
    let metadata = json!({"name": "cluster-info", "namespace": "kube-public"});
    json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"kubeconfig": kubeconfig.to_string()}}).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::{Authority, Pki};

    #[test]
    fn only_the_pinned_authority_of_a_bundle_is_trusted() {
        let folder = tempfile::tempdir().unwrap();
        let pki = Pki::create(folder.path()).unwrap();
        let [ours, theirs] =
            [Authority::Cluster, Authority::Etcd].map(|it| pki.certificate(it).unwrap());
        let pin: AuthorityHash = AuthorityHash::of_pem(&ours).unwrap().to_string().parse().unwrap();
        let info = cluster_info("10.0.0.1:6443".parse().unwrap(), &format!("{theirs}{ours}"));
        assert_eq!(pin.pick(&authorities_in(info.as_bytes()).unwrap()), Ok(ours));
        assert_eq!(pin.pick(theirs.as_bytes()), Err(vec![AuthorityHash::of_pem(&theirs).unwrap()]));
    }
}
