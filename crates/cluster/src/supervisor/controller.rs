//! What berth adds to a control plane: its objects, and its own controller.

use std::net::SocketAddrV4;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_controller::METRICS_HOSTNAME;
use berth_fault::Fault;

use super::control_plane::ControlPlane;
use super::services::Services;
use crate::api::Api;
use crate::files::OrCannot;
use crate::pki::{Authority, Identity};
use crate::programs::API_SERVER;

pub const CONTROLLER: &str = "berth-controller";

impl ControlPlane {
    /// The API server hears of it only once it listens: while an aggregated API is unreachable,
    /// discovery fails for every client.
    pub async fn announce_controller(
        &self,
        services: &mut Services,
        api: &Api,
    ) -> Result<(), Fault> {
        let address = self.metrics_address().into();
        services.wait_for(CONTROLLER, "listen", || self.stage.is_listening(address)).await?;
        let metrics = self.metrics_manifests()?;
        services.wait_for(API_SERVER, "accept metrics.k8s.io", || api.apply(&metrics)).await
    }

    /// What the nodes need. `mutates` is as for the API server.
    pub fn node_manifests(&self, mutates: bool) -> String {
        // Keeps the address at which every node answers DNS from being given to another Service.
        let address = self.service_range.hosts().nth(9).expect("a service range has ten addresses");
        let dns = include_str!("dns.yaml").replace("ADDRESS", &address.to_string());
        let vm_sources = mutates.then_some(include_str!("vm_sources.yaml"));
        Vec::from_iter([crate::MANIFESTS, &dns].into_iter().chain(vm_sources)).join("---\n")
    }

    pub fn berth_controller(&self) -> Result<Command, Fault> {
        self.issue_kubeconfig(CONTROLLER, &Identity::client(berth_controller::USER))?;
        let server = Identity::server(CONTROLLER, &[METRICS_HOSTNAME], &[]);
        self.stage.pki().issue("metrics", Authority::Cluster, &server)?;

        let mut command =
            self.stage.confine(CONTROLLER, Command::new(crate::process::own_executable()?))?;
        command.args([
            "controller",
            &format!("--kubeconfig=pki/{CONTROLLER}.kubeconfig"),
            // Always the same, so that it need not wait out the lease of the process it replaces.
            &format!("--name={}", self.server),
            "--load-balancers",
            &format!("--metrics-address={}", self.metrics_address()),
            "--tls-cert-file=pki/metrics.crt",
            "--tls-private-key-file=pki/metrics.key",
            "--front-proxy-ca-file=pki/front-proxy-ca.crt",
        ]);
        command.args((!self.no_ingress).then_some("--ingress"));
        Ok(command)
    }

    pub fn controller_manifests(&self) -> String {
        match self.no_ingress {
            true => berth_controller::MANIFESTS.into(),
            false => [berth_controller::MANIFESTS, berth_ingress::MANIFESTS].join("---\n"),
        }
    }

    pub fn metrics_manifests(&self) -> Result<String, Fault> {
        let path = self.stage.pki().path("ca.crt");
        let authority = BASE64_STANDARD.encode(std::fs::read(&path).or_cannot("read", &path)?);
        Ok(berth_controller::metrics_manifests(self.metrics_address(), &authority))
    }

    pub fn metrics_address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(*self.address.ip(), self.metrics_port)
    }
}
