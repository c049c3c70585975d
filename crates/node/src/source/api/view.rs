//! Fills the view from the API server. All but the Services need the role `berth:network`.

use std::time::{Duration, Instant};

use berth_fault::Code;
use futures::StreamExt;
use kube::Api;
use serde::de::DeserializeOwned;

use super::{ApiSource, Change};
use crate::source::Event;
use crate::view::{Listing, Name, Table, View, Viewed};

/// An API server that is starting refuses everything until it has read the roles. To believe that
/// would be to run pods without their policies.
const DOUBT: Duration = Duration::from_secs(3);

pub async fn fill(source: &ApiSource) {
    let View {
        services, slices, service_ranges, nodes, policies, namespaces, pods, addresses, ..
    } = &source.view;
    tokio::join!(
        fill_table(source, services),
        fill_table(source, slices),
        fill_table(source, service_ranges),
        fill_table(source, nodes),
        fill_table(source, policies),
        fill_table(source, namespaces),
        fill_table(source, pods),
        fill_table(source, addresses),
    );
}

async fn fill_table<K>(source: &ApiSource, table: &Table<K>)
where
    K: Viewed + Clone + DeserializeOwned + std::fmt::Debug + Send + 'static,
{
    let fill = async || {
        let mut changes = source.calls.changes(Api::<K>::all(source.calls.client.clone()), "");
        let mut first_refusal = None;
        while let Some(change) = changes.next().await {
            match change {
                Change::All(all) => table.replace(all),
                Change::Put(object) => table.put(object),
                Change::Gone(object) => table.remove(Name::of(&object)),
                Change::Failed(fault)
                    if fault.code == Code::ApiForbidden
                        && table.listing() == Listing::Pending
                        && first_refusal.get_or_insert_with(Instant::now).elapsed() > DOUBT =>
                {
                    let fault = fault.fix(
                        "give nodes the role berth:network: berth manifests | kubectl apply -f -",
                    );
                    tracing::warn!("{fault}");
                    source.events.about_node(Event::fault(&fault));
                    table.refuse(fault);
                }
                Change::Failed(fault) => tracing::debug!("{fault}"),
            }
        }
    };
    table.fill_on_demand(fill).await;
}
