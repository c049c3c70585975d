//! Puts back what other programs take away.
//!
//! The kernel's notices only say when to look, and who was there. What is reported is what the
//! [`Fabric`] then finds missing, so berth's own comings and goings are never taken for damage.

mod routes;
mod tables;

use std::collections::BTreeSet;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_fault::Fault;
use tokio::sync::{Mutex, watch};

use self::routes::RouteListener;
pub(crate) use self::routes::Watched;
use self::tables::TableListener;
use crate::fabric::Fabric;
use crate::worker::Worker;

/// A program that deletes one thing is usually about to delete another.
const SETTLE: Duration = Duration::from_millis(20);

/// For what the kernel removes without a notice.
const RESYNC: Duration = Duration::from_secs(60);

/// Against a program that fights back, there is one round in each `PACE` after the first `BURST`.
const PACE: Duration = Duration::from_secs(2);
const BURST: u32 = 30;

const NAMED_IN_A_REPORT: usize = 8;

/// Repairs one network, but only while [`next`](Self::next) is awaited.
pub struct Watchdog {
    fabric: Arc<Mutex<Fabric>>,
    worker: Worker,
    signs: watch::Sender<Signs>,
    /// The listeners end when this is dropped.
    _alive: watch::Sender<()>,
    /// When the rounds so far would have ended, at one in each `PACE`.
    paced: Instant,
}

/// One round's work.
#[derive(Debug, Default)]
pub struct Repair {
    /// What had been removed or changed, such as `the route to 10.244.1.0/24`.
    pub restored: Vec<String>,
    /// The programs that did it, as far as the kernel tells.
    pub culprits: BTreeSet<String>,
    /// The tag's other tables may be damaged, and their owners must write them afresh.
    pub rewrite_tables: bool,
    /// What has newly failed. It is tried again.
    pub faults: Vec<Fault>,
}

/// What the listeners have heard since the last round.
#[derive(Clone, Debug, Default)]
struct Signs {
    due: bool,
    /// Our tables that another program has changed.
    tables: BTreeSet<String>,
    /// Another program changed nftables, and the details were lost.
    blind: bool,
    culprits: BTreeSet<String>,
}

impl Watchdog {
    pub(crate) async fn start(fabric: Arc<Mutex<Fabric>>, worker: Worker) -> Result<Self, Fault> {
        // The first round finds what happened before anybody listened.
        let signs = watch::Sender::new(Signs { due: true, ..Signs::default() });
        let (alive, mut dropped) = watch::channel(());
        let (subject, heard) = (fabric.clone(), signs.clone());
        let thread = Worker::start()?;
        let open = async move {
            let fabric = subject.lock().await;
            Ok((RouteListener::open(&fabric)?, TableListener::open(&fabric)?))
        };
        let (routes, tables) = thread.run(open).await?;
        drop(thread.run(async move {
            tokio::select! {
                () = routes.listen(&heard) => {}
                () = tables.listen(&heard) => {}
                _ = dropped.changed() => {}
            }
            Ok(())
        }));
        Ok(Self { fabric, worker, signs, _alive: alive, paced: Instant::now() })
    }

    /// Waits for a round that has something to tell. The runtime must have timers.
    pub async fn next(&mut self) -> Repair {
        loop {
            let mut signs = self.signs.subscribe();
            _ = tokio::time::timeout(RESYNC, signs.wait_for(|signs| signs.due)).await;
            let now = Instant::now();
            self.paced = self.paced.max(now) + PACE;
            tokio::time::sleep((self.paced - now).saturating_sub(PACE * BURST).max(SETTLE)).await;

            let signs = self.signs.send_replace(Signs::default());
            match self.worker.run(mend(self.fabric.clone(), signs.clone())).await {
                Ok(Repair { restored, faults, rewrite_tables: false, .. })
                    if restored.is_empty() && faults.is_empty() => {}
                Ok(repair) => return repair,
                Err(fault) => {
                    self.signs.send_modify(|later| {
                        (later.due, later.blind) = (true, later.blind || signs.blind);
                        later.tables.extend(signs.tables);
                        later.culprits.extend(signs.culprits);
                    });
                    return Repair { faults: vec![fault], ..Repair::default() };
                }
            }
        }
    }
}

async fn mend(fabric: Arc<Mutex<Fabric>>, signs: Signs) -> Result<Repair, Fault> {
    let Signs { mut tables, blind, culprits, .. } = signs;
    let fabric = &mut *fabric.lock().await;
    if fabric.is_closed {
        return Ok(Repair::default());
    }
    let (range, gateway, own) = (fabric.range, fabric.gateway, fabric.tag.table());
    if !fabric.firewall.is_whole(range, gateway).await? {
        tables.insert(own.clone());
    }
    if tables.contains(&own) {
        fabric.firewall.replace(range, gateway).await?;
    } else if blind {
        // It is probably whole, and this way leaves no gap.
        fabric.firewall.install(range, gateway).await?;
    }
    let faults = fabric.converge().await?;
    let named = tables.iter().map(|table| format!("the nftables table {table}"));
    let restored = named.chain(fabric.restored.drain(..)).collect();
    Ok(Repair { restored, culprits, rewrite_tables: blind || !tables.is_empty(), faults })
}

impl fmt::Display for Repair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let culprits = match Vec::from_iter(self.culprits.iter().cloned()).join(" and ") {
            names if names.is_empty() => "something".into(),
            names => names,
        };
        let (named, rest) = self.restored.split_at(self.restored.len().min(NAMED_IN_A_REPORT));
        write!(f, "Restored what {culprits} removed or changed: {}", named.join(", "))?;
        match rest.len() {
            0 => Ok(()),
            more => write!(f, ", and {more} more"),
        }
    }
}
