//! Runs the Ingress proxy, and gives it ports 80 and 443, only while it has an Ingress to serve.
//! Each such Ingress gets the proxy's addresses as its status.

use std::collections::BTreeSet;

use berth_daemon::{Mirror, Name, Warnings, patiently};
use berth_fault::{Code, Fault};
use berth_ingress::{Class, NAME, NAMESPACE, asked_class, is_served};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{ObjectReference, Service};
use k8s_openapi::api::networking::v1::Ingress;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, Resource};
use serde_json::json;

use crate::{OrRefused, RETRY, publish};

#[derive(PartialEq)]
struct Subject {
    reference: ObjectReference,
    class: Option<String>,
    published: Vec<String>,
}

#[derive(PartialEq)]
struct Proxy {
    is_scaled_up: bool,
    is_ready: bool,
}

/// The proxy's Service.
#[derive(PartialEq)]
struct Front {
    is_exposed: bool,
    addresses: Vec<String>,
}

struct Warden {
    client: Client,
    classes: Mirror<Class>,
    ingresses: Mirror<Subject>,
    proxy: Mirror<Proxy>,
    front: Mirror<Front>,
    served: BTreeSet<Name>,
    /// The Ingresses that must be looked at again.
    stale: BTreeSet<Name>,
    warnings: Warnings,
}

/// Never returns.
pub async fn run(client: Client) {
    let mut warden = Warden {
        classes: Mirror::all(Api::all(client.clone()), Class::of),
        ingresses: Mirror::all(Api::all(client.clone()), Subject::of),
        proxy: Mirror::one(Api::namespaced(client.clone(), NAMESPACE), NAME, Proxy::of),
        front: Mirror::one(Api::namespaced(client.clone(), NAMESPACE), NAME, Front::of),
        served: BTreeSet::new(),
        stale: BTreeSet::new(),
        warnings: Warnings::new(client.clone(), "berth/ingress"),
        client,
    };
    let Warden { classes, ingresses, proxy, front, .. } = &mut warden;
    tokio::join!(classes.listed(), ingresses.listed(), proxy.listed(), front.listed());
    warden.stale.extend(warden.ingresses.objects().keys().cloned());
    loop {
        for name in std::mem::take(&mut warden.stale) {
            if let Err(fault) = warden.reconcile(&name).await {
                tracing::warn!("{fault}");
                warden.stale.insert(name);
            }
        }
        let switched = warden.switch().await.inspect_err(|fault| tracing::warn!("{fault}"));
        warden.observe(switched.is_err()).await;
    }
}

impl Warden {
    async fn observe(&mut self, must_retry: bool) {
        tokio::select! {
            _ = self.classes.changed() => {
                self.stale.extend(self.ingresses.objects().keys().cloned());
            }
            changed = self.ingresses.changed() => {
                self.stale.extend(changed.into_iter().map(|(name, _)| name));
            }
            _ = self.proxy.changed() => self.stale.extend(self.served.clone()),
            _ = self.front.changed() => self.stale.extend(self.served.clone()),
            () = tokio::time::sleep(RETRY), if must_retry || !self.stale.is_empty() => {}
        }
    }

    async fn reconcile(&mut self, name: &Name) -> Result<(), Fault> {
        let addresses = only(&self.front).map_or(&[][..], |front| &front.addresses[..]);
        let ingress = self.ingresses.objects().get(name);
        let is_ours = |it: &&Subject| is_served(it.class.as_deref(), self.classes.objects());
        let Some(Subject { reference, published, .. }) = ingress.filter(is_ours) else {
            self.warnings.clear(name);
            // Only as it leaves: its next controller may well have the same addresses.
            if self.served.remove(name)
                && let Some(left) = ingress.filter(|left| left.published == addresses)
            {
                publish::<Ingress>(&self.client, &left.reference, &[]).await?;
            }
            return Ok(());
        };
        self.served.insert(name.clone());
        // Whoever waits for an address can use it at once.
        if !only(&self.proxy).is_some_and(|proxy| proxy.is_ready && proxy.is_scaled_up) {
            return Ok(());
        }
        self.warnings.set(name, reference, Vec::from_iter(addresses.is_empty().then(no_address)));
        if published != addresses {
            publish::<Ingress>(&self.client, reference, addresses).await?;
        }
        Ok(())
    }

    /// Any number of replicas counts as on, so an administrator may add more.
    async fn switch(&self) -> Result<(), Fault> {
        let (is_wanted, params) = (!self.served.is_empty(), PatchParams::default());
        if only(&self.front).is_some_and(|front| front.is_exposed != is_wanted) {
            let patch = Patch::Merge(json!({"spec": {
                "type": if is_wanted { "LoadBalancer" } else { "ClusterIP" },
                "allocateLoadBalancerNodePorts": is_wanted.then_some(false),
            }}));
            let services = Api::<Service>::namespaced(self.client.clone(), NAMESPACE);
            let patched = patiently(services.patch(NAME, &params, &patch)).await;
            patched.or_refused("set the type of the Ingress proxy's Service")?;
        }
        if only(&self.proxy).is_some_and(|proxy| proxy.is_scaled_up != is_wanted) {
            let patch = Patch::Merge(json!({"spec": {"replicas": u8::from(is_wanted)}}));
            let deployments = Api::<Deployment>::namespaced(self.client.clone(), NAMESPACE);
            let patched = patiently(deployments.patch_scale(NAME, &params, &patch)).await;
            patched.or_refused("scale the Ingress proxy")?;
        }
        Ok(())
    }
}

fn only<V: PartialEq + 'static>(mirror: &Mirror<V>) -> Option<&V> {
    mirror.objects().values().next()
}

fn no_address() -> Fault {
    Fault::new(Code::IngressUnavailable, "the Ingress proxy has no address")
        .evidence("it needs ports 80 and 443, which another LoadBalancer may have")
        .fix(format!("see why with: kubectl -n {NAMESPACE} describe service {NAME}"))
}

impl Subject {
    fn of(ingress: Ingress) -> Option<Self> {
        let (reference, class) = (ingress.object_ref(&()), asked_class(&ingress));
        let published = ingress.status.and_then(|status| status.load_balancer?.ingress);
        let published = published.into_iter().flatten().filter_map(|at| at.ip.or(at.hostname));
        Some(Self { reference, class, published: published.collect() })
    }
}

impl Proxy {
    fn of(deployment: Deployment) -> Option<Self> {
        Some(Self {
            is_scaled_up: deployment.spec?.replicas != Some(0),
            is_ready: deployment.status.and_then(|status| status.ready_replicas) > Some(0),
        })
    }
}

impl Front {
    fn of(service: Service) -> Option<Self> {
        Some(Self {
            is_exposed: service.spec?.type_? == "LoadBalancer",
            addresses: crate::balancer::published(service.status),
        })
    }
}
