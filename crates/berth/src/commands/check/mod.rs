//! `berth check`: proves a pod network with real pods, and names the first hop that breaks.
//!
//! `survey` runs the pods and gathers what they saw, and `verdict` makes sense of it.

mod diagnosis;
mod objects;
mod plan;
mod site;
mod survey;
#[cfg(test)]
mod tests;
mod verdict;

use std::process::ExitCode;
use std::time::Duration;

use berth_fault::{Code, Fault};
use serde_json::json;

use self::site::Site;
use self::verdict::{Row, Standing};
use crate::interrupts::Interrupts;
use crate::remote::{self, Place};
use crate::{Context, Usage, table};

/// The time allowed for making the namespace, and again for deleting it.
const HOUSEKEEPING: Duration = Duration::from_secs(20);

/// How many of a row's findings the table is followed by.
const FINDINGS_SHOWN: usize = 3;

#[derive(clap::Args)]
pub struct Args {
    /// Give up after this long. A path counts as broken after a sixth of it
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = timeout)]
    timeout: Duration,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Json,
}

fn timeout(text: &str) -> Result<Duration, String> {
    Some(super::cluster::duration(text)?)
        .filter(|time| (15..=3600).contains(&time.as_secs()))
        .ok_or_else(|| "it must be from 15s to 1h".into())
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    if args.place.names_namespace() {
        return Err(Usage("berth check makes a namespace of its own: leave out -n".into()).into());
    }
    let namespace = format!("berth-check-{:08x}", u32::from_ne_bytes(berth_state::random()));
    let mut site = Site::new(args.place.client(context).await?, context, namespace);

    let mut interrupts = Interrupts::catch()?;
    // Never interrupted, or the namespace could be made after it had been deleted.
    within(HOUSEKEEPING, site.open()).await?;
    let surveyed = tokio::select! {
        surveyed = survey::conduct(&mut site, args.timeout) => surveyed,
        () = interrupts.next() => Err(anyhow::anyhow!("interrupted")),
    };
    let closed = tokio::select! {
        closed = within(HOUSEKEEPING, site.close()) => closed,
        () = interrupts.next() => Err(anyhow::anyhow!("interrupted")),
    };
    if let Err(error) = &closed {
        eprintln!(
            "warning: cannot remove the namespace {}: {}",
            site.namespace,
            remote::explain(error)
        );
    }

    let survey = surveyed?;
    let rows = verdict::judge(&survey);
    let passed = rows.iter().all(|row| matches!(row.result, Standing::Pass | Standing::Skipped));
    match args.output {
        Some(Format::Json) => {
            let nodes: Vec<_> = survey.nodes.iter().map(|node| &node.name).collect();
            println!("{:#}", json!({"passed": passed, "nodes": nodes, "checks": rows}));
        }
        None => print(&rows),
    }
    Ok(if passed && closed.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// For calls that hang only when the other end does.
async fn within<T>(
    limit: Duration,
    calls: impl Future<Output = anyhow::Result<T>>,
) -> anyhow::Result<T> {
    tokio::time::timeout(limit, calls).await.map_err(|_| {
        let summary = format!("the cluster did not answer within {} s", limit.as_secs());
        Fault::new(Code::ApiUnreachable, summary).fix("see that it runs, or raise --timeout")
    })?
}

fn print(rows: &[Row]) {
    let cells = |row: &Row| vec![row.title.into(), row.result.word().into(), row.detail.clone()];
    table::print(&["CHECK", "RESULT", "DETAIL"], rows.iter().map(cells).collect());
    for row in rows {
        for finding in row.findings.iter().take(FINDINGS_SHOWN) {
            println!("\n{}: {:#}", row.title, finding.fault);
        }
        if let more @ 1.. = row.findings.len().saturating_sub(FINDINGS_SHOWN) {
            println!("\n{}: and {more} more, which -o json lists", row.title);
        }
    }
}
