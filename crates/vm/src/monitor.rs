//! QEMU's machine protocol, QMP: a JSON message on each line.
//!
//! A guest that took QEMU over would speak here to a process that runs as root, so what is read is
//! bounded, and the peer is checked.

use std::io;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const LONGEST_MESSAGE: usize = 4 << 20;

/// What a machine is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Running,
    #[serde(alias = "prelaunch")]
    Paused,
    /// A write to a disk found the node's filesystem full.
    IoError,
    GuestPanicked,
    /// KVM could not carry out an instruction.
    InternalError,
    /// It is being saved or restored, or is on its way out.
    #[serde(other)]
    Busy,
}

pub struct Monitor {
    stream: BufReader<UnixStream>,
    /// The start of a message whose end has not come.
    line: Vec<u8>,
    has_news: bool,
    resets: u32,
}

impl Monitor {
    /// Connects to the socket `name` in `folder`, behind which must be the process `pid`. Returns
    /// once QEMU has built its machine.
    pub async fn connect(folder: &Path, name: &str, pid: i32) -> io::Result<Self> {
        let folder = berth_state::Folder::open(folder)?;
        let stream = UnixStream::connect(folder.short_path(name)).await?;
        if stream.peer_cred()?.pid() != Some(pid) {
            return Err(io::Error::other("the socket is not QEMU's"));
        }
        let stream = BufReader::with_capacity(1024, stream);
        let mut monitor = Self { stream, line: Vec::new(), has_news: false, resets: 0 };
        monitor.order("qmp_capabilities").await?;
        Ok(monitor)
    }

    /// Can be given up without losing anything.
    async fn read(&mut self) -> io::Result<Value> {
        let room = LONGEST_MESSAGE.saturating_sub(self.line.len()) as u64;
        (&mut self.stream).take(room).read_until(b'\n', &mut self.line).await?;
        let line = std::mem::take(&mut self.line);
        if !line.ends_with(b"\n") {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "QEMU stopped answering"));
        }
        let message: Value = serde_json::from_slice(&line)?;
        let event = message["event"].as_str();
        // A guest can raise the others as often as it likes, and they change nothing.
        self.has_news |= matches!(
            event,
            Some("STOP" | "RESUME" | "RESET" | "GUEST_PANICKED" | "JOB_STATUS_CHANGE")
        );
        self.resets += u32::from(event == Some("RESET") && message["data"]["guest"] == true);
        Ok(message)
    }

    pub(crate) async fn call(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let line = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.stream.write_all(line.as_bytes()).await?;
        loop {
            let mut message = self.read().await?;
            if let Some(why) = message["error"]["desc"].as_str() {
                return Err(io::Error::other(why));
            }
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
    }

    pub(crate) async fn order(&mut self, command: &str) -> io::Result<()> {
        self.call(command, json!({})).await.map(drop)
    }

    /// Waits until the machine's state or its snapshots may have changed. Can be given up.
    pub async fn news(&mut self) -> io::Result<()> {
        while !std::mem::take(&mut self.has_news) {
            self.read().await?;
        }
        Ok(())
    }

    /// How many times the guest has reset itself since the last call.
    pub fn take_resets(&mut self) -> u32 {
        std::mem::take(&mut self.resets)
    }

    pub async fn state(&mut self) -> io::Result<State> {
        Ok(State::deserialize(&self.call("query-status", json!({})).await?["status"])?)
    }

    pub async fn uses_kvm(&mut self) -> io::Result<bool> {
        Ok(self.call("query-kvm", json!({})).await?["enabled"] == true)
    }

    pub async fn pause(&mut self) -> io::Result<()> {
        self.order("stop").await
    }

    pub async fn resume(&mut self) -> io::Result<()> {
        self.order("cont").await
    }

    pub async fn press_power_button(&mut self) -> io::Result<()> {
        self.order("system_powerdown").await
    }
}
