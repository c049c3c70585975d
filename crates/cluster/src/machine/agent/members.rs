//! etcd's members: how this server becomes one, and how the leader removes those that are gone.

use std::collections::HashMap;
use std::process::Command;
use std::time::Duration;

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::Node;
use tokio::time::{Instant, sleep};

use super::{Agent, insist};
use crate::api::{Api, reason};
use crate::machine::ask;
use crate::machine::etcd::{Etcd, Member};
use crate::supervisor::control_plane::ControlPlane;
use crate::supervisor::stage::peer_url;

const ROLL_CALL: Duration = Duration::from_secs(5);

/// A server that has just enlisted has this long to start its etcd.
const ABSENCE: Duration = Duration::from_secs(20);

impl Agent<'_> {
    /// Once it has a store, etcd goes by that, and ignores what it is told of its peers.
    pub(super) async fn etcd(&self, plane: &ControlPlane) -> Result<Command, Fault> {
        let (own, machine) = (&self.spec.own, self.machine);
        let mut command = plane.stage.etcd_member(&own.name, "etcd", plane.etcd)?;
        if machine.has_store() || machine.founding_mark().exists() {
            command.arg(format!("--initial-cluster={}={}", own.name, peer_url(plane.etcd)));
            return Ok(command);
        }
        if machine.other_servers(&self.spec).is_empty() {
            return Err(Fault::new(
                Code::EtcdUnavailable,
                "this server has lost its store, and knows no other",
            )
            .fix("berth snapshot restore FILE, or `berth reset` to begin again"));
        }
        let members = insist(|| self.enlist()).await;
        let entry = |member: &Member| {
            let name = match member.name.as_str() {
                _ if member.is_at(own.address) => &own.name,
                "" => &member.id,
                name => name,
            };
            format!("{name}={}", member.peer_urls.concat())
        };
        let members = Vec::from_iter(members.iter().map(entry)).join(",");
        command.args(["--initial-cluster-state=existing", &format!("--initial-cluster={members}")]);
        Ok(command)
    }

    /// As a learner, so that a server that then fails to start costs the others nothing.
    async fn enlist(&self) -> Result<Vec<Member>, Fault> {
        let (address, others) = (self.spec.own.address, self.machine.other_servers(&self.spec));
        let (etcd, members) = self.machine.reach_etcd(&others).await?;
        match members.iter().find(|member| member.is_at(address)) {
            Some(own) if own.name.is_empty() => return Ok(members),
            // It has run, and has lost its store.
            Some(own) => etcd.remove(own).await?,
            None => {}
        }
        etcd.add_learner(address).await
    }

    pub(super) async fn gain_a_vote(&self) -> Result<(), Fault> {
        let (etcd, members) = self.machine.reach_etcd(&self.machine.servers(&self.spec)).await?;
        match members.iter().find(|member| member.is_at(self.spec.own.address)) {
            Some(own) if own.is_learner => etcd.promote(own).await,
            Some(_) => Ok(()),
            None => {
                Err(Fault::new(Code::EtcdUnavailable, "this server has been removed from etcd")
                    .fix("run `berth reset`, and join it again"))
            }
        }
    }

    /// A dead member counts against the majority. That it has no Node says that it will not return.
    pub(super) async fn bury(&self, api: &Api) {
        let mut absent = HashMap::new();
        loop {
            sleep(ROLL_CALL).await;
            if let Err(fault) = self.call_the_roll(api, &mut absent).await {
                tracing::warn!("{fault}");
            }
        }
    }

    async fn call_the_roll(
        &self,
        api: &Api,
        absent: &mut HashMap<String, Instant>,
    ) -> Result<(), Fault> {
        let (etcd, nodes) =
            (self.machine.etcd(self.spec.own.address)?, kube::Api::<Node>::all(api.client()));
        for member in etcd.members().await?.iter().filter(|it| !it.is_at(self.spec.own.address)) {
            let node = async { nodes.get_metadata_opt(&member.name).await.map_err(reason) };
            let is_wanted = !member.name.is_empty() && ask("read a Node", node).await?.is_some();
            let Some(address) = member.address() else { continue };
            if is_wanted || Etcd::runs(&self.machine.pki(), address.into()).await? {
                absent.remove(&member.id);
            } else if absent.entry(member.id.clone()).or_insert_with(Instant::now).elapsed()
                > ABSENCE
            {
                etcd.remove(member).await?;
                tracing::info!("{address} is no longer a member of etcd");
            }
        }
        Ok(())
    }
}
