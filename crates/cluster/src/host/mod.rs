//! A local node's host: network, mount and hostname namespaces that act as a machine.
//!
//! A parked thread of the supervisor, the *anchor*, lives in them. It keeps them alive while the
//! node daemon restarts, and gives them a path under `/proc` that needs no mount on the real host.

mod mounts;
mod needs;
mod overlay;
mod root;

use std::fs::File;
use std::io;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Command;
use std::sync::mpsc;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Namespace;
use serde::{Deserialize, Serialize};

use crate::settings::Volume;
use crate::sys;
pub use needs::{back_images, back_overlays, check, release_overlays};
pub use root::BERTH_FOLDER;

/// What makes one node's host differ from the real one.
#[derive(Debug)]
pub struct HostSpec {
    pub name: String,
    pub address: Ipv4Addr,
    /// Receives whatever is written to the root filesystem.
    pub storage: PathBuf,
    /// Shared with the real host, at the same path.
    pub state: PathBuf,
    /// The node daemon's own, in the state folder.
    pub node_folder: PathBuf,
    pub volumes: Vec<Volume>,
    /// The folder of berth's executable, shown at [`BERTH_FOLDER`].
    pub berth_folder: PathBuf,
}

/// The thread that lives in a host's namespaces.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Anchor {
    pid: u32,
    thread: i32,
}

/// Keeps an anchor in its host. The host ends when this and its last process have gone.
#[derive(Debug)]
pub struct Mooring {
    pub anchor: Anchor,
    _line: mpsc::Sender<()>,
}

impl Mooring {
    /// Builds a host around `network`.
    pub async fn create(spec: HostSpec, network: Namespace) -> Result<Self, Fault> {
        let (built, outcome) = tokio::sync::oneshot::channel();
        let (line, cast_off) = mpsc::channel();
        std::thread::spawn(move || {
            _ = built.send(Anchor::settle(&spec, &network));
            _ = cast_off.recv();
        });
        let anchor = outcome.await.expect("building a host does not panic")?;
        Ok(Self { anchor, _line: line })
    }
}

impl Anchor {
    fn settle(spec: &HostSpec, network: &Namespace) -> Result<Self, Fault> {
        (network.enter().and_then(|()| sys::unshare_mounts_and_hostname()))
            .and_then(|()| Ok(rustix::system::sethostname(spec.name.as_bytes())?))
            .or_fault(Code::ClusterStartFailed, || {
                format!("cannot make namespaces for {}", spec.name)
            })?;
        root::switch(spec)?;
        Ok(Self { pid: std::process::id(), thread: rustix::thread::gettid().as_raw_pid() })
    }
}

/// A host's open namespaces.
#[derive(Debug)]
pub struct Host(Vec<OwnedFd>);

impl Host {
    pub fn open(Anchor { pid, thread }: Anchor) -> io::Result<Self> {
        let open = |kind| Ok(File::open(format!("/proc/{pid}/task/{thread}/ns/{kind}"))?.into());
        ["net", "uts", "mnt"].into_iter().map(open).collect::<io::Result<_>>().map(Self)
    }

    /// Arranges for `command`'s process to start on this host, in its root folder.
    pub fn hold(self, command: &mut Command) {
        sys::join_before_exec(command, self.0);
    }
}
