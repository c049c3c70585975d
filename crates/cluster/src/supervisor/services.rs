//! The supervisor's children. While one is starting, its death is a fault; afterwards it is
//! restarted.

use std::collections::HashMap;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_state::{ProcessId, Record};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use rustix::process::Signal;
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::logs;
use crate::files::OrCannot;
use crate::layout::Home;
use crate::process::Process;

/// How long one step of starting may take. Generous, for busy CI runners.
const PATIENCE: Duration = Duration::from_secs(180);
/// How long one look at a step may take.
const PROBE_LIMIT: Duration = Duration::from_secs(10);
const PROBE_PAUSE: Duration = Duration::from_millis(25);

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// A program that ran for this long was healthy, whatever came before.
const HEALTHY_RUN: Duration = Duration::from_secs(60);
/// The same for one that did not fail by itself.
const HEALTHY_UNTIL_KILLED: Duration = Duration::from_millis(500);

/// Dropping it kills them.
pub struct Services {
    home: Home,
    /// How the names of their logs and records begin.
    prefix: String,
    starting: Vec<Service>,
    /// By name, the task that restarts each of the others.
    kept: HashMap<String, Kept>,
}

struct Kept {
    task: AbortOnDropHandle<()>,
    is_last_run: CancellationToken,
}

struct Service {
    name: String,
    command: Command,
    child: Child,
    record: PathBuf,
}

impl Services {
    pub fn new(home: Home, prefix: &str) -> Self {
        Self { home, prefix: prefix.into(), starting: Vec::new(), kept: HashMap::new() }
    }

    pub fn start(&mut self, name: &str, command: std::process::Command) -> Result<(), Fault> {
        let path = self.log(name);
        let log = logs::open(&path)?;
        let mut command = Command::from(command);
        command.stdin(Stdio::null()).stdout(log.try_clone().or_cannot("open", &path)?).stderr(log);
        let record = self.home.process_record(&format!("{}{name}", self.prefix));
        let child = spawn(command.kill_on_drop(true), &record)
            .or_fault(Code::ClusterStartFailed, || format!("cannot start {name}"))
            .map_err(|fault| {
                let program = command.as_std().get_program().display();
                fault.fix(format!("check that {program} is a program for this machine"))
            })?;
        self.starting.push(Service { name: name.into(), command, child, record });
        Ok(())
    }

    /// Repeats `probe` until it shows that the program `name` has reached `goal`. Fails at once if
    /// any program that is starting exits.
    pub async fn wait_for<T, F: Future<Output = Result<T, String>>>(
        &mut self,
        name: &str,
        goal: &str,
        probe: impl Fn() -> F,
    ) -> Result<T, Fault> {
        let mut seen = "no answer".to_owned();
        let reached = timeout(PATIENCE, async {
            loop {
                match timeout(PROBE_LIMIT, probe()).await {
                    Ok(Ok(value)) => return value,
                    Ok(Err(reason)) => seen = reason,
                    Err(_) => {}
                }
                sleep(PROBE_PAUSE).await;
            }
        });
        let mut exits: FuturesUnordered<_> = (self.starting.iter_mut())
            .map(|Service { name, child, .. }| async { (name.as_str(), child.wait().await) })
            .collect();
        let (culprit, fault) = tokio::select! {
            Some((exited, status)) = exits.next() => {
                let summary = format!("{exited} exited while the cluster was starting");
                (exited, Fault::new(Code::ClusterStartFailed, summary).evidence(describe(status)))
            }
            reached = reached => match reached {
                Ok(value) => return Ok(value),
                Err(_) => {
                    let summary = format!("{name} did not {goal} in {PATIENCE:?}");
                    (name, Fault::new(Code::ClusterStartFailed, summary).evidence(seen))
                }
            },
        };
        let culprit = culprit.to_owned();
        drop(exits);
        let log = self.log(&culprit);
        Err(logs::quote(fault, &log).fix(format!("read the rest of {}", log.display())))
    }

    /// From now on, restarts each of the programs that have been started.
    pub fn keep_running(&mut self) {
        for service in self.starting.drain(..) {
            let name = service.name.clone();
            let is_last_run = CancellationToken::new();
            let task =
                AbortOnDropHandle::new(tokio::spawn(service.keep_running(is_last_run.clone())));
            self.kept.insert(name, Kept { task, is_last_run });
        }
    }

    fn log(&self, name: &str) -> PathBuf {
        logs::path(&self.home.logs_folder(), &format!("{}{name}", self.prefix))
    }

    /// Leaves the program `name` running, and does not restart it.
    pub fn let_end(&mut self, name: &str) {
        self.kept.get(name).inspect(|kept| kept.is_last_run.cancel());
    }

    /// Kills the program `name`, for good.
    pub async fn end(&mut self, name: &str) {
        self.starting.retain(|service| service.name != name);
        if let Some(Kept { task, .. }) = self.kept.remove(name) {
            task.abort();
            _ = task.await;
        }
    }
}

impl Service {
    async fn keep_running(self, is_last_run: CancellationToken) {
        let Self { name, mut command, child, record } = self;
        let (mut child, mut pause) = (Ok(child), Duration::ZERO);
        loop {
            let began = Instant::now();
            let status = async { child?.wait().await }.await;
            if is_last_run.is_cancelled() {
                return;
            }
            let was_killed =
                status.as_ref().is_ok_and(|it| it.signal() == Some(Signal::KILL.as_raw()));
            pause = back_off(pause, began.elapsed(), was_killed);
            tracing::warn!("{name} ended ({}); starting it again in {pause:?}", describe(status));
            sleep(pause).await;
            child = spawn(&mut command, &record);
        }
    }
}

/// With a record, by which a stop finds the process even after the supervisor has died.
fn spawn(command: &mut Command, record: &Path) -> io::Result<Child> {
    let child = command.spawn()?;
    let process = child.id().and_then(|pid| ProcessId::of(pid.try_into().ok()?).ok());
    if let Some(Err(error)) = process.map(|process| Process(process).save(record)) {
        tracing::warn!("{}", berth_fault::chain(&error));
    }
    Ok(child)
}

fn back_off(previous: Duration, ran_for: Duration, was_killed: bool) -> Duration {
    if ran_for >= if was_killed { HEALTHY_UNTIL_KILLED } else { HEALTHY_RUN } {
        return FIRST_BACK_OFF;
    }
    (previous * 2).clamp(FIRST_BACK_OFF, LONGEST_BACK_OFF)
}

fn describe(status: io::Result<ExitStatus>) -> String {
    status.map_or_else(|error| error.to_string(), |status| status.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn back_off_doubles_to_a_limit_and_a_healthy_run_resets_it() {
        let crash = |pause: &Duration| Some(back_off(*pause, Duration::from_secs(1), false));
        let pauses = std::iter::successors(Some(Duration::ZERO), crash).skip(1).take(11);
        assert_eq!(
            pauses.map(|pause| pause.as_millis()).collect::<Vec<_>>(),
            [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000]
        );
        assert_eq!(back_off(LONGEST_BACK_OFF, HEALTHY_RUN, false), FIRST_BACK_OFF);
        assert_eq!(back_off(LONGEST_BACK_OFF, Duration::from_secs(1), true), FIRST_BACK_OFF);
    }
}
