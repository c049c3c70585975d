//! Finds or pulls a container's image, as its pull policy says.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Instant;

use berth_fault::{Code, Fault, OrFault};
use berth_image::{
    DiskCheck, Guest, Image, Keychain, Progress, PullOptions, Reference, Registries, Store,
};
use berth_network::Namespace;
use berth_network::tenant::exits;
use berth_tenancy::Rule;

use crate::ailments::RECHECK;
use crate::blocking;
use crate::key::TenantName;
use crate::pod::{Hindrance, Member, Observed, PodContext};
use crate::source::{DataKind, Event};
use crate::tenancy::Terms;
use crate::tenant::Tenant;

type Turn = tokio::sync::Mutex<()>;

pub struct Images {
    pub store: Store,
    pub registries: PathBuf,
    pub docker_config: PathBuf,
    pub pull_namespace: Option<Namespace>,
    /// One pull of a name at a time, so that many replicas download its layers once.
    pub turns: Mutex<HashMap<(TenantName, Reference), Weak<Turn>>>,
}

/// The image, leased to the container until its pod's sandbox is removed.
pub async fn obtain(
    pod: &PodContext,
    member: &Member,
    observed: &Observed,
) -> Result<(Reference, Image), Hindrance> {
    let (name, policy) = (member.image(), member.spec.image_pull_policy.as_deref());
    // A container that is held by something else is tried every second. It must not go to the
    // registry each time, nor bury the event that explains it under others.
    let hold = observed.container(member.name()).preparation.hold.as_ref();
    let has_pulled = hold.is_some_and(|hold| hold.hindrance.reason != Hindrance::PULL);
    if has_pulled && let Ok(reference) = name.parse() {
        let holder = pod.node().lease_holder(&pod.key, member.name());
        if let Some(image) = pod.node().images.find(&pod.tenant, &reference, &holder).await? {
            return Ok((reference, image));
        }
    }
    fetch(pod, name, policy, member.name(), Some(member.name())).await
}

/// As a container's status gives it.
pub fn id(image: &Image) -> String {
    image.repo_digest.clone().unwrap_or_else(|| image.id.to_string())
}

/// `holder` names the lease within the pod, and `container` is whom the events are about.
pub async fn fetch(
    pod: &PodContext,
    name: &str,
    policy: Option<&str>,
    holder: &str,
    container: Option<&str>,
) -> Result<(Reference, Image), Hindrance> {
    let reference: Reference = name.parse().map_err(Hindrance::called("InvalidImageName"))?;
    let (images, holder) = (&pod.node().images, pod.node().lease_holder(&pod.key, holder));
    let announce =
        |reason, message: String| pod.announce(container, Event::normal(reason, message));
    let local = async || {
        let found = images.find(&pod.tenant, &reference, &holder).await?;
        // An image that the operator put here has no registry to be checked against.
        let found = found.filter(|image| policy != Some("Always") || !image.pulled);
        if found.is_some() {
            announce("Pulled", format!("Container image {name:?} already present on machine"));
        }
        Ok::<_, Fault>(found)
    };
    if let Some(image) = local().await? {
        return Ok((reference, image));
    }
    if policy == Some("Never") {
        let summary = format!("Container image {name:?} is not present with pull policy of Never");
        let fault = Fault::new(Code::ImageNotFound, summary)
            .evidence(format!("the node's store has no {reference}"))
            .fix("add it with berth image import, or let it be pulled");
        return Err(Hindrance { reason: "ErrImageNeverPull", fault });
    }

    let turn = images.turn(&pod.key.tenant, &reference);
    let _turn = turn.lock().await;
    if let Some(image) = local().await? {
        return Ok((reference, image));
    }
    announce("Pulling", format!("Pulling image {name:?}"));
    let began = Instant::now();
    // An import ends the wait for a registry that does not answer.
    let imported = async || {
        let found = images.find(&pod.tenant, &reference, &holder).await;
        found.ok().flatten().filter(|image| !image.pulled)
    };
    let mut pulling = std::pin::pin!(pull(pod, reference.clone(), container));
    let pulled = loop {
        let outcome = tokio::time::timeout(RECHECK, &mut pulling).await;
        if !matches!(outcome, Ok(Ok(_)))
            && let Some(image) = imported().await
        {
            announce("Pulled", format!("Container image {name:?} was imported"));
            return Ok((reference, image));
        }
        if let Ok(pulled) = outcome {
            break pulled;
        }
    };
    pod.node().counters.pulled(began.elapsed(), pulled.is_ok());
    let image = pulled.map_err(Hindrance::called(Hindrance::PULL))?;
    images.store.lease(&holder, &image)?;
    let (took, size) = (began.elapsed(), image.size);
    announce(
        "Pulled",
        format!("Successfully pulled image {name:?} in {took:.1?}. Image size: {size} bytes."),
    );
    Ok((reference, image))
}

