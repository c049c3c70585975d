//! Asking Kubernetes' own signers for a node's certificates.

use std::net::Ipv4Addr;
use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::CertificateSigningRequest;
use kube::ResourceExt;
use kube::api::{Patch, PatchParams, PostParams};
use serde_json::json;

use super::{Api, reason};
use crate::pki::{Identity, Pair};

const POLL: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub enum Signer {
    /// For a node as the API server's client.
    Client,
    /// For its kubelet API.
    Serving,
}

impl Signer {
    pub fn name(self) -> &'static str {
        match self {
            Self::Client => "kubernetes.io/kube-apiserver-client-kubelet",
            Self::Serving => "kubernetes.io/kubelet-serving",
        }
    }

    fn usage(self) -> &'static str {
        match self {
            Self::Client => "client auth",
            Self::Serving => "server auth",
        }
    }
}

/// A request that has been made, and the key that it is for.
pub struct Request {
    requests: kube::Api<CertificateSigningRequest>,
    name: String,
    key: String,
}

/// A certificate for a virtual node's kubelet API, and its key, as PEM. It waits for an approval,
/// unless `client` may give that itself, and repeats a call that fails, all within `patience`.
pub async fn serving_certificate(
    client: kube::Client,
    node: &str,
    address: Ipv4Addr,
    patience: Duration,
) -> Result<String, String> {
    let (api, identity) = (Api::from(client), Identity::kubelet(node, address));
    let mut obstacle = String::from("the API server does not answer");
    let signed = async {
        let request = loop {
            match api.request_certificate(&identity, Signer::Serving).await {
                Ok(request) => break request,
                Err(why) => obstacle = why,
            }
            tokio::time::sleep(RETRY).await;
        };
        while let Err(error) = api.judge(request.name(), approval("BerthVirtualNode")).await {
            if matches!(&error, kube::Error::Api(status) if matches!(status.code, 403 | 422)) {
                // It is for someone else to judge, or they have.
                break;
            }
            obstacle = reason(error);
            tokio::time::sleep(RETRY).await;
        }
        loop {
            let pause;
            (obstacle, pause) = match request.outcome().await {
                Ok(Some(outcome)) => return outcome,
                Ok(None) => ("nobody approved its request".into(), POLL),
                Err(error) => (reason(error), RETRY),
            };
            tokio::time::sleep(pause).await;
        }
    };
    let signed = tokio::time::timeout(patience, signed).await;
    signed.unwrap_or(Err(obstacle)).map(|Pair { certificate, key }| format!("{certificate}\n{key}"))
}

fn approval(why: &str) -> serde_json::Value {
    json!({"type": "Approved", "status": "True", "reason": why})
}

impl Api {
    pub async fn request_certificate(
        &self,
        identity: &Identity,
        signer: Signer,
    ) -> Result<Request, String> {
        let Pair { certificate, key } = identity.request().map_err(|fault| fault.to_string())?;
        let request = json!({
            "metadata": {"generateName": "berth-"},
            "spec": {
                "request": ByteString(certificate.into()),
                "signerName": signer.name(),
                "usages": ["digital signature", signer.usage()],
            },
        });
        let request = serde_json::from_value(request).map_err(|error| error.to_string())?;
        let requests = kube::Api::<CertificateSigningRequest>::all(self.client());
        let name =
            requests.create(&PostParams::default(), &request).await.map_err(reason)?.name_any();
        Ok(Request { requests, name, key })
    }

    pub async fn approve(&self, request: &str, why: &str) -> Result<(), String> {
        self.judge(request, approval(why)).await.map_err(reason)
    }

    pub async fn deny(&self, request: &str, message: &str) -> Result<(), String> {
        let denial =
            json!({"type": "Denied", "status": "True", "reason": "NotItsOwn", "message": message});
        self.judge(request, denial).await.map_err(reason)
    }

    async fn judge(&self, request: &str, condition: serde_json::Value) -> kube::Result<()> {
        let verdict = Patch::Merge(json!({"status": {"conditions": [condition]}}));
        let requests = kube::Api::<CertificateSigningRequest>::all(self.client());
        requests.patch_approval(request, &PatchParams::default(), &verdict).await.map(drop)
    }
}

impl Request {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits for as long as the request is pending.
    pub async fn signed(self) -> Result<Pair, String> {
        loop {
            if let Some(outcome) = self.outcome().await.map_err(reason)? {
                return outcome;
            }
            tokio::time::sleep(POLL).await;
        }
    }

    /// `None` while the request is pending.
    async fn outcome(&self) -> kube::Result<Option<Result<Pair, String>>> {
        let status = self.requests.get(&self.name).await?.status.unwrap_or_default();
        if let Some(pem) = status.certificate {
            let certificate = String::from_utf8_lossy(&pem.0).into();
            return Ok(Some(Ok(Pair { certificate, key: self.key.clone() })));
        }
        let mut conditions = status.conditions.into_iter().flatten();
        Ok(conditions.find(|each| each.type_ != "Approved").map(|refusal| {
            let (kind, message) = (refusal.type_, refusal.message.unwrap_or_default());
            Err(format!("the request {} is {kind}: {message}", self.name))
        }))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Read, Write};
    use std::net::TcpListener;

    use super::*;

    /// Gives the next request that `status` and a signed request, and returns its method.
    fn answer(listener: &TcpListener, status: u16) -> String {
        let mut stream = BufReader::new(listener.accept().unwrap().0);
        let lines = stream.by_ref().lines().map(Result::unwrap);
        let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
        stream.read_exact(&mut vec![0; length.map_or(0, |it| it.parse().unwrap())]).unwrap();
        let signed = json!({"certificate": ByteString("signed".into())});
        let body = json!({"metadata": {"name": "r"}, "spec": {"request": "", "signerName": "s"}, "status": signed});
        write!(stream.get_mut(), "HTTP/1.1 {status} X\r\nconnection: close\r\n\r\n{body}").unwrap();
        head[0].split(' ').next().unwrap().into()
    }

    #[test]
    fn each_call_for_a_serving_certificate_outlasts_a_failure() {
        berth_rig::sealed(|| {
            berth_image::tls_provider();
            let listener = TcpListener::bind("127.0.0.1:0").unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            let server = std::thread::spawn(move || {
                [500, 201, 500, 200, 500, 200].map(|status| answer(&listener, status))
            });
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let pem = runtime.unwrap().block_on(async {
                let client = kube::Config::new(url.parse().unwrap()).try_into().unwrap();
                serving_certificate(client, "n", Ipv4Addr::LOCALHOST, Duration::from_secs(60)).await
            });
            assert!(pem.unwrap().starts_with("signed\n"));
            assert_eq!(server.join().unwrap(), ["POST", "POST", "PATCH", "PATCH", "GET", "GET"]);
        });
    }
}
