//! A node of the cluster, as the host sees it.

use std::path::PathBuf;
use std::process::Command;
use std::sync::OnceLock;

use berth_network::Namespace;
use berth_rig::eventually;

use crate::host::{Host, pids};

pub struct Node {
    pub name: String,
    pub folder: PathBuf,
    networks: OnceLock<[Namespace; 3]>,
}

impl Node {
    pub fn new(host: &Host, index: usize) -> Self {
        let name = format!("dev-node-{index}");
        Self {
            folder: host.state.join("clusters/dev/nodes").join(&name),
            name,
            networks: OnceLock::new(),
        }
    }

    pub fn daemon(&self) -> u32 {
        the_one(&["--node-name", &self.name])
    }

    pub fn keeper(&self) -> u32 {
        the_one(&["keeper", self.folder.join("runtime").to_str().unwrap()])
    }

    /// Its own network, and then each tenant's router.
    pub fn networks(&self) -> &[Namespace; 3] {
        self.networks.get_or_init(|| self.find_networks())
    }

    fn find_networks(&self) -> [Namespace; 3] {
        eventually("the node's networks", || {
            let daemon = PathBuf::from(format!("/proc/{}", self.daemon()));
            let memory = format!("{}/root{}/memory", daemon.display(), self.folder.display());
            let open = |path: PathBuf| Namespace::open(path).map_err(|fault| fault.to_string());
            let router = |tenant| open(format!("{memory}/@{tenant}/net").into());
            Ok([open(daemon.join("ns/net"))?, router("a")?, router("b")?])
        })
    }
}

/// Runs a shell script in `network`, and returns what it printed.
pub fn within(network: &Namespace, script: &str) -> String {
    network.run(|| berth_rig::run(Command::new("sh").args(["-ec", script]))).unwrap()
}

/// It may be yet to start, and a child that it forks has its command line for a moment.
fn the_one(words: &[&str]) -> u32 {
    eventually(&format!("one process with {words:?}"), || match pids(words)[..] {
        [pid] => Ok(pid),
        ref found => Err(format!("{found:?}")),
    })
}
