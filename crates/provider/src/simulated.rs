//! The provider that runs nothing, and says at once that every pod runs.

use std::collections::{HashMap, HashSet};
use std::net::{IpAddr, Ipv4Addr};
use std::sync::Mutex;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::quoted;
use berth_network::Ipv4Net;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

use crate::report::{containers, is_sidecar, restart_policy};
use crate::{Instance, Provider, Report, State, lock};

/// How long a pod that is not restarted runs, before it succeeds.
const LIFETIME: &str = "berth/simulated-lifetime";

pub struct Simulated {
    range: Ipv4Net,
    addresses: Mutex<Addresses>,
}

#[derive(Default)]
struct Addresses {
    by_uid: HashMap<String, Ipv4Addr>,
    taken: HashSet<Ipv4Addr>,
    /// How far into the range the last one was.
    last: u32,
}

impl Simulated {
    /// Reserved for benchmarks, so no real pod or host should be in it.
    pub const RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15);

    pub fn new(range: Ipv4Net) -> Self {
        Self { range, addresses: Mutex::default() }
    }

    fn address(&self, uid: &str) -> Result<Ipv4Addr, Fault> {
        let mut addresses = lock(&self.addresses);
        if let Some(&address) = addresses.by_uid.get(uid) {
            return Ok(address);
        }
        let size = self.range.hostmask().to_bits().saturating_sub(1);
        for _ in 0..size {
            addresses.last = addresses.last % size + 1;
            let address = Ipv4Addr::from_bits(self.range.network().to_bits() + addresses.last);
            if addresses.taken.insert(address) {
                addresses.by_uid.insert(uid.into(), address);
                return Ok(address);
            }
        }
        Err(Fault::new(Code::AddressRangeFull, "the simulated nodes have no free pod address")
            .evidence(format!("{} has {size}", self.range))
            .fix("give --pod-cidr a wider range"))
    }
}

impl Provider for Simulated {
    const NAME: &str = "simulated";
    const TAINT_VALUE: &str = "simulated";

    fn period(&self) -> Duration {
        Duration::from_secs(2)
    }

    fn adopt(&self, uid: &str, address: IpAddr) {
        let mut addresses = lock(&self.addresses);
        if let IpAddr::V4(address) = address {
            addresses.taken.insert(address);
            addresses.by_uid.insert(uid.into(), address);
        }
    }

    async fn run(&self, pod: &Pod) -> Result<Report, Fault> {
        let left = match time_left(pod, Timestamp::now()) {
            Ok(left) => left,
            Err(fault) => return Ok(Report::held(fault, None)),
        };
        let (uid, is_over) = (pod.uid().unwrap_or_default(), left == Some(Duration::ZERO));
        let instances = containers(pod).map(|(container, is_init)| Instance {
            id: Some(format!("simulated://{uid}-{}", container.name)),
            image: None,
            state: match is_over || is_init && !is_sidecar(container) {
                true => State::Exited(Some(0)),
                false => State::Running,
            },
        });
        Ok(Report {
            addresses: vec![self.address(&uid)?.into()],
            instances: instances.collect(),
            recheck: left.filter(|_| !is_over),
            ..Report::default()
        })
    }

    async fn remove(&self, uid: &str) -> Result<bool, Fault> {
        let mut addresses = lock(&self.addresses);
        if let Some(address) = addresses.by_uid.remove(uid) {
            addresses.taken.remove(&address);
        }
        Ok(true)
    }

    async fn holdings(&self) -> Result<Vec<String>, Fault> {
        Ok(Vec::new())
    }
}

/// `None` for a pod that runs until it is deleted.
fn time_left(pod: &Pod, now: Timestamp) -> Result<Option<Duration>, Fault> {
    let Some(text) = pod.annotations().get(LIFETIME) else { return Ok(None) };
    let refusal = |why: String, fix| {
        let summary = format!("berth cannot honour the annotation {LIFETIME}");
        Fault::new(Code::UnsupportedPodField, summary).evidence(why).fix(fix)
    };
    let lifetime = text.parse::<SignedDuration>().ok().filter(|time| !time.is_negative());
    let lifetime = lifetime.ok_or_else(|| {
        refusal(format!("{} is not a length of time", quoted(text)), "write it as 90s or 5m")
    })?;
    if restart_policy(pod) == "Always" {
        return Err(refusal("restartPolicy is Always".into(), "set it to Never or OnFailure"));
    }
    let began = pod.status.as_ref().and_then(|status| status.start_time.as_ref());
    let age = began.map_or(SignedDuration::ZERO, |began| now.duration_since(began.0));
    Ok(Some(lifetime.saturating_sub(age).try_into().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn no_address_is_given_twice_and_a_freed_one_is_given_again() {
        let provider = Simulated::new("10.0.0.0/30".parse().unwrap());
        provider.adopt("old", [10, 0, 0, 1].into());
        assert_eq!(provider.address("new"), Ok([10, 0, 0, 2].into()));
        assert_eq!(provider.address("late").unwrap_err().code, Code::AddressRangeFull);
        assert_eq!(provider.remove("old").now_or_never(), Some(Ok(true)));
        assert_eq!(provider.address("late"), Ok([10, 0, 0, 1].into()));
    }
}
