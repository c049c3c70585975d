//! The servers' etcd, through the JSON form of its API: its members, and its snapshots.

use std::io::Write;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use berth_fault::{Code, Fault};
use futures::{AsyncBufReadExt, TryStreamExt};
use k8s_openapi::ByteString;
use kube::Client;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::Machine;
use crate::api::{Caller, reason};
use crate::pki::{Authority, Identity, Pki};
use crate::supervisor::stage::peer_url;

pub const PORT: u16 = 2379;

const LIMIT: Duration = Duration::from_secs(8);

/// One member, as a client sees it.
pub struct Etcd {
    client: Client,
    address: SocketAddr,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Member {
    #[serde(rename = "ID")]
    pub id: String,
    /// Empty until it has run.
    pub name: String,
    #[serde(rename = "peerURLs")]
    pub peer_urls: Vec<String>,
    /// It has no vote, so the others need not wait for it.
    pub is_learner: bool,
}

#[derive(Deserialize)]
struct Members {
    members: Vec<Member>,
}

impl Member {
    pub fn is_at(&self, address: Ipv4Addr) -> bool {
        self.peer_urls.contains(&peer_url((address, PORT).into()))
    }

    pub fn address(&self) -> Option<Ipv4Addr> {
        self.peer_urls.first()?.strip_prefix("https://")?.split(':').next()?.parse().ok()
    }
}

impl Machine {
    pub(super) fn etcd(&self, host: impl Into<IpAddr>) -> Result<Etcd, Fault> {
        Etcd::at(&self.pki(), SocketAddr::new(host.into(), PORT))
    }

    /// The first of `servers` whose etcd answers, and the members that it knows.
    pub(super) async fn reach_etcd(
        &self,
        servers: &[SocketAddr],
    ) -> Result<(Etcd, Vec<Member>), Fault> {
        let mut fault =
            Fault::new(Code::EtcdUnavailable, "no member of etcd answers").fix(format!(
                "check that a server runs, and that ports {PORT} and {} are open between servers",
                PORT + 1
            ));
        for server in servers {
            let etcd = self.etcd(server.ip())?;
            match etcd.members().await {
                Ok(members) => return Ok((etcd, members)),
                Err(failure) => fault.evidence.extend(failure.evidence),
            }
        }
        Err(fault)
    }
}

impl Etcd {
    fn at(pki: &Pki, address: SocketAddr) -> Result<Self, Fault> {
        let pair = pki.sign(Authority::Etcd, &Identity::client("berth"))?;
        let caller = Caller::with_certificate(&pki.certificate(Authority::Etcd)?, &pair);
        Ok(Self { client: caller.client(address, None)?, address })
    }

    /// Whether `host` runs an etcd of `pki`'s cluster. It asks as a peer, since a member that has
    /// started without a majority answers no client.
    pub async fn runs(pki: &Pki, host: IpAddr) -> Result<bool, Fault> {
        let Self { client, .. } = Self::at(pki, SocketAddr::new(host, PORT + 1))?;
        let request = hyper::Request::get("/version").body(Vec::new()).expect("the path is ours");
        let answer = tokio::time::timeout(LIMIT, client.request_text(request)).await;
        Ok(matches!(answer, Ok(Ok(_) | Err(kube::Error::Api(_)))))
    }

    pub async fn members(&self) -> Result<Vec<Member>, Fault> {
        self.change("list", json!({})).await
    }

    /// Returns the members, with the new one.
    pub async fn add_learner(&self, address: Ipv4Addr) -> Result<Vec<Member>, Fault> {
        self.change(
            "add",
            json!({"peerURLs": [peer_url((address, PORT).into())], "isLearner": true}),
        )
        .await
    }

    /// It is refused until the learner has caught up.
    pub async fn promote(&self, member: &Member) -> Result<(), Fault> {
        self.change("promote", json!({"ID": member.id})).await.map(drop)
    }

    pub async fn remove(&self, member: &Member) -> Result<(), Fault> {
        self.change("remove", json!({"ID": member.id})).await.map(drop)
    }

    async fn change(&self, verb: &str, body: Value) -> Result<Vec<Member>, Fault> {
        let request = self.client.request_text(post(&format!("cluster/member/{verb}"), &body));
        let answer =
            tokio::time::timeout(LIMIT, request).await.map_err(|_| "it does not answer".into());
        let answer = answer.and_then(|answer| parse::<Members>(&answer.map_err(reason)?));
        answer
            .map(|all| all.members)
            .map_err(|why| self.failed(&format!("{verb} a member of"), &why))
    }

    /// Writes the whole store, as `etcdctl snapshot save` does.
    pub async fn snapshot(&self, file: &mut impl Write) -> Result<(), Fault> {
        #[derive(Deserialize)]
        struct Line {
            result: Chunk,
        }
        #[derive(Deserialize)]
        struct Chunk {
            blob: ByteString,
        }
        let copy = async {
            let request = self.client.request_stream(post("maintenance/snapshot", &json!({})));
            let mut lines = std::pin::pin!(request.await.map_err(reason)?.lines());
            let (mut digest, mut last) =
                (ring::digest::Context::new(&ring::digest::SHA256), Vec::new());
            while let Some(line) = lines.try_next().await.map_err(|error| error.to_string())? {
                digest.update(&last);
                last = parse::<Line>(&line)?.result.blob.0;
                file.write_all(&last).map_err(|error| error.to_string())?;
            }
            // The last chunk is the hash of the others.
            (digest.finish().as_ref() == last)
                .then_some(())
                .ok_or("the snapshot is not whole".to_owned())
        };
        copy.await.map_err(|why| self.failed("take a snapshot of", &why))
    }

    fn failed(&self, verb: &str, why: &str) -> Fault {
        Fault::new(Code::EtcdUnavailable, format!("cannot {verb} etcd"))
            .evidence(format!("{}: {why}", self.address))
    }
}

fn post(path: &str, body: &Value) -> hyper::Request<Vec<u8>> {
    hyper::Request::post(format!("/v3/{path}"))
        .body(body.to_string().into())
        .expect("the path is ours")
}

fn parse<T: DeserializeOwned>(answer: &str) -> Result<T, String> {
    serde_json::from_str(answer).map_err(|_| answer.chars().take(300).collect())
}
