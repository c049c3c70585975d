//! The Node's pressure conditions: which hold, and for how long after their cause has gone.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::node::Node;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pressure {
    Memory,
    Disk,
    ProcessIds,
}

pub type Pressures = BTreeSet<Pressure>;

/// As last measured, which costs nothing to ask.
pub fn present(node: &Node) -> Pressures {
    node.pressures.borrow().clone()
}

impl Pressure {
    pub const ALL: [Self; 3] = [Self::Memory, Self::Disk, Self::ProcessIds];

    pub fn condition(self) -> &'static str {
        match self {
            Self::Memory => "MemoryPressure",
            Self::Disk => "DiskPressure",
            Self::ProcessIds => "PIDPressure",
        }
    }

    /// The condition's reason, which is the kubelet's, and its message.
    pub fn words(self, present: bool) -> (&'static str, &'static str) {
        match (self, present) {
            (Self::Memory, false) => {
                ("KubeletHasSufficientMemory", "the node has sufficient memory available")
            }
            (Self::Memory, true) => {
                ("KubeletHasInsufficientMemory", "the node has insufficient memory available")
            }
            (Self::Disk, false) => ("KubeletHasNoDiskPressure", "the node has no disk pressure"),
            (Self::Disk, true) => {
                ("KubeletHasDiskPressure", "the disk that holds berth's state is nearly full")
            }
            (Self::ProcessIds, false) => {
                ("KubeletHasSufficientPID", "the node has sufficient PID available")
            }
            (Self::ProcessIds, true) => {
                ("KubeletHasInsufficientPID", "the node is running out of process ids")
            }
        }
    }
}

/// Keeps a condition from flapping: an eviction ends a shortage, and the pod's successor would
/// otherwise be sent straight back to bring it on again.
pub struct History {
    transition: Duration,
    last_short: BTreeMap<Pressure, Instant>,
}

impl History {
    pub fn new(transition: Duration) -> Self {
        Self { transition, last_short: BTreeMap::new() }
    }

    /// Takes what is short `now`, and gives the conditions that hold.
    pub fn note(&mut self, short: impl IntoIterator<Item = Pressure>, now: Instant) -> Pressures {
        self.last_short.retain(|_, at| now - *at < self.transition);
        self.last_short.extend(short.into_iter().map(|pressure| (pressure, now)));
        self.last_short.keys().copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_begins_at_once_and_outlasts_its_latest_shortage() {
        let (mut history, origin) = (History::new(Duration::from_secs(10)), Instant::now());
        let readings = [(0, false), (1, true), (2, false), (9, true), (18, false), (19, false)];
        let holds = readings.map(|(second, short)| {
            let now = origin + Duration::from_secs(second);
            history.note(short.then_some(Pressure::Disk), now).contains(&Pressure::Disk)
        });
        assert_eq!(holds, [false, true, true, true, true, false]);
    }
}
