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
                Spec { shared, ..spec.clone() }.save(&machine.record()).map_err(bad_record)?;
                Ok(true)
            }
            _ => Ok(false),
        }
    }

    /// Returns once the certificates have been replaced, or for a server, when they are due to be.
    async fn renew(&self, api: &Api) {
        let [chance] = berth_state::random();
        let signers = if self.spec.is_foreign {
            &[Signer::Client][..]
        } else {
            &[Signer::Serving, Signer::Client]
        };
        let lives = signers.iter().map(|&signer| self.machine.life_of(signer).unwrap_or_default());
        let due =
            lives.map(|life| credentials::renewal_time(life, chance)).min().unwrap_or_default();
        // By the wall clock, which can be set, and which runs while the machine sleeps.
        while let left @ 1.. = due - unix_time() {
            sleep(Duration::from_secs(left.unsigned_abs().min(60))).await;
        }
        // A server signs all of its own as it starts.
        while !self.spec.is_server()
            && let Err(fault) = self.replace(api, signers).await
        {
            tracing::warn!("{fault}");
            sleep(PERIOD).await;
        }
    }

    async fn replace(&self, api: &Api, signers: &[Signer]) -> Result<(), Fault> {
        if self.machine.life_of(Signer::Client).is_none_or(|(_, ends)| ends < unix_time()) {
            return Err(credentials::expired());
        }
        for &signer in signers {
            self.machine.keep_credential(
                signer,
                &credentials::request(api, &self.spec.own, signer).await?,
            )?;
        }
        Ok(())
    }
}
