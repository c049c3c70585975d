//! A Kubernetes API server as a source, reached with nothing but a node's own rights.

mod data;
mod events;
mod registration;
mod view;

use std::collections::HashMap;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_fault::{Code, Fault, OrFault};
use berth_network::Ipv4Net;
use futures::future::BoxFuture;
use futures::{FutureExt, Stream, StreamExt};
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{Pod, PodStatus, ServiceAccount, ServiceAccountTokenProjection};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::watcher;
use kube::{Api, Client, Resource};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};

use self::events::Events;
use super::{DataKey, Event, Lookup, Source, Token, View};
use crate::key::{PodKey, TenantName};
use crate::node::Node;
use crate::pod::Desired;
use crate::pods::Tenant;
use crate::server::{self, Credentials};

/// Each request in flight is a TLS connection, and a burst of pods must not open one each.
const CALLS_AT_ONCE: usize = 8;

const CALL_TIMEOUT: Duration = Duration::from_secs(15);

/// How a node takes part in one cluster.
#[derive(Debug)]
pub struct Membership {
    pub config: kube::Config,
    /// Used if the Node is given no range.
    pub pod_range: Option<Ipv4Net>,
    pub kubelet_port: u16,
    pub serving_certificate: Option<(PathBuf, PathBuf)>,
    /// Whose client certificates the kubelet API accepts. The kubeconfig's authority, if `None`.
    pub client_authority: Option<PathBuf>,
}

/// The node that a kubeconfig's client certificate is for.
pub fn certified_name(config: &kube::Config) -> Option<String> {
    let user = &config.auth_info;
    let embedded =
        user.client_certificate_data.as_ref().and_then(|data| BASE64_STANDARD.decode(data).ok());
    let pem = embedded.or_else(|| std::fs::read(user.client_certificate.as_ref()?).ok())?;
    let name = server::user_of(&CertificateDer::from_pem_slice(&pem).ok()?)?.username?;
    name.strip_prefix("system:node:").map(String::from)
}

/// Registers the node, and runs the pods that are bound to it. Returns only if it cannot begin.
pub async fn serve(
    node: Arc<Node>,
    membership: Membership,
) -> Result<std::convert::Infallible, Fault> {
    let Membership { config, pod_range, kubelet_port, serving_certificate, client_authority } =
        membership;
    let credentials = Credentials::load(&node, serving_certificate, client_authority, &config)?;
    let listener = server::listen(node.address, kubelet_port).await?;
    let client =
        Client::try_from(config).or_fault(Code::ApiUnreachable, || "cannot use the kubeconfig")?;

    let calls = Arc::new(Calls { client: client.clone(), turns: Semaphore::new(CALLS_AT_ONCE) });
    let source = Arc::new(ApiSource {
        events: Events::start(calls.clone(), node.name.clone()),
        calls,
        view: watch::Sender::default(),
        followed: Arc::default(),
    });
    let tenant = Tenant::new(TenantName::system(), node, source.clone());
    let pods = async {
        // A container is told of the Services that exist, so they must be known before it starts.
        _ = source.view.subscribe().wait_for(Option::is_some).await;
        follow_pods(&client, &tenant).await
    };
    let (never, ..) = tokio::join!(
        pods,
        view::follow_services(&source),
        view::follow_ranges(&source, &tenant),
        registration::maintain(&source, &tenant, pod_range, kubelet_port),
        server::serve_kubelet(listener, credentials, client.clone(), tenant.clone()),
    );
    Ok(never)
}

async fn follow_pods(client: &Client, tenant: &Arc<Tenant>) -> std::convert::Infallible {
    let own = format!("spec.nodeName={}", tenant.node.name);
    let mut changes = pin!(changes(Api::<Pod>::all(client.clone()), &own));
    loop {
        match changes.next().await {
            Some(Change::All(pods)) => tenant.replace(pods),
            Some(Change::Put(pod)) => tenant.apply(pod),
            Some(Change::Gone(pod)) => {
                // The last version has the grace period of a forced deletion.
                let key = PodKey::of(&tenant.name, &pod);
                key.inspect(|key| tenant.withdraw(key, Some(pod)));
            }
            Some(Change::Failed(fault)) => tracing::warn!("{fault}"),
            None => std::future::pending().await,
        }
    }
}

