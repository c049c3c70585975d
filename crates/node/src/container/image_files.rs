//! Reads a file of an image that is not mounted, as overlayfs would show it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Component, Path, PathBuf};

const LARGEST: u64 = 8 << 20;

/// The kernel's own limit on symlinks in one path.
const LINKS: usize = 40;

/// The text of the regular file at `path`, with symlinks followed inside the image. Layers never
/// change, so a path that has been checked stays as it was.
pub fn read(layers: &[PathBuf], path: &str) -> Option<String> {
    // For each folder entered, the layers' folders that merge into it, topmost first.
    let mut entered: Vec<Vec<PathBuf>> = vec![layers.iter().rev().cloned().collect()];
    let mut ahead = components(Path::new(path));
    let mut links = 0..LINKS;
    while let Some(name) = ahead.pop() {
        if name == "/" || name == ".." {
            entered.truncate(if name == "/" { 1 } else { (entered.len() - 1).max(1) });
            continue;
        }
        let candidates = entered.last()?.iter().map(|folder| folder.join(&name));
        let mut found = candidates
            .filter_map(|path| Some((fs::symlink_metadata(&path).ok()?.file_type(), path)))
            .peekable();
        let (kind, top) = found.peek()?.clone();
        if kind.is_symlink() {
            links.next()?;
            ahead.extend(components(&fs::read_link(top).ok()?));
        } else if kind.is_dir() {
            let mut merged = Vec::new();
            for (_, folder) in found.take_while(|(kind, _)| kind.is_dir()) {
                let hides_the_rest = is_opaque(&folder);
                merged.push(folder);
                if hides_the_rest {
                    break;
                }
            }
            entered.push(merged);
        } else if !kind.is_file() || !ahead.is_empty() {
            // A whiteout is a device.
            return None;
        } else {
            let mut bytes = Vec::new();
            File::open(top).ok()?.take(LARGEST).read_to_end(&mut bytes).ok()?;
            return Some(String::from_utf8_lossy(&bytes).into_owned());
        }
    }
    None
}

/// In reverse, so that the next is last.
fn components(path: &Path) -> Vec<OsString> {
    let parts = path.components().filter(|part| *part != Component::CurDir);
    parts.rev().map(|part| part.as_os_str().to_owned()).collect()
}

fn is_opaque(folder: &Path) -> bool {
    let mut value = [0_u8; 1];
    rustix::fs::lgetxattr(folder, "trusted.overlay.opaque", &mut value).is_ok() && value == *b"y"
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn follows_links_across_layers_and_never_out_of_the_image() {
        let root = tempfile::tempdir().unwrap();
        let layers = ["lower", "upper"].map(|name| root.path().join(name));
        fs::create_dir_all(layers[0].join("store")).unwrap();
        fs::create_dir_all(layers[1].join("etc")).unwrap();
        fs::write(layers[0].join("store/passwd"), "inside").unwrap();
        fs::write(root.path().join("outside"), "outside").unwrap();
        symlink("../../../store/passwd", layers[1].join("etc/passwd")).unwrap();
        symlink("../../outside", layers[1].join("etc/group")).unwrap();
        symlink(root.path().join("outside"), layers[1].join("etc/shadow")).unwrap();
        symlink("loop", layers[1].join("etc/loop")).unwrap();

        assert_eq!(read(&layers, "/etc/passwd").as_deref(), Some("inside"));
        for path in ["/etc/group", "/etc/shadow", "/etc/loop", "/etc", "/absent"] {
            assert_eq!(read(&layers, path), None, "{path}");
        }
    }
}
