//! Static pods: those in a folder on the node, which run whether or not the API server answers.
//! Each is shown there by a mirror pod, which carries its status and has no say over it.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::Object;
use k8s_openapi::api::core::v1::{Pod, PodStatus, Toleration};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::ResourceExt;
use kube::api::PostParams;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use super::{ApiSource, fault, status_code};
use crate::blocking;
use crate::key::{Origin, PodKey};
use crate::pod::{Desired, Inputs};
use crate::source::Event;
use crate::tenant::Tenant;

const MIRROR: &str = "kubernetes.io/config.mirror";

/// For what inotify misses: a folder that is replaced, or a link whose target changes.
const RESCAN: Duration = Duration::from_secs(20);

const RETRY: Duration = Duration::from_secs(1);

/// How long a mirror that a user has deleted stays away. `kubectl delete` 1.34 reads the object and
/// then lists it, and waits for ever if a namesake has taken its place in between.
const ABSENCE: Duration = Duration::from_secs(1);

pub fn is_mirror(pod: &Pod) -> bool {
    pod.annotations().contains_key(MIRROR)
}

/// The two sides that `keep_mirrors` brings together.
#[derive(Clone, Default)]
pub struct Statics {
    pods: BTreeMap<PodKey, Arc<Pod>>,
    pub statuses: BTreeMap<PodKey, PodStatus>,
    /// By their own keys. `None` until they have been listed.
    pub mirrors: Option<BTreeMap<PodKey, Arc<Pod>>>,
}

/// Runs the pods in `folder`, and follows its changes.
pub async fn follow_folder(source: &ApiSource, tenant: &Arc<Tenant>, folder: PathBuf) {
    let mut by_file = BTreeMap::new();
    let mut told = Vec::new();
    // So that it can be watched. If it cannot be made, it has no pods.
    _ = std::fs::create_dir_all(&folder);
    loop {
        // Before the scan, so that no change falls in between.
        let changes = watch_folder(&folder);
        let (path, node) = (folder.clone(), tenant.node.name.clone());
        let scanned = blocking(move || scan(&path, &node)).await;
        let faults: Vec<Fault> = scanned.values().filter_map(|read| read.clone().err()).collect();
        for fault in faults.iter().filter(|fault| !told.contains(*fault)) {
            tracing::warn!("{fault}");
            source.events.about_node(Event::fault(fault));
        }
        told = faults;
        // A file that is saved with a mistake leaves its pods as they were.
        let keep = |(file, read): (PathBuf, Result<Vec<Pod>, Fault>)| {
            Some((file.clone(), read.ok().or(by_file.remove(&file))?))
        };
        by_file = scanned.into_iter().filter_map(keep).collect();

        let keyed = by_file
            .values()
            .flatten()
            .filter_map(|pod| Some((PodKey::of(&tenant.name, pod)?, Arc::new(pod.clone()))));
        let pods: BTreeMap<PodKey, Arc<Pod>> = keyed.collect();
        let leaving = run(tenant, &pods);
        source.statics.send_if_modified(|statics| {
            statics.statuses.retain(|key, _| pods.contains_key(key));
            std::mem::replace(&mut statics.pods, pods) != statics.pods
        });
        let changed = async {
            match changes {
                Ok(mut changes) => drop(changes.read(&mut [0; 4096]).await),
                Err(_) => std::future::pending().await,
            }
        };
        tokio::select! {
            () = changed => {}
            () = tenant.node.pods.gone(&leaving), if !leaving.is_empty() => {}
            () = tokio::time::sleep(RESCAN) => {}
        }
    }
}

/// Hands the node those of `pods` whose names are free, and returns the pods that hold the others'.
fn run(tenant: &Arc<Tenant>, pods: &BTreeMap<PodKey, Arc<Pod>>) -> Vec<PodKey> {
    let (mut ready, mut leaving) = (Vec::new(), Vec::new());
    for (key, pod) in pods {
        let holder = tenant.node.pods.find(&tenant.name, &key.namespace, &key.name);
        match holder
            .filter(|(held, entry)| held != key || entry.desired.borrow().deletion.is_some())
        {
            Some((held, _)) => leaving.push(held),
            None => ready.push(Pod::clone(pod)),
        }
    }
    tenant.replace(Origin::Static, ready);
    leaving
}

fn watch_folder(folder: &Path) -> io::Result<pipe::Receiver> {
    let changes = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
    let events = WatchFlags::CLOSE_WRITE
        | WatchFlags::MOVE
        | WatchFlags::DELETE
        | WatchFlags::CREATE
        | WatchFlags::DELETE_SELF;
    inotify::add_watch(&changes, folder, events)?;
    pipe::Receiver::from_owned_fd_unchecked(changes)
}

