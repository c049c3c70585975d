//! One ADD and the DEL that it is owed, as a record that outlives a crash or a power cut.

use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, Record};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Config;

pub const INTERFACE: &str = "eth0";

/// Cilium, Istio and Multus mount this folder, and expect to find each pod's namespace in it.
const NAMESPACES: &str = "/var/run/netns";

/// Each part is a Kubernetes name or uid, so it holds no `;`, `=` or `/`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// `CNI_CONTAINERID`. Each ADD has a new one.
    pub id: String,
    pub pod: Pod,
    /// As it was for the ADD. `None` if the record was damaged.
    pub config: Option<Config>,
    /// What a plugin is given as its `runtimeConfig`, by capability.
    pub capabilities: Map<String, Value>,
    /// The last plugin's, once the ADD has succeeded.
    pub result: Option<Value>,
}

impl Record for Attachment {
    const VERSION: u32 = 1;
    /// Plugins keep their leases on disk, so a DEL is still owed after a reboot.
    const DURABILITY: Durability = Durability::Durable;
}

impl Attachment {
    pub fn new(pod: Pod, config: Config, mut capabilities: Map<String, Value>) -> Self {
        capabilities.retain(|name, _| config.has_capability(name));
        let id = hex::encode(berth_state::random::<32>());
        Self { id, pod, config: Some(config), capabilities, result: None }
    }

    /// Every record in `folder`. A damaged one still has its file's name, which is enough for a DEL.
    pub fn all_in(folder: &Path) -> Vec<Self> {
        let read = |path: PathBuf| {
            let (uid, id) = path.file_stem()?.to_str()?.rsplit_once('.')?;
            let stored = Self::load(&path).ok().flatten().map(|stored| stored.value);
            Some(stored.unwrap_or_else(|| Self {
                id: id.into(),
                pod: Pod { uid: uid.into(), ..Pod::default() },
                config: None,
                capabilities: Map::new(),
                result: None,
            }))
        };
        let files = crate::folders::files_in(folder, &["json"]).unwrap_or_default();
        files.into_iter().filter_map(read).collect()
    }

    pub fn record_in(&self, folder: &Path) -> PathBuf {
        folder.join(format!("{}.{}.json", self.pod.uid, self.id))
    }

    pub fn save_in(&self, folder: &Path) -> Result<(), Fault> {
        (self.save(&self.record_in(folder)))
            .or_fault(Code::StateUnusable, || "cannot record the call to the pod's network")
    }

    /// Where its owner pins the pod's network namespace, from before the ADD until after the DEL.
    pub fn namespace(&self) -> PathBuf {
        Path::new(NAMESPACES).join(format!("cni-{}", self.id))
    }

    /// The pod's IPv4 address: that of `eth0`, or else any that is not on the host's side.
    pub fn address(&self) -> Option<Ipv4Addr> {
        let result = self.result.as_ref()?;
        let parse = |text: &Value| text.as_str()?.split('/').next()?.parse().ok();
        let interface = |ip: &Value| {
            let index = ip["interface"].as_u64().and_then(|index| usize::try_from(index).ok());
            index.and_then(|index| result["interfaces"].get(index))
        };
        let is_on_host = |link: &Value| link["sandbox"].as_str().is_none_or(str::is_empty);
        let ips = || result["ips"].as_array().into_iter().flatten();
        let own = ips().filter(|ip| interface(ip).is_some_and(|link| link["name"] == INTERFACE));
        let others = ips().filter(|ip| !interface(ip).is_some_and(is_on_host));
        // Before version 0.3.0, a result had one address of each family.
        let all = own.chain(others).map(|ip| &ip["address"]).chain([&result["ip4"]["ip"]]);
        all.filter_map(parse).find(|address: &Ipv4Addr| !address.is_loopback())
    }

    /// The names of the links that the result has on the host.
    pub fn host_links(&self) -> impl Iterator<Item = &str> {
        let links = self.result.iter().flat_map(|result| result["interfaces"].as_array()).flatten();
        let on_host = links.filter(|link| link["sandbox"].as_str().is_none_or(str::is_empty));
        on_host.filter_map(|link| link["name"].as_str())
    }

    /// Ends the calls for it that a daemon left running when it died, so that none overtakes the DEL.
    pub fn end_stray_calls(&self) {
        crate::process::kill_marked(&format!("CNI_CONTAINERID={}", self.id));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_damaged_record_is_still_owed_its_del_and_any_result_gives_the_address() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("u-1.abc.json"), "").unwrap();
        let mut found = Attachment::all_in(folder.path()).remove(0);
        assert_eq!((&*found.pod.uid, &*found.id), ("u-1", "abc"));

        let links = json!([{"name": "cni0"}, {"name": "net1", "sandbox": "/n"}, {"name": "eth0", "sandbox": "/n"}]);
        let on = |index, address| json!({"interface": index, "address": address});
        let mixed =
            [on(0, "10.0.0.1/8"), on(1, "10.0.0.2/8"), on(2, "fd::3/64"), on(2, "10.0.0.4/8")];
        for (result, expected) in [
            (json!({"interfaces": links, "ips": mixed}), Some("10.0.0.4")),
            (json!({"interfaces": links, "ips": [mixed[0], mixed[2]]}), None),
            (json!({"ips": [{"version": "4", "address": "10.0.0.5/32"}]}), Some("10.0.0.5")),
            (json!({"ip4": {"ip": "10.0.0.6/24"}}), Some("10.0.0.6")),
            (json!({"ips": [on(9, "nonsense")]}), None),
        ] {
            found.result = Some(result);
            assert_eq!(found.address().map(|address| address.to_string()).as_deref(), expected);
        }
    }
}
