//! A copy of what one reader needs from the objects of one kind.

use std::collections::BTreeMap;
use std::fmt::{self, Debug};

use futures::StreamExt;
use futures::stream::BoxStream;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use crate::{Change, changes};

/// An object's place among its kind. The namespace is empty for a kind that has none.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Name {
    pub namespace: String,
    pub name: String,
}

impl Name {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.into(), name: name.into() }
    }

    pub fn of(object: &impl ResourceExt) -> Self {
        Self { namespace: object.namespace().unwrap_or_default(), name: object.name_any() }
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => f.write_str(&self.name),
            namespace => write!(f, "{namespace}/{}", self.name),
        }
    }
}

/// It moves only while [`changed`](Self::changed) is awaited.
pub struct Mirror<V> {
    changes: BoxStream<'static, Change<(Name, Option<V>)>>,
    objects: BTreeMap<Name, V>,
    is_listed: bool,
}

impl<V: PartialEq + 'static> Mirror<V> {
    /// Keeps the `digest` of each object that has one. An edit that leaves it alone wakes nobody.
    pub fn all<K>(api: Api<K>, digest: fn(K) -> Option<V>) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        Self::selected(api, "", digest)
    }

    /// Watches only the object `name`, which takes a right to that name alone.
    pub fn one<K>(api: Api<K>, name: &str, digest: fn(K) -> Option<V>) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let name = name.replace('\\', r"\\").replace(',', r"\,").replace('=', r"\=");
        Self::selected(api, &format!("metadata.name={name}"), digest)
    }

    fn selected<K>(api: Api<K>, fields: &str, digest: fn(K) -> Option<V>) -> Self
    where
        K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let entry = move |object: K| (Name::of(&object), digest(object));
        let changes = changes(api, fields).map(move |change| match change {
            Change::All(objects) => Change::All(objects.into_iter().map(entry).collect()),
            Change::Put(object) => Change::Put(entry(object)),
            Change::Gone(object) => Change::Gone((Name::of(&object), None)),
            Change::Failed(fault) => Change::Failed(fault),
        });
        Self { changes: changes.boxed(), objects: BTreeMap::new(), is_listed: false }
    }

    pub fn objects(&self) -> &BTreeMap<Name, V> {
        &self.objects
    }

    /// Until it is, an absent object may well exist.
    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    pub async fn listed(&mut self) {
        if !self.is_listed {
            self.changed().await;
        }
    }

    /// Waits for the first list or a change, and gives what each changed object was before. It
    /// loses nothing if it is dropped.
    pub async fn changed(&mut self) -> Vec<(Name, Option<V>)> {
        loop {
            let entries = match self.changes.next().await.expect("a watch never ends") {
                Change::All(listed) => {
                    let gone = self.objects.keys().map(|name| (name.clone(), None));
                    let mut entries: BTreeMap<_, _> = gone.collect();
                    entries.extend(listed);
                    entries
                }
                Change::Put(entry) | Change::Gone(entry) => [entry].into(),
                Change::Failed(fault) => {
                    tracing::warn!("{fault}");
                    continue;
                }
            };
            let changed: Vec<_> =
                entries.into_iter().filter_map(|(name, new)| self.set(name, new)).collect();
            if !std::mem::replace(&mut self.is_listed, true) || !changed.is_empty() {
                return changed;
            }
        }
    }

    fn set(&mut self, name: Name, new: Option<V>) -> Option<(Name, Option<V>)> {
        if self.objects.get(&name) == new.as_ref() {
            return None;
        }
        let old = match new {
            Some(new) => self.objects.insert(name.clone(), new),
            None => self.objects.remove(&name),
        };
        Some((name, old))
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn only_a_real_change_wakes_the_reader_and_a_new_list_reveals_what_went() {
        let entry = |name, value| (Name::new("shop", name), Some(value));
        let changes = [
            Change::All(vec![]),
            Change::Put(entry("a", 1)),
            Change::Put(entry("a", 1)),
            Change::Put(entry("b", 1)),
            Change::All(vec![entry("b", 1), entry("c", 1)]),
            Change::Gone((Name::new("shop", "never seen"), None)),
        ];
        let changes = futures::stream::iter(changes).chain(futures::stream::pending()).boxed();
        let mut mirror = Mirror { changes, objects: BTreeMap::new(), is_listed: false };
        let word = |(name, old): (Name, Option<u8>)| format!("{name} was {old:?}. ");
        let woken: Vec<String> = std::iter::from_fn(|| mirror.changed().now_or_never())
            .map(|changed| changed.into_iter().map(word).collect())
            .collect();
        assert_eq!(
            woken,
            ["", "shop/a was None. ", "shop/b was None. ", "shop/a was Some(1). shop/c was None. "]
        );
    }
}
