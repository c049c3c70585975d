//! A node's own certificates: how it gets them, and when it wants new ones.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_state::Durability;

use super::spec::Own;
use super::{Machine, RELAY};
use crate::api::{Api, Caller, SERVER_NAME, Signer};
use crate::files::{self, OrCannot};
use crate::pki::{self, Authority, Identity, Pair};

/// Long enough for another controller manager to take over from one that has just died.
const SIGNING: Duration = Duration::from_secs(60);

impl Machine {
    /// The certificate and its key are in one file, so that a crash cannot part them.
    pub(super) fn credential(&self, signer: Signer) -> PathBuf {
        self.pki().path(match signer {
            Signer::Client => "node-client.pem",
            Signer::Serving => "node-serving.pem",
        })
    }

    pub(super) fn keep_credential(&self, signer: Signer, pair: &Pair) -> Result<(), Fault> {
        let pem = format!("{}\n{}", pair.certificate.trim_end(), pair.key);
        files::write_secret(&self.credential(signer), &pem, Durability::Durable)
    }

    /// A server has the authority, and must be able to start while no API server answers.
    pub(super) fn sign_own_credentials(&self, own: &Own, lifetime: Duration) -> Result<(), Fault> {
        [Signer::Client, Signer::Serving].into_iter().try_for_each(|signer| {
            let pair =
                self.pki().lasting(lifetime).sign(Authority::Cluster, &identity(own, signer))?;
            self.keep_credential(signer, &pair)
        })
    }

    fn client_pair(&self) -> Result<Pair, Fault> {
        let path = self.credential(Signer::Client);
        let pem = std::fs::read_to_string(&path).or_cannot("read", &path)?;
        let (certificate, key) = pem.split_at(pem.rfind("-----BEGIN").unwrap_or_default());
        Ok(Pair { certificate: certificate.into(), key: key.into() })
    }

    pub(super) fn as_node(&self) -> Result<Caller, Fault> {
        Ok(Caller::with_certificate(&self.authority()?, &self.client_pair()?))
    }

    /// For the node daemon, by way of the relay.
    pub(super) fn write_node_kubeconfig(&self) -> Result<PathBuf, Fault> {
        let text = self.client_pair()?.kubeconfig(&"node", RELAY, &self.authority()?);
        let text = text.replace(
            "      server: ",
            &format!("      tls-server-name: {SERVER_NAME}\n      server: "),
        );
        let path = self.pki().path("node.kubeconfig");
        files::write_secret(&path, &text, Durability::Volatile).map(|()| path)
    }

    /// When the certificate was obtained and when it ends, in Unix time. Its own start is no guide,
    /// since signers put that in the past.
    pub(super) fn life_of(&self, signer: Signer) -> Option<(i64, i64)> {
        let path = self.credential(signer);
        let (_, ends) = pki::validity(&std::fs::read_to_string(&path).ok()?)?;
        Some((path.metadata().ok()?.mtime(), ends))
    }
}

/// From 60 to 80% through a life, by `chance`, so that machines that joined together renew apart.
/// Also if the clock has been set back so far that the certificate may not have begun.
pub fn is_due((began, ends): (i64, i64), chance: u8, now: i64) -> bool {
    let thousandths = 600 + i64::from(chance) * 200 / 255;
    !(began - 300..began + (ends - began) * thousandths / 1000).contains(&now)
}

/// Has Kubernetes' own signer certify a new key.
pub async fn request(api: &Api, own: &Own, signer: Signer) -> Result<Pair, Fault> {
    let mut name = None;
    let signed = tokio::time::timeout(SIGNING, async {
        let request = api.request_certificate(&identity(own, signer), signer).await?;
        name = Some(request.name().to_owned());
        request.signed().await
    });
    signed.await.unwrap_or_else(|_| Err(format!("nothing was signed in {SIGNING:?}"))).map_err(|why| {
        let fix = match name {
            Some(name) => format!("see whether it was approved, and that the controller manager runs: kubectl get csr {name}"),
            None => "check that the cluster lets nodes and bootstrap tokens create certificate signing requests".into(),
        };
        Fault::new(Code::CertificateNotIssued, format!("cannot get a certificate from {}", signer.name())).evidence(why).fix(fix)
    })
}

pub fn expired() -> Fault {
    Fault::new(
        Code::CertificateNotIssued,
        "the node's certificate has expired, so it cannot ask for another",
    )
    .fix("run the `berth join` that `berth token` prints on a server; no pod is lost")
}

fn identity(own: &Own, signer: Signer) -> Identity {
    match signer {
        Signer::Client => Identity::node(&own.name),
        Signer::Serving => Identity::kubelet(&own.name, own.address),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renewal_comes_well_before_the_end_even_if_the_clock_has_jumped() {
        let check = |chance, now| is_due((1000, 2000), chance, now);
        assert_eq!(
            [check(0, 1599), check(0, 1600), check(255, 1799), check(255, 1800)],
            [false, true, false, true]
        );
        assert_eq!([check(0, 900), check(0, 600)], [false, true]);
    }
}