enum Change<K> {
    All(Vec<K>),
    Put(K),
    Gone(K),
    Failed(Fault),
}

/// Lists, then watches, for ever. After a failure it pauses for longer each time, though briefly at
/// first: the Node authorizer learns of a new pod a moment after the node does.
fn changes<K>(api: Api<K>, fields: &str) -> impl Stream<Item = Change<K>> + use<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    const FIRST_PAUSE: Duration = Duration::from_millis(2);
    let events = watcher(api, watcher::Config::default().fields(fields)).boxed();
    futures::stream::unfold((events, Duration::ZERO), |(mut events, mut pause)| async move {
        if !pause.is_zero() {
            tokio::time::sleep(pause).await;
        }
        let mut listed = Vec::new();
        let change = loop {
            match events.next().await? {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(object)) => listed.push(object),
                Ok(watcher::Event::InitDone) => break Change::All(listed),
                Ok(watcher::Event::Apply(object)) => break Change::Put(object),
                Ok(watcher::Event::Delete(object)) => break Change::Gone(object),
                Err(error) => {
                    let what = format!("watch {}", K::plural(&()));
                    break Change::Failed(match &error {
                        watcher::Error::InitialListFailed(error)
                        | watcher::Error::WatchStartFailed(error) => fault(&what, error),
                        _ => Fault::new(Code::ApiUnreachable, format!("cannot {what}"))
                            .caused_by(&error),
                    });
                }
            }
        };
        pause = match change {
            Change::Failed(_) => (pause * 2).clamp(FIRST_PAUSE, Duration::from_secs(2)),
            _ => Duration::ZERO,
        };
        Some((change, (events, pause)))
    })
}

fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

fn fault(what: &str, error: &kube::Error) -> Fault {
    let summary = format!("cannot {what}");
    match error {
        kube::Error::Api(status) if matches!(status.code, 401 | 403) => {
            Fault::new(Code::ApiForbidden, summary).evidence(&status.message)
        }
        kube::Error::Api(status) => {
            Fault::new(Code::ApiUnreachable, summary).evidence(&status.message)
        }
        _ => Fault::new(Code::ApiUnreachable, summary).caused_by(error),
    }
}

/// Requests other than watches.
struct Calls {
    client: Client,
    turns: Semaphore,
}

impl Calls {
    async fn make<T>(&self, request: impl Future<Output = kube::Result<T>>) -> kube::Result<T> {
        let _turn = self.turns.acquire().await;
        tokio::time::timeout(CALL_TIMEOUT, request)
            .await
            .unwrap_or_else(|elapsed| Err(kube::Error::Service(elapsed.into())))
    }

    fn is_idle(&self) -> bool {
        self.turns.available_permits() == CALLS_AT_ONCE
    }
}

struct ApiSource {
    calls: Arc<Calls>,
    events: Events,
    /// `None` until the Services have been listed.
    view: watch::Sender<Option<Arc<View>>>,
    followed: Arc<Mutex<HashMap<DataKey, watch::Sender<Lookup>>>>,
}

impl ApiSource {
    fn pods(&self, pod: &PodKey) -> Api<Pod> {
        Api::namespaced(self.calls.client.clone(), &pod.namespace)
    }
}

impl Source for ApiSource {
    fn follow(&self, object: &DataKey) -> watch::Receiver<Lookup> {
        data::follow(&self.calls.client, &self.followed, object)
    }

