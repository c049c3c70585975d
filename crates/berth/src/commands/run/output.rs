//! Copies the logs of a foreground run's containers to standard output, each run of each in full.

use std::collections::HashMap;
use std::time::Duration;

use berth_fault::Code;
use berth_node::LogOptions;
use berth_node::source::files::Client;
use k8s_openapi::api::core::v1::Pod;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::summary;

/// A longer line is printed in parts.
const LONGEST_LINE: u64 = 1 << 20;

/// How long a log waits for a daemon that has died to be started again.
const RECONNECTS: u32 = 50;
const RECONNECT_PAUSE: Duration = Duration::from_millis(100);

pub struct Output {
    client: Client,
    /// With one container there is no prefix, so that its output can be piped.
    prefixed: bool,
    /// The latest run of each container, by pod uid and container name.
    runs: HashMap<(String, String), watch::Sender<u32>>,
    copies: JoinSet<()>,
    closed: watch::Sender<bool>,
}

impl Output {
    pub fn new(client: Client, pods: &[Pod]) -> Self {
        let specs = pods.iter().flat_map(|pod| &pod.spec);
        let containers: usize = specs
            .map(|spec| spec.containers.len() + spec.init_containers.as_ref().map_or(0, Vec::len))
            .sum();
        Self {
            client,
            prefixed: containers > 1,
            runs: HashMap::new(),
            copies: JoinSet::new(),
            closed: watch::Sender::default(),
        }
    }

    /// Ends when standard output's reader has gone.
    pub fn closed(&self) -> impl Future<Output = ()> + use<> {
        let mut closed = self.closed.subscribe();
        async move { _ = closed.wait_for(|&closed| closed).await }
    }

    pub fn update(&mut self, pods: &[&Pod]) {
        for pod in pods {
            let [namespace, name, uid] =
                [&pod.metadata.namespace, &pod.metadata.name, &pod.metadata.uid]
                    .map(|part| part.clone().unwrap_or_default());
            for container in
                summary::statuses(pod).filter(|container| container.container_id.is_some())
            {
                let run = container.restart_count.cast_unsigned();
                let latest =
                    self.runs.entry((uid.clone(), container.name.clone())).or_insert_with(|| {
                        let prefix = match summary::statuses(pod).count() {
                            _ if !self.prefixed => String::new(),
                            1 => format!("[{name}] "),
                            _ => format!("[{name}/{}] ", container.name),
                        };
                        let place = [namespace.clone(), name.clone(), container.name.clone()];
                        let (latest, runs) = watch::channel(run);
                        self.copies.spawn(
                            Copy {
                                client: self.client.clone(),
                                place,
                                prefix,
                                closed: self.closed.clone(),
                            }
                            .all(runs),
                        );
                        latest
                    });
                latest.send_replace(run);
            }
        }
    }

    /// Waits for the logs of all the runs so far to end.
    pub async fn finish(&mut self) {
        self.runs.clear();
        while self.copies.join_next().await.is_some() {}
    }
}

struct Copy {
    client: Client,
    /// Namespace, pod and container.
    place: [String; 3],
    prefix: String,
    closed: watch::Sender<bool>,
}

impl Copy {
    async fn all(self, mut latest: watch::Receiver<u32>) {
        let mut run = 0;
        while latest.wait_for(|&latest| latest >= run).await.is_ok() {
            let mut copied = 0;
            for _ in 0..RECONNECTS {
                match self.one(run, &mut copied).await {
                    Some(()) => break,
                    None => tokio::time::sleep(RECONNECT_PAUSE).await,
                }
            }
            run += 1;
        }
    }

    /// Copies a run's log from `copied` bytes on. `None` if the daemon was lost meanwhile.
    async fn one(&self, run: u32, copied: &mut u64) -> Option<()> {
        let [namespace, pod, container] = &self.place;
        let options = LogOptions { follow: true, run: Some(run), ..LogOptions::default() };
        let mut log = match self.client.logs(namespace, pod, container, &options).await {
            Ok(log) => log,
            Err(fault) => {
                return (fault.code != Code::NodeUnreachable || !self.client.has_work())
                    .then_some(());
            }
        };
        tokio::io::copy(&mut (&mut log).take(*copied), &mut tokio::io::sink()).await.ok()?;
        // Written off this thread, so that a reader that has stalled cannot hold up Ctrl-C.
        let mut output = tokio::io::stdout();
        loop {
            let mut line = self.prefix.clone().into_bytes();
            let length = (&mut log).take(LONGEST_LINE).read_until(b'\n', &mut line).await.ok()?;
            if length == 0 {
                return Some(());
            }
            *copied += length as u64;
            if !self.prefix.is_empty() && !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            if output.write_all(&line).await.is_err() || output.flush().await.is_err() {
                self.closed.send_replace(true);
                return Some(());
            }
        }
    }
}
