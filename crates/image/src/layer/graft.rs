//! The part of a layer that depends on the layers below it.
//!
//! A layer may hard link to a lower file, or put a file in `/tmp` without listing `/tmp`, whose
//! mode must then stay as it was. The layer's own folder is shared between images and can hold
//! neither, so a small extra folder is stacked right above it. Most layers need none.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Stat};

use super::Summary;
use super::attributes::Attributes;
use super::tree::{Tree, is_opaque, is_whiteout, kind};

pub struct Graft {
    folders: BTreeMap<PathBuf, Attributes>,
    links: Vec<Link>,
}

struct Link {
    path: PathBuf,
    layer: PathBuf,
    target: PathBuf,
}

impl Graft {
    /// What the layer at `root` needs on top of `lower`, lowest first, if it needs anything.
    pub fn plan(root: &Path, summary: &Summary, lower: &[PathBuf]) -> io::Result<Option<Self>> {
        let mut folders = BTreeMap::new();
        for path in summary.implied_folders.iter().map(Path::new) {
            if let Some((layer, stat)) = look_up(lower, path)?
                && kind(&stat) == FileType::Directory
            {
                let attributes = Attributes::of_folder(Tree::open(layer)?.folder(path)?.as_fd())?;
                if attributes.are_notable() {
                    folders.insert(path.to_owned(), attributes);
                }
            }
        }
        let mut links = Vec::new();
        for (path, target) in &summary.lower_links {
            let found = look_up(lower, target.as_ref())?;
            let Some((layer, _)) = found.filter(|(_, stat)| kind(stat) != FileType::Directory)
            else {
                let missing = format!("{path:?} is a hard link to {target:?}, which no layer has");
                return Err(io::Error::other(missing));
            };
            links.push(Link { path: path.into(), layer: layer.into(), target: target.into() });
        }

        // overlayfs shows a folder as the topmost layer has it, so each one on the way is copied.
        let own = Tree::open(root)?;
        let needed: Vec<_> =
            folders.keys().chain(links.iter().map(|link| &link.path)).cloned().collect();
        for path in needed.iter().flat_map(|path| path.ancestors().skip(1)) {
            if !folders.contains_key(path) {
                folders.insert(path.into(), Attributes::of_folder(own.folder(path)?.as_fd())?);
            }
        }
        Ok((!needed.is_empty()).then_some(Self { folders, links }))
    }

    /// Makes it in the new folder `root`.
    pub fn write(&self, root: &Path) -> io::Result<Summary> {
        let tree = Tree::create(root)?;
        for path in self.folders.keys() {
            tree.make_folders(path)?;
        }
        for link in &self.links {
            let (source, target) = Tree::open(&link.layer)?.parent(&link.target)?;
            let (folder, name) = tree.parent(&link.path)?;
            fs::linkat(source, target, folder, name, AtFlags::empty())?;
        }
        for (path, attributes) in &self.folders {
            attributes.apply(tree.folder(path)?.as_fd())?;
        }
        Ok(Summary::default())
    }
}

/// The layer from which an overlay of `layers` would show `path`, and what is there.
fn look_up<'a>(layers: &'a [PathBuf], path: &Path) -> io::Result<Option<(&'a Path, Stat)>> {
    for layer in layers.iter().rev() {
        let tree = Tree::open(layer)?;
        if let Some(stat) = tree.stat(path)? {
            return Ok((!is_whiteout(&stat)).then_some((layer, stat)));
        }
        for above in path.ancestors().skip(1).filter(|above| above.parent().is_some()) {
            let hides = match tree.stat(above)?.as_ref().map(kind) {
                Some(FileType::Directory) => is_opaque(tree.folder(above)?.as_fd()),
                other => other.is_some(),
            };
            if hides {
                return Ok(None);
            }
        }
    }
    Ok(None)
}
