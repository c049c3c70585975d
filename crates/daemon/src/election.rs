//! Chooses one of several programs to act, by a Lease.
//!
//! A holder is judged by how long its Lease has gone unchanged on our own clock, and never by the
//! times that it wrote, so clocks need not agree.

use std::convert::Infallible;
use std::time::Duration;

use berth_fault::Fault;
use k8s_openapi::api::coordination::v1::{Lease, LeaseSpec};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use k8s_openapi::jiff::Timestamp;
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::fault;

pub struct Election {
    leases: Api<Lease>,
    lease: &'static str,
    candidate: Candidate,
}

impl Election {
    /// For `lease` in `kube-system`, which others take once it has gone unchanged for `term` seconds.
    pub fn new(client: Client, lease: &'static str, term: u16, name: String) -> Self {
        let candidate = Candidate { name, term, seen: None };
        Self { leases: Api::namespaced(client, "kube-system"), lease, candidate }
    }

    fn part_of_term(&self, fifteenths: f32) -> Duration {
        Duration::from_secs_f32(f32::from(self.candidate.term) * fifteenths / 15.0)
    }

    /// Runs `work` for each spell as the leader, and drops it when that ends.
    pub async fn while_leading<F: Future>(mut self, work: impl Fn() -> F) -> Infallible {
        loop {
            let since = self.win().await;
            tracing::info!("{} leads", self.candidate.name);
            tokio::select! {
                _ = work() => {}
                () = self.hold(since) => tracing::warn!("the lease could not be renewed"),
            }
        }
    }

    /// Returns when the try that succeeded began.
    async fn win(&mut self) -> Instant {
        loop {
            let began = Instant::now();
            let limit = self.part_of_term(5.0);
            match timeout(limit, self.claim()).await {
                Ok(Ok(true)) => return began,
                Ok(Ok(false)) => {}
                Ok(Err(fault)) => tracing::warn!("{fault}"),
                Err(_) => tracing::warn!("the API server did not answer in {limit:?}"),
            }
            sleep(self.part_of_term(1.0)).await;
        }
    }

    async fn hold(&mut self, mut since: Instant) {
        loop {
            sleep(self.part_of_term(2.5)).await;
            // Well before anyone may take the lease.
            match timeout_at(since + self.part_of_term(10.0), self.win()).await {
                Ok(renewed) => since = renewed,
                Err(_) => return,
            }
        }
    }

    /// Takes or renews the lease. Of two that try at once, the API server refuses one.
    async fn claim(&mut self) -> Result<bool, Fault> {
        let found = self
            .leases
            .get_opt(self.lease)
            .await
            .map_err(|error| fault("read the lease", &error))?;
        let (exists, mut lease) = (found.is_some(), found.unwrap_or_default());
        lease.spec = self.candidate.bid(lease.spec.unwrap_or_default(), Instant::now());
        if lease.spec.is_none() {
            return Ok(false);
        }
        lease.metadata.name = Some(self.lease.into());
        let written = match exists {
            true => self.leases.replace(self.lease, &PostParams::default(), &lease).await,
            false => self.leases.create(&PostParams::default(), &lease).await,
        };
        match written {
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(false),
            written => written.map(|_| true).map_err(|error| fault("write the lease", &error)),
        }
    }
}

struct Candidate {
    name: String,
    term: u16,
    /// The lease, and when it was first seen to be so.
    seen: Option<(LeaseSpec, Instant)>,
}

impl Candidate {
    /// What to write, unless the lease is another's.
    fn bid(&mut self, mut lease: LeaseSpec, now: Instant) -> Option<LeaseSpec> {
        self.seen.take_if(|(seen, _)| *seen != lease);
        let &mut (_, since) = self.seen.get_or_insert_with(|| (lease.clone(), now));
        let time = Some(MicroTime(Timestamp::now()));
        let holder = lease.holder_identity.replace(self.name.clone()).unwrap_or_default();
        if holder != self.name {
            let term = lease.lease_duration_seconds.unwrap_or_default().unsigned_abs();
            if !holder.is_empty() && now < since + Duration::from_secs(term.into()) {
                return None;
            }
            lease.acquire_time.clone_from(&time);
        }
        let lease_duration_seconds = Some(self.term.into());
        Some(LeaseSpec { renew_time: time, lease_duration_seconds, ..lease })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rival_waits_a_whole_term_after_the_last_renewal_and_a_namesake_does_not() {
        let candidate = |name: &str| Candidate { name: name.into(), term: 30, seen: None };
        let began = Instant::now();
        let at = |seconds| began + Duration::from_secs(seconds);
        let first = candidate("a").bid(LeaseSpec::default(), at(0)).unwrap();
        let renewed = LeaseSpec { renew_time: Some(MicroTime(Timestamp::MIN)), ..first.clone() };

        let mut rival = candidate("b");
        assert_eq!(rival.bid(first.clone(), at(0)), None);
        assert_eq!(rival.bid(renewed.clone(), at(29)), None);
        assert_eq!(rival.bid(renewed.clone(), at(58)), None);
        assert_eq!(rival.bid(renewed, at(59)).unwrap().holder_identity.unwrap(), "b");

        let again = candidate("a").bid(first.clone(), at(1)).unwrap();
        assert_eq!(again.acquire_time, first.acquire_time);
    }
}
