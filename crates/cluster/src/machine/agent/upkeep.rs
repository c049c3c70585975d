//! What every machine follows: the cluster's servers and settings, and the age of its own certificates.

use std::net::SocketAddr;
use std::time::Duration;

use berth_fault::Fault;
use berth_state::Record;

use tokio::sync::watch;
use tokio::time::sleep;

use super::Agent;
use crate::api::{Api, Signer};
use crate::files::bad_record;
use crate::machine::spec::{Shared, Spec};
use crate::machine::{RELAY, ask, credentials};
use crate::pki::unix_time;

/// They are read, and not watched: a watch would not survive the restore that it is to notice.
const PERIOD: Duration = Duration::from_secs(5);

/// Between requests for a certificate that is refused.
const LONGEST_PAUSE: Duration = Duration::from_secs(600);

impl Agent<'_> {
    /// Returns why the programs must be restarted.
    pub(super) async fn upkeep(
        &self,
        servers: &watch::Sender<Vec<SocketAddr>>,
    ) -> Result<String, Fault> {
        let api = self.machine.as_node()?.api(RELAY)?;
        let follow = async {
            let mut told = None;
            loop {
                let outcome = self.follow(&api, servers).await;
                match &outcome {
                    Ok(true) => {
                        return "the cluster's settings have changed, or it has been restored";
                    }
                    Err(fault) if told.as_ref() != Some(fault) => tracing::warn!("{fault}"),
                    _ => {}
                }

                sleep(PERIOD).await;
                told = outcome.err();
            }
        };
        tokio::select! {
            why = follow => Ok(why.into()),
            () = self.renew(&api) => Ok("it has new certificates".into()),
        }
    }

    /// True if there are new settings.
    async fn follow(
        &self,
        api: &Api,
        servers: &watch::Sender<Vec<SocketAddr>>,
    ) -> Result<bool, Fault> {
        let (machine, spec) = (self.machine, &self.spec);
        machine.learn_servers(api).await?;
        servers.send_replace(machine.servers(spec));
        if spec.is_foreign {
            return Ok(false);
        }
        match ask("read the cluster's settings", Shared::read(api)).await? {
            Some(shared) if shared.generation > spec.shared.generation => {
                let mut new = Spec { shared, ..machine.spec()? };
                let is_restored = new.shared.restored != spec.shared.restored;
                if is_restored {
                    // Should the old servers be switched on again, they are another cluster.
                    machine.forget_servers()?;
                    machine.learn_servers(api).await?;
                    new.entry = machine.any_server().unwrap_or(new.entry);
                }
                if new != machine.spec()? {
                    new.save(&machine.record()).map_err(bad_record)?;
                }
                Ok(is_restored || !new.shared.differences(&spec.shared).is_empty())
            }
            _ => Ok(false),
        }
    }

    /// Returns once a certificate has been replaced, or for a server, when they are due to be.
    async fn renew(&self, api: &Api) {
        let ([chance], mut pause) = (berth_state::random(), PERIOD);
        let due = |chance| {
            let signers = [Signer::Client]
                .into_iter()
                .chain((!self.spec.is_foreign).then_some(Signer::Serving));
            // By the wall clock, which can be set, and which runs while the machine sleeps.
            signers.filter(move |&signer| {
                self.machine
                    .life_of(signer)
                    .is_none_or(|life| credentials::is_due(life, chance, unix_time()))
            })
        };
        loop {
            sleep(pause).await;
            if due(chance).next().is_none() {
                continue;
            }
            // A server signs all of its own as it starts.
            let mut is_renewed = self.spec.is_server();
            // Also one that would soon be due. That one is refused must not hold up the other.
            for signer in due(0).filter(|_| !self.spec.is_server()) {
                is_renewed |= self
                    .replace(api, signer)
                    .await
                    .inspect_err(|fault| tracing::warn!("{fault}"))
                    .is_ok();
            }
            if is_renewed {
                return;
            }
            pause = (pause * 2)
                .min(self.spec.shared.certificate_lifetime / 20)
                .clamp(PERIOD, LONGEST_PAUSE);
        }
    }

    async fn replace(&self, api: &Api, signer: Signer) -> Result<(), Fault> {
        if self.machine.life_of(Signer::Client).is_none_or(|(_, ends)| ends < unix_time()) {
            return Err(credentials::expired());
        }
        self.machine
            .keep_credential(signer, &credentials::request(api, &self.spec.own, signer).await?)
    }
}
