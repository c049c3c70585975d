//! Finds the calling process's own cgroup, from its mount table and `/proc/self/cgroup`.

use std::io;
use std::path::{Path, PathBuf};

use super::{Cgroup, Hierarchy, read};

/// The v1 controllers that berth uses. A container stays where the keeper is in any other.
const V1_CONTROLLERS: [&str; 5] = ["cpu", "cpuacct", "devices", "memory", "pids"];

pub(super) const MOUNT: &str = "/sys/fs/cgroup";

impl Cgroup {
    /// The cgroup that the calling process is in.
    pub fn current() -> io::Result<Self> {
        let mounts = read(Path::new("/proc/self/mountinfo"))?;
        let memberships = read(Path::new("/proc/self/cgroup"))?;
        locate(&mounts, &memberships)
            .ok_or_else(|| io::Error::other(format!("no cgroup hierarchy is mounted at {MOUNT}")))
    }
}

struct Mount<'a> {
    /// The cgroup that shows at `point`. Not `/` in a container that has no cgroup namespace.
    root: &'a str,
    point: &'a str,
    kind: &'a str,
    options: &'a str,
}

impl<'a> Mount<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (mount, superblock) = line.split_once(" - ")?;
        let (mut mount, mut superblock) = (mount.split(' '), superblock.split(' '));
        Some(Self {
            root: mount.nth(3)?,
            point: mount.next()?,
            kind: superblock.next()?,
            options: superblock.nth(1)?,
        })
    }

    fn folder_of(&self, cgroup: &str) -> Option<PathBuf> {
        let beneath = Path::new(cgroup).strip_prefix(self.root).ok()?;
        Some(Path::new(self.point).join(beneath).components().collect())
    }
}

fn locate(mountinfo: &str, memberships: &str) -> Option<Cgroup> {
    // Last first, since a later mount hides an earlier one.
    let mounts: Vec<Mount<'_>> = (mountinfo.lines().rev().filter_map(Mount::parse))
        .filter(|mount| mount.point.starts_with(MOUNT))
        .collect();
    let mut memberships =
        memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));

    let top = mounts.iter().find(|mount| mount.point == MOUNT)?;
    if top.kind == "cgroup2" {
        let (_, cgroup) = memberships.find(|(controllers, _)| controllers.is_empty())?;
        return top.folder_of(cgroup).map(Cgroup::V2);
    }
    let hierarchies: Vec<Hierarchy> = memberships
        .filter_map(|(controllers, cgroup)| {
            let used = controllers.split(',').find(|name| V1_CONTROLLERS.contains(name))?;
            let mount = mounts.iter().find(|mount| {
                mount.kind == "cgroup" && mount.options.split(',').any(|option| option == used)
            })?;
            let controllers = controllers.split(',').map(String::from).collect();
            Some(Hierarchy { controllers, folder: mount.folder_of(cgroup)? })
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
            locate(mounts, "0::/user.slice/a:b.scope"),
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
        let found = locate(mounts, "3:cpuset:/\n2:cpu,cpuacct:/docker/1/job\n0::/");
        let expected = Hierarchy {
            controllers: vec!["cpu".into(), "cpuacct".into()],
            folder: "/sys/fs/cgroup/cpu,cpuacct/job".into(),
        };
        assert_eq!(found, Some(Cgroup::V1(vec![expected])));
    }
}