fn scan(folder: &Path, node: &str) -> BTreeMap<PathBuf, Result<Vec<Pod>, Fault>> {
    let entries =
        std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    // An editor's backup would be a second pod of the same name.
    let is_manifest = |path: &PathBuf| {
        path.extension()
            .is_some_and(|ending| ["yaml", "yml", "json"].iter().any(|known| ending == *known))
            && path.file_name().is_some_and(|name| !name.as_encoded_bytes().starts_with(b"."))
            && path.is_file()
    };
    entries.filter(is_manifest).map(|path| (path.clone(), read(&path, node))).collect()
}

fn read(file: &Path, node: &str) -> Result<Vec<Pod>, Fault> {
    let invalid = |why: &dyn std::fmt::Display| {
        Fault::new(Code::StaticPodInvalid, format!("cannot run {} as a static pod", file.display()))
            .evidence(why.to_string())
    };
    let objects = berth_manifest::read(&[file.into()])
        .and_then(|documents| berth_manifest::objects(&documents, "default"));
    let bind = |object: Object| match object {
        Object::Pod(pod) if !Inputs::are_needed_by(&Desired::new(Pod::clone(&pod))) => {
            Ok(bind(*pod, node))
        }
        Object::Pod(_) => Err(invalid(&"a static pod cannot use a ConfigMap or a Secret")),
        other => Err(invalid(&format!("{} is not a Pod", other.key()))),
    };
    objects
        .map_err(|errors| invalid(&errors))?
        .into_iter()
        .map(|object| bind(object.value))
        .collect()
}

/// Names the pod for its node, and gives it a uid that changes with anything in its file.
fn bind(mut pod: Pod, node: &str) -> Pod {
    pod.metadata.name = Some(format!("{}-{node}", pod.name_any()));
    let spec = pod.spec.get_or_insert_default();
    spec.node_name = Some(node.into());
    let stays = Toleration {
        operator: Some("Exists".into()),
        effect: Some("NoExecute".into()),
        ..Toleration::default()
    };
    spec.tolerations.get_or_insert_default().push(stays);
    let digest =
        ring::digest::digest(&ring::digest::SHA256, serde_json::json!(pod).to_string().as_bytes());
    let uid = hex::encode(&digest.as_ref()[..16]);
    let marks = [("kubernetes.io/config.source", "file"), ("kubernetes.io/config.hash", &uid)];
    pod.annotations_mut().extend(marks.map(|(name, value)| (name.into(), value.into())));
    pod.metadata.uid = Some(uid);
    pod
}

/// Keeps one mirror pod, with the latest status, for each static pod, and no other.
pub async fn keep_mirrors(
    source: &ApiSource,
    tenant: &Tenant,
    mut statics: watch::Receiver<Statics>,
) {
    // The status that each mirror was last given.
    let mut sent = BTreeMap::new();
    while statics.changed().await.is_ok() {
        let current = statics.borrow_and_update().clone();
        if let Err(fault) = reconcile(source, tenant, &current, &mut sent).await {
            tracing::warn!("{fault}");
            tokio::time::sleep(RETRY).await;
            statics.mark_changed();
        }
    }
}

async fn reconcile(
    source: &ApiSource,
    tenant: &Tenant,
    statics: &Statics,
    sent: &mut BTreeMap<PodKey, PodStatus>,
) -> Result<(), Fault> {
    let Some(mirrors) = &statics.mirrors else { return Ok(()) };
    sent.retain(|key, _| mirrors.contains_key(key));
    for (key, mirror) in mirrors {
        let original = PodKey {
            uid: mirror.annotations().get(MIRROR).cloned().unwrap_or_default(),
            ..key.clone()
        };
        if !statics.pods.contains_key(&original) {
            source.delete(key).await?;
        } else if mirror.metadata.deletion_timestamp.is_some() {
            source.delete(key).await?;
            tokio::time::sleep(ABSENCE).await;
        } else if let Some(status) =
            statics.statuses.get(&original).filter(|&status| sent.get(key) != Some(status))
        {
            source.patch_status(key, status).await?;
            sent.insert(key.clone(), status.clone());
        }
    }
    let Some(node) = tenant.offer.borrow().clone() else { return Ok(()) };
    let owner = OwnerReference {
        api_version: "v1".into(),
        kind: "Node".into(),
        name: node.name,
        uid: node.uid,
        controller: Some(true),
        block_owner_deletion: None,
    };
    for (key, pod) in &statics.pods {
        if !mirrors
            .keys()
            .any(|mirror| (&mirror.namespace, &mirror.name) == (&key.namespace, &key.name))
        {
            let mut mirror = Pod::clone(pod);
            mirror.annotations_mut().insert(MIRROR.into(), key.uid.clone());
            (mirror.metadata.uid, mirror.metadata.owner_references) =
                (None, Some(vec![owner.clone()]));
            match source.calls.make(source.pods(key).create(&PostParams::default(), &mirror)).await
            {
                Err(error) if status_code(&error) != Some(409) => {
                    return Err(fault(&format!("create the mirror pod of {key}"), &error));
                }
                _ => {}
            }
        }
    }
    Ok(())
}
