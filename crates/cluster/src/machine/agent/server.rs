//! A server's control plane.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::process::Command;

use berth_fault::{Code, Fault};
use berth_network::Namespace;
use berth_state::Durability;

use super::{Agent, insist};
use crate::api::Api;

use crate::machine::spec::{Shared, Spec};
use crate::machine::{ask, discovery, etcd};
use crate::pki::{Authority, Identity};
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD, Programs, SCHEDULER};
use crate::supervisor::METRICS_PORT;
use crate::supervisor::control_plane::ControlPlane;
use crate::supervisor::controller::CONTROLLER;
use crate::supervisor::services::Services;
use crate::supervisor::stage::Stage;
use crate::{Argument, files};

impl Agent<'_> {
    /// It waits for as long as the other servers take: after a power cut, they come in any order.
    pub(super) async fn run_control_plane(&self) -> Result<Infallible, Fault> {
        let Some(programs) = &self.spec.programs else { return std::future::pending().await };
        programs.check()?;
        let (plane, mut services) =
            (self.plane(programs)?, Services::new(self.machine.home.clone(), ""));
        self.issue_credentials(&plane)?;
        let mut start = |name: &str, mut command: Command, flags: &[&str]| {
            command.args(flags).args(Argument::of(&self.spec.shared.arguments, name));
            services.start(name, command).map(|()| services.keep_running())
        };

        start(ETCD, self.etcd(&plane).await?, &[])?;
        insist(|| self.gain_a_vote()).await;
        files::remove(&self.machine.founding_mark())?;
        let mutates = plane.has_mutating_policies();
        let flags = [
            // For the floating address too.
            "--bind-address=0.0.0.0",
            // A newcomer reads cluster-info, and a relay asks whether the server is ready.
            "--anonymous-auth=true",
            "--enable-bootstrap-token-auth",
            "--enable-priority-and-fairness=true",
        ];
        start(API_SERVER, plane.api_server(mutates)?, &flags)?;
        let mut api = self.machine.administrator(plane.address)?;
        insist(|| ask("find the API server ready", api.is_ready())).await;

        let lifetime = format!(
            "--cluster-signing-duration={}s",
            self.spec.shared.certificate_lifetime.as_secs()
        );
        let flags =
            ["--leader-elect=true", "--controllers=*,bootstrapsigner,tokencleaner", &lifetime];
        start(CONTROLLER_MANAGER, plane.controller_manager()?, &flags)?;
        start(SCHEDULER, plane.scheduler()?, &["--leader-elect=true"])?;
        api.is_established =
            insist(|| ask("read the cluster's settings", Shared::read(&api))).await.is_some();
        insist(|| self.furnish(&plane, &api, mutates)).await;
        start(CONTROLLER, plane.berth_controller()?, &[])?;

        tokio::select! {
            never = self.host_tenants(&plane, &api, mutates) => Ok(never),
            failed = self.stand_for_leader(&plane, &api) => failed,
        }
    }

    fn plane(&self, programs: &Programs) -> Result<ControlPlane, Fault> {
        let Spec { own, shared, .. } = &self.spec;
        let (pod_range, service_range) =
            shared.pod_range.zip(shared.service_range).ok_or_else(|| {
                Fault::new(Code::StateUnusable, "the machine's record lacks the cluster's ranges")
            })?;
        let floating = shared.floating_address.iter().map(Ipv4Addr::to_string);
        Ok(ControlPlane {
            stage: Stage {
                programs: programs.folder().into(),
                folder: self.machine.home.0.clone(),
                network: Namespace::current()?,
                cgroup: self.cgroup.clone(),
                lifetime: shared.certificate_lifetime,
            },
            name: "cluster".into(),
            address: self.spec.api(),
            front: self.spec.api(),
            aliases: floating
                .chain(shared.api_names.iter().cloned())
                .chain([own.name.clone()])
                .collect(),
            server: own.name.clone(),
            is_local: false,
            metrics_port: METRICS_PORT,
            etcd: (own.address, etcd::PORT).into(),
            pod_range,
            service_range,
            no_ingress: shared.no_ingress,
        })
    }

    fn issue_credentials(&self, plane: &ControlPlane) -> Result<(), Fault> {
        let (pki, path) = (plane.stage.pki(), self.machine.home.kubeconfig_file());
        plane.issue_credentials()?;
        pki.issue("etcd", Authority::Etcd, &Identity::peer(ETCD, self.spec.own.address))?;
        pki.issue("etcd-client", Authority::Etcd, &Identity::client(API_SERVER))?;
        let admin = pki.kubeconfig(
            &plane.name,
            self.spec.front().into(),
            &Identity::administrator("berth-admin"),
        )?;
        files::write_secret(&path, &admin, Durability::Durable)?;
        files::give(&path, self.spec.owner)
    }

    /// The settings come last: to a newcomer they say that the cluster is berth's, and is whole.
    async fn furnish(&self, plane: &ControlPlane, api: &Api, mutates: bool) -> Result<(), Fault> {
        let info = discovery::cluster_info(self.spec.front(), &self.machine.authority()?);
        for manifests in [
            plane.node_manifests(mutates),
            plane.controller_manifests(),
            include_str!("joining.yaml").into(),
            info,
        ] {
            ask("create berth's objects", api.apply(&manifests)).await?;
        }
        let publish = async {
            match Shared::read(api).await? {
                Some(theirs) if theirs.generation >= self.spec.shared.generation => Ok(()),
                _ => self.spec.shared.publish(&api.client().into()).await,
            }
        };
        ask("publish the cluster's settings", publish).await
    }
}
