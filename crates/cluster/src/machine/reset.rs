//! `berth reset`. With `force`, no step needs the cluster to work, or the machine's records to be readable.

use std::path::Path;
use std::time::{Duration, Instant};

use berth_fault::{Code, Fault, OrFault};
use berth_network::{FloatingAddress, Namespace, Vpc};
use berth_runtime::Cgroup;
use berth_state::host_tag;
use futures::future::try_join_all;

use super::etcd::{Etcd, Member};
use super::mounts::unmount_all;
use super::spec::Spec;
use super::{Machine, ask, checks};
use crate::files::{self, OrCannot};
use crate::{Progress, ReleaseLeases};

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// For the other servers to agree that this one leaves.
const FAREWELL: Duration = Duration::from_secs(20);

pub fn is_forwarding() -> bool {
    std::fs::read_to_string(FORWARDING).is_ok_and(|value| value.trim() != "0")
}

impl Machine {
    /// Removes every process, mount, link, rule, cgroup and file of the machine's life in a cluster,
    /// except downloads. Can be repeated. Without `force`, it refuses to harm a cluster that lives on.
    pub async fn reset(
        &self,
        force: bool,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        let _lock = self.lock()?;
        // Otherwise the node's folder may be that of a plain `berth node`.
        if self.is_joined() {
            if let Ok(Some(spec)) = self.stored()
                && !spec.is_server()
            {
                let advice = format!(
                    "a node may not delete its own Node. Run: kubectl delete node {}",
                    spec.own.name
                );
                progress(Progress::Warning(advice));
            }
            self.dismantle(force, release_leases, progress).await?;
        }
        files::remove(&self.home.0)
    }

    /// Removes all but the logs. After a failure the machine's record stays, for another try.
    pub(super) async fn dismantle(
        &self,
        force: bool,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        let forced = |fault: Fault| match force {
            true => {
                progress(Progress::Warning(Fault { fix: None, ..fault }.to_string()));
                Ok(())
            }
            false => Err(Fault {
                fix: fault.fix.map(|fix| format!("{fix}; or run `berth reset --force`")),
                ..fault
            }),
        };
        let spec = match self.stored() {
            Err(damaged) if self.has_store() => {
                forced(damaged.fix("mend it, so that this server can leave etcd")).map(|()| None)?
            }
            stored => stored.ok().flatten(),
        };
        let server = spec.as_ref().filter(|spec| spec.is_server());
        let mut has_left = false;
        if let Some(spec) = server
            && self.has_peers(spec).await
        {
            self.check_tenants().or_else(forced)?;
            match self.leave_etcd(spec, progress).await {
                Ok(()) => has_left = true,
                // One that has no store has never had a vote.
                Err(_) if !self.has_store() => {}
                Err(fault) => forced(fault)?,
            }
        }
        progress(Progress::Phase("Ending the pods and the node".into()));
        self.stop_agent().await?;
        let (node, host) = (self.node_folder(), Namespace::current()?);
        for record in [node.join("cgroup.json"), self.home.cgroup_record()] {
            Cgroup::release(&record)
                .or_fault(Code::CgroupUnusable, || "cannot end the node's processes")?;
        }
        if let Some(spec) = server.filter(|_| has_left) {
            self.delete_own_node(spec, progress).await;
        }

        progress(Progress::Phase("Removing its network and its files".into()));
        let mut steps = vec![self.remove_unit(), Vpc::remove(&host, &host_tag(&node)).await];
        if let Some(spec) = &spec {
            if let Some(address) = spec.shared.floating_address.filter(|_| spec.is_server()) {
                steps.push(FloatingAddress::new(host, address, spec.own.address)?.release().await);
            }
            // Unless something else has come to need it.
            if !spec.was_forwarding && is_forwarding() && !has_other_networks() {
                steps.push(
                    std::fs::write(FORWARDING, "0").or_cannot("write", Path::new(FORWARDING)),
                );
            }
        }
        steps.extend([
            unmount_all(&node).and_then(|()| files::remove(&node)),
            release_leases(&host_tag(&node)),
        ]);
        let (kept, names) =
            ([self.record(), self.home.logs_folder()], files::names_in(&self.home.0)?);
        let paths = names.iter().map(|name| self.home.0.join(name));
        steps.extend(paths.filter(|path| !kept.contains(path)).map(|path| files::remove(&path)));
        checks::all_of(steps.into_iter().filter_map(Result::err).collect())?;
        files::remove(&self.record())
    }

