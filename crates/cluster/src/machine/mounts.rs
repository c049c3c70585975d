//! The mounts that a node leaves when its processes have ended.

use std::path::{Path, PathBuf};

use berth_fault::Fault;

use crate::files::{self, OrCannot};
use crate::host::unescape;

/// Also the pins by which CNI plugins know the same network namespaces.
pub fn unmount_all(folder: &Path) -> Result<(), Fault> {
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
