//! `berth doctor`: says why pods are stuck, or why a program will not run.

mod pods;

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use berth_doctor::{Finding, Report, binary, host, log};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;

use crate::remote::Place;
use crate::{Context, Usage, block_on};

const OF_PODS: [&str; 5] = ["pod", "all_namespaces", "cluster", "kubeconfig", "namespace"];

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("source").conflicts_with_all(OF_PODS))]
pub struct Args {
    /// Only this pod, and what holds it up [default: every pod that you may read]
    pod: Option<String>,
    /// Every pod, even if standard input is a pipe
    #[arg(short = 'A', long, conflicts_with = "pod")]
    all_namespaces: bool,
    #[command(flatten)]
    place: Place,
    /// Read a log or a paste; - is standard input, which is also read when it is a pipe
    #[arg(long, short, value_name = "LOG", group = "source")]
    file: Option<PathBuf>,
    /// Examine this machine as a node: its plugins, runtime, kernel, firewall and resolver
    #[arg(long, group = "source")]
    host: bool,
    /// Say whether this program can run here, without running it
    #[arg(long, value_name = "PATH", group = "source")]
    binary: Option<PathBuf>,
    /// The folder that the program would see as /, such as an unpacked image
    #[arg(long, value_name = "DIR", requires = "binary", conflicts_with_all = ["file", "host"])]
    root: Option<PathBuf>,
    /// How to print the findings
    #[arg(long, short, value_enum, default_value_t = Format::Text)]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

pub fn run(args: &Args, context: &Context) -> anyhow::Result<ExitCode> {
    let report = Report::new(examine(args, context)?);
    match args.output {
        Format::Text => print!("{report}"),
        Format::Json => println!("{}", serde_json::to_string_pretty(&report)?),
    }
    Ok(if report.findings().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(args: &Args, context: &Context) -> Result<Vec<Finding>, Usage> {
    let names_pods = args.pod.is_some()
        || args.all_namespaces
        || args.place.names_cluster()
        || args.place.names_namespace();
    if args.host {
        let examination = block_on(host::examine());
        examination.gaps.iter().for_each(|gap| warn(gap));
        return Ok(examination.findings);
    }
    if let Some(path) = &args.binary {
        let root = args.root.as_deref();
        if let Some(root) = root.filter(|root| !root.is_dir()) {
            return Err(Usage(format!("--root {} is not a folder", root.display())));
        }
        return binary::examine(path, root).map(Vec::from_iter).map_err(unreadable(path));
    }
    let stdin = Path::new("standard input");
    match &args.file {
        Some(path) if path != Path::new("-") => {
            File::open(path).map(BufReader::new).and_then(examine_log).map_err(unreadable(path))
        }
        None if names_pods
            || !input_is_piped()
            || (pods::exist(args, context) && input_is_empty()) =>
        {
            block_on(pods::examine(args, context))
        }
        _ => examine_log(io::stdin().lock()).map_err(unreadable(stdin)),
    }
}

fn examine_log(mut input: impl BufRead) -> io::Result<Vec<Finding>> {
    // A command that fails earlier in the pipe leaves nothing, which is not good health.
    if input.fill_buf()?.is_empty() {
        warn("the input is empty");
    }
    log::examine(input)
}

fn warn(warning: &str) {
    eprintln!("warning: {}", berth_doctor::redact(warning));
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Usage {
    move |error| Usage(format!("cannot read {}: {error}", path.display()))
}

/// A terminal and /dev/null are both character devices, and neither brings a log.
fn input_is_piped() -> bool {
    rustix::fs::fstat(io::stdin())
        .is_ok_and(|input| FileType::from_raw_mode(input.st_mode) != FileType::CharacterDevice)
}

/// ssh and CI runners give every command a pipe, whether or not they mean to write to it.
fn input_is_empty() -> bool {
    let (input, patience) = (io::stdin(), Timespec { tv_sec: 3, tv_nsec: 0 });
    if poll(&mut [PollFd::new(&input, PollFlags::IN)], Some(&patience)) == Ok(0) {
        warn("waiting for a log on standard input; to examine the pods instead, add -A");
    }
    let is_empty = input.lock().fill_buf().is_ok_and(<[u8]>::is_empty);
    if is_empty {
        warn("the input is empty, so the doctor looks at the pods");
    }
    is_empty
}
