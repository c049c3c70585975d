//! Making a machine the only server of the cluster in a snapshot.

use std::fs;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_state::Durability;

use super::etcd::{self, Etcd};
use super::snapshot::{STORE, Snapshot, TENANTS_STORE};
use super::spec::Spec;
use super::{AuthorityHash, Machine};
use crate::cluster::FOLDER_MODE;
use crate::files::{self, OrCannot, PRIVATE};
use crate::pki::Pki;
use crate::supervisor::stage::peer_url;
use crate::supervisor::tenants::store;
use crate::{Programs, Progress};

/// What a snapshot replaces in the machine's folder.
const PARTS: [&str; 2] = ["tenants", "etcd"];

impl Machine {
    /// Stops the server, and gives it the stores of `snapshot`. Until those are whole, nothing is changed.
    pub(super) async fn restore(
        &self,
        snapshot: &Snapshot,
        spec: &mut Spec,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        let mut others = snapshot.servers.clone();
        if let Some(old) = self.stored()? {
            let theirs =
                snapshot.authorities.get("ca.crt").and_then(|pem| AuthorityHash::of_pem(pem));
            if theirs != AuthorityHash::of_pem(&self.authority()?) {
                return Err(snapshot
                    .unusable()
                    .evidence("it is of another cluster")
                    .fix("run `berth reset` first"));
            }
            others.extend(self.other_servers(&old).iter().map(SocketAddr::ip));
            spec.shared.generation = spec.shared.generation.max(old.shared.generation);
        }
        others.retain(|&server| server != spec.own.address);

        progress(Progress::Phase("Restoring the snapshot".into()));
        let staging = self.home.0.join("restoring");
        let staged = async {
            files::remove(&staging)?;
            Pki::import(&staging.join("pki"), &snapshot.authorities)?;
            refuse_other_servers(&Pki::at(&staging.join("pki")), &others).await?;
            unpack(snapshot, spec, &staging)
        };
        staged.await.inspect_err(|_| drop(files::remove(&staging)))?;

        self.stop_agent().await?;
        spec.shared.advance();
        (spec.shared.restored, spec.entry) = (spec.shared.generation, spec.api());
        Pki::import(&self.home.pki_folder(), &snapshot.authorities)?;
        let aside = self.home.0.join(format!("replaced-{}", spec.shared.generation));
        // The store goes first and comes last, so that a server never starts with half of each.
        for part in PARTS.into_iter().rev().filter(|part| self.home.0.join(part).exists()) {
            files::make_folder(&aside, PRIVATE)?;
            fs::rename(self.home.0.join(part), aside.join(part)).or_cannot("write in", &aside)?;
        }
        self.forget_servers()?;
        for part in PARTS {
            fs::rename(staging.join(part), self.home.0.join(part))
                .or_cannot("write in", &self.home.0)?;
        }
        files::remove(&staging)
    }
}

/// They would go on as a second cluster with the same authority.
async fn refuse_other_servers(pki: &Pki, others: &[IpAddr]) -> Result<(), Fault> {
    let running =
        futures::future::try_join_all(others.iter().map(|&server| Etcd::runs(pki, server))).await?;
    match others.iter().zip(running).find(|(_, runs)| *runs) {
        Some((server, _)) => Err(Fault::new(
            Code::EtcdUnavailable,
            format!("another server still runs, at {server}"),
        )
        .fix("run `berth reset --force` on every other server, restore here, and join them again")),
        None => Ok(()),
    }
}

fn unpack(snapshot: &Snapshot, spec: &Spec, staging: &Path) -> Result<(), Fault> {
    let tenants = staging.join("tenants");
    files::make_folder(&tenants, FOLDER_MODE)?;
    for (path, text) in &snapshot.tenants {
        let path = tenants.join(path);
        files::make_folder(path.parent().unwrap_or(&tenants), FOLDER_MODE)?;
        files::write_secret(&path, text, Durability::Volatile)?;
    }
    let mut stores =
        vec![(STORE, &*spec.own.name, (spec.own.address, etcd::PORT).into(), staging.into())];
    let shared_store = tenants.join(store::FOLDER);
    stores.extend(shared_store.exists().then_some((
        TENANTS_STORE,
        "server-0",
        store::ADDRESS,
        shared_store,
    )));

    let (tool, is_recent) =
        spec.programs.as_ref().and_then(Programs::restorer).ok_or_else(|| {
            Fault::new(
                Code::ControlPlaneMissing,
                "the control plane's folder has no etcdutl or etcdctl",
            )
            .fix("put the one that came with etcd beside it")
        })?;
    for (entry, name, address, folder) in stores {
        let (copy, peer, mut command) =
            (staging.join(entry), peer_url(address), Command::new(&tool));
        snapshot.copy(entry, &copy)?;
        command
            .env_clear()
            .args(["snapshot", "restore"])
            .arg(&copy)
            .arg("--data-dir")
            .arg(folder.join("etcd"));
        command.args([
            format!("--name={name}"),
            format!("--initial-cluster={name}={peer}"),
            format!("--initial-advertise-peer-urls={peer}"),
            // A new id, so that no member of the old cluster is taken for a peer.
            format!("--initial-cluster-token={}", hex::encode(berth_state::random::<8>())),
        ]);
        // So that every watcher lists again, instead of waiting for a revision that it has passed.
        command
            .args(["--bump-revision=1000000000", "--mark-compacted"].iter().filter(|_| is_recent));
        let said =
            command.output().or_fault(Code::ControlPlaneMissing, || "cannot run etcd's tool")?;
        if !said.status.success() {
            let complaint = String::from_utf8_lossy(&said.stderr);
            return Err(snapshot
                .unusable()
                .evidence(complaint.trim().lines().last().unwrap_or_default()));
        }
        files::remove(&copy)?;
    }
    files::sync(staging)
}
