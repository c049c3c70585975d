//! What plugins are told of a pod, in the forms that containerd and the conventions give.

use std::path::PathBuf;

use berth_cni::Config;
use berth_fault::{Code, Fault};
use berth_network::Ipv4Net;
use berth_runtime::Cgroup;
use kube::ResourceExt;
use serde_json::{Map, Value, json};

use crate::key::PodKey;
use crate::network::dns::ResolvConf;
use crate::network::wishes::RATES;
use crate::pod::{Desired, PodContext};

pub const PORTS: &str = "portMappings";
pub const RANGES: &str = "ipRanges";
const BANDWIDTH: &str = "bandwidth";

/// In bits. The least holds a segment of the largest size, and the plugin takes no more.
const BURSTS: (i64, i64) = (1 << 20, u32::MAX as i64);

pub fn identity(PodKey { namespace, name, uid, .. }: &PodKey) -> berth_cni::Pod {
    berth_cni::Pod { namespace: namespace.clone(), name: name.clone(), uid: uid.clone() }
}

pub fn capabilities(
    pod: &PodContext,
    config: &Config,
    range: Option<Ipv4Net>,
) -> Result<Map<String, Value>, Fault> {
    let resolv_conf = std::fs::read_to_string(pod.folder.etc("resolv.conf")).unwrap_or_default();
    let ResolvConf { servers, search, options } = ResolvConf::parse(&resolv_conf);
    let all = [
        (PORTS, ports(&pod.desired)),
        (RANGES, range.map(|range| json!([[{"subnet": range}]]))),
        (BANDWIDTH, if config.has_capability(BANDWIDTH) { bandwidth(&pod.desired)? } else { None }),
        ("dns", Some(json!({"servers": servers, "searches": search, "options": options}))),
        ("cgroupPath", cgroup_path(&pod.cgroup()).map(|path| json!(path))),
        ("io.kubernetes.cri.pod-annotations", Some(json!(pod.desired.pod.annotations()))),
    ];
    Ok(all.into_iter().filter_map(|(name, value)| Some((name.into(), value?))).collect())
}

fn ports(pod: &Desired) -> Option<Value> {
    let ports = pod.members.iter().flat_map(|member| member.spec.ports.iter().flatten());
    let mappings = ports.filter(|port| port.host_port > Some(0)).map(|port| {
        json!({
            "hostPort": port.host_port,
            "containerPort": port.container_port,
            "protocol": port.protocol.as_deref().unwrap_or("TCP").to_lowercase(),
            "hostIP": port.host_ip.as_deref().unwrap_or_default(),
        })
    });
    Some(mappings.collect::<Vec<_>>()).filter(|all| !all.is_empty()).map(Value::from)
}

/// The burst is a second's worth. containerd's 512 MiB lets most transfers pass unshaped.
fn bandwidth(pod: &Desired) -> Result<Option<Value>, Fault> {
    let mut limits = Map::new();
    for direction in ["ingress", "egress"] {
        let name = format!("kubernetes.io/{direction}-bandwidth");
        let Some(text) = pod.pod.annotations().get(&name) else { continue };
        let rate = berth_manifest::quantity::parse(text).ok().map(|amount| amount.units());
        let rate = rate.filter(|rate| RATES.contains(rate)).ok_or_else(|| {
            Fault::new(Code::UnsupportedPodField, format!("the annotation {name} is not a rate"))
                .evidence(format!("it is {}", berth_manifest::quoted(text)))
                .fix("give it bits a second, from 1k to 1P, such as 10M")
        })?;
        limits.insert(format!("{direction}Rate"), rate.into());
        limits.insert(format!("{direction}Burst"), rate.clamp(BURSTS.0, BURSTS.1).into());
    }
    Ok((!limits.is_empty()).then_some(limits.into()))
}

/// From the root of its hierarchy.
fn cgroup_path(cgroup: &Cgroup) -> Option<PathBuf> {
    let (folder, hierarchy) = match cgroup {
        Cgroup::V1(hierarchies) => (&hierarchies.first()?.folder, 1),
        Cgroup::V2(folder) => (folder, 0),
    };
    let names = folder.strip_prefix("/sys/fs/cgroup").ok()?.iter().skip(hierarchy);
    Some(["/".as_ref()].into_iter().chain(names).collect())
}