    async fn has_peers(&self, spec: &Spec) -> bool {
        match async { self.etcd(spec.own.address)?.members().await }.await {
            Ok(members) => members.len() > 1,
            Err(_) => !self.other_servers(spec).is_empty(),
        }
    }

    fn check_tenants(&self) -> Result<(), Fault> {
        let names = self.hosted_tenants()?.join(", ");
        names.is_empty().then_some(()).ok_or_else(|| {
            Fault::new(
                Code::TenantUnavailable,
                format!("only this server has the objects of the tenants {names}"),
            )
            .fix("delete them first, or move the cluster by a snapshot")
        })
    }

    /// While its own member still runs, since the others may need its vote.
    async fn leave_etcd(&self, spec: &Spec, progress: &dyn Fn(Progress)) -> Result<(), Fault> {
        progress(Progress::Phase("Leaving etcd".into()));
        let deadline = Instant::now() + FAREWELL;
        let leave = || async {
            let (etcd, members) = self.reach_etcd(&self.servers(spec)).await?;
            match members.iter().find(|member| member.is_at(spec.own.address)) {
                Some(own) if own.is_learner => etcd.remove(own).await,
                Some(own) => {
                    self.check_majority_without(own, &members).await?;
                    etcd.remove(own).await
                }
                None => Ok(()),
            }
        };
        while let Err(fault) = leave().await {
            if Instant::now() > deadline {
                let summary =
                    "this server cannot leave etcd, and the others may need its vote".into();
                return Err(Fault { summary, ..fault }
                    .fix("start the servers that are down, or delete their Nodes"));
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        Ok(())
    }

    /// etcd checks this too, but takes a member that has just lost power for a living one.
    async fn check_majority_without(&self, own: &Member, members: &[Member]) -> Result<(), Fault> {
        let voters = members.iter().filter(|member| member.id != own.id && !member.is_learner);
        let (pki, voters) = (self.pki(), Vec::from_iter(voters.filter_map(Member::address)));
        let running =
            try_join_all(voters.iter().map(|&voter| Etcd::runs(&pki, voter.into()))).await?;
        let down: Vec<_> = voters.iter().zip(running).filter(|(_, runs)| !runs).collect();
        if down.len() * 2 < voters.len() {
            return Ok(());
        }
        let fault = Fault::new(Code::EtcdUnavailable, "the other servers would have no majority");
        Err(down
            .into_iter()
            .fold(fault, |fault, (voter, _)| fault.evidence(format!("{voter} is down"))))
    }

    async fn delete_own_node(&self, spec: &Spec, progress: &dyn Fn(Progress)) {
        for server in self.other_servers(spec) {
            let Ok(api) = self.administrator(server) else { continue };
            if ask("delete the Node", api.forget_node(&spec.own.name)).await.is_ok() {
                return;
            }
        }
        progress(Progress::Warning(format!(
            "its Node remains. Run: kubectl delete node {}",
            spec.own.name
        )));
    }
}

/// Whether any link is left that containers or VMs are behind, such as Docker's bridge.
fn has_other_networks() -> bool {
    let links = std::fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let mut names = links.lines().skip(2).map(str::trim_start);
    names.any(|name| {
        ["docker", "br", "virbr", "lxc", "cni", "podman", "berth"]
            .iter()
            .any(|start| name.starts_with(start))
    })
}
