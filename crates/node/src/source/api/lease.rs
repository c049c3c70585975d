//! The Lease by which the cluster knows that this node is alive.

use std::time::Duration;

use berth_daemon::{CALL_TIMEOUT, fault};
use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::MicroTime;
use kube::Api;
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::calls::Calls;

/// The kubelet's periods.
pub const LEASE_RENEWAL: Duration = Duration::from_secs(10);
const LEASE_SECONDS: u32 = 40;

const RETRY: Duration = Duration::from_secs(1);

/// The Lease of the Node of that name and uid, renewed now.
pub fn lease(name: &str, uid: &str) -> Value {
    json!({
        "apiVersion": "coordination.k8s.io/v1",
        "kind": "Lease",
        "metadata": {"name": name, "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}]},
        "spec": {"holderIdentity": name, "leaseDurationSeconds": LEASE_SECONDS, "renewTime": MicroTime(Timestamp::now())},
    })
}

/// Outside the queue of other calls, so that no burst of pods can make the node seem dead.
pub(super) async fn keep(calls: &Calls, name: &str, mut uids: watch::Receiver<Option<String>>) {
    let leases = Api::<Lease>::namespaced(calls.client.clone(), "kube-node-lease");
    let params = PatchParams::apply("berth").force();
    let mut out_of_touch = false;
    while let Ok(uid) = uids.wait_for(Option::is_some).await.map(|uid| uid.clone()) {
        let lease = Patch::Apply(lease(name, uid.as_deref().unwrap_or_default()));
        let renewal = leases.patch(name, &params, &lease);
        let renewed = tokio::time::timeout(CALL_TIMEOUT, renewal).await;
        let answered = matches!(renewed, Ok(Ok(_) | Err(kube::Error::Api(_))));
        if std::mem::replace(&mut out_of_touch, !answered) && answered {
            calls.reunite();
        }
        let pause = match renewed {
            Ok(Ok(_)) => LEASE_RENEWAL,
            Ok(Err(error)) => {
                tracing::warn!("{}", fault("renew the node's lease", &error));
                RETRY
            }
            Err(_) => RETRY,
        };
        tokio::time::sleep(pause).await;
    }
}
