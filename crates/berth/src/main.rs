//! berth's command line: arguments, wiring, progress and tables.
#![allow(clippy::print_stdout, clippy::print_stderr)]

mod cli;
mod commands;
mod config_file;
mod context;
mod interrupts;
mod local;
mod logging;
mod phases;
mod pod_name;
mod programs;
mod progress;
mod reach;
mod remote;
mod summary;
mod table;
mod tenants;

use std::process::ExitCode;

use berth_fault::Fault;
use clap::Parser;

use crate::context::Context;

/// Wrong usage or unreadable input, which exits with status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl Usage {
    pub fn needs_cluster(things: &str) -> Self {
        Self(format!("{things} belong to a cluster: add --cluster NAME or --kubeconfig FILE"))
    }
}

impl std::fmt::Display for Usage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

fn main() -> ExitCode {
    berth_runtime::shun_name_service_plugins();
    let cli = cli::Cli::parse();
    // kube and reqwest look for the one that this installs.
    berth_image::tls_provider();
    leave_quietly_on_closed_output();
    cli.run().unwrap_or_else(|error| {
        match error.downcast_ref::<Fault>() {
            Some(fault) => eprintln!("error: {fault:#}"),
            None => eprintln!("error: {}", remote::explain(&error)),
        }
        match error.is::<Usage>() || error.is::<berth_manifest::Errors>() {
            true => ExitCode::from(2),
            false => ExitCode::FAILURE,
        }
    })
}

/// `println!` panics once its reader has gone, as in `berth get pods | head -1`.
fn leave_quietly_on_closed_output() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        if !panic
            .payload_as_str()
            .is_some_and(|message| message.starts_with("failed printing to std"))
        {
            report(panic);
        }
    }));
}

/// Runs `future` on this thread. The node relies on that: one tenant's tasks never run at once.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(16)
        .build()
        .expect("a runtime needs only a few descriptors");
    let output = runtime.block_on(future);
    // A read of standard input may never return.
    runtime.shutdown_background();
    output
}
