//! A pod's ADD.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::Path;
use std::sync::Arc;

use berth_cni::{Attachment, Config};
use berth_fault::{Code, Fault, OrFault};
use futures::FutureExt;
use kube::ResourceExt;

use super::{Cni, debts, notes, request};
use crate::blocking;
use crate::pod::PodContext;

impl Cni {
    /// Has the plugins connect the pod's namespace. `on_stall` hears of one that does not answer.
    /// Can be repeated, since whatever the pod had before gets its DEL first.
    pub async fn attach(
        &self,
        pod: &PodContext,
        on_stall: impl Fn(Fault) + Send + Sync,
    ) -> Result<Ipv4Addr, Fault> {
        debts::give_up(pod, self);
        debts::clear_before_add(pod, self).await?;
        let (installed, reinstalled) = (self.installed()?, self.reinstalled().shared());
        let capabilities = request::capabilities(pod, &installed.config, *self.pod_range.borrow())?;
        let mut attachment =
            Attachment::new(request::identity(&pod.key), installed.config.clone(), capabilities);

        let added = {
            let turn = self.turn(|fault| {
                on_stall(pod.tenant.network.api_address.blame_at_once(fault));
                let (reinstalled, ending) = (reinstalled.clone(), ending(pod));
                async { _ = futures::future::select(reinstalled, ending.boxed()).await }.boxed()
            });
            let turn = turn.await;
            self.save(&attachment).await?;
            async {
                let namespace = pod.folder.namespaces().path(berth_runtime::Namespace::Network);
                pin(&namespace, &attachment.namespace())?;
                turn.caller().add(&installed.config, &attachment).await
            }
            .await
        };
        let address = added.and_then(|result| {
            attachment.result = Some(result);
            attachment.address().ok_or_else(|| no_address(&installed.config))
        });
        match address {
            Ok(address) => {
                // Without its result, the record still brings a DEL.
                _ = self.save(&attachment).await.inspect_err(|fault| tracing::warn!("{fault}"));
                notes::on_attachment(pod, &attachment);
                self.live
                    .send_modify(|live| _ = live.insert(pod.key.uid.clone(), attachment.into()));
                self.note(pod.node(), |troubles| troubles.succeeded(&pod.key.uid));
                Ok(address)
            }
            Err(fault) => {
                debts::owe(&pod.tenant, self, attachment.into());
                // A call that was given up says nothing of what is installed now.
                let is_current = self.installed().is_ok_and(|now| Arc::ptr_eq(&now, &installed));
                let counts = is_current && ending(pod).now_or_never().is_none();
                Err(if counts { self.note_failure(pod, fault).await } else { fault })
            }
        }
    }

    async fn save(&self, attachment: &Attachment) -> Result<(), Fault> {
        let (attachment, records) = (attachment.clone(), self.records.clone());
        blocking(move || attachment.save_in(&records)).await
    }

    async fn note_failure(&self, pod: &PodContext, fault: Fault) -> Fault {
        let mut fault = pod.tenant.network.api_address.blame(&pod.tenant, fault).await;
        if fault.code == Code::AddressRangeFull {
            // If the range is larger than this, leases have leaked.
            fault =
                fault.evidence(format!("{} of the node's pods have one", self.live.borrow().len()));
        }
        let controller =
            pod.desired.pod.owner_references().iter().find(|owner| owner.controller == Some(true));
        let owner = controller.map_or(&pod.key.uid, |controller| &controller.uid);
        if self.troubles().of(&pod.key.uid).is_none_or(|old| old.code != fault.code) {
            self.wants_survey.notify_one();
            if fault.code == Code::AddressRangeFull {
                self.wants_collection.notify_one();
            }
        }
        self.note(pod.node(), |troubles| troubles.failed(&pod.key.uid, owner, fault))
    }
}

/// Ends once the pod has begun to stop.
fn ending(pod: &PodContext) -> impl Future<Output = ()> + Send + use<> {
    let observed = pod.node().pods.get(&pod.key).map(|entry| entry.observed);
    async {
        if let Some(mut observed) = observed {
            _ = observed.wait_for(|observed| observed.ending.is_some()).await;
        }
    }
}

/// A second pin, where agents look for it, and which can outlast the pod while a DEL is owed.
fn pin(namespace: &Path, at: &Path) -> Result<(), Fault> {
    (at.parent().map_or(Ok(()), fs::create_dir_all))
        .and_then(|()| File::create(at))
        .and_then(|_| Ok(rustix::mount::mount_bind(namespace, at)?))
        .or_fault(Code::SandboxSetupFailed, || "cannot pin the pod's namespace in /var/run/netns")
}

fn no_address(config: &Config) -> Fault {
    Fault::new(Code::CniConfigInvalid, format!("the network {} gave no IPv4 address", config.name))
        .evidence("its plugins succeeded, and their result has none for the pod")
        .fix(format!("give the ipam of {} an IPv4 range", config.path.display()))
}
