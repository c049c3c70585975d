//! How little of each resource is too little: the kubelet's `--eviction-hard`.

use std::collections::BTreeMap;
use std::str::FromStr;

use crate::host::Supply;
use crate::pressure::Pressure;

/// In the order in which shortages are dealt with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Signal {
    Memory,
    NodeBytes,
    NodeInodes,
    ImageBytes,
    ImageInodes,
    ProcessIds,
}

impl Signal {
    const ALL: [Self; 6] = [
        Self::Memory,
        Self::NodeBytes,
        Self::NodeInodes,
        Self::ImageBytes,
        Self::ImageInodes,
        Self::ProcessIds,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory.available",
            Self::NodeBytes => "nodefs.available",
            Self::NodeInodes => "nodefs.inodesFree",
            Self::ImageBytes => "imagefs.available",
            Self::ImageInodes => "imagefs.inodesFree",
            Self::ProcessIds => "pid.available",
        }
    }

    /// As a pod requests it, and an eviction's message names it.
    pub fn resource(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::NodeBytes | Self::ImageBytes => "ephemeral-storage",
            Self::NodeInodes | Self::ImageInodes => "inodes",
            Self::ProcessIds => "pids",
        }
    }

    pub fn pressure(self) -> Pressure {
        match self {
            Self::Memory => Pressure::Memory,
            Self::ProcessIds => Pressure::ProcessIds,
            _ => Pressure::Disk,
        }
    }

    /// The kubelet's plain 10% of a disk would count a workstation with 90 GB free as full.
    fn usual_floor(self, capacity: u64) -> u64 {
        match self {
            Self::Memory => 100 << 20,
            Self::NodeBytes | Self::ImageBytes => (capacity / 10).min(1 << 30),
            Self::NodeInodes | Self::ImageInodes => (capacity / 20).min(100_000),
            Self::ProcessIds => 100,
        }
    }
}

/// The thresholds that were set. Every other signal has its usual one.
#[derive(Clone, Debug, Default)]
pub struct Thresholds(BTreeMap<Signal, Floor>);

#[derive(Clone, Copy, Debug)]
enum Floor {
    Amount(u64),
    /// In thousandths of a percent.
    Share(u64),
}

const WHOLE: u64 = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shortage {
    pub signal: Signal,
    pub floor: u64,
    pub available: u64,
}

impl Thresholds {
    pub(crate) fn floor(&self, signal: Signal, capacity: u64) -> u64 {
        match self.0.get(&signal) {
            Some(&Floor::Amount(amount)) => amount,
            Some(&Floor::Share(share)) => (u128::from(capacity) * u128::from(share)
                / u128::from(WHOLE))
            .try_into()
            .unwrap_or(capacity),
            None => signal.usual_floor(capacity),
        }
    }

    /// A resource that cannot be measured, or has no capacity, is never short.
    pub(crate) fn shortages(&self, measure: impl Fn(Signal) -> Option<Supply>) -> Vec<Shortage> {
        let shortage = |signal| {
            let Supply { capacity, available } = measure(signal).filter(|it| it.capacity > 0)?;
            let floor = self.floor(signal, capacity);
            (available < floor).then_some(Shortage { signal, floor, available })
        };
        Signal::ALL.into_iter().filter_map(shortage).collect()
    }
}

impl FromStr for Thresholds {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let threshold = |text: &str| {
            let (name, floor) = (text.trim().split_once('<'))
                .ok_or_else(|| format!("{text:?} is not like memory.available<100Mi"))?;
            let signal = Signal::ALL.into_iter().find(|signal| signal.name() == name);
            let signal = signal.ok_or_else(|| {
                format!("{name:?} is none of {}", Signal::ALL.map(Signal::name).join(", "))
            })?;
            let parsed = Floor::parse(floor);
            Ok((signal, parsed.ok_or_else(|| format!("{floor:?} is no quantity or percentage"))?))
        };
        let all = text.split(',').filter(|text| !text.is_empty());
        all.map(threshold).collect::<Result<_, _>>().map(Self)
    }
}

impl Floor {
    fn parse(text: &str) -> Option<Self> {
        let amount = |text| berth_manifest::quantity::parse(text).ok();
        match text.strip_suffix('%') {
            Some(percent) => {
                let share = amount(percent)?.millis().try_into().ok()?;
                (share <= WHOLE).then_some(Self::Share(share))
            }
            None => amount(text)?.units().try_into().ok().map(Self::Amount),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[track_caller]
    fn check(flag: &str, available: u64, expected: &[&str]) {
        let supply = Supply { capacity: 1 << 40, available };
        let shortages = flag.parse::<Thresholds>().unwrap().shortages(|_| Some(supply));
        assert_eq!(Vec::from_iter(shortages.iter().map(|each| each.signal.name())), expected);
    }

    #[test]
    fn a_threshold_replaces_only_its_own_default() {
        check("", 1 << 30, &[]);
        check("", (1 << 30) - 1, &["nodefs.available", "imagefs.available"]);
        check(
            "imagefs.available<0,memory.available<1Gi",
            1 << 29,
            &["memory.available", "nodefs.available"],
        );
        check("pid.available<12.5%", 1 << 37, &[]);
        check("pid.available<12.5%", (1 << 37) - 1, &["pid.available"]);
    }

    #[test]
    fn refuses_what_it_cannot_read() {
        for floor in ["", ">1Gi", "<", "<-1", "<101%", "<lots", "<1Gi,swap.available<1"] {
            assert!(format!("memory.available{floor}").parse::<Thresholds>().is_err(), "{floor}");
        }
    }
}
