//! What a monitor does to disks. A snapshot of the whole machine is kept inside them, with its
//! memory in the root disk.

use std::io;

use serde_json::{Value, json};

use crate::Monitor;
use crate::machine::ROOT_NODE;

const JOB: &str = "snapshot";

/// The disks that the guest can write, as QEMU describes them.
struct Disks(Vec<Value>);

impl Disks {
    fn root(&self) -> &Value {
        self.0
            .iter()
            .find(|disk| disk["node-name"] == ROOT_NODE)
            .map_or(&Value::Null, |it| &it["image"])
    }

    fn snapshots(&self) -> Vec<String> {
        let all = self.root()["snapshots"].as_array().into_iter().flatten();
        all.filter_map(|snapshot| Some(snapshot["name"].as_str()?.into())).collect()
    }

    fn require(&self, name: &str) -> io::Result<()> {
        match self.snapshots() {
            names if names.iter().any(|each| each == name) => Ok(()),
            names if names.is_empty() => Err(io::Error::other("the VM has no snapshots")),
            names => Err(io::Error::other(format!(
                "the VM has no snapshot {name:?}, only {}",
                names.join(", ")
            ))),
        }
    }

    /// Memory that came back without one of the disks would corrupt that disk.
    fn nodes(&self) -> io::Result<Vec<&Value>> {
        match self.0.iter().find(|disk| disk["drv"] != "qcow2") {
            Some(raw) => Err(io::Error::other(format!(
                "only qcow2 disks hold snapshots, and {} is raw",
                raw["file"].as_str().unwrap_or_default()
            ))),
            None => Ok(self.0.iter().map(|disk| &disk["node-name"]).collect()),
        }
    }
}

impl Monitor {
    async fn disks(&mut self) -> io::Result<Disks> {
        let drives = self.call("query-block", json!({})).await?;
        let disks = drives.as_array().into_iter().flatten().map(|drive| &drive["inserted"]);
        Ok(Disks(disks.filter(|disk| disk["ro"] == false).cloned().collect()))
    }

    /// Makes the root disk at least `size` bytes long.
    pub async fn grow_root(&mut self, size: u64) -> io::Result<()> {
        if self.disks().await?.root()["virtual-size"].as_u64() >= Some(size) {
            return Ok(());
        }
        let size = size.next_multiple_of(512);
        self.call("block_resize", json!({"node-name": ROOT_NODE, "size": size})).await.map(drop)
    }

    /// Their names, oldest first.
    pub async fn snapshots(&mut self) -> io::Result<Vec<String>> {
        Ok(self.disks().await?.snapshots())
    }

    pub async fn snapshot(&mut self, name: &str) -> io::Result<()> {
        let disks = self.disks().await?;
        if disks.require(name).is_ok() {
            return Err(io::Error::other(format!("the VM already has a snapshot {name:?}")));
        }
        let job = json!({"tag": name, "devices": disks.nodes()?, "vmstate": ROOT_NODE});
        self.run_job("snapshot-save", job).await
    }

    /// With no name, to the newest.
    pub async fn restore(&mut self, name: Option<&str>) -> io::Result<()> {
        let disks = self.disks().await?;
        let newest = disks.snapshots().pop().unwrap_or_default();
        let name = name.unwrap_or(&newest);
        disks.require(name)?;
        let job = json!({"tag": name, "devices": disks.nodes()?, "vmstate": ROOT_NODE});
        let Err(error) = self.run_job("snapshot-load", job).await else { return Ok(()) };
        // QEMU may have put the disks back and only part of the memory, which must never run.
        self.order("system_reset").await?;
        Err(io::Error::other(format!("{error}; the guest was reset")))
    }

    pub async fn delete_snapshot(&mut self, name: &str) -> io::Result<()> {
        let mut disks = self.disks().await?;
        disks.require(name)?;
        disks.0.retain(|disk| disk["drv"] == "qcow2");
        self.run_job("snapshot-delete", json!({"tag": name, "devices": disks.nodes()?})).await
    }

    async fn run_job(&mut self, command: &str, mut arguments: Value) -> io::Result<()> {
        // One that an earlier daemon began.
        _ = self.call("job-dismiss", json!({"id": JOB})).await;
        arguments["job-id"] = JOB.into();
        self.call(command, arguments).await?;
        loop {
            let job = self.call("query-jobs", json!({})).await?;
            if job[0]["status"] == "concluded" {
                self.call("job-dismiss", json!({"id": JOB})).await?;
                return job[0]["error"].as_str().map_or(Ok(()), |why| Err(io::Error::other(why)));
            }
            self.news().await?;
        }
    }
}
