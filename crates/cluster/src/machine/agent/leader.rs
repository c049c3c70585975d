//! What one server does for all: it has the floating address, takes the requests for metrics, judges
//! the nodes' serving certificates, and takes dead servers out of etcd.

use std::convert::Infallible;
use std::time::Duration;

use berth_daemon::Election;
use berth_fault::Fault;
use berth_network::{FloatingAddress, Namespace};

use super::{Agent, insist};
use crate::api::Api;
use crate::machine::ask;
use crate::supervisor::control_plane::ControlPlane;

/// A leader stops after two thirds of this without a renewal, and its address then lapses in the rest.
const TERM_SECONDS: u16 = 12;

/// One announcement can be lost.
const ANNOUNCEMENTS: u32 = 3;

impl Agent<'_> {
    /// Through its own API server, so a server where that is down cannot lead.
    pub(super) async fn stand_for_leader(
        &self,
        plane: &ControlPlane,
        api: &Api,
    ) -> Result<Infallible, Fault> {
        let (metrics, floating) = (plane.metrics_manifests()?, self.floating_address()?);
        let announce_metrics = || {
            ask("take the requests for metrics", async {
                plane.stage.is_listening(plane.metrics_address().into()).await?;
                api.apply(&metrics).await
            })
        };
        let lead = || async {
            tokio::join!(
                hold(floating.as_ref()),
                insist(announce_metrics),
                self.approve(plane, api),
                self.bury(api)
            )
        };
        let election =
            Election::new(api.client(), "berth-server", TERM_SECONDS, self.spec.own.name.clone());
        Ok(election.while_leading(lead).await)
    }

    fn floating_address(&self) -> Result<Option<FloatingAddress>, Fault> {
        let address = self.spec.shared.floating_address.filter(|_| self.spec.is_server());
        address
            .map(|address| {
                FloatingAddress::new(Namespace::current()?, address, self.spec.own.address)
            })
            .transpose()
    }

    pub(super) async fn release_floating_address(&self) {
        if let Ok(Some(floating)) = self.floating_address() {
            // It would lapse by itself.
            _ = floating.release().await;
        }
    }
}

async fn hold(floating: Option<&FloatingAddress>) {
    let Some(floating) = floating else { return };
    let mut renewals = 0_u32;
    loop {
        // Now and then too, for a host that missed them all.
        match floating.renew(renewals < ANNOUNCEMENTS || renewals.is_multiple_of(30)).await {
            Ok(()) => renewals = renewals.wrapping_add(1),
            Err(fault) => tracing::warn!("{fault}"),
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
