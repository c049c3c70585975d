//! A real machine as a server or a worker of a cluster.
//!
//! [`Machine::init`] and [`Machine::join`] check, write what lasts, and start one
//! [agent](Machine::serve), which runs the rest. [`Machine::reset`] needs none of it to work.
//!
//! ```text
//! STATE/machine/
//!     machine.json    its settings, and its copy of the cluster's; it is in a cluster while this exists
//!     servers.json    the API servers that it last knew of
//!     kubeconfig      on a server, the administrator's
//!     logs/  pki/  etcd/  run/  tenants/      as in a local cluster's folder
//! STATE/node/         the node daemon's own state
//! ```

mod agent;
mod checks;
mod credentials;
mod discovery;
mod etcd;
mod init;
mod join;
mod launch;
mod mounts;
mod reset;
mod restore;
mod servers;
mod service;
mod settings;
mod snapshot;
mod spec;
mod token;

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use berth_state::Record;

use self::spec::Spec;
use crate::api::{Api, Caller};
use crate::cluster::FOLDER_MODE;
use crate::files::{FolderLock, OrCannot, bad_record};
use crate::layout::Home;
use crate::pki::{Authority, Identity, Pki};
use crate::supervisor::RELAY_PORT;
pub use discovery::AuthorityHash;
pub use join::Entry;
pub use launch::{Outcome, Plan};
pub use settings::{ServiceProxy, Wishes};
pub use token::{Invitation, ServerKey, Token};

/// Where the machine's own programs reach whichever API server is healthy.
const RELAY: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), RELAY_PORT);

/// This machine, by its state folder. It need not be in a cluster.
#[derive(Clone, Debug)]
pub struct Machine {
    state: PathBuf,
    home: Home,
}

impl Machine {
    pub fn at(state: &Path) -> Result<Self, Fault> {
        let state = state.canonicalize().or_cannot("open", state)?;
        Ok(Self { home: Home(state.join("machine")), state })
    }

    pub fn is_joined(&self) -> bool {
        self.record().exists()
    }

    fn record(&self) -> PathBuf {
        self.home.0.join("machine.json")
    }

    /// Only while this exists may the server begin an empty store. Nodes would take one for the truth,
    /// and end all their pods.
    fn founding_mark(&self) -> PathBuf {
        self.home.0.join("founding")
    }

    fn has_store(&self) -> bool {
        self.home.0.join("etcd/member/wal").exists()
    }

    fn hosted_tenants(&self) -> Result<Vec<String>, Fault> {
        let mut names = crate::files::names_in(&self.home.tenants_folder())?;
        names.retain(|name| berth_tenancy::check_name(name).is_ok());
        Ok(names)
    }

    fn node_folder(&self) -> PathBuf {
        self.state.join("node")
    }

    fn pki(&self) -> Pki {
        Pki::at(&self.home.pki_folder())
    }

    fn stored(&self) -> Result<Option<Spec>, Fault> {
        Ok(Spec::load(&self.record()).map_err(bad_record)?.map(|stored| stored.value))
    }

    fn spec(&self) -> Result<Spec, Fault> {
        self.stored()?.ok_or_else(|| {
            Fault::new(Code::MachineNotJoined, "this machine is in no cluster")
                .evidence(format!("{} does not exist", self.record().display()))
                .fix("run `berth init`, or the `berth join` that `berth token` prints on a server")
        })
    }

    /// For what only a server can do, such as "make a token".
    fn server_spec(&self, what: &str) -> Result<Spec, Fault> {
        Some(self.spec()?).filter(Spec::is_server).ok_or_else(|| {
            Fault::new(Code::MachineNotJoined, format!("only a server can {what}"))
                .evidence("this machine is a worker")
                .fix("run this on a server")
        })
    }

    /// A server's way to the API.
    fn administrator(&self, server: impl Into<SocketAddr>) -> Result<Api, Fault> {
        let pair = self.pki().sign(Authority::Cluster, &Identity::administrator("berth"))?;
        Caller::with_certificate(&self.authority()?, &pair).api(server)
    }

    /// The cluster's CA certificate, which a worker has too.
    fn authority(&self) -> Result<String, Fault> {
        let path = self.pki().path("ca.crt");
        std::fs::read_to_string(&path).or_cannot("read", &path)
    }

    /// Keeps other commands from changing this machine.
    fn lock(&self) -> Result<FolderLock, Fault> {
        FolderLock::try_take(&self.home.0, FOLDER_MODE)?.ok_or_else(|| {
            Fault::new(Code::ObjectConflict, "another berth command is changing this machine")
                .fix("wait for it to end")
        })
    }
}

/// One request, which the API server need never answer. `what` completes "cannot ...".
async fn ask<T>(what: &str, call: impl Future<Output = Result<T, String>>) -> Result<T, Fault> {
    let answer = tokio::time::timeout(berth_daemon::CALL_TIMEOUT, call).await;
    (answer.unwrap_or_else(|_| Err("the API server does not answer".into())))
        .map_err(|why| Fault::new(Code::ApiUnreachable, format!("cannot {what}")).evidence(why))
}
