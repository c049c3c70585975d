//! A tenant's persistent volumes, which count against no pod and which no eviction frees. Unchecked,
//! one that fills the disk would have every other tenant's pods evicted in turn.

use super::Signal;
use crate::key::TenantName;
use crate::node::Node;
use crate::stats::disk::Footprint;
use crate::tenancy::Premises;
use crate::volume::provisioned;

/// All that one tenant other than `system` keeps there, in the unit of the signal.
pub struct Hoard {
    tenant: TenantName,
    amount: u64,
}

impl Hoard {
    /// Walks the volumes, so it blocks.
    pub fn largest(node: &Node, signal: Signal) -> Option<Self> {
        let measure: fn(Footprint) -> u64 = match signal {
            Signal::NodeBytes | Signal::ImageBytes => |used| used.bytes,
            Signal::NodeInodes | Signal::ImageInodes => |used| used.inodes,
            Signal::Memory | Signal::ProcessIds => return None,
        };
        let hoard = |Premises { tenant, .. }: Premises| {
            let amount = measure(Footprint::of(&provisioned::folder(&node.folder, &tenant)));
            Self { tenant, amount }
        };
        Premises::all(node).into_iter().map(hoard).max_by_key(|hoard| hoard.amount)
    }

    /// Whether a pod is another tenant's, and has too little beside this to be worth evicting.
    pub fn excuses(&self, tenant: &TenantName, used: u64) -> bool {
        *tenant != self.tenant && used < self.amount / 100
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_small_pods_of_others_are_excused() {
        let [a, b] = ["a", "b"].map(|name| TenantName::guest(name).unwrap());
        let hoard = Hoard { tenant: a.clone(), amount: 1000 };
        let excused = [(&a, 0), (&b, 9), (&b, 10)].map(|(whose, used)| hoard.excuses(whose, used));
        assert_eq!(excused, [false, true, false]);
    }
}
