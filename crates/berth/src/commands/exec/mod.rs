//! `berth exec`. The command gets pipes or a terminal of its own, never ours, since a container
//! that held our terminal could type into the user's shell.

mod cluster;
mod local;
mod terminal;

use std::io::{self, IsTerminal};
use std::process::ExitCode;

use crate::Context;
use crate::remote::Place;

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

pub async fn run(mut args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    args.tty &= io::stdin().is_terminal();
    let ended = match args.place.client(context).await? {
        Some(client) => cluster::run(args, client).await,
        None => local::run(args, context).await,
    };
    let is_quiet = |error: &io::Error| {
        matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::Interrupted)
    };
    match ended {
        Ok(code) => Ok(u8::try_from(code).map_or(ExitCode::FAILURE, ExitCode::from)),
        Err(error) if error.downcast_ref().is_some_and(is_quiet) => Ok(ExitCode::FAILURE),
        Err(error) => Err(error),
    }
}