async fn pull(
    pod: &PodContext,
    reference: Reference,
    container: Option<&str>,
) -> Result<Image, Fault> {
    let (images, mut keychain, mut absent) = (&pod.node().images, Keychain::default(), Vec::new());
    for secret in pod.desired.spec().image_pull_secrets.iter().flatten() {
        // As with the kubelet, a missing one matters only if the registry wants it.
        let data = pod.inputs.get(DataKind::Secret, &secret.name, Some(true)).await.ok().flatten();
        let config = data.as_ref().and_then(|data| {
            [".dockerconfigjson", ".dockercfg"].iter().find_map(|&key| data.values.get(key))
        });
        match config.map(|config| Keychain::from_docker_config(config)) {
            Some(Ok(logins)) => keychain.extend(logins),
            Some(Err(fault)) => absent
                .push(format!("the pull secret {:?} is unusable: {}", secret.name, fault.summary)),
            None => absent.push(format!(
                "the pull secret {:?} is missing, or holds no .dockerconfigjson",
                secret.name
            )),
        }
    }
    // The node's own logins are the operator's, and so only for the operator's pods.
    if pod.key.tenant.is_system() {
        keychain.extend(Keychain::from_file(&images.docker_config)?);
    }
    // The retries take seconds, and their cause is known from the first.
    let (witness, container) = (pod.clone(), container.map(String::from));
    let progress = move |progress| {
        if let Progress::Retrying { reason } = progress {
            witness.announce(container.as_deref(), Event::warning("RetryingPull", reason));
        }
    };
    let registries = Registries::load(&images.registries)?;
    let disks = pod.desired.is_vm().then_some(berth_vm::disk::check as DiskCheck);
    let guest = pod.tenant.lodging().map(|lodging| bars(lodging.terms()));
    let options =
        PullOptions { keychain, registries, disks, guest, progress: Some(Arc::new(progress)) };
    let pulled = images.pull(pod.tenant.image_owner(), reference, options).await;
    pulled.map_err(|fault| absent.into_iter().fold(fault, Fault::evidence))
}

/// The node pulls from its own network, where a tenant must find no more than its pods could.
fn bars(terms: Arc<Terms>) -> Guest {
    let open = exits(&terms.grant.spec.egress, &terms.barred);
    Arc::new(move |address| {
        let rule = match address.to_canonical() {
            IpAddr::V4(address) if address.is_link_local() => Rule::LinkLocal,
            IpAddr::V6(address) if address.is_unicast_link_local() => Rule::LinkLocal,
            // Some clouds have their metadata here.
            IpAddr::V6(address) if address.is_unique_local() => Rule::OutsideVpc,
            IpAddr::V4(address) if terms.barred.iter().any(|range| range.contains(&address)) => {
                Rule::NodeServices
            }
            address if address.is_loopback() || address.is_unspecified() => Rule::NodeServices,
            IpAddr::V4(address) if !open.iter().any(|range| range.contains(&address)) => {
                Rule::OutsideVpc
            }
            _ => return None,
        };
        Some(rule.name())
    })
}

impl Images {
    async fn find(
        &self,
        tenant: &Tenant,
        reference: &Reference,
        holder: &str,
    ) -> Result<Option<Image>, Fault> {
        let (store, tenant, reference, holder) =
            (self.store.clone(), tenant.image_owner(), reference.clone(), holder.to_owned());
        blocking(move || {
            let image = match reference.is_builtin() {
                true => Some(store.builtin(Path::new("/proc/self/exe"))?),
                false => store.find(&tenant, &reference)?,
            };
            image.map(|image| store.lease(&holder, &image).map(|()| image)).transpose()
        })
        .await
    }

    fn turn(&self, tenant: &TenantName, reference: &Reference) -> Arc<Turn> {
        let mut turns = self.turns.lock().unwrap_or_else(PoisonError::into_inner);
        turns.retain(|_, turn| turn.strong_count() > 0);
        let entry = turns.entry((tenant.clone(), reference.clone())).or_default();
        let turn = entry.upgrade().unwrap_or_default();
        *entry = Arc::downgrade(&turn);
        turn
    }

    /// Pulls on a thread of its own, which keeps TLS work off the pods' thread and can be in
    /// another network namespace. Dropping the future ends the pull.
    async fn pull(
        &self,
        tenant: String,
        reference: Reference,
        options: PullOptions,
    ) -> Result<Image, Fault> {
        let (store, namespace) = (self.store.clone(), self.pull_namespace.clone());
        let (mut answer, answered) = tokio::sync::oneshot::channel();
        let work = move || -> std::io::Result<()> {
            namespace.as_ref().map_or(Ok(()), Namespace::enter)?;
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
                tokio::select! {
                    pulled = store.pull(&tenant, &reference, &options) => drop(answer.send(pulled)),
                    () = answer.closed() => {}
                }
            });
            Ok(())
        };
        let not_begun = || "cannot begin the pull";
        std::thread::Builder::new().spawn(work).or_fault(Code::RegistryUnreachable, not_begun)?;
        answered.await.or_fault(Code::RegistryUnreachable, not_begun)?
    }
}
