//! Where a control plane's programs run: a folder, a network and a cgroup.
//!
//! They start in the folder and name files from there, because some of their flags would split a
//! state folder's path at a comma.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use berth_runtime::Cgroup;

use super::ports;
use crate::files::{self, PRIVATE};
use crate::pki::Pki;
use crate::programs::ETCD;
use crate::sys;

#[derive(Clone)]
pub struct Stage {
    /// The folder of upstream's programs.
    pub programs: PathBuf,
    pub folder: PathBuf,
    pub network: Namespace,
    /// Each program gets a child of it.
    pub cgroup: Cgroup,
    /// Of the certificates that are issued here.
    pub lifetime: Duration,
}

impl Stage {
    pub fn pki(&self) -> Pki {
        Pki::at(&self.folder.join("pki")).lasting(self.lifetime)
    }

    /// An etcd with no peers.
    pub fn etcd(&self, address: SocketAddr) -> Result<Command, Fault> {
        let mut command = self.etcd_member("server-0", "etcd", address)?;
        command.arg(format!("--initial-cluster=server-0={}", peer_url(address)));
        // A lone member still waits out an election timeout before it leads.
        command.args(["--heartbeat-interval=25", "--election-timeout=125"]);
        Ok(command)
    }

    /// One that serves at `address`, from the folder `data`. It has yet to be told of its peers.
    pub fn etcd_member(
        &self,
        name: &str,
        data: &str,
        address: SocketAddr,
    ) -> Result<Command, Fault> {
        files::make_folder(&self.folder.join(data), PRIVATE)?;
        let (mut command, peer) = (self.program(ETCD)?, peer_url(address));
        command.args([
            &format!("--listen-client-urls=https://{address}"),
            &format!("--advertise-client-urls=https://{address}"),
            &format!("--listen-peer-urls={peer}"),
            &format!("--initial-advertise-peer-urls={peer}"),
            &format!("--name={name}"),
            &format!("--data-dir={data}"),
            "--logger=zap",
        ]);
        for side in ["", "peer-"] {
            command.args([
                format!("--{side}client-cert-auth"),
                format!("--{side}trusted-ca-file=pki/etcd-ca.crt"),
                format!("--{side}cert-file=pki/etcd.crt"),
                format!("--{side}key-file=pki/etcd.key"),
            ]);
        }
        Ok(command)
    }

    pub fn program(&self, name: &str) -> Result<Command, Fault> {
        self.confine(name, Command::new(self.programs.join(name)))
    }

    /// Puts a program in the network and a cgroup of its own, with none of the user's variables: a
    /// proxy setting would send its requests for nodes and pods to that proxy.
    pub fn confine(&self, name: &str, mut command: Command) -> Result<Command, Fault> {
        command.env_clear().current_dir(&self.folder);
        let cgroup = self.cgroup.child(name);
        let network = (cgroup.create().and_then(|()| cgroup.hold(&mut command)))
            .and_then(|()| self.network.as_fd().try_clone_to_owned())
            .or_fault(Code::ClusterStartFailed, || format!("cannot prepare to start {name}"))?;
        sys::join_before_exec(&mut command, vec![network]);
        Ok(command)
    }

    pub async fn is_listening(&self, address: SocketAddr) -> Result<(), String> {
        let connected = ports::connect(&self.network, address).await;
        connected.map(drop).map_err(|error| format!("{address}: {error}"))
    }
}

/// Where the etcd that serves at `address` meets its peers: on the next port.
pub fn peer_url(address: SocketAddr) -> String {
    format!("https://{}", SocketAddr::new(address.ip(), address.port() + 1))
}
