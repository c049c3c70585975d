//! The supervisor's children. While the cluster starts, the death of one is a fault; afterwards it
//! is restarted.

use std::convert::Infallible;
use std::io;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use futures::future::{join_all, select_all};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::logs;
use crate::files::OrCannot;

/// How long one step of starting may take. Generous, for busy CI runners.
const PATIENCE: Duration = Duration::from_secs(180);
/// How long one look at a step may take.
const PROBE_LIMIT: Duration = Duration::from_secs(10);
const PROBE_PAUSE: Duration = Duration::from_millis(25);

const FIRST_BACK_OFF: Duration = Duration::from_millis(100);
const LONGEST_BACK_OFF: Duration = Duration::from_secs(30);
/// A program that ran for this long was healthy, whatever came before.
const HEALTHY_RUN: Duration = Duration::from_secs(60);

const ROTATION_PERIOD: Duration = Duration::from_secs(60);

pub struct Services {
    logs: PathBuf,
    running: Vec<Service>,
}

struct Service {
    name: String,
    command: Command,
    child: Child,
}

impl Services {
    pub fn new(logs: PathBuf) -> Self {
        Self { logs, running: Vec::new() }
    }

    pub fn start(&mut self, name: &str, command: std::process::Command) -> Result<(), Fault> {
        let path = logs::path(&self.logs, name);
        let log = logs::open(&path)?;
        let mut command = Command::from(command);
        command.stdin(Stdio::null()).stdout(log.try_clone().or_cannot("open", &path)?).stderr(log);
        let child = (command.kill_on_drop(true).spawn())
            .or_fault(Code::ClusterStartFailed, || format!("cannot start {name}"))
            .map_err(|fault| {
                let program = command.as_std().get_program().display();
                fault.fix(format!("check that {program} is a program for this machine"))
            })?;
        self.running.push(Service { name: name.into(), command, child });
        Ok(())
    }

    /// Repeats `probe` until it shows that the program `name` has reached `goal`. Fails at once if
    /// any program exits.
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
        let exits = self.running.iter_mut().map(|Service { name, child, .. }| {
            Box::pin(async move { (name.as_str(), child.wait().await) })
        });
        let (culprit, fault) = tokio::select! {
            ((exited, status), ..) = select_all(exits) => {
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
        let log = logs::path(&self.logs, culprit);
        Err(logs::quote(fault, &log).fix(format!("read the rest of {}", log.display())))
    }

    pub async fn keep_running(self) -> Infallible {
        let names = self.running.iter().map(|service| service.name.as_str());
        let logs: Vec<_> = names.map(|name| logs::path(&self.logs, name)).collect();
        tokio::spawn(join_all(self.running.into_iter().map(Service::keep_running)));
        loop {
            sleep(ROTATION_PERIOD).await;
            for log in &logs {
                if let Err(error) = logs::rotate(log) {
                    tracing::warn!("cannot rotate {}: {error}", log.display());
                }
            }
        }
    }
}

impl Service {
    async fn keep_running(self) {
        let Self { name, mut command, child } = self;
        let (mut child, mut pause) = (Ok(child), Duration::ZERO);
        loop {
            let began = Instant::now();
            let status = async { child?.wait().await }.await;
            pause = back_off(pause, began.elapsed());
            tracing::warn!("{name} ended ({}); starting it again in {pause:?}", describe(status));
            sleep(pause).await;
            child = command.spawn();
        }
    }
}

fn back_off(previous: Duration, ran_for: Duration) -> Duration {
    if ran_for >= HEALTHY_RUN {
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
        let crash = |pause: &Duration| Some(back_off(*pause, Duration::from_secs(1)));
        let pauses = std::iter::successors(Some(Duration::ZERO), crash).skip(1).take(11);
        assert_eq!(
            pauses.map(|pause| pause.as_millis()).collect::<Vec<_>>(),
            [100, 200, 400, 800, 1600, 3200, 6400, 12_800, 25_600, 30_000, 30_000]
        );
        assert_eq!(back_off(LONGEST_BACK_OFF, HEALTHY_RUN), FIRST_BACK_OFF);
    }
}
