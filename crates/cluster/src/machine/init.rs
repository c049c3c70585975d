//! `berth init`: the first server of a cluster, or a change to the settings of one that exists.

use std::net::SocketAddrV4;
use std::path::Path;

use berth_fault::{Code, Fault};
use berth_state::Durability;

use super::settings::conflict;
use super::snapshot::Snapshot;
use super::spec::{Shared, Spec};
use super::{Machine, Outcome, Plan, checks, reset};
use crate::files;
use crate::pki::Pki;
use crate::ranges::{self, HostNetworks};
use crate::supervisor::API_PORT;
use crate::{Interrupt, Progress};

/// Pods and Services have their addresses by these.
const FIXED: [&str; 3] = ["podRange", "serviceRange", "network"];

impl Machine {
    /// Returns when the API is steadily ready, and a pod can start. With a `snapshot`, this machine
    /// becomes the only server of the cluster that was saved there.
    pub async fn init(
        &self,
        plan: Plan<'_>,
        snapshot: Option<&Path>,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<Outcome, Fault> {
        let work = async {
            progress(Progress::Phase("Checking this machine".into()));
            let old = self.stored()?;
            if old.as_ref().is_some_and(|old| !old.is_server()) {
                return Err(Fault::new(
                    Code::MachineNotJoined,
                    "this machine is a worker of a cluster",
                )
                .fix("to start a new cluster here, run `berth reset` first"));
            }
            let snapshot = snapshot.map(Snapshot::open).transpose()?;
            let before =
                snapshot.as_ref().map(|it| &it.shared).or(old.as_ref().map(|old| &old.shared));
            let mut spec = self.draft(&plan, old.as_ref(), before).await?;
            let kept = old.as_ref().and_then(|old| old.programs.as_ref());
            let (programs, versions) = plan.obtain(kept, &spec.shared, progress).await?;
            if kept != Some(&programs) {
                spec.shared.versions = Some(versions);
            }
            spec.programs = Some(programs);
            if before != Some(&spec.shared) {
                spec.shared.advance();
            }
            match &snapshot {
                Some(snapshot) => self.restore(snapshot, &mut spec, progress).await?,
                None if old.is_none() => {
                    Pki::create(&self.home.pki_folder())?;
                    files::write_secret(&self.founding_mark(), "", Durability::Durable)?;
                }
                None => {}
            }
            self.launch(&spec, snapshot.is_some(), progress).await
        };
        self.attempt(work, plan.release_leases, progress, interrupt).await
    }

    /// The checked record, which lacks only its programs. `before` is the cluster as it was.
    async fn draft(
        &self,
        plan: &Plan<'_>,
        old: Option<&Spec>,
        before: Option<&Shared>,
    ) -> Result<Spec, Fault> {
        let own = plan.wishes.own(old.map(|old| &old.own), None).await?;
        let mut shared = plan.wishes.shared(before.unwrap_or(&Shared::default()));
        let mut faults = plan.wishes.contradictions(&shared);
        match before {
            Some(before) => {
                let fixed =
                    before.differences(&shared).into_iter().filter(|(key, _)| FIXED.contains(key));
                faults.extend(fixed.map(|(key, value)| {
                    conflict(format!("the cluster's {key} is {value}, and cannot change"))
                        .fix("leave it out, or run `berth reset` and make a new cluster")
                }));
            }
            None => match ranges::choose(
                shared.pod_range,
                shared.service_range,
                &HostNetworks::read().await?,
            ) {
                Ok((pods, services)) => {
                    (shared.pod_range, shared.service_range) = (Some(pods), Some(services))
                }
                Err(fault) => {
                    // Or the checks of the host would tell of it again.
                    (shared.pod_range, shared.service_range) = (None, None);
                    faults.push(fault);
                }
            },
        }
        let spec = Spec {
            entry: old.map_or(SocketAddrV4::new(own.address, API_PORT), |old| old.entry),
            programs: None,
            environment: Spec::environment(old),
            is_foreign: false,
            docker_config: old.map_or(&plan.docker_config, |old| &old.docker_config).clone(),
            owner: plan.owner.or(old.and_then(|old| old.owner)),
            was_forwarding: old.map_or_else(reset::is_forwarding, |old| old.was_forwarding),
            own,
            shared,
        };
        if old.is_none() {
            faults.extend(self.check_host(&spec, true).await?);
        }
        if let Some(address) = spec
            .shared
            .floating_address
            .filter(|&new| old.and_then(|old| old.shared.floating_address) != Some(new))
        {
            match checks::can_float(address, spec.own.address).await {
                Ok(()) => faults.extend(checks::floating_address_is_free(address).await.err()),
                Err(fault) => faults.push(fault),
            }
        }
        checks::all_of(faults).map(|()| spec)
    }
}
