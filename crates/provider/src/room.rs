//! How the room of nodes that several tenants share is divided between them.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use crate::{Share, lock};

/// One tenant's view of it.
#[derive(Clone)]
pub struct Room {
    /// That of each node.
    pub capacity: Share,
    /// The most that this tenant may have of a node.
    quota: Share,
    tenant: usize,
    /// What each tenant's pods request, by node.
    taken: Arc<Mutex<HashMap<String, BTreeMap<usize, Share>>>>,
}

/// A pod's part, which is free again once this is dropped.
pub struct Claim {
    room: Room,
    node: String,
    share: Share,
}

impl Room {
    pub fn new(capacity: Share) -> Self {
        Self { capacity, quota: capacity, tenant: 0, taken: Arc::default() }
    }

    /// The same room for the tenant with that number, from 1.
    pub fn for_tenant(&self, tenant: usize, quota: Share) -> Self {
        Self { tenant, quota, ..self.clone() }
    }

    pub(crate) fn is_shared(&self) -> bool {
        Arc::strong_count(&self.taken) > 1
    }

    /// What the other tenants' pods leave of `node`, up to the quota.
    pub(crate) fn allocatable(&self, node: &str) -> Share {
        let taken = lock(&self.taken);
        let others = taken.get(node).into_iter().flatten().filter(|(it, _)| **it != self.tenant);
        let left = others.fold(self.capacity, |left, (_, &share)| each(left, share, less));
        each(left, self.quota, i64::min)
    }

    pub(crate) fn claim(&self, node: String, share: Share) -> Claim {
        // A pod that names its node may ask for anything, and the sums must not overflow.
        let claim = Claim { room: self.clone(), node, share: each(share, self.capacity, i64::min) };
        claim.apply(i64::saturating_add);
        claim
    }
}

impl Claim {
    fn apply(&self, change: fn(i64, i64) -> i64) {
        let mut taken = lock(&self.room.taken);
        let sum = taken.entry(self.node.clone()).or_default().entry(self.room.tenant).or_default();
        *sum = each(*sum, self.share, change);
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.apply(less);
    }
}

fn less(amount: i64, taken: i64) -> i64 {
    (amount - taken).max(0)
}

fn each(Share(one): Share, Share(other): Share, join: fn(i64, i64) -> i64) -> Share {
    Share(std::array::from_fn(|index| join(one[index], other[index])))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tenant_is_offered_what_the_others_leave_up_to_its_quota() {
        let system = Room::new(Share([4000, 100, 100, 10]));
        let red = system.for_tenant(1, Share([3500, 50, 100, 10]));
        let ours = red.claim("a".into(), Share([500, 10, 0, 1]));
        let theirs = system.claim("a".into(), Share([1000, 20, 0, 1]));
        assert_eq!(red.allocatable("a"), Share([3000, 50, 100, 9]));
        assert_eq!(system.allocatable("a"), Share([3500, 90, 100, 9]));
        assert_eq!(system.allocatable("b"), system.capacity);
        drop((ours, theirs));
        assert_eq!(system.allocatable("a"), system.capacity);
    }
}
