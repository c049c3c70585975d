//! The mounts that a node leaves when its processes have ended.

use std::path::{Path, PathBuf};

use berth_fault::Fault;
use berth_runtime::Mount;

use crate::files::{self, OrCannot};

/// Also the pins by which CNI plugins know the same network namespaces.
pub fn unmount_all(folder: &Path) -> Result<(), Fault> {
    let mounts = Mount::all().or_cannot("find the mounts in", folder)?;
    mounts_of(mounts, folder).iter().try_for_each(|path| {
        berth_runtime::unmount(path).or_cannot("unmount", path)?;
        if path.starts_with(folder) { Ok(()) } else { files::remove(path) }
    })
}

/// The deepest first.
fn mounts_of(mounts: Vec<Mount>, folder: &Path) -> Vec<PathBuf> {
    let (own, others): (Vec<_>, Vec<_>) =
        mounts.into_iter().partition(|mount| mount.point.starts_with(folder));
    let is_pin = |Mount { root, .. }: &Mount| {
        root.to_string_lossy().starts_with("net:[") && own.iter().any(|same| same.root == *root)
    };
    let pins: Vec<_> = others.into_iter().filter(is_pin).collect();
    let mut points: Vec<_> = own.into_iter().chain(pins).map(|mount| mount.point).collect();
    points.sort_by(|a, b| b.cmp(a));
    points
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
        assert_eq!(
            mounts_of(Mount::parse_table(table), Path::new("/my state/node")),
            expected.map(PathBuf::from)
        );
    }
}
