//! `berth doctor`: says why pods are stuck, or why a program will not run.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use berth_doctor::{Finding, Report, binary, log};
use rustix::fs::FileType;

use crate::Usage;

#[derive(clap::Args)]
pub struct Args {
    /// Read a log or a paste; - is standard input, which is also read when it is a pipe
    #[arg(long, short, value_name = "LOG", conflicts_with = "binary")]
    file: Option<PathBuf>,
    /// Say whether this program can run here, without running it
    #[arg(long, value_name = "PATH")]
    binary: Option<PathBuf>,
    /// The folder that the program would see as /, such as an unpacked image
    #[arg(long, value_name = "DIR", requires = "binary", conflicts_with = "file")]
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

pub fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let report = Report::new(examine(args)?);
    match args.output {
        Format::Text => print!("{report}"),
        Format::Json => println!("{}", serde_json::to_string_pretty(&report)?),
    }
    Ok(if report.findings().is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn examine(args: &Args) -> Result<Vec<Finding>, Usage> {
    if let Some(path) = &args.binary {
        let root = args.root.as_deref();
        if let Some(root) = root.filter(|root| !root.is_dir()) {
            return Err(Usage(format!("--root {} is not a folder", root.display())));
        }
        return binary::examine(path, root).map(Vec::from_iter).map_err(unreadable(path));
    }
    match &args.file {
        Some(path) if path != Path::new("-") => {
            File::open(path).and_then(examine_log).map_err(unreadable(path))
        }
        None if !input_is_piped() => {
            Err(Usage("give the doctor --file LOG, --binary PATH, or a log through a pipe".into()))
        }
        _ => examine_log(io::stdin()).map_err(unreadable(Path::new("standard input"))),
    }
}

fn examine_log(input: impl Read) -> io::Result<Vec<Finding>> {
    let mut input = BufReader::new(input);
    // A command that fails earlier in the pipe leaves nothing, which is not good health.
    if input.fill_buf()?.is_empty() {
        eprintln!("warning: the input is empty");
    }
    log::examine(input)
}

fn unreadable(path: &Path) -> impl FnOnce(io::Error) -> Usage {
    move |error| Usage(format!("cannot read {}: {error}", path.display()))
}

/// A terminal and /dev/null are both character devices, and neither brings a log.
fn input_is_piped() -> bool {
    rustix::fs::fstat(io::stdin())
        .is_ok_and(|input| FileType::from_raw_mode(input.st_mode) != FileType::CharacterDevice)
}
