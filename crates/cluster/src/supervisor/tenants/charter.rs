//! Tells each node of the tenants, in a Secret that only that node may read.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_tenancy::{Charter, Grant, NAMESPACE, Standing};
use serde_json::json;

use super::record::Kept;
use super::{Host, Member};
use crate::api::Api;

const RETRY: Duration = Duration::from_secs(1);

pub async fn publish(host: &Host) {
    let (mut nodes, mut records) = (host.nodes.subscribe(), host.records.subscribe());
    let mut listed = host.listed.subscribe();
    _ = listed.wait_for(Option::is_some).await;
    let (api, mut written) = (Api::from(host.system.clone()), BTreeMap::new());
    loop {
        let (members, mut has_failed) = (host.members().await, false);
        written.retain(|name, _| members.contains_key(name));
        for (name, node) in &members {
            let yaml = objects(name, node, &charter(host, name));
            if written.get(name) != Some(&yaml) {
                match api.apply(&yaml).await {
                    Ok(()) => _ = written.insert(name.clone(), yaml),
                    Err(why) => {
                        tracing::warn!("cannot tell {name} of the tenants: {why}");
                        has_failed = true;
                    }
                }
            }
        }
        tokio::select! {
                    _ = nodes.changed() => {}
                    _ = records.changed() => {}
        _ = listed.changed() => {}
                    () = tokio::time::sleep(RETRY), if has_failed => {}
                }
    }
}

/// A node erases a tenant that is not in it. So it also has those that this server has no record of,
/// as when it has taken over from another.
fn charter(host: &Host, node: &str) -> Charter {
    let (records, listed) = (host.records.borrow(), host.listed.borrow());
    let unknown =
        listed.iter().flatten().filter(|(name, _)| berth_tenancy::check_name(name).is_ok());
    let unknown = unknown.map(|(name, uid)| {
        (name.clone(), Standing { uid: uid.clone(), server: host.plane.address, grant: None })
    });
    let standing = |kept: &Kept| {
        let grant = kept.nodes.get(node).map(|enrolment| Grant {
            id: kept.id,
            spec: kept.spec.clone(),
            credentials: enrolment.credentials.clone(),
        });
        Some((kept.name.clone(), Standing { uid: kept.uid.clone(), server: kept.server?, grant }))
    };
    let recorded = records.values().filter(|kept| !kept.is_deleted).filter_map(standing);
    Charter { tenants: unknown.chain(recorded).collect() }
}

/// They go when the Node does.
fn objects(name: &str, node: &Member, charter: &Charter) -> String {
    let secret = Charter::secret(name);
    let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": node.uid});
    let metadata = json!({"name": secret, "namespace": NAMESPACE, "ownerReferences": [owner]});
    let data = k8s_openapi::ByteString(json!(charter).to_string().into());
    crate::api::private_secret(
        &metadata,
        &json!({Charter::KEY: data}),
        &format!("system:node:{name}"),
    )
}
