//! The objects of one kind, and for each follower, those that have changed since it last looked.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

pub use berth_daemon::Name;
use berth_fault::Fault;
use tokio::sync::{Notify, watch};

use super::slim::{Viewed, slim};

/// How far a table can be believed.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum Listing {
    /// It is empty only because the source has not answered. What an earlier daemon left in the
    /// kernel is the better guess.
    #[default]
    Pending,
    Complete,
    /// The node may not read this kind.
    Refused(Fault),
}

/// The net effect of any number of edits to one object.
pub struct Change<K> {
    pub name: Name,
    pub old: Option<Arc<K>>,
    pub new: Option<Arc<K>>,
}

pub struct Table<K> {
    state: Mutex<State<K>>,
    followers: watch::Sender<usize>,
}

struct State<K> {
    objects: BTreeMap<Name, Arc<K>>,
    listing: Listing,
    inboxes: Vec<Weak<Inbox<K>>>,
}

struct Inbox<K> {
    /// Each object that has changed, as the follower last saw it.
    seen: Mutex<BTreeMap<Name, Option<Arc<K>>>>,
    wake: Notify,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<K> Default for Table<K> {
    fn default() -> Self {
        let state =
            State { objects: BTreeMap::new(), listing: Listing::Pending, inboxes: Vec::new() };
        Self { state: state.into(), followers: watch::Sender::default() }
    }
}

/// For readers.
impl<K> Table<K> {
    pub fn listing(&self) -> Listing {
        lock(&self.state).listing.clone()
    }

    pub fn get(&self, name: &Name) -> Option<Arc<K>> {
        lock(&self.state).objects.get(name).cloned()
    }

    pub fn all(&self) -> Vec<Arc<K>> {
        lock(&self.state).objects.values().cloned().collect()
    }

    pub fn in_namespace(&self, namespace: &str) -> Vec<Arc<K>> {
        let state = lock(&self.state);
        let onward = state.objects.range(Name::new(namespace, "")..);
        let within = onward.take_while(|(name, _)| name.namespace == namespace);
        within.map(|(_, object)| object.clone()).collect()
    }

    /// Has the source keep this table true while the follower lives. All that is here already
    /// comes as its first changes.
    pub fn follow(&self) -> Follower<'_, K> {
        let mut state = lock(&self.state);
        let seen: BTreeMap<_, _> = state.objects.keys().map(|name| (name.clone(), None)).collect();
        let inbox = Arc::new(Inbox { seen: seen.into(), wake: Notify::new() });
        if state.listing != Listing::Pending {
            inbox.wake.notify_one();
        }
        state.inboxes.retain(|inbox| inbox.strong_count() > 0);
        state.inboxes.push(Arc::downgrade(&inbox));
        self.followers.send_modify(|count| *count += 1);
        Follower { table: self, inbox }
    }

    /// Waits until the source has listed the kind, or has been refused.
    pub async fn listed(&self) {
        let follower = self.follow();
        while self.listing() == Listing::Pending {
            follower.changed().await;
        }
    }
}

/// For the source.
impl<K: Viewed> Table<K> {
    pub fn put(&self, object: K) {
        lock(&self.state).set(Name::of(&object), Some(slim(object)));
    }

    pub fn remove(&self, name: Name) {
        lock(&self.state).set(name, None);
    }

    /// Takes the whole list.
    pub fn replace(&self, objects: impl IntoIterator<Item = K>) {
        let listed: BTreeMap<Name, K> =
            objects.into_iter().map(|object| (Name::of(&object), slim(object))).collect();
        let mut state = lock(&self.state);
        let gone = state.objects.keys().filter(|name| !listed.contains_key(name));
        gone.cloned().collect::<Vec<_>>().into_iter().for_each(|name| state.set(name, None));
        listed.into_iter().for_each(|(name, object)| state.set(name, Some(object)));
        state.set_listing(Listing::Complete);
    }

    /// What was listed before stays, and stays believed: stale is better than nothing.
    pub fn refuse(&self, fault: Fault) {
        let mut state = lock(&self.state);
        if state.listing == Listing::Pending {
            state.set_listing(Listing::Refused(fault));
        }
    }

