//! The routes of `metrics.k8s.io/v1beta1`. The API server itself evaluates selectors, on the Nodes
//! and Pods that the metrics are about.

use std::collections::{HashMap, HashSet};

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures::StreamExt;
use k8s_openapi::api::authorization::v1::ResourceAttributes;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::access;
use super::summary::Summary;
use crate::kubelet::Kubelets;

const GROUP: &str = "metrics.k8s.io";
pub const GROUP_VERSION: &str = "metrics.k8s.io/v1beta1";

const NODES_AT_ONCE: usize = 32;

#[derive(Clone)]
struct Metrics {
    client: Client,
    kubelets: Kubelets,
}

pub fn routes(client: Client, kubelets: Kubelets) -> Router {
    // With neither `watch` nor `delete`, garbage collection and namespace deletion pass them by.
    let resources = [("nodes", "NodeMetrics"), ("pods", "PodMetrics")].map(|(name, kind)| {
        let (namespaced, verbs) = (name == "pods", ["get", "list"]);
        json!({"name": name, "singularName": "", "kind": kind, "namespaced": namespaced, "verbs": verbs})
    });
    let discovery = json!({
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": GROUP_VERSION,
        "resources": resources,
    });
    let schema =
        json!({"swagger": "2.0", "info": {"title": GROUP, "version": "v1beta1"}, "paths": {}});
    let group = Router::new()
        .route("/", get(Json(discovery)))
        .route("/nodes", get(nodes))
        .route("/nodes/{name}", get(nodes))
        .route("/pods", get(pods))
        .route("/namespaces/{namespace}/pods", get(pods))
        .route("/namespaces/{namespace}/pods/{name}", get(pods));
    Router::new()
        .nest(&format!("/apis/{GROUP_VERSION}"), group)
        // The API server would ask again and again, and log each failure.
        .route("/openapi/v2", get(Json(schema)))
        .route("/openapi/v3", get(Json(json!({"paths": {}}))))
        .with_state(Metrics { client, kubelets })
}

#[derive(Deserialize)]
struct Target {
    namespace: Option<String>,
    name: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Options {
    label_selector: Option<String>,
    field_selector: Option<String>,
    watch: Option<String>,
}

async fn nodes(
    State(metrics): State<Metrics>,
    Path(target): Path<Target>,
    Query(options): Query<Options>,
    headers: HeaderMap,
) -> Result<Json<Value>, Failure> {
    let selection = metrics.admit("nodes", &target, options, &headers).await?;
    let nodes = Api::<Node>::all(metrics.client.clone()).list(&selection).await?.items;
    let summaries = metrics.summaries(nodes.clone()).await?;
    let items = nodes.iter().filter_map(|node| summaries.get(&node.name_any())?.node_metrics(node));
    target.answer("NodeMetrics", items.collect())
}

async fn pods(
    State(metrics): State<Metrics>,
    Path(target): Path<Target>,
    Query(options): Query<Options>,
    headers: HeaderMap,
) -> Result<Json<Value>, Failure> {
    let selection = metrics.admit("pods", &target, options, &headers).await?;
    let pods: Api<Pod> = match &target.namespace {
        Some(namespace) => Api::namespaced(metrics.client.clone(), namespace),
        None => Api::all(metrics.client.clone()),
    };
    let pods = pods.list(&selection).await?.items;
    let node_of = |pod: &Pod| pod.spec.as_ref()?.node_name.clone();
    let mut nodes = Api::<Node>::all(metrics.client.clone()).list(&<_>::default()).await?.items;
    let needed: HashSet<_> = pods.iter().filter_map(node_of).collect();
    nodes.retain(|node| needed.contains(&node.name_any()));
    let summaries = metrics.summaries(nodes).await?;
    // A node is believed only about its own pods.
    let items = pods.iter().filter_map(|pod| summaries.get(&node_of(pod)?)?.pod_metrics(pod));
    target.answer("PodMetrics", items.collect())
}

impl Metrics {
    /// The objects that a request is about, if its user may make it.
    async fn admit(
        &self,
        resource: &str,
        target: &Target,
        Options { label_selector, field_selector, watch }: Options,
        headers: &HeaderMap,
    ) -> Result<ListParams, Failure> {
        if watch.is_some_and(|watch| !matches!(watch.as_str(), "false" | "0")) {
            return Err(Failure(
                StatusCode::METHOD_NOT_ALLOWED,
                "metrics cannot be watched".into(),
            ));
        }
        // These go into a path and a selector, where other characters would mean something else.
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-.".contains(letter);
        let mut names = target.namespace.iter().chain(&target.name);
        if let Some(name) = names.find(|name| name.starts_with('.') || !name.chars().all(is_plain))
        {
            return Err(Failure(StatusCode::BAD_REQUEST, format!("{name:?} is not a name")));
        }
        let verb = if target.name.is_some() { "get" } else { "list" };
        let what = ResourceAttributes {
            verb: Some(verb.into()),
            group: Some(GROUP.into()),
            resource: Some(resource.into()),
            namespace: target.namespace.clone(),
            name: target.name.clone(),
            ..ResourceAttributes::default()
        };
        if !access::allows(&self.client, headers, what).await? {
            let message = format!("this user cannot {verb} {resource}.{GROUP}");
            return Err(Failure(StatusCode::FORBIDDEN, message));
        }
        let named = target.name.as_ref().map(|name| format!("metadata.name={name}"));
        Ok(ListParams {
            label_selector,
            field_selector: named.or(field_selector),
            ..<_>::default()
        })
    }

