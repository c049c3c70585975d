//! How berth's own controller is run, and made known to the API server.

use std::net::SocketAddrV4;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use berth_controller::METRICS_HOSTNAME;
use berth_fault::Fault;

use super::Supervisor;
use crate::files::OrCannot;
use crate::pki::{Authority, Identity};

pub const CONTROLLER: &str = "berth-controller";

const METRICS_PORT: u16 = 4443;

impl Supervisor<'_> {
    pub(super) fn berth_controller(&self) -> Result<Command, Fault> {
        self.issue_kubeconfig(CONTROLLER, &Identity::client(berth_controller::USER))?;
        let server = Identity::server(CONTROLLER, &[METRICS_HOSTNAME], &[]);
        self.pki.issue("metrics", Authority::Cluster, &server)?;

        let mut command = self.confine(CONTROLLER, Command::new(super::own_executable()?))?;
        command.args([
            "controller",
            &format!("--kubeconfig=pki/{CONTROLLER}.kubeconfig"),
            // Always the same, so that it need not wait out the lease of the process it replaces.
            "--name=server-0",
            "--load-balancers",
            &format!("--metrics-address={}", self.metrics_address()),
            "--tls-cert-file=pki/metrics.crt",
            "--tls-private-key-file=pki/metrics.key",
            "--front-proxy-ca-file=pki/front-proxy-ca.crt",
        ]);
        command.args((!self.spec.no_ingress).then_some("--ingress"));
        Ok(command)
    }

    pub(super) fn controller_manifests(&self) -> String {
        match self.spec.no_ingress {
            true => berth_controller::MANIFESTS.into(),
            false => [berth_controller::MANIFESTS, berth_ingress::MANIFESTS].join("---\n"),
        }
    }

    pub(super) fn metrics_manifests(&self) -> Result<String, Fault> {
        let path = self.pki.path("ca.crt");
        let authority = BASE64_STANDARD.encode(std::fs::read(&path).or_cannot("read", &path)?);
        Ok(berth_controller::metrics_manifests(self.metrics_address(), &authority))
    }

    pub(super) fn metrics_address(&self) -> SocketAddrV4 {
        SocketAddrV4::new(self.lan.address(), METRICS_PORT)
    }
}
