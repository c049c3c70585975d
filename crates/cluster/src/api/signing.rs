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
/// unless `client` may give that itself.
pub async fn serving_certificate(
    client: kube::Client,
    node: &str,
    address: Ipv4Addr,
) -> Result<String, String> {
    let api = Api::from(client);
    let request =
        api.request_certificate(&Identity::kubelet(node, address), Signer::Serving).await?;
    _ = api.approve(request.name(), "BerthVirtualNode").await;
    request.signed().await.map(|Pair { certificate, key }| format!("{certificate}\n{key}"))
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
        self.judge(request, json!({"type": "Approved", "status": "True", "reason": why})).await
    }

    pub async fn deny(&self, request: &str, message: &str) -> Result<(), String> {
        let denial =
            json!({"type": "Denied", "status": "True", "reason": "NotItsOwn", "message": message});
        self.judge(request, denial).await
    }

    async fn judge(&self, request: &str, condition: serde_json::Value) -> Result<(), String> {
        let verdict = Patch::Merge(json!({"status": {"conditions": [condition]}}));
        let requests = kube::Api::<CertificateSigningRequest>::all(self.client());
        requests
            .patch_approval(request, &PatchParams::default(), &verdict)
            .await
            .map(drop)
            .map_err(reason)
    }
}

impl Request {
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Waits for as long as the request is pending.
    pub async fn signed(self) -> Result<Pair, String> {
        loop {
            let status =
                self.requests.get(&self.name).await.map_err(reason)?.status.unwrap_or_default();
            if let Some(pem) = status.certificate {
                return Ok(Pair {
                    certificate: String::from_utf8_lossy(&pem.0).into(),
                    key: self.key,
                });
            }
            let mut conditions = status.conditions.into_iter().flatten();
            if let Some(refusal) = conditions.find(|each| each.type_ != "Approved") {
                let (kind, message) = (refusal.type_, refusal.message.unwrap_or_default());
                return Err(format!("the request {} is {kind}: {message}", self.name));
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
