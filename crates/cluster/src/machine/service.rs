//! Starting and stopping the agent: as a unit of systemd, or else as a detached process.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, ProcessId, Record};
use rustix::process::Signal;

use super::Machine;
use super::settings::conflict;
use super::spec::Spec;
use crate::files::{self, OrCannot};
use crate::process::{Process, own_executable, runs};
use crate::supervisor::logs;

pub const AGENT: &str = "agent";

const UNIT: &str = "berth.service";
const UNIT_FILE: &str = "/etc/systemd/system/berth.service";

pub fn has_systemd() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Whether the whole machine is going down, and not only the unit.
pub fn is_shutting_down() -> bool {
    let state = || Command::new("systemctl").arg("is-system-running").output();
    has_systemd() && state().is_ok_and(|said| said.stdout.starts_with(b"stopping"))
}

impl Machine {
    /// There is one unit, so under systemd only one state folder can be in a cluster.
    pub(super) fn check_service(&self) -> Result<(), Fault> {
        match has_systemd() && Path::new(UNIT_FILE).exists() && !self.owns_unit() {
            true => Err(conflict(format!("{UNIT_FILE} is not that of {}", self.state.display()))
                .fix("run `berth reset` with the state folder that it names")),
            false => Ok(()),
        }
    }

    fn owns_unit(&self) -> bool {
        let argument = format!("--state-dir {} ", word(self.state.as_os_str().as_bytes(), true));
        has_systemd()
            && std::fs::read_to_string(UNIT_FILE).is_ok_and(|unit| unit.contains(&argument))
    }

    pub(super) fn agent(&self) -> Option<ProcessId> {
        let Process(agent) = Process::load_live(&self.home.process_record(AGENT))?;
        runs(agent).then_some(agent)
    }

    /// Replaces any agent that runs. No container notices.
    pub(super) async fn start_agent(&self, spec: &Spec) -> Result<(), Fault> {
        self.stop_agent().await?;
        if has_systemd() {
            let text = unit(&own_executable()?, &self.state, spec.own.shutdown_grace);
            let file = Path::new(UNIT_FILE);
            berth_state::write_atomic(file, text.as_bytes(), 0o644, Durability::Durable)
                .or_cannot("write", file)?;
            systemctl(&["daemon-reload"])?;
            return systemctl(&["enable", "--now", UNIT]);
        }
        let mut command = Command::new(own_executable()?);
        command.arg("--state-dir").arg(&self.state).arg(AGENT).current_dir("/");
        command.env_remove("BERTH_TOKEN").env_remove("BERTH_SERVER_KEY");
        let log = logs::open(&logs::path(&self.home.logs_folder(), AGENT))?;
        berth_runtime::detach(command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log));
        let agent = command.spawn().and_then(|child| ProcessId::of(child.id().cast_signed()));
        let agent = agent.or_fault(Code::ClusterStartFailed, || "cannot start berth's agent")?;
        Process(agent).save(&self.home.process_record(AGENT)).map_err(files::bad_record)
    }

    /// Ends the agent and its programs, and leaves the containers running.
    pub(super) async fn stop_agent(&self) -> Result<(), Fault> {
        if self.owns_unit() {
            systemctl(&["stop", UNIT])?;
        }
        // It goes first, or it would restart the others.
        end(self.agent().into_iter().collect()).await;
        self.end_programs().await
    }

    /// Ends every process that an agent has started.
    pub(super) async fn end_programs(&self) -> Result<(), Fault> {
        let folder = self.home.run_folder();
        let records = files::names_in(&folder)?.into_iter().map(|name| folder.join(name));
        let records = records.filter(|path| *path != self.home.process_record(AGENT));
        end(records.filter_map(|path| Process::load_live(&path)).map(|Process(id)| id).collect())
            .await;
        Ok(())
    }

    pub(super) fn remove_unit(&self) -> Result<(), Fault> {
        if !self.owns_unit() {
            return Ok(());
        }
        systemctl(&["disable", UNIT])?;
        std::fs::remove_file(UNIT_FILE).or_cannot("remove", Path::new(UNIT_FILE))?;
        _ = systemctl(&["reset-failed", UNIT]);
        systemctl(&["daemon-reload"])
    }

    /// Where to read what the agent has said.
    pub(super) fn agent_log(&self) -> String {
        match has_systemd() {
            true => format!("journalctl -u {UNIT}"),
            false => logs::path(&self.home.logs_folder(), AGENT).display().to_string(),
        }
    }
}

async fn end(processes: Vec<ProcessId>) {
    processes.iter().for_each(|process| process.signal(Signal::KILL));
    // One that is stuck in the kernel must not hold up a reset for ever.
    _ = tokio::time::timeout(Duration::from_secs(30), exits(&processes)).await;
}

pub async fn exits(processes: &[ProcessId]) {
    for pidfd in
        processes.iter().filter_map(|process| berth_runtime::register(process.open()?).ok())
    {
        _ = pidfd.readable().await;
    }
}

fn systemctl(arguments: &[&str]) -> Result<(), Fault> {
    let failed = || format!("systemctl {} failed", arguments.join(" "));
    let said = Command::new("systemctl")
        .args(arguments)
        .output()
        .or_fault(Code::ClusterStartFailed, failed)?;
    let fault = Fault::new(Code::ClusterStartFailed, failed())
        .evidence(String::from_utf8_lossy(&said.stderr).trim());
    said.status.success().then_some(()).ok_or(fault.fix(format!("journalctl -u {UNIT}")))
}

fn unit(berth: &Path, state: &Path, grace: Duration) -> String {
    format!(
        include_str!("berth.service"),
        berth = word(berth.as_os_str().as_bytes(), false),
        state = word(state.as_os_str().as_bytes(), true),
        mount = word(state.as_os_str().as_bytes(), false),
        stop_seconds = grace.as_secs().saturating_add(15),
    )
}

/// `text` as one word of a unit file. Only in a command's argument does `$` mean anything.
fn word(text: &[u8], is_argument: bool) -> String {
    let escape = |&byte: &u8| match byte {
        b'%' => "%%".into(),
        b'$' if is_argument => "$$".into(),
        b'"' | b'\\' | ..b' ' | 0x7f.. => format!("\\x{byte:02x}"),
        _ => char::from(byte).to_string(),
    };
    format!("\"{}\"", text.iter().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_stay_text_in_the_unit() {
        let text =
            unit(Path::new("/my\nbin/berth"), Path::new("/$HOME/\"%h"), Duration::from_secs(60));
        for line in [
            r#"ExecStart="/my\x0abin/berth" --state-dir "/$$HOME/\x22%%h" agent --in-unit"#,
            "TimeoutStopSec=75",
        ] {
            assert!(text.lines().any(|found| found == line), "{line} is not in:\n{text}");
        }
    }
}