    /// Runs `fill` whenever the table has followers, and empties the table when the last one goes.
    pub async fn fill_on_demand(&self, fill: impl AsyncFn()) {
        let mut followers = self.followers.subscribe();
        loop {
            _ = followers.wait_for(|&count| count > 0).await;
            tokio::select! {
                () = fill() => return,
                _ = followers.wait_for(|&count| count == 0) => {}
            }
            self.replace([]);
            lock(&self.state).listing = Listing::Pending;
        }
    }
}

impl<K: PartialEq> State<K> {
    fn set(&mut self, name: Name, new: Option<K>) {
        if self.objects.get(&name).map(Arc::as_ref) == new.as_ref() {
            return;
        }
        let old = match new {
            Some(new) => self.objects.insert(name.clone(), new.into()),
            None => self.objects.remove(&name),
        };
        for inbox in self.inboxes.iter().filter_map(Weak::upgrade) {
            lock(&inbox.seen).entry(name.clone()).or_insert_with(|| old.clone());
            inbox.wake.notify_one();
        }
    }

    fn set_listing(&mut self, listing: Listing) {
        if std::mem::replace(&mut self.listing, listing) != self.listing {
            self.inboxes.iter().filter_map(Weak::upgrade).for_each(|inbox| inbox.wake.notify_one());
        }
    }
}

pub struct Follower<'a, K> {
    table: &'a Table<K>,
    inbox: Arc<Inbox<K>>,
}

impl<K> Follower<'_, K> {
    /// Waits for a change to an object or to the listing. It may return when there is none.
    pub async fn changed(&self) {
        self.inbox.wake.notified().await;
    }

    /// All that has changed since the last call. Its cost does not depend on the table's size.
    pub fn take(&self) -> Vec<Change<K>> {
        let state = lock(&self.table.state);
        let seen = std::mem::take(&mut *lock(&self.inbox.seen));
        (seen.into_iter())
            .map(|(name, old)| Change { new: state.objects.get(&name).cloned(), name, old })
            .filter(|change| change.old.is_some() || change.new.is_some())
            .collect()
    }
}

impl<K> Drop for Follower<'_, K> {
    fn drop(&mut self) {
        self.table.followers.send_modify(|count| *count -= 1);
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use k8s_openapi::api::core::v1::Service;
    use kube::ResourceExt;
    use serde_json::json;

    use super::*;

    fn service(name: &str, address: &str) -> Service {
        let metadata = json!({"namespace": "shop", "name": name, "resourceVersion": address});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"clusterIP": address}}))
            .unwrap()
    }

    fn taken(follower: &Follower<Service>) -> String {
        let address = |service: Option<Arc<Service>>| {
            service.and_then(|service| service.spec.clone()?.cluster_ip).unwrap_or_default()
        };
        let word =
            |Change { name, old, new }| format!("{}:{}>{} ", name.name, address(old), address(new));
        follower.take().into_iter().map(word).collect()
    }

    #[test]
    fn a_follower_gets_the_net_effect_of_what_it_missed() {
        let table = Table::default();
        table.replace([service("a", "1"), service("b", "1")]);
        let follower = table.follow();
        assert_eq!(taken(&follower), "a:>1 b:>1 ");

        table.put(service("a", "2"));
        table.put(service("c", "1"));
        table.replace([service("a", "3"), service("b", "1")]);
        assert_eq!(taken(&follower), "a:1>3 ");
        assert_eq!((table.in_namespace("shop").len(), table.in_namespace("sho").len()), (2, 0));
    }

    #[test]
    fn an_edit_to_what_is_not_kept_wakes_nobody() {
        let table = Table::default();
        table.replace([service("a", "1")]);
        let follower = table.follow();
        assert!(follower.changed().now_or_never().is_some());

        let mut annotated = service("a", "1");
        annotated.annotations_mut().insert("note".into(), "new".into());
        table.put(annotated);
        assert!(follower.changed().now_or_never().is_none());
    }

    #[test]
    fn a_table_is_filled_only_while_it_is_followed() {
        let table = Table::default();
        let mut source = Box::pin(table.fill_on_demand(async || {
            table.replace([service("a", "1")]);
            std::future::pending().await
        }));
        let mut state = || {
            assert!((&mut source).now_or_never().is_none());
            (table.all().len(), table.listing())
        };
        assert_eq!(state(), (0, Listing::Pending));
        let follower = table.follow();
        assert_eq!(state(), (1, Listing::Complete));
        drop(follower);
        assert_eq!(state(), (0, Listing::Pending));
    }
}
