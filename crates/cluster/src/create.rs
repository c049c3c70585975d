//! Creating a cluster: check, write what lasts, start the supervisor, and undo it all on failure.

use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::pin::pin;
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, Record};
use ipnet::Ipv4Net;

use crate::cluster::{Cluster, FOLDER_MODE, NodeSpec, Spec};
use crate::delete::ReleaseLeases;
use crate::files::{self, FolderLock, OrCannot, PRIVATE, PUBLIC, bad_record};
use crate::pki::{Identity, Pki};
use crate::programs::{Programs, Source};
use crate::supervisor::Launch;
use crate::{Progress, host};

const POD_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 244, 0, 0), 16);
const SERVICE_RANGE: Ipv4Net = Ipv4Net::new_assert(Ipv4Addr::new(10, 96, 0, 0), 16);

pub struct CreateOptions<'a> {
    pub programs: Source,
    pub nodes: u8,
    pub no_ingress: bool,
    /// The Docker config that the nodes read for each pull.
    pub docker_config: PathBuf,
    /// The uid and gid that get the kubeconfig, if not root.
    pub owner: Option<(u32, u32)>,
    /// A command whose process calls [`Cluster::supervise`] on this cluster.
    pub supervisor: Command,
    pub release_leases: ReleaseLeases<'a>,
}

/// What a user needs to talk to a new cluster.
#[derive(Debug)]
pub struct Created {
    pub kubeconfig: PathBuf,
    /// Absent if the user's own folder of programs has none.
    pub kubectl: Option<PathBuf>,
}

impl Cluster {
    /// Creates the cluster, and returns when a pod can start on it.
    ///
    /// If that fails, or `interrupt` completes first, only the logs remain.
    pub async fn create(
        &self,
        options: CreateOptions<'_>,
        progress: &dyn Fn(Progress),
        interrupt: impl Future<Output = ()>,
    ) -> Result<Created, Fault> {
        let mut interrupted = pin!(async {
            interrupt.await;
            Fault::new(
                Code::ClusterStartFailed,
                format!("interrupted while creating {}", self.name()),
            )
        });
        self.refuse_if_exists()?;
        host::check_overlay(self.state())?;
        let programs = tokio::select! {
            programs = options.programs.obtain(progress) => programs?,
            fault = &mut interrupted => return Err(fault),
        };
        let created = Created { kubeconfig: self.kubeconfig_file(), kubectl: programs.kubectl() };

        files::make_folder(&self.clusters_folder(), PUBLIC)?;
        let lock = FolderLock::try_take(&self.folder(), FOLDER_MODE)?;
        let _lock = lock.ok_or_else(|| self.already_exists())?;
        self.refuse_if_exists()?;

        let release_leases = options.release_leases;
        let start = async {
            progress(Progress::Phase("Making certificates".into()));
            let listener = self.write(programs, &options)?;
            let mut launch = Launch::spawn(self, options.supervisor, listener)?;
            let outcome = tokio::select! {
                outcome = launch.follow(progress) => outcome,
                fault = &mut interrupted => Err(fault),
            };
            if outcome.is_err() {
                launch.abort().await;
            }
            outcome
        };
        let Err(mut fault) = start.await else { return Ok(created) };
        fault
            .fix
            .get_or_insert_with(|| format!("read the logs in {}", self.logs_folder().display()));
        Err(match self.dismantle(release_leases).await {
            Ok(()) => fault,
            Err(left) => fault.evidence(format!("cleaning up failed too: {left}")),
        })
    }

    /// Writes what outlives a reboot. Returns the API's socket, so that no one else takes its port.
    fn write(&self, programs: Programs, options: &CreateOptions) -> Result<TcpListener, Fault> {
        let CreateOptions { docker_config, owner, .. } = options;
        // An earlier, failed attempt's logs would be quoted as this one's.
        files::remove(&self.logs_folder())?;
        files::make_folder(&self.logs_folder(), PRIVATE)?;
        let (address, listener) = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))
            .and_then(|listener| Ok((listener.local_addr()?, listener)))
            .or_fault(Code::ClusterStartFailed, || "cannot listen on 127.0.0.1")?;

        let pki = Pki::create(&self.pki_folder())?;
        let admin =
            pki.kubeconfig(self.name(), address, &Identity::administrator("berth-admin"))?;
        let kubeconfig = self.kubeconfig_file();
        files::write_secret(&kubeconfig, &admin, Durability::Durable)?;
        if let Some((uid, gid)) = *owner {
            std::os::unix::fs::chown(&kubeconfig, Some(uid), Some(gid))
                .or_cannot("change the owner of", &kubeconfig)?;
        }

        let spec = Spec {
            programs,
            api_port: address.port(),
            pod_range: POD_RANGE,
            service_range: SERVICE_RANGE,
            docker_config: std::path::absolute(docker_config).or_cannot("find", docker_config)?,
            nodes: (0..options.nodes).map(|index| NodeSpec { index }).collect(),
            no_ingress: options.no_ingress,
        };
        spec.save(&self.spec_record()).map_err(bad_record)?;
        Ok(listener)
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