    /// By node name. A node that fails is left out, unless they all do: then the user learns why.
    async fn summaries(&self, nodes: Vec<Node>) -> Result<HashMap<String, Summary>, Failure> {
        let read = |node: Node| async move {
            (node.name_any(), Summary::read(&self.kubelets, &node).await)
        };
        let mut reads = futures::stream::iter(nodes).map(read).buffer_unordered(NODES_AT_ONCE);
        let (mut summaries, mut last_fault) = (HashMap::new(), None);
        while let Some((name, summary)) = reads.next().await {
            match summary {
                Ok(summary) => drop(summaries.insert(name, summary)),
                Err(fault) => {
                    tracing::warn!("{fault}");
                    last_fault = Some(fault);
                }
            }
        }
        match last_fault.filter(|_| summaries.is_empty()) {
            Some(fault) => Err(Failure(StatusCode::SERVICE_UNAVAILABLE, fault.to_string())),
            None => Ok(summaries),
        }
    }
}

impl Target {
    fn answer(&self, kind: &str, mut items: Vec<Value>) -> Result<Json<Value>, Failure> {
        let Some(name) = &self.name else {
            let kind = format!("{kind}List");
            let list =
                json!({"apiVersion": GROUP_VERSION, "kind": kind, "metadata": {}, "items": items});
            return Ok(Json(list));
        };
        let message = format!("{}.{GROUP} {name:?} not found", kind.to_lowercase());
        items.pop().map(Json).ok_or(Failure(StatusCode::NOT_FOUND, message))
    }
}

/// Answered as a Status, which clients print.
struct Failure(StatusCode, String);

impl From<kube::Error> for Failure {
    fn from(error: kube::Error) -> Self {
        match error {
            // The caller's selector.
            kube::Error::Api(status) if status.code == 400 => {
                Self(StatusCode::BAD_REQUEST, status.message)
            }
            error => Self(StatusCode::INTERNAL_SERVER_ERROR, berth_fault::chain(&error)),
        }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(code, message) = self;
        let reason = match code {
            StatusCode::INTERNAL_SERVER_ERROR => "InternalError".into(),
            code => code.canonical_reason().unwrap_or_default().replace(' ', ""),
        };
        let status = json!({
            "apiVersion": "v1",
            "kind": "Status",
            "status": "Failure",
            "code": code.as_u16(),
            "reason": reason,
            "message": message,
        });
        (code, Json(status)).into_response()
    }
}
