//! `berth exec`. The command gets pipes or a terminal of its own, never ours, since a container
//! that held our terminal could type into the user's shell.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Context as _;
use berth_runtime::{ContainerId, Pipe, Runtime};
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};

use crate::remote::Place;
use crate::{Context, Usage, local, summary};

#[derive(clap::Args)]
pub struct Args {
    pod: String,
    /// The container [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    /// Pass standard input to the command
    #[arg(short = 'i', long)]
    stdin: bool,
    /// Give the command a terminal
    #[arg(short, long)]
    tty: bool,
    #[command(flatten)]
    pub place: Place,
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    if !args.place.is_local() {
        return Err(Usage("berth exec reaches only the pods of berth run".into()).into());
    }
    let pod = local::pod(context, args.place.local_namespace(), &args.pod).await?;
    let name = summary::container(&pod, args.container.as_deref());
    let status = summary::statuses(&pod).find(|status| status.name == name);
    let running =
        status.filter(|status| status.state.as_ref().is_some_and(|state| state.running.is_some()));
    let id = running.and_then(|status| {
        ContainerId::try_from(status.container_id.as_ref()?.rsplit('/').next()?.to_owned()).ok()
    });
    let id = id.with_context(|| {
        format!(
            "{} has no running container {name:?}; its status is {}",
            args.pod,
            summary::status(&pod)
        )
    })?;

    let terminal = args.tty && std::io::stdin().is_terminal();
    let mut process =
        Runtime::visit(&local::folder(context).runtime()).exec(&id, args.command, terminal).await?;
    let _raw = (terminal && args.stdin).then(RawTerminal::enter).transpose()?;
    if let Some(mut input) = process.input.take() {
        if terminal {
            resize(&input);
            tokio::spawn(follow_size(input.clone()));
        }
        if args.stdin {
            tokio::spawn(async move { tokio::io::copy(&mut tokio::io::stdin(), &mut input).await });
        }
    }
    tokio::select! {
        code = process.finish(tokio::io::stdout(), tokio::io::stderr()) => match code {
            Ok(code) => return Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)),
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error.into()),
        },
        _ = tokio::signal::ctrl_c() => {}
    }
    process.kill();
    Ok(ExitCode::FAILURE)
}

fn resize(terminal: &Pipe) {
    if let Ok(size) = termios::tcgetwinsize(std::io::stdin()) {
        terminal.resize(size.ws_col, size.ws_row);
    }
}

async fn follow_size(terminal: Pipe) {
    let Ok(mut changes) = signal(SignalKind::window_change()) else { return };
    while changes.recv().await.is_some() {
        resize(&terminal);
    }
}

/// Our terminal passes every key through until this is dropped.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> std::io::Result<Self> {
        let before = termios::tcgetattr(std::io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        _ = termios::tcsetattr(std::io::stdin(), OptionalActions::Drain, &self.0);
    }
}
