//! Which server runs the tenants' control planes: the first to claim them, for as long as it is a
//! member of etcd. Their store is its own, so they must not move only because it is down.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::time::Duration;

use berth_fault::Fault;
use berth_network::{Namespace, subnet_of};
use k8s_openapi::api::core::v1::ConfigMap;

use super::{Agent, insist};
use crate::api::{Api, reason};
use crate::machine::ask;
use crate::supervisor::control_plane::ControlPlane;
use crate::supervisor::services::Services;
use crate::supervisor::tenants;

/// A ConfigMap in `kube-system`.
const CLAIM: &str = "berth-tenants-server";
const KEY: &str = "address";

impl Agent<'_> {
    /// A fault of the tenants' is logged and tried again, and ends nothing of `system`.
    pub(super) async fn host_tenants(
        &self,
        plane: &ControlPlane,
        api: &Api,
        mutates: bool,
    ) -> Infallible {
        while !insist(|| self.claim_tenants(api)).await {
            tokio::time::sleep(Duration::from_secs(10)).await;
        }
        insist(|| async {
            let address = self.spec.own.address;
            let lan = subnet_of(&Namespace::current()?, address).await?.unwrap_or(address.into());
            tenants::start(
                plane,
                lan,
                &mut Services::new(self.machine.home.clone(), ""),
                api,
                mutates,
            )
            .await
        })
        .await;
        std::future::pending().await
    }

    async fn claim_tenants(&self, api: &Api) -> Result<bool, Fault> {
        let (own, maps) = (
            self.spec.own.address,
            kube::Api::<ConfigMap>::namespaced(api.client(), "kube-system"),
        );
        let found =
            ask("read who has the tenants", async { maps.get_opt(CLAIM).await.map_err(reason) })
                .await?;
        let holder: Option<Ipv4Addr> =
            found.as_ref().and_then(|map| map.data.as_ref()?.get(KEY)?.parse().ok());
        let members = self.machine.etcd(own)?.members().await?;
        if let Some(holder) =
            holder.filter(|&holder| members.iter().any(|member| member.is_at(holder)))
        {
            return Ok(holder == own);
        }
        let (exists, mut claim) = (found.is_some(), found.unwrap_or_default());
        (claim.metadata.name, claim.data) =
            (Some(CLAIM.into()), Some([(KEY.into(), own.to_string())].into()));
        // Of two that try at once, the API server refuses one.
        let write = async {
            match exists {
                true => maps.replace(CLAIM, &<_>::default(), &claim).await,
                false => maps.create(&<_>::default(), &claim).await,
            }
            .map_err(reason)
        };
        ask("claim the tenants", write).await.map(|_| true)
    }
}