    fn token<'a>(
        &'a self,
        pod: &'a Desired,
        request: &'a ServiceAccountTokenProjection,
    ) -> BoxFuture<'a, Result<Token, Fault>> {
        let accounts =
            Api::<ServiceAccount>::namespaced(self.calls.client.clone(), pod.namespace());
        let account = pod.spec().service_account_name.as_deref().unwrap_or("default");
        let bound = BoundObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Pod".into()),
            name: Some(pod.name().into()),
            uid: pod.pod.metadata.uid.clone(),
        };
        let spec = TokenRequestSpec {
            audiences: request
                .audience
                .iter()
                .filter(|audience| !audience.is_empty())
                .cloned()
                .collect(),
            bound_object_ref: Some(bound),
            expiration_seconds: request.expiration_seconds,
        };
        let (request, params) =
            (TokenRequest { spec, ..TokenRequest::default() }, PostParams::default());
        async move {
            // The API server's own caches may not have heard of the pod yet.
            let mut pauses = (0..10).map(|doublings| Duration::from_millis(1 << doublings));
            let what = format!("get a token for the service account {account:?}");
            let granted = loop {
                match self
                    .calls
                    .make(accounts.create_token_request(account, &params, &request))
                    .await
                {
                    Ok(granted) => break granted.status,
                    Err(error) => match pauses
                        .next()
                        .filter(|_| matches!(status_code(&error), Some(403 | 404)))
                    {
                        Some(pause) => tokio::time::sleep(pause).await,
                        None => return Err(fault(&what, &error)),
                    },
                }
            };
            let granted = granted
                .ok_or_else(|| Fault::new(Code::ApiUnreachable, format!("cannot {what}")))?;
            Ok(Token { secret: granted.token, expires: granted.expiration_timestamp.0 })
        }
        .boxed()
    }

    fn fetch(&self, path: String) -> BoxFuture<'_, Result<Option<String>, Fault>> {
        async move {
            let request = hyper::Request::get(&path).body(Vec::new());
            let request =
                request.or_fault(Code::ApiUnreachable, || format!("cannot get {path}"))?;
            match self.calls.make(self.calls.client.request_text(request)).await {
                Err(error) if status_code(&error) == Some(404) => Ok(None),
                found => found.map(Some).map_err(|error| fault(&format!("get {path}"), &error)),
            }
        }
        .boxed()
    }

    fn view(&self) -> Arc<View> {
        self.view.borrow().clone().unwrap_or_default()
    }

    fn report<'a>(
        &'a self,
        pod: &'a PodKey,
        status: &'a PodStatus,
    ) -> BoxFuture<'a, Result<(), Fault>> {
        async move {
            let patch = Patch::Strategic(
                json!({"metadata": {"uid": pod.uid}, "status": status_patch(status)}),
            );
            match self
                .calls
                .make(self.pods(pod).patch_status(&pod.name, &PatchParams::default(), &patch))
                .await
            {
                // The pod is gone or replaced, or the status is refused for good.
                Err(error) if matches!(status_code(&error), Some(404 | 409 | 422)) => {
                    tracing::info!("{pod}: {}", fault("report its status", &error));
                    Ok(())
                }
                patched => patched.map(drop).map_err(|error| fault("report its status", &error)),
            }
        }
        .boxed()
    }

    fn announce(&self, pod: &PodKey, event: Event) {
        self.events.about_pod(pod, event);
    }

    fn release<'a>(&'a self, pod: &'a PodKey) -> BoxFuture<'a, Result<(), Fault>> {
        async move {
            let this_one = Preconditions { uid: Some(pod.uid.clone()), resource_version: None };
            let params = DeleteParams::default().grace_period(0).preconditions(this_one);
            match self.calls.make(self.pods(pod).delete(&pod.name, &params)).await {
                Err(error) if !matches!(status_code(&error), Some(404 | 409)) => {
                    Err(fault("delete it", &error))
                }
                _ => Ok(()),
            }
        }
        .boxed()
    }
}

/// A strategic merge patch that sets all that the node owns, and keeps what others have written.
fn status_patch(status: &PodStatus) -> Value {
    let mut patch = json!(status);
    // A merge leaves what it does not name, so what has gone must be named as null.
    for condition in patch["conditions"].as_array_mut().into_iter().flatten() {
        for field in ["reason", "message"] {
            condition[field] = condition[field].take();
        }
    }
    for list in ["podIPs", "hostIPs"] {
        if let Some(addresses) = patch.get_mut(list).and_then(Value::as_array_mut) {
            addresses.push(json!({"$patch": "replace"}));
        }
    }
    patch
}
