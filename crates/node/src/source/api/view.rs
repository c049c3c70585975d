//! The cluster beyond this node's pods: its Services, and the address ranges that are in use.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::Arc;

use berth_fault::{Code, Fault};
use berth_network::Ipv4Net;
use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Service};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::{Api, Resource, ResourceExt};

use super::{ApiSource, Change, changes};
use crate::pods::Tenant;
use crate::source::{Event, View};

/// Something taken from each object of one kind, by the object's namespace and name.
struct Table<T>(BTreeMap<(Option<String>, String), T>);

impl<T> Table<T> {
    fn apply<K: Resource>(
        &mut self,
        change: Change<K>,
        take: impl Fn(K) -> T,
    ) -> Result<(), Fault> {
        let key = |object: &K| (object.namespace(), object.name_any());
        match change {
            Change::All(all) => {
                self.0 = all.into_iter().map(|object| (key(&object), take(object))).collect()
            }
            Change::Put(object) => drop(self.0.insert(key(&object), take(object))),
            Change::Gone(object) => drop(self.0.remove(&key(&object))),
            Change::Failed(fault) => return Err(fault),
        }
        Ok(())
    }
}

pub async fn follow_services(source: &ApiSource) {
    let mut table = Table(BTreeMap::new());
    let mut changes = pin!(changes(Api::<Service>::all(source.calls.client.clone()), ""));
    let slim = |mut service: Service| {
        (service.metadata.managed_fields, service.metadata.annotations) = (None, None);
        Arc::new(service)
    };
    while let Some(change) = changes.next().await {
        match table.apply(change, slim) {
            Ok(()) => {
                let services = table.0.values().cloned().collect();
                source.view.send_replace(Some(Arc::new(View { services, names_pods: false })));
            }
            Err(fault) => tracing::warn!("{fault}"),
        }
    }
}

fn ipv4(ranges: Option<Vec<String>>) -> Vec<Ipv4Net> {
    ranges.into_iter().flatten().filter_map(|range| range.parse().ok()).collect()
}

/// Tells the pod network which ranges are the cluster's own. This needs the role `berth:network`.
pub async fn follow_ranges(source: &ApiSource, tenant: &Tenant) {
    let client = &source.calls.client;
    let mut nodes = pin!(changes(Api::<Node>::all(client.clone()), ""));
    let mut services = pin!(changes(Api::<ServiceCIDR>::all(client.clone()), ""));
    let (mut of_pods, mut of_services) = (Table(BTreeMap::new()), Table(BTreeMap::new()));
    let (mut network, mut applied, mut warned) = (tenant.network.watch_vpc(), None, false);
    loop {
        let seen = tokio::select! {
            Some(change) = nodes.next() => of_pods.apply(change, |node| ipv4(node.spec.and_then(|spec| spec.pod_cidrs))),
            Some(change) = services.next() => of_services.apply(change, |range| ipv4(range.spec.and_then(|spec| spec.cidrs))),
            _ = network.changed() => {
                applied = None;
                Ok(())
            }
        };
        match seen {
            Err(fault)
                if fault.code == Code::ApiForbidden && !std::mem::replace(&mut warned, true) =>
            {
                let fault = fault
                    .fix("give nodes the role berth:network: berth manifests | kubectl apply -f -");
                tracing::warn!("{fault}");
                source.events.about_node(Event::warning(fault.code.reason(), &fault));
            }
            Err(fault) => tracing::debug!("{fault}"),
            Ok(()) => {}
        }
        let ranges = [&of_pods, &of_services]
            .map(|table| table.0.values().flatten().copied().collect::<Vec<_>>());
        // Until both are known, what an earlier daemon set is the better guess.
        let fresh =
            ranges.iter().all(|ranges| !ranges.is_empty()) && applied.as_ref() != Some(&ranges);
        if let Some(vpc) = tenant.network.vpc().ok().filter(|_| fresh) {
            match vpc.set_cluster_ranges(&ranges[0], &ranges[1]).await {
                Ok(()) => applied = Some(ranges),
                Err(fault) => tracing::warn!("{fault}"),
            }
        }
    }
}
