//! The check that the capsules' network and the cluster's do not share addresses.

use berth_daemon::{fault, patiently};
use berth_fault::{Code, Fault};
use berth_network::IpNet;
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::{Api, Client, ResourceExt};
use reqwest::Method;
use serde_json::Value;

use super::http::beneath;
use super::keystone::Session;

/// A range, and whose it is.
type Range = (IpNet, String);

/// Each overlap, and whatever could not be checked. `given` are pod ranges besides the Nodes'.
pub async fn check(session: &Session, client: &Client, given: &[IpNet]) -> Vec<Fault> {
    let mut ours: Vec<Range> = given.iter().map(|&range| (range, "the pods".into())).collect();
    let (mut faults, all) = (Vec::new(), <_>::default());
    let unread = |what, error| {
        fault(&format!("check the capsules' network against {what}"), &error)
            .fix("berth manifests | kubectl apply -f -")
    };
    match patiently(Api::<ServiceCIDR>::all(client.clone()).list(&all)).await {
        Ok(list) => ours.extend(
            list.into_iter()
                .flat_map(|it| parse(it.spec.and_then(|it| it.cidrs), "the Services".into())),
        ),
        Err(error) => faults.push(unread("the Services' ranges", error)),
    }
    match patiently(Api::<Node>::all(client.clone()).list(&all)).await {
        Ok(list) => ours.extend(list.into_iter().flat_map(|node| {
            let whose = format!("the pods of {}", node.name_any());
            parse(node.spec.and_then(|spec| spec.pod_cidrs), whose)
        })),
        Err(error) => faults.push(unread("the nodes' ranges", error)),
    }
    match subnets(session).await {
        Ok(theirs) => faults.extend(theirs.iter().filter_map(|subnet| overlap(subnet, &ours))),
        Err(fault) => faults.push(fault),
    }
    faults
}

fn parse(ranges: Option<Vec<String>>, whose: String) -> impl Iterator<Item = Range> {
    ranges.into_iter().flatten().filter_map(move |range| Some((range.parse().ok()?, whose.clone())))
}

fn overlap((subnet, name): &Range, ours: &[Range]) -> Option<Fault> {
    let (range, whose) = ours.iter().find(|(it, _)| it.contains(subnet) || subnet.contains(it))?;
    let summary = format!("the capsules' subnet {subnet} overlaps {range}, the range of {whose}");
    Some(Fault::new(Code::AddressRangeCollides, summary)
        .evidence(format!("Zun puts capsules on the network {name:?}"))
        .fix("give that network or the cluster another range, or neither can reach those addresses of the other"))
}

/// Those of the network that Zun chooses: the project's oldest, or else the oldest shared one.
async fn subnets(session: &Session) -> Result<Vec<Range>, Fault> {
    let neutron = session.endpoint(&["network"], None, "v2.0").await?;
    let list = async |kind: &str, filter: &[(&str, &str)]| {
        let mut url = beneath(&neutron, &[kind]);
        url.query_pairs_mut().extend_pairs(filter);
        let answer = session.call(Method::GET, &url, None, None).await?;
        let body: Value = answer.read(&format!("list Neutron's {kind}"))?;
        Ok::<_, Fault>(body[kind].as_array().cloned().unwrap_or_default())
    };
    let project = session.project().await?;
    let mut networks = list("networks", &[("tenant_id", &project), ("shared", "False")]).await?;
    if networks.is_empty() {
        networks = list("networks", &[("shared", "True")]).await?;
    }
    let network = networks.iter().min_by_key(|network| network["created_at"].as_str());
    let network = network.ok_or_else(|| {
        Fault::new(Code::ProviderUnavailable, "the project has no network for capsules")
            .fix("create a network and a subnet in it")
    })?;
    let [id, name] = ["id", "name"].map(|key| network[key].as_str().unwrap_or_default());
    let subnets = list("subnets", &[("network_id", id)]).await?;
    Ok(subnets
        .iter()
        .filter_map(|it| Some((it["cidr"].as_str()?.parse().ok()?, name.into())))
        .collect())
}
