//! Creating a cluster: check, write what lasts, start the supervisor, and undo it all on failure.

use std::path::PathBuf;
use std::pin::pin;
use std::process::Command;

use berth_fault::{Code, Fault};
use berth_state::{Durability, Record};

use crate::cluster::{Cluster, FOLDER_MODE};
use crate::delete::ReleaseLeases;
use crate::files::{self, FolderLock, OrCannot, Owner, PRIVATE, PUBLIC, bad_record};
use crate::pki::{Identity, Pki};
use crate::programs::Source;
use crate::ranges::{self, HostNetworks};
use crate::settings::Settings;
use crate::spec::{NodeSpec, Spec};
use crate::{Interrupt, Progress, host, merge};

pub struct CreateOptions<'a> {
    pub settings: Settings,
    pub programs: Source,
    /// The Docker config that the nodes read for each pull.
    pub docker_config: PathBuf,
    /// Who gets the kubeconfig.
    pub owner: Owner,
    /// A kubeconfig of the user's, to which the cluster is added.
    pub merge_into: Option<PathBuf>,
    /// A command whose process calls [`Cluster::supervise`] on this cluster.
    pub supervisor: Command,
    pub release_leases: ReleaseLeases<'a>,
}

impl Cluster {
    /// Creates the cluster, and returns when a pod can start on it.
    ///
    /// If that fails, or `interrupt` completes first, only the logs remain.
    pub async fn create(
        &self,
        options: CreateOptions<'_>,
        progress: &dyn Fn(Progress),
        interrupt: impl Interrupt,
    ) -> Result<(), Fault> {
        let CreateOptions { settings, docker_config, owner, merge_into, .. } = options;
        let mut interrupted = pin!(self.interrupted(interrupt, "creating"));
        self.refuse_if_exists()?;
        host::check(self.state())?;
        let networks = HostNetworks::read().await?;
        let (pod_range, service_range) =
            ranges::choose(settings.pod_range, settings.service_range, &networks)?;
        let (api_port, listener) = self.reserve_ports(&settings.ports)?;
        merge_into.as_deref().map(merge::check).transpose()?;
        let programs = tokio::select! {
            programs = options.programs.obtain(progress) => programs?,
            fault = &mut interrupted => return Err(fault),
        };
        let nodes = (0..).zip(settings.nodes).map(|(index, settings)| NodeSpec { index, settings });
        let spec = Spec {
            programs,
            api_port,
            pod_range,
            service_range,
            lan_range: None,
            docker_config: std::path::absolute(&docker_config).or_cannot("find", &docker_config)?,
            nodes: nodes.collect(),
            servers: settings.servers,
            later_nodes: settings.later_nodes,
            ports: settings.ports,
            routing: settings.routing,
            network: settings.network,
            no_ingress: settings.no_ingress,
            arguments: settings.arguments,
        };

        files::make_folder(&self.clusters_folder(), PUBLIC)?;
        let lock = FolderLock::try_take(&self.folder(), FOLDER_MODE)?;
        let _lock = lock.ok_or_else(|| self.already_exists())?;
        self.refuse_if_exists()?;

        let start = async {
            progress(Progress::Phase("Making certificates".into()));
            self.write(&spec, owner)?;
            self.launch(options.supervisor, listener, progress, interrupted).await?;
            merge_into.map_or(Ok(()), |path| self.merge_kubeconfig(&path, owner))
        };
        let Err(fault) = start.await else { return Ok(()) };
        Err(fault_after(fault, self.dismantle(options.release_leases, progress).await))
    }

    /// Writes what outlives a reboot.
    fn write(&self, spec: &Spec, owner: Owner) -> Result<(), Fault> {
        // An earlier, failed attempt's logs would be quoted as this one's.
        files::remove(&self.home.logs_folder())?;
        files::make_folder(&self.home.logs_folder(), PRIVATE)?;
        let pki = Pki::create(&self.home.pki_folder())?;
        let identity = Identity::administrator("berth-admin");
        let admin = pki.kubeconfig(self.name(), spec.api_address(), &identity)?;
        files::write_secret(&self.home.kubeconfig_file(), &admin, Durability::Durable)?;
        files::give(&self.home.kubeconfig_file(), owner)?;
        spec.save(&self.spec_record()).map_err(bad_record)
    }

    fn refuse_if_exists(&self) -> Result<(), Fault> {
        if self.exists() { Err(self.already_exists()) } else { Ok(()) }
    }

    fn already_exists(&self) -> Fault {
        let name = self.name();
        Fault::new(Code::ClusterExists, format!("a cluster named {name} already exists"))
            .fix(format!("choose another name, or run: berth cluster delete {name}"))
    }
}

/// `fault`, and how the attempt to undo what led to it went.
pub(crate) fn fault_after(fault: Fault, undoing: Result<(), Fault>) -> Fault {
    match undoing {
        Ok(()) => fault,
        Err(left) => fault.evidence(format!("cleaning up failed too: {left}")),
    }
}
