//! KubeVirt's containerDisk layout: an image whose folder `/disk` holds one file.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fault::Fault;

use super::unusable;

/// The disk in an image's `layers`, which are overlayfs's lower folders, lowest first.
pub fn find(layers: &[PathBuf]) -> Result<PathBuf, Fault> {
    let unreadable = |error| unusable("cannot read the image's /disk").caused_by(&error);
    match &files(layers).map_err(unreadable)?[..] {
        [file] => open_up(file).map(|()| file.clone()).map_err(unreadable),
        [] => Err(unusable("the image holds no disk")
            .evidence("it has no regular file in /disk")
            .fix("name a containerDisk image or a disk's URL, or run the pod as a container")),
        several => {
            let names: Vec<_> =
                several.iter().filter_map(|file| file.file_name()).take(5).collect();
            Err(unusable("the image holds more than one disk")
                .evidence(format!("/disk has {names:?}"))
                .fix("build it with only the disk to boot in /disk"))
        }
    }
}

/// The regular files that a container would see in `/disk`. No link is followed, since it would
/// lead into the node's own files.
fn files(layers: &[PathBuf]) -> io::Result<Vec<PathBuf>> {
    let mut topmost = BTreeMap::new();
    for folder in layers.iter().rev().map(|layer| layer.join("disk")) {
        match fs::symlink_metadata(&folder) {
            Ok(found) if found.is_dir() => {}
            Ok(_) => break,
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) => return Err(error),
        }
        for entry in fs::read_dir(&folder)? {
            let entry = entry?;
            // A whiteout is a device, and so hides the file of its name.
            let file = entry.file_type()?.is_file().then(|| entry.path());
            topmost.entry(entry.file_name()).or_insert(file);
        }
        if rustix::fs::getxattr(&folder, "trusted.overlay.opaque", &mut [0u8; 1][..]).is_ok() {
            break;
        }
    }
    Ok(topmost.into_values().flatten().collect())
}

/// Such images often let only KubeVirt's user read the disk, and QEMU runs as another. The store's
/// own folder keeps everybody else out.
fn open_up(file: &Path) -> io::Result<()> {
    match fs::metadata(file)?.permissions().mode() {
        mode if mode & 0o444 == 0o444 => Ok(()),
        mode => fs::set_permissions(file, Permissions::from_mode(mode | 0o444)),
    }
}
