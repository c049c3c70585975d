//! Finds the calling process's own cgroup, from its mount table and `/proc/self/cgroup`.

use std::io;
use std::path::{Path, PathBuf};

use super::{Cgroup, Hierarchy, read};
use crate::Mount;

/// The v1 controllers that berth uses. A container stays where the keeper is in any other.
const V1_CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "devices", "memory", "pids"];

pub(super) const MOUNT: &str = "/sys/fs/cgroup";

impl Cgroup {
    /// The cgroup that the calling process is in.
    pub fn current() -> io::Result<Self> {
        let memberships = read(Path::new("/proc/self/cgroup"))?;
        locate(&Mount::all()?, &memberships)
            .ok_or_else(|| io::Error::other(format!("no cgroup hierarchy is mounted at {MOUNT}")))
    }
}

/// A mount's root is not `/` in a container that has no cgroup namespace.
fn folder_of(mount: &Mount, cgroup: &str) -> Option<PathBuf> {
    let beneath = Path::new(cgroup).strip_prefix(&mount.root).ok()?;
    Some(mount.point.join(beneath).components().collect())
}

fn locate(mounts: &[Mount], memberships: &str) -> Option<Cgroup> {
    // Last first, since a later mount hides an earlier one.
    let mounts = Vec::from_iter(mounts.iter().rev().filter(|mount| mount.point.starts_with(MOUNT)));
    let mut memberships =
        memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));

    let top = mounts.iter().find(|mount| mount.point == Path::new(MOUNT))?;
    if top.kind == "cgroup2" {
        let (_, cgroup) = memberships.find(|(controllers, _)| controllers.is_empty())?;
        return folder_of(top, cgroup).map(Cgroup::V2);
    }
    let hierarchies: Vec<Hierarchy> = memberships
        .filter_map(|(controllers, cgroup)| {
            let used = controllers.split(',').find(|name| V1_CONTROLLERS.contains(name))?;
            let mount = mounts.iter().find(|mount| {
                mount.kind == "cgroup" && mount.options.split(',').any(|option| option == used)
            })?;
            let controllers = controllers.split(',').map(String::from).collect();
            Some(Hierarchy { controllers, folder: folder_of(mount, cgroup)? })
        })
        .collect();
    (!hierarchies.is_empty()).then_some(Cgroup::V1(hierarchies))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_unified_hierarchy() {
        let mounts = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw,nsdelegate";
        assert_eq!(
            locate(&Mount::parse_table(mounts.as_bytes()), "0::/user.slice/a:b.scope"),
            Some(Cgroup::V2("/sys/fs/cgroup/user.slice/a:b.scope".into()))
        );
    }

    #[test]
    fn a_hybrid_host_counts_as_v1() {
        let mounts = "\
30 24 0:26 / /sys/fs/cgroup ro - tmpfs tmpfs ro,mode=755
31 30 0:27 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw
32 30 0:28 /docker/1 /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct
33 30 0:29 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset";
        let found = locate(
            &Mount::parse_table(mounts.as_bytes()),
            "3:cpuset:/\n2:cpu,cpuacct:/docker/1/job\n0::/",
        );
        let expected = Hierarchy {
            controllers: vec!["cpu".into(), "cpuacct".into()],
            folder: "/sys/fs/cgroup/cpu,cpuacct/job".into(),
        };
        assert_eq!(found, Some(Cgroup::V1(vec![expected])));
    }
}
