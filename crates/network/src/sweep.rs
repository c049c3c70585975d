//! Removes all that a tag has on a host, going only by what the kernel shows.

use berth_fault::Fault;

use crate::firewall::Firewall;
use crate::netlink::{self, Attempt};
use crate::tag::Tag;
use crate::worker::Worker;
use crate::{Namespace, ranges};

/// Deleting a link is mostly waiting for the kernel's grace periods, and those waits can overlap.
const DELETING_THREADS: usize = 16;

/// Carries on past a failure, and reports the first with the others as evidence.
pub(crate) async fn sweep(namespace: &Namespace, tag: Tag) -> Result<(), Fault> {
    let worker = Worker::start()?;
    // Links go first, so that no pod is ever left connected and unguarded. Their routes go with them.
    let mut results = match worker.run(list_links(namespace.clone(), tag)).await {
        Ok(names) => delete_links(namespace, &names).await,
        Err(fault) => vec![Err(fault)],
    };
    let host = namespace.clone();
    results.push(worker.run(async move { Firewall::open(&host, tag)?.remove().await }).await);
    let host = namespace.clone();
    let release = async move { ranges::release(&netlink::links(&host)?, tag).await };
    results.push(worker.run(release).await);

    let faults = results.into_iter().filter_map(Result::err);
    faults.reduce(|first, other| first.evidence(other.summary)).map_or(Ok(()), Err)
}

async fn list_links(namespace: Namespace, tag: Tag) -> Result<Vec<String>, Fault> {
    let links = netlink::links(&namespace)?;
    let all = netlink::dump(|| links.get_links()).await.to(|| "list the host's links")?;
    let names = all.iter().filter_map(|link| link.name());
    Ok(names.filter(|name| tag.owns_link(name)).map(String::from).collect())
}

async fn delete_links(namespace: &Namespace, names: &[String]) -> Vec<Result<(), Fault>> {
    let workers = (0..names.len().min(DELETING_THREADS)).map(|_| Worker::start());
    let workers = match workers.collect::<Result<Vec<_>, _>>() {
        Ok(workers) => workers,
        Err(fault) => return vec![Err(fault)],
    };
    let mut deletions = Vec::new();
    for (name, worker) in names.iter().zip(workers.iter().cycle()) {
        let (host, name) = (namespace.clone(), name.clone());
        let job = async move { netlink::delete_link(&netlink::links(&host)?, &name).await };
        deletions.push(worker.run(job));
    }
    let mut results = Vec::new();
    for deletion in deletions {
        results.push(deletion.await);
    }
    results
}
