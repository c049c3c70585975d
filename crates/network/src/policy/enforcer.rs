//! Puts rulesets into the kernel.

use std::net::Ipv4Addr;
use std::os::fd::AsFd;
use std::sync::Arc;

use berth_fault::Fault;
use nlink::netlink::Netfilter;
use nlink::netlink::netfilter::ConntrackFilter;
use nlink::netlink::nftables::Family;
use nlink::{Connection, Nftables};

use super::Ruleset;
use super::layout::Layout;
use super::rules::Table;
use crate::Namespace;
use crate::netlink::{self, Attempt};
use crate::nftables::delete_table;
use crate::tag::Tag;
use crate::worker::Worker;

/// Owns the table `berth-TAG-policy`. Dropping it changes nothing in the kernel.
pub struct Enforcer {
    namespace: Namespace,
    table: Arc<Table>,
    /// What the kernel has, if that is known.
    written: Option<Arc<Layout>>,
    /// Kept only while there is a table.
    session: Option<Session>,
}

/// Closing a socket soon after a deletion waits for a grace period. So these stay open between
/// writes, and are dropped before the worker, which holds the last reference.
struct Session {
    rules: Arc<Connection<Nftables>>,
    connections: Arc<Connection<Netfilter>>,
    worker: Worker,
}

impl Enforcer {
    /// Whatever table is there stays in force until the first `enforce` replaces it whole.
    pub fn new(namespace: &Namespace, tag: &str) -> Result<Self, Fault> {
        let table = Table(format!("{}-policy", Tag::parse(tag)?.table())).into();
        Ok(Self { namespace: namespace.clone(), table, written: None, session: None })
    }

    /// Changes over to `ruleset` in one step. One with no filter has no table.
    pub async fn enforce(&mut self, ruleset: Ruleset) -> Result<(), Fault> {
        if self.written.as_ref().is_some_and(|written| written.ruleset == ruleset) {
            return Ok(());
        }
        let has_table = |layout: &Arc<Layout>| !layout.ruleset.filters.is_empty();
        let old = self.written.take().filter(has_table);
        let new = Arc::new(old.clone().unwrap_or_default().next(ruleset));
        let session = match self.session.take() {
            Some(session) => session,
            None => Session::open(self.namespace.clone()).await?,
        };
        let job = write(session.rules.clone(), self.table.clone(), old, new.clone());
        session.worker.run(job).await?;
        self.session = has_table(&new).then_some(session);
        self.written = Some(new);
        Ok(())
    }

    /// Forgets the connections of whoever had `address` before, which would pass as replies.
    pub async fn forget(&self, address: Ipv4Addr) -> Result<(), Fault> {
        let Some(session) = &self.session else { return Ok(()) };
        let connections = session.connections.clone();
        let job = async move {
            let any = ConntrackFilter::new;
            for filter in [any().orig_src(address), any().reply_src(address)] {
                (connections.del_conntrack_matching(&filter).await)
                    .to(|| format!("forget the earlier connections of {address}"))?;
            }
            Ok(())
        };
        session.worker.run(job).await
    }
}

impl Session {
    async fn open(namespace: Namespace) -> Result<Self, Fault> {
        let worker = Worker::start()?;
        let job = async move {
            let connections = Connection::new_in(namespace.as_fd()).to(|| "reach conntrack")?;
            let sockets = (Arc::new(netlink::nftables(&namespace)?), Arc::new(connections));
            let last = sockets.clone();
            tokio::spawn(async move {
                let _held = last;
                std::future::pending::<()>().await;
            });
            Ok(sockets)
        };
        let (rules, connections) = worker.run(job).await?;
        Ok(Self { rules, connections, worker })
    }
}

async fn write(
    connection: Arc<Connection<Nftables>>,
    table: Arc<Table>,
    old: Option<Arc<Layout>>,
    new: Arc<Layout>,
) -> Result<(), Fault> {
    let what = || format!("write the nftables table {}", table.0);
    let cleared = delete_table(connection.transaction(), &table.0);
    if new.ruleset.filters.is_empty() {
        // Most nodes never have the table, and looking costs less than a transaction.
        let tables = netlink::dump(|| connection.list_tables_in(Family::Inet)).await.to(what)?;
        return match tables.iter().any(|each| each.name == table.0) {
            true => cleared.commit(&connection).await.to(what),
            false => Ok(()),
        };
    }
    if let Some(old) = old {
        let edit = old.edit(&new, &table, connection.transaction()).to(what)?;
        match edit.commit(&connection).await {
            Ok(()) => return Ok(()),
            Err(error) => tracing::warn!("{} is not as it was left: {error}", table.0),
        }
    }
    let whole = table.create(cleared).and_then(|batch| Layout::default().edit(&new, &table, batch));
    whole.to(what)?.commit(&connection).await.to(what)
}
