//! Both ends of the socket by which a running supervisor is asked to change its cluster. A request
//! and its outcome are one line of JSON each.

use std::io;

use berth_fault::{Code, Fault, OrFault};
use berth_state::Folder;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::Cluster;
use crate::files::OrCannot;
use crate::spec::NodeSpec;

/// In the cluster's `run` folder, which only root may enter.
const SOCKET: &str = "control.sock";

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Given up, and undone, if the caller hangs up.
    AddNode(NodeSpec),
    /// Can be repeated.
    RemoveNode(u8),
}

impl Request {
    pub async fn send(&self, cluster: &Cluster) -> Result<(), Fault> {
        let exchange = async {
            let folder = Folder::open(&cluster.home.run_folder())?;
            let mut line = Line::new(UnixStream::connect(folder.short_path(SOCKET)).await?);
            line.write(self).await?;
            line.read().await
        };
        let name = cluster.name();
        (exchange.await)
            .or_fault(Code::NodeUnreachable, || format!("cannot reach the supervisor of {name}"))
            .map_err(|fault| {
                fault.fix(format!("berth cluster stop {name} && berth cluster start {name}"))
            })?
    }
}

pub fn listen(cluster: &Cluster) -> Result<UnixListener, Fault> {
    let path = cluster.home.run_folder();
    (Folder::open(&path).and_then(|folder| UnixListener::bind(folder.short_path(SOCKET))))
        .or_cannot("listen in", &path)
}

pub struct Line(BufReader<UnixStream>);

impl Line {
    pub fn new(stream: UnixStream) -> Self {
        Self(BufReader::new(stream))
    }

    pub async fn read<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        match self.0.read_line(&mut line).await? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(serde_json::from_str(&line)?),
        }
    }

    pub async fn write(&mut self, value: &impl Serialize) -> io::Result<()> {
        self.0.write_all(format!("{}\n", serde_json::to_string(value)?).as_bytes()).await
    }

    pub async fn hung_up(&mut self) {
        _ = self.0.fill_buf().await;
    }
}
