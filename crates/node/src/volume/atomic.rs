//! Writes a set of files so that a reader sees all of the old ones or all of the new.
//!
//! The layout is the kubelet's, because programs watch it: the files are in a folder `..TIME`, the
//! link `..data` names that folder, and each top-level name is a link into `..data`.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

const CURRENT: &str = "..data";
const NEXT: &str = "..data_tmp";

/// By relative path.
pub type Files = BTreeMap<PathBuf, File>;

#[derive(PartialEq, Eq)]
pub struct File {
    pub bytes: Vec<u8>,
    pub mode: u32,
    pub owner: Option<u32>,
}

/// Does nothing if the volume already holds exactly `files`. `group` may read them all.
pub fn write(volume: &Path, files: &Files, group: Option<u32>) -> io::Result<()> {
    let mode = |file: &File| file.mode | if group.is_some() { 0o440 } else { 0 };
    // These paths are safe only where no pod can write.
    if volume.is_symlink() || berth_runtime::is_mount(volume) {
        return Err(io::Error::other("the pod has had a volume of another kind by this name"));
    }
    let old = fs::read_link(volume.join(CURRENT)).ok();
    let unchanged = |old: &PathBuf| {
        let mut found = Files::new();
        read_tree(&volume.join(old), Path::new(""), &mut found).is_ok()
            && found.keys().eq(files.keys())
            && found
                .values()
                .zip(files.values())
                .all(|(was, is)| was.bytes == is.bytes && was.mode == mode(is))
    };
    if !old.as_ref().is_some_and(unchanged) {
        make_folder(volume, 0o1777, group)?;
        let name = jiff::Timestamp::now().strftime("..%Y_%m_%d_%H_%M_%S.%N").to_string();
        let folder = volume.join(&name);
        make_folder(&folder, 0o755, group)?;
        for (path, file) in files {
            for parent in Vec::from_iter(path.ancestors().skip(1)).into_iter().rev().skip(1) {
                make_folder(&folder.join(parent), 0o755, group)?;
            }
            fs::write(folder.join(path), &file.bytes)?;
            own(&folder.join(path), mode(file), file.owner, group)?;
        }
        berth_state::remove_tree(&volume.join(NEXT))?;
        symlink(&name, volume.join(NEXT))?;
        fs::rename(volume.join(NEXT), volume.join(CURRENT))?;
    }
    link_top_level(volume, files)
}

/// The files that the volume holds now.
pub fn read(volume: &Path) -> io::Result<Files> {
    let (version, mut found) = (fs::read_link(volume.join(CURRENT))?, Files::new());
    read_tree(&volume.join(version), Path::new(""), &mut found).map(|()| found)
}

/// Adds the links that are missing, and removes the links and folders of earlier versions.
fn link_top_level(volume: &Path, files: &Files) -> io::Result<()> {
    let current = fs::read_link(volume.join(CURRENT))?;
    let mut wanted: BTreeSet<&OsStr> = files.keys().filter_map(|path| path.iter().next()).collect();
    for entry in fs::read_dir(volume)? {
        let entry = entry?;
        let name = entry.file_name();
        // Anything else is a mount point that a container's launch has made here.
        let is_ours = name.as_encoded_bytes().starts_with(b"..") || entry.file_type()?.is_symlink();
        if !wanted.remove(&*name) && is_ours && name != CURRENT && name != current {
            berth_state::remove_tree(&entry.path())?;
        }
    }
    wanted
        .into_iter()
        .try_for_each(|name| symlink(Path::new(CURRENT).join(name), volume.join(name)))
}

fn make_folder(path: &Path, mode: u32, group: Option<u32>) -> io::Result<()> {
    fs::create_dir_all(path)?;
    own(path, mode | if group.is_some() { 0o2000 } else { 0 }, None, group)
}

fn own(path: &Path, mode: u32, owner: Option<u32>, group: Option<u32>) -> io::Result<()> {
    chown(path, owner, group)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))
}

fn read_tree(root: &Path, beneath: &Path, found: &mut Files) -> io::Result<()> {
    for entry in fs::read_dir(root.join(beneath))? {
        let entry = entry?;
        let (path, metadata) = (beneath.join(entry.file_name()), entry.metadata()?);
        if metadata.is_dir() {
            read_tree(root, &path, found)?;
        } else {
            found.insert(
                path,
                File { bytes: fs::read(entry.path())?, mode: metadata.mode() & 0o777, owner: None },
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn swaps_the_whole_set_and_only_when_it_has_changed() {
        let volume = tempfile::tempdir().unwrap();
        let volume = volume.path();
        let put = |files: &[(&str, &str)]| {
            let file = |text: &str| File { bytes: text.into(), mode: 0o640, owner: None };
            write(
                volume,
                &files.iter().map(|&(path, text)| (path.into(), file(text))).collect(),
                None,
            )
            .unwrap();
            fs::read_link(volume.join(CURRENT)).unwrap()
        };
        let first = put(&[("a", "1"), ("deep/er/b", "2")]);
        assert_eq!(fs::read_to_string(volume.join("deep/er/b")).unwrap(), "2");
        assert_eq!(put(&[("a", "1"), ("deep/er/b", "2")]), first);

        let second = put(&[("a", "3")]);
        assert_eq!(fs::read_to_string(volume.join("a")).unwrap(), "3");
        let names: BTreeSet<PathBuf> =
            fs::read_dir(volume).unwrap().map(|entry| entry.unwrap().file_name().into()).collect();
        assert_eq!(names, [second, CURRENT.into(), "a".into()].into());
    }
}
