//! Watches Ingresses and what they name, and replaces the table whole when any of that changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use berth_daemon::{Mirror, Name, Slices, Warnings};
use berth_fault::{Code, Fault};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{ObjectReference, Service, ServiceSpec};
use k8s_openapi::api::networking::v1::{Ingress, IngressBackend, IngressSpec};
use kube::{Api, Client, Resource, ResourceExt};
use tokio::sync::watch;

use crate::backend::Backend;
use crate::certificates::{Certificate, Certificates, secret_name};
use crate::class::{Class, asked_class, is_served};
use crate::routes::Routes;

/// At the start, a Secret that cannot be read keeps the other sites waiting no longer than this.
const SECRETS: Duration = Duration::from_secs(10);

#[derive(Debug, Default)]
pub struct Table {
    pub routes: Routes<Arc<Result<Backend, Fault>>>,
    pub certificates: Certificates,
}

/// Gives the newest table.
pub type Tables = watch::Receiver<Table>;

#[derive(PartialEq)]
struct Subject {
    reference: ObjectReference,
    created: Option<Timestamp>,
    class: Option<String>,
    spec: IngressSpec,
}

impl Subject {
    fn of(ingress: Ingress) -> Option<Self> {
        Some(Self {
            reference: ingress.object_ref(&()),
            created: ingress.creation_timestamp().map(|time| time.0),
            class: asked_class(&ingress),
            spec: ingress.spec?,
        })
    }
}

pub struct Follower {
    client: Client,
    classes: Mirror<Class>,
    ingresses: Mirror<Subject>,
    services: Mirror<ServiceSpec>,
    slices: Slices,
    /// One watch for each Secret that is named, so that no other ever reaches this process.
    secrets: BTreeMap<Name, Mirror<Certificate>>,
    /// The Services that the table was made from.
    named: BTreeSet<Name>,
    warnings: Warnings,
    table: watch::Sender<Table>,
}

impl Follower {
    /// Returns when the first table is whole.
    pub async fn start(client: Client) -> Self {
        let mut classes = Mirror::all(Api::all(client.clone()), Class::of);
        let mut ingresses = Mirror::all(Api::all(client.clone()), Subject::of);
        let mut services = Mirror::all(Api::all(client.clone()), |service: Service| service.spec);
        let (slices, ..) = tokio::join!(
            Slices::listed(client.clone()),
            classes.listed(),
            ingresses.listed(),
            services.listed(),
        );
        let mut follower = Self {
            classes,
            ingresses,
            services,
            slices,
            secrets: BTreeMap::new(),
            named: BTreeSet::new(),
            warnings: Warnings::new(client.clone(), "berth/ingress"),
            table: watch::Sender::default(),
            client,
        };
        follower.watch_secrets();
        let secrets = follower.secrets.values_mut().map(Mirror::listed);
        _ = tokio::time::timeout(SECRETS, futures::future::join_all(secrets)).await;
        follower.rebuild();
        follower
    }

    pub fn tables(&self) -> Tables {
        self.table.subscribe()
    }

    /// Never returns.
    pub async fn follow(&mut self) {
        loop {
            while !self.changed().await {}
            while self.changed().now_or_never().is_some() {}
            self.watch_secrets();
            self.rebuild();
        }
    }

    /// Waits for a change, and says whether it bears on the table.
    async fn changed(&mut self) -> bool {
        let mut secrets: FuturesUnordered<_> =
            self.secrets.values_mut().map(Mirror::changed).collect();
        tokio::select! {
            _ = self.classes.changed() => true,
            ingresses = self.ingresses.changed() => {
                let gone = ingresses.iter().map(|(name, _)| name);
                let gone = gone.filter(|name| !self.ingresses.objects().contains_key(name));
                gone.for_each(|name| self.warnings.clear(name));
                true
            }
            Some(_) = secrets.next() => true,
            services = self.services.changed() => {
                services.iter().any(|(name, _)| self.named.contains(name))
            }
            services = self.slices.changed() => services.iter().any(|of| self.named.contains(of)),
        }
    }

    fn watch_secrets(&mut self) {
        let mut old = std::mem::take(&mut self.secrets);
        let ingresses = self.ingresses.objects().iter();
        let ours =
            ingresses.filter(|(_, it)| is_served(it.class.as_deref(), self.classes.objects()));
        for (Name { namespace, .. }, ingress) in ours {
            let tls = ingress.spec.tls.iter().flatten();
            for name in tls.filter_map(|tls| secret_name(namespace, &tls.secret_name)) {
                self.secrets.entry(name).or_insert_with_key(|name| {
                    old.remove(name).unwrap_or_else(|| {
                        let secrets = Api::namespaced(self.client.clone(), namespace);
                        Mirror::one(secrets, &name.name, Certificate::of)
                    })
                });
            }
        }
    }

    fn rebuild(&mut self) {
        let mut table = Table::default();
        self.named.clear();
        let mut ingresses: Vec<_> = self.ingresses.objects().iter().collect();
        ingresses.sort_by_key(|(_, ingress)| ingress.created);
        for (name, ingress) in ingresses {
            if !is_served(ingress.class.as_deref(), self.classes.objects()) {
                self.warnings.clear(name);
                continue;
            }
            let secret = |name: &Name| self.secrets[name].objects().get(name);
            let unusable = table.certificates.add(&name.namespace, &ingress.spec, secret);
            let known = unusable.into_iter().filter(|(name, _)| self.secrets[name].is_listed());
            let mut faults: Vec<_> = known.map(|(_, fault)| fault).collect();
            table.routes.add(&ingress.spec, |IngressBackend { service, .. }| {
                let backend = service.as_ref().ok_or_else(not_a_service).and_then(|asked| {
                    let service = Name::new(&name.namespace, &asked.name);
                    self.named.insert(service.clone());
                    let (spec, slices) =
                        (self.services.objects().get(&service), self.slices.of(&service));
                    Backend::resolve(
                        service,
                        &asked.port.clone().unwrap_or_default(),
                        spec,
                        &slices,
                    )
                });
                faults.extend(backend.as_ref().err().cloned());
                Arc::new(backend)
            });
            self.warnings.set(name, &ingress.reference, faults);
        }
        self.table.send_replace(table);
    }
}

fn not_a_service() -> Fault {
    Fault::new(Code::IngressBackendMissing, "the backend is a resource, which berth cannot serve")
        .fix("name a Service instead")
}
