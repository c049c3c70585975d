//! A Kubernetes API server as a source, reached with nothing but a node's own rights.

mod calls;
mod data;
mod events;
mod fitness;
mod guest;
mod lease;
mod pods;
mod registration;
mod standby;
mod statics;
mod view;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_daemon::{Change, fault};
use berth_fault::{Code, Fault, OrFault};
use berth_manifest::{Label, Taint};
use berth_network::{IpNet, Ipv4Net, Namespace, Routing, Uplink};
use futures::FutureExt;
use futures::future::{BoxFuture, OptionFuture};
use k8s_openapi::api::authentication::v1::{BoundObjectReference, TokenRequest, TokenRequestSpec};
use k8s_openapi::api::core::v1::{PodStatus, ServiceAccount, ServiceAccountTokenProjection};
use kube::api::PostParams;
use kube::{Api, Client};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::sync::watch;

use self::calls::{Calls, status_code};
use self::events::Events;
pub use self::fitness::condition;
pub(crate) use self::guest::serve_guest;
pub use self::lease::{LEASE_RENEWAL, lease};
pub use self::pods::status_patch;
pub use self::registration::KUBELET_VERSION;
pub use self::standby::Standby;
use self::statics::Statics;
use super::{DataKey, Event, Lookup, Source, Token};
use crate::key::{Origin, PodKey, TenantName};
use crate::network::{Delegation, Site};
use crate::node::Node;
use crate::pod::Desired;
use crate::server::{self, Credentials};
use crate::tenant::Tenant;
use crate::view::View;

/// How a node takes part in one cluster.
#[derive(Debug)]
pub struct Membership {
    pub config: kube::Config,
    /// Used if the Node is given no range.
    pub pod_range: Option<Ipv4Net>,
    /// What every node's pod range lies in, if that is known.
    pub cluster_ranges: Vec<IpNet>,
    pub routing: Routing,
    pub delegation: Delegation,
    pub kubelet_port: u16,
    /// Given to the Node, unless it has them.
    pub labels: Vec<Label>,
    /// Given to the Node if this daemon creates it.
    pub taints: Vec<Taint>,
    pub serving_certificate: Option<(PathBuf, PathBuf)>,
    /// Whose client certificates the kubelet API accepts. The kubeconfig's authority, if `None`.
    pub client_authority: Option<PathBuf>,
    /// A folder of pods to run beside the cluster's own.
    pub static_pods: PathBuf,
    /// Whether to serve the tenants that the cluster grants this node.
    pub tenants: bool,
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
    let Membership {
        config,
        pod_range,
        cluster_ranges,
        routing,
        delegation,
        kubelet_port,
        labels,
        taints,
        serving_certificate,
        client_authority,
        static_pods,
        tenants,
    } = membership;
    let server = config.cluster_url.host().and_then(|host| host.parse().ok());
    let credentials = Credentials::load(&node, serving_certificate, client_authority, &config)?;
    let listener = server::listen(node.address, kubelet_port).await?;
    let source = Arc::new(ApiSource::connect(config, node.name.clone())?);
    let client = source.calls.client.clone();
    let uplink = Uplink::find(&Namespace::current()?, node.address, routing).await?;
    let site = Site { uplink, pod_ranges: cluster_ranges, delegation, lodging: None };
    let tenant = Tenant::new(TenantName::system(), node, source.clone(), Some(site));
    crate::network::start(&tenant).await?;
    let (never, ..) = tokio::join!(
        pods::follow(&source, &tenant),
        statics::follow_folder(&source, &tenant, static_pods),
        statics::keep_mirrors(&source, &tenant, source.statics.subscribe()),
        view::fill(&source),
        crate::network::serve(&tenant),
        OptionFuture::from(tenants.then(|| crate::tenancy::serve(&tenant, server))),
        registration::maintain(&source, &tenant, pod_range, kubelet_port, &labels, &taints),
        server::serve_kubelet(listener, credentials, client.clone(), tenant.clone()),
    );
    Ok(never)
}

struct ApiSource {
    node: String,
    calls: Arc<Calls>,
    events: Events,
    view: View,
    followed: Arc<Mutex<HashMap<DataKey, watch::Sender<Lookup>>>>,
    statics: watch::Sender<Statics>,
}

impl ApiSource {
    fn connect(config: kube::Config, node: String) -> Result<Self, Fault> {
        let client = Client::try_from(config)
            .or_fault(Code::ApiUnreachable, || "cannot use the kubeconfig")?;
        let calls = Arc::new(Calls::new(client));
        Ok(Self {
            events: Events::start(calls.clone(), node.clone()),
            node,
            calls,
            view: View::default(),
            followed: Arc::default(),
            statics: watch::Sender::default(),
        })
    }
}

impl Source for ApiSource {
    fn follow(&self, object: &DataKey) -> watch::Receiver<Lookup> {
        data::follow(&self.calls, &self.followed, object)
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
                        None if status_code(&error) == Some(404) => {
                            let fix = format!(
                                "kubectl create serviceaccount {account} --namespace {}",
                                pod.namespace()
                            );
                            return Err(Fault {
                                code: Code::ConfigMissing,
                                ..fault(&what, &error)
                            }
                            .fix(fix));
                        }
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

    fn view(&self) -> &View {
        &self.view
    }

    fn client(&self) -> Option<Client> {
        Some(self.calls.client.clone())
    }

    fn announce_node(&self, event: Event) {
        self.events.about_node(event);
    }

    fn announce(&self, pod: &PodKey, event: Event) {
        self.events.about_pod(pod, event);
    }

    fn report<'a>(
        &'a self,
        pod: &'a PodKey,
        status: &'a PodStatus,
    ) -> BoxFuture<'a, Result<(), Fault>> {
        match pod.origin() {
            Origin::Source => self.patch_status(pod, status).boxed(),
            Origin::Static => {
                self.statics.send_modify(|statics| {
                    _ = statics.statuses.insert(pod.clone(), status.clone())
                });
                futures::future::ready(Ok(())).boxed()
            }
        }
    }

    fn release<'a>(&'a self, pod: &'a PodKey) -> BoxFuture<'a, Result<(), Fault>> {
        self.delete(pod).boxed()
    }
}
