//! Who is calling the kubelet API, and whether they may. The API server decides both.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, UserInfo};
use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SubjectAccessReview, SubjectAccessReviewSpec,
};
use kube::api::PostParams;
use kube::{Api, Client};
use rustls::pki_types::CertificateDer;

use super::Refusal;

/// How long a granted request is granted again without asking. Refusals are not remembered.
const TRUST: Duration = Duration::from_secs(30);

const REVIEW_TIMEOUT: Duration = Duration::from_secs(10);

/// Whom a connection's verified certificate names.
#[derive(Clone, Debug)]
pub struct Peer(Option<UserInfo>);

impl Peer {
    pub fn of(chain: Option<&[CertificateDer<'_>]>) -> Self {
        Self(chain.and_then(|chain| user_of(chain.first()?)))
    }

    pub fn is(&self, name: &str) -> bool {
        self.0.as_ref().is_some_and(|user| user.username.as_deref() == Some(name))
    }
}

/// Kubernetes reads the common name as the user, and each organization as a group.
pub fn user_of(certificate: &CertificateDer<'_>) -> Option<UserInfo> {
    let (_, certificate) = x509_parser::parse_x509_certificate(certificate).ok()?;
    let subject = certificate.subject();
    let groups = subject.iter_organization().filter_map(|group| group.as_str().ok());
    Some(UserInfo {
        username: Some(subject.iter_common_name().next()?.as_str().ok()?.into()),
        groups: Some(groups.chain(["system:authenticated"]).map(String::from).collect()),
        ..UserInfo::default()
    })
}

pub struct Gate {
    client: Client,
    node: String,
    /// When each question was last answered yes, by the question's JSON.
    granted: Mutex<HashMap<String, Instant>>,
}

pub async fn guard(
    State(gate): State<Arc<Gate>>,
    Extension(peer): Extension<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let token = request
        .headers()
        .get(header::AUTHORIZATION)
        .and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let (verb, subresource) = (verb(&request), subresource(request.uri().path()));
    let token = token.map(String::from);
    let admit = async {
        let user = match (peer.0, token) {
            (Some(user), _) => user,
            (None, Some(token)) => gate.identify(token).await?,
            (None, None) => return Err(unauthorized()),
        };
        gate.authorize(user, verb, subresource).await
    };
    match tokio::time::timeout(REVIEW_TIMEOUT, admit).await {
        Ok(Ok(())) => next.run(request).await,
        Ok(Err(refusal)) => refusal.into_response(),
        Err(elapsed) => undecided(&elapsed).into_response(),
    }
}

/// An upgrade runs a command or opens a port whatever its method, so it is never a mere `get`.
fn verb(request: &Request) -> &'static str {
    match *request.method() {
        Method::GET | Method::HEAD if !request.headers().contains_key(header::UPGRADE) => "get",
        Method::PUT => "update",
        Method::PATCH => "patch",
        Method::DELETE => "delete",
        _ => "create",
    }
}

/// The kubelet's own mapping, so that existing roles mean the same here.
fn subresource(path: &str) -> &'static str {
    match path.split('/').nth(1) {
        Some("stats") => "stats",
        // berth's own, so that provisioning needs no right to run commands.
        Some("volumes") => "volumes",
        Some("metrics") => "metrics",
        _ => "proxy",
    }
}

fn unauthorized() -> Refusal {
    (StatusCode::UNAUTHORIZED, "Unauthorized".into())
}

fn undecided(error: &dyn std::error::Error) -> Refusal {
    tracing::warn!("cannot ask the API server about a caller: {}", berth_fault::chain(error));
    (
        StatusCode::INTERNAL_SERVER_ERROR,
        "the node cannot ask the API server about this request".into(),
    )
}

impl Gate {
    pub fn new(client: Client, node: String) -> Self {
        Self { client, node, granted: Mutex::default() }
    }

    async fn identify(&self, token: String) -> Result<UserInfo, Refusal> {
        let review = TokenReview {
            spec: TokenReviewSpec { token: Some(token), audiences: None },
            ..TokenReview::default()
        };
        let review = Api::all(self.client.clone())
            .create(&PostParams::default(), &review)
            .await
            .map_err(|error| undecided(&error))?;
        review
            .status
            .filter(|status| status.authenticated == Some(true))
            .and_then(|status| status.user)
            .ok_or_else(unauthorized)
    }

    async fn authorize(
        &self,
        user: UserInfo,
        verb: &str,
        subresource: &str,
    ) -> Result<(), Refusal> {
        let name = user.username.clone().unwrap_or_default();
        let spec = SubjectAccessReviewSpec {
            user: user.username,
            uid: user.uid,
            groups: user.groups,
            extra: user.extra,
            resource_attributes: Some(ResourceAttributes {
                verb: Some(verb.into()),
                version: Some("v1".into()),
                resource: Some("nodes".into()),
                subresource: Some(subresource.into()),
                name: Some(self.node.clone()),
                ..ResourceAttributes::default()
            }),
            non_resource_attributes: None,
        };
        let question = serde_json::json!(spec).to_string();
        let granted = || self.granted.lock().unwrap_or_else(PoisonError::into_inner);
        granted().retain(|_, at| at.elapsed() < TRUST);
        if granted().contains_key(&question) {
            return Ok(());
        }
        let review = SubjectAccessReview { spec, ..SubjectAccessReview::default() };
        let review = Api::all(self.client.clone())
            .create(&PostParams::default(), &review)
            .await
            .map_err(|error| undecided(&error))?;
        if !review.status.is_some_and(|status| status.allowed) {
            let message = format!(
                "Forbidden (user={name}, verb={verb}, resource=nodes, subresource={subresource})"
            );
            return Err((StatusCode::FORBIDDEN, message));
        }
        granted().insert(question, Instant::now());
        Ok(())
    }
}
