//! `berth reset`. No step needs the cluster to work, or the machine's records to be readable.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::{Code, Fault, OrFault};
use berth_network::{FloatingAddress, Namespace, Vpc};
use berth_runtime::Cgroup;
use berth_state::host_tag;

use super::spec::Spec;
use super::{Machine, ask, checks};
use crate::files::{self, OrCannot};
use crate::{Progress, ReleaseLeases};

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";

/// For the other servers to agree that this one leaves.
const FAREWELL: Duration = Duration::from_secs(20);

pub fn is_forwarding() -> bool {
    std::fs::read_to_string(FORWARDING).is_ok_and(|value| value.trim() != "0")
}

impl Machine {
    /// Removes every process, mount, link, rule, cgroup and file of the machine's life in a cluster,
    /// except downloads. Can be repeated.
    pub async fn reset(
        &self,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        let _lock = self.lock()?;
        // Otherwise the node's folder may be that of a plain `berth node`.
        if self.is_joined() {
            if let Ok(Some(spec)) = self.stored()
                && !spec.is_server()
            {
                let advice = format!(
                    "a node may not delete its own Node. Run: kubectl delete node {}",
                    spec.own.name
                );
                progress(Progress::Warning(advice));
            }
            self.dismantle(release_leases, progress).await?;
        }
        files::remove(&self.home.0)
    }

    /// Removes all but the logs. After a failure the machine's record stays, for another try.
    pub(super) async fn dismantle(
        &self,
        release_leases: ReleaseLeases<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        let spec = self.stored().ok().flatten();
        let server = spec.as_ref().filter(|spec| spec.is_server());
        let has_left = match server {
            Some(spec) => self.leave_etcd(spec, progress).await,
            None => false,
        };
        progress(Progress::Phase("Ending the pods and the node".into()));
        self.stop_agent().await?;
        let (node, host) = (self.node_folder(), Namespace::current()?);
        for record in [node.join("cgroup.json"), self.home.cgroup_record()] {
            Cgroup::release(&record)
                .or_fault(Code::CgroupUnusable, || "cannot end the node's processes")?;
        }
        if let Some(spec) = server.filter(|_| has_left) {
            self.delete_own_node(spec, progress).await;
        }

        progress(Progress::Phase("Removing its network and its files".into()));
        let mut steps = vec![self.remove_unit(), Vpc::remove(&host, &host_tag(&node)).await];
        if let Some(spec) = &spec {
            if let Some(address) = spec.shared.floating_address.filter(|_| spec.is_server()) {
                steps.push(FloatingAddress::new(host, address, spec.own.address)?.release().await);
            }
            // Unless something else has come to need it.
            if !spec.was_forwarding && is_forwarding() && !has_other_networks() {
                steps.push(
                    std::fs::write(FORWARDING, "0").or_cannot("write", Path::new(FORWARDING)),
                );
            }
        }
        steps.extend([
            unmount_all(&node).and_then(|()| files::remove(&node)),
            release_leases(&host_tag(&node)),
        ]);
        let (kept, names) =
            ([self.record(), self.home.logs_folder()], files::names_in(&self.home.0)?);
        let paths = names.iter().map(|name| self.home.0.join(name));
        steps.extend(paths.filter(|path| !kept.contains(path)).map(|path| files::remove(&path)));
        checks::all_of(steps.into_iter().filter_map(Result::err).collect())?;
        files::remove(&self.record())
    }

    /// While its own member still runs, since the others may need its vote. False if there are no others.
    async fn leave_etcd(&self, spec: &Spec, progress: &dyn Fn(Progress)) -> bool {
        let (servers, members) =
            (self.servers(spec), async { self.etcd(spec.own.address)?.members().await });
        // It may not have heard yet of a server that has just joined.
        if self.other_servers(spec).is_empty() && !members.await.is_ok_and(|all| all.len() > 1) {
            return false;
        }
        progress(Progress::Phase("Leaving etcd".into()));
        let mut last = Fault::new(Code::EtcdUnavailable, "etcd does not answer");
        let left = tokio::time::timeout(FAREWELL, async {
            loop {
                let leave = async {
                    let (etcd, members) = self.reach_etcd(&servers).await?;
                    match members.iter().find(|member| member.is_at(spec.own.address)) {
                        Some(_) if members.len() == 1 => Ok(false),
                        Some(own) => etcd.remove(own).await.map(|()| true),
                        None => Ok::<_, Fault>(true),
                    }
                };
                match leave.await {
                    Ok(has_others) => return has_others,
                    Err(fault) => last = fault,
                }
                tokio::time::sleep(Duration::from_millis(500)).await;
            }
        });
        left.await.unwrap_or_else(|_| {
            let advice =
                format!("if the cluster lives on, run: kubectl delete node {}", spec.own.name);
            progress(Progress::Warning(format!(
                "this server is still a member: {}",
                last.fix(advice)
            )));
            false
        })
    }

