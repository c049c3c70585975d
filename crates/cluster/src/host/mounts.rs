//! Which of the real host's mounts a node sees. An overlay of `/` shows none of them by itself.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use berth_runtime::Mount;

/// Programs and their settings: every mount in these trees is part of the system.
const SYSTEM_TREES: [&str; 8] = ["/bin", "/etc", "/lib", "/lib64", "/nix", "/opt", "/sbin", "/usr"];

/// Only the top of these is. Beneath are other runtimes' containers and users' network drives,
/// which a node must not keep busy.
const SYSTEM_FOLDERS: [&str; 7] =
    ["/home", "/root", "/srv", "/var", "/var/home", "/var/lib", "/var/log"];

/// Each before those beneath it.
pub fn points(mounts: Vec<Mount>) -> BTreeSet<PathBuf> {
    mounts.into_iter().map(|mount| mount.point).collect()
}

pub fn is_system(point: &Path) -> bool {
    SYSTEM_TREES.iter().any(|tree| point.starts_with(tree))
        || SYSTEM_FOLDERS.iter().any(|folder| point == Path::new(folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_sees_the_system_and_no_other_mount() {
        let mountinfo = br"20 1 8:1 / / rw - ext4 /dev/sda1 rw
21 20 0:5 / /proc rw - proc proc rw
23 22 8:3 / /usr/local rw - ext4 /dev/sda3 rw
22 20 8:2 / /usr rw - ext4 /dev/sda2 rw
24 20 8:4 / /var rw - xfs /dev/sda4 rw
25 24 0:40 / /var/lib/docker/overlay2/1/merged rw - overlay overlay rw
26 20 8:5 / /home rw - ext4 /dev/sda5 rw
27 26 0:41 / /home/ada/drive rw - nfs4 server:/ rw
28 20 8:6 / /opt/my\040tools rw - ext4 /dev/sda6 rw
29 20 8:7 / /usrdata rw - ext4 /dev/sda7 rw
";
        let seen: Vec<_> = points(Mount::parse_table(mountinfo))
            .into_iter()
            .filter(|point| is_system(point))
            .collect();
        assert_eq!(seen, ["/home", "/opt/my tools", "/usr", "/usr/local", "/var"].map(Path::new));
    }
}
