//! Watches single ConfigMaps and Secrets, which is all that the Node authorizer allows.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::NamespaceResourceScope;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Calls, Change};
use crate::source::{Data, DataKey, DataKind, Lookup};

/// A watch outlives its last pod by this long, so that the next pod need not wait for a list.
const LINGER: Duration = Duration::from_secs(60);

/// A refusal is not believed until it has lasted this long.
const DOUBT: Duration = Duration::from_secs(1);

type Followed = Arc<Mutex<HashMap<DataKey, watch::Sender<Lookup>>>>;

pub fn follow(calls: &Arc<Calls>, followed: &Followed, key: &DataKey) -> watch::Receiver<Lookup> {
    let mut all = followed.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(lookup) = all.get(key) {
        return lookup.subscribe();
    }
    let (lookup, receiver) = watch::channel(Lookup::Pending);
    all.insert(key.clone(), lookup.clone());
    let (calls, followed, key) = (calls.clone(), followed.clone(), key.clone());
    tokio::spawn(async move {
        let watch = async {
            match key.kind {
                DataKind::ConfigMap => keep_current::<ConfigMap>(&calls, &key, &lookup).await,
                DataKind::Secret => keep_current::<Secret>(&calls, &key, &lookup).await,
            }
        };
        let unwanted = async {
            loop {
                lookup.closed().await;
                if matches!(*lookup.borrow(), Lookup::Found(_)) {
                    tokio::time::sleep(LINGER).await;
                }
                if lookup.is_closed() {
                    return;
                }
            }
        };
        tokio::select! { () = watch => {}, () = unwanted => {} }
        // Nothing has run since `is_closed`: the node's tasks share one thread.
        followed.lock().unwrap_or_else(PoisonError::into_inner).remove(&key);
    });
    receiver
}

/// Returns if the watch breaks while no pod wants the object, since the node may not then renew it.
async fn keep_current<K>(calls: &Calls, key: &DataKey, lookup: &watch::Sender<Lookup>)
where
    K: Resource<DynamicType = (), Scope = NamespaceResourceScope> + Into<Data>,
    K: Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let began = Instant::now();
    let found = |object: K| Lookup::Found(Arc::new(object.into()));
    let mut changes = calls.changes(
        Api::<K>::namespaced(calls.client.clone(), &key.namespace),
        &format!("metadata.name={}", key.name),
    );
    while let Some(change) = changes.next().await {
        let new = match change {
            Change::All(mut all) => all.pop().map_or(Lookup::Missing, found),
            Change::Put(object) => found(object),
            Change::Gone(_) => Lookup::Missing,
            Change::Failed(_) if lookup.is_closed() => return,
            // What was last seen serves better than nothing while the API server is away.
            Change::Failed(_)
                if began.elapsed() < DOUBT
                    || matches!(*lookup.borrow(), Lookup::Found(_) | Lookup::Missing) =>
            {
                continue;
            }
            Change::Failed(fault) => Lookup::Failed(fault),
        };
        lookup.send_if_modified(|old| std::mem::replace(old, new) != *old);
    }
}