    async fn delete_own_node(&self, spec: &Spec, progress: &dyn Fn(Progress)) {
        for server in self.other_servers(spec) {
            let Ok(api) = self.administrator(server) else { continue };
            if ask("delete the Node", api.forget_node(&spec.own.name)).await.is_ok() {
                return;
            }
        }
        progress(Progress::Warning(format!(
            "its Node remains. Run: kubectl delete node {}",
            spec.own.name
        )));
    }
}

/// Whether any link is left that containers or VMs are behind, such as Docker's bridge.
fn has_other_networks() -> bool {
    let links = std::fs::read_to_string("/proc/net/dev").unwrap_or_default();
    let mut names = links.lines().skip(2).map(str::trim_start);
    names.any(|name| {
        ["docker", "br", "virbr", "lxc", "cni", "podman", "berth"]
            .iter()
            .any(|start| name.starts_with(start))
    })
}

/// Also the pins by which CNI plugins know the same network namespaces.
fn unmount_all(folder: &Path) -> Result<(), Fault> {
    let table = Path::new("/proc/self/mountinfo");
    let table = std::fs::read(table).or_cannot("read", table)?;
    mounts_of(&table, folder).iter().try_for_each(|path| {
        berth_runtime::unmount(path).or_cannot("unmount", path)?;
        if path.starts_with(folder) { Ok(()) } else { files::remove(path) }
    })
}

/// The deepest first.
fn mounts_of(mountinfo: &[u8], folder: &Path) -> Vec<PathBuf> {
    let mounts = mountinfo.split(|&byte| byte == b'\n').filter_map(|line| {
        let mut fields = line.split(|&byte| byte == b' ').skip(3);
        Some((fields.next()?, unescape(fields.next()?)))
    });
    let (own, others): (Vec<_>, Vec<_>) = mounts.partition(|(_, point)| point.starts_with(folder));
    let is_pin = |(root, _): &(&[u8], PathBuf)| {
        root.starts_with(b"net:[") && own.iter().any(|(same, _)| same == root)
    };
    let pins: Vec<_> = others.into_iter().filter(is_pin).collect();
    let mut points: Vec<_> = own.into_iter().chain(pins).map(|(_, point)| point).collect();
    points.sort_by(|a, b| b.cmp(a));
    points
}

/// The kernel writes a space as `\040`.
fn unescape(mut field: &[u8]) -> PathBuf {
    let mut bytes = Vec::new();
    while let [first, rest @ ..] = field {
        let octal = rest.get(..3).filter(|_| *first == b'\\');
        let escaped =
            octal.and_then(|digits| u8::from_str_radix(str::from_utf8(digits).ok()?, 8).ok());
        bytes.push(escaped.unwrap_or(*first));
        field = &rest[if escaped.is_some() { 3 } else { 0 }..];
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_nodes_own_mounts_are_found() {
        let table = br"1 0 8:1 / / rw - ext4 /dev/a rw
2 1 0:5 / /my\040state/node/memory rw - tmpfs tmpfs rw
3 2 0:4 net:[7] /my\040state/node/memory/net rw - nsfs nsfs rw
4 1 0:4 net:[7] /run/netns/cni-1 rw - nsfs nsfs rw
5 1 0:4 net:[8] /run/netns/other rw - nsfs nsfs rw
6 1 0:6 / /my\040state/node2 rw - tmpfs tmpfs rw
";
        let expected = ["/run/netns/cni-1", "/my state/node/memory/net", "/my state/node/memory"];
        assert_eq!(mounts_of(table, Path::new("/my state/node")), expected.map(PathBuf::from));
    }
}
