//! Both ends of starting a supervisor. Its standard input is the API's listening socket, its
//! output carries reports as lines of JSON, and its errors go to its log.

use std::io::{self, Write};
use std::net::TcpListener;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use berth_fault::{Code, Fault, OrFault};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Child;

use super::logs;
use crate::{Cluster, Progress};

#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Progress(Progress),
    Started,
    Failed(Fault),
}

impl Report {
    /// If the creator has been killed no one hears this, and the cluster starts all the same.
    pub fn send(&self) {
        let line = serde_json::to_string(self).expect("a report is plain data");
        _ = writeln!(io::stdout(), "{line}");
    }
}

pub fn inherited_listener() -> Result<TcpListener, Fault> {
    let listener = io::stdin().as_fd().try_clone_to_owned().map(TcpListener::from);
    (listener.and_then(|listener| listener.local_addr().map(|_| listener)))
        .or_fault(Code::ClusterStartFailed, || "only `berth cluster` can start a supervisor")
}

/// A supervisor that is starting its cluster. It keeps running when this is dropped.
#[derive(Debug)]
pub struct Launch {
    child: Child,
    log: PathBuf,
}

impl Launch {
    pub fn spawn(cluster: &Cluster, mut command: Command, api: TcpListener) -> Result<Self, Fault> {
        let log = logs::path(&cluster.home.logs_folder(), "supervisor");
        command.stdin(OwnedFd::from(api)).stdout(Stdio::piped()).stderr(logs::open(&log)?);
        berth_runtime::detach(command.current_dir("/"));
        let child = (tokio::process::Command::from(command).spawn())
            .or_fault(Code::ClusterStartFailed, || "cannot start the cluster's supervisor")?;
        Ok(Self { child, log })
    }

    /// Passes on the supervisor's progress until the cluster has started, or has failed to.
    pub async fn follow(&mut self, progress: &dyn Fn(Progress)) -> Result<(), Fault> {
        let output = self.child.stdout.as_mut().expect("it was piped");
        let mut lines = BufReader::new(output).lines();
        while let Ok(Some(line)) = lines.next_line().await {
            match serde_json::from_str(&line) {
                Ok(Report::Progress(step)) => progress(step),
                Ok(Report::Started) => return Ok(()),
                Ok(Report::Failed(fault)) => return Err(fault),
                Err(_) => break,
            }
        }
        let fault = Fault::new(Code::ClusterStartFailed, "the cluster's supervisor died");
        Err(logs::quote(fault, &self.log))
    }

    /// Kills the supervisor and waits, so that it builds nothing while its work is being undone.
    pub async fn abort(mut self) {
        _ = self.child.kill().await;
    }
}
