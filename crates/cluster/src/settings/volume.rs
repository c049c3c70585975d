//! A file or folder of the real host that nodes share with it.

use std::path::{Component, Path, PathBuf};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::host::BERTH_FOLDER;

/// `HOST:NODE[:ro]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub host: PathBuf,
    pub node: PathBuf,
    pub read_only: bool,
}

impl Volume {
    /// Makes the host's path absolute. A relative one starts at `base`.
    pub fn found_from(self, base: &Path) -> Result<Self, String> {
        let path = base.join(&self.host);
        match path.canonicalize() {
            Ok(host) => Ok(Self { host, ..self }),
            Err(error) => Err(format!("cannot map {}: {error}", path.display())),
        }
    }
}

impl FromStr for Volume {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let read_only = text.ends_with(":ro");
        let paths = text.strip_suffix(":ro").or_else(|| text.strip_suffix(":rw")).unwrap_or(text);
        let (host, node) = (paths.rsplit_once(':'))
            .filter(|(host, node)| !host.is_empty() && node.starts_with('/'))
            .ok_or("write a volume as HOST:NODE[:ro], where NODE starts with a slash")?;
        let node: PathBuf = Path::new(node).components().collect();
        if node.components().any(|part| part == Component::ParentDir) {
            return Err(format!("write {} without `..`", node.display()));
        }
        if Path::new(BERTH_FOLDER).starts_with(&node) || node.starts_with("/proc") {
            return Err(format!("a node needs its own {}: choose another path", node.display()));
        }
        Ok(Self { host: host.into(), node, read_only })
    }
}

#[cfg(test)]
mod tests {
    use super::super::Scoped;
    use super::*;

    #[test]
    fn a_volume_may_be_read_only_and_for_some_nodes() {
        let describe = |Scoped { value, nodes }: Scoped<Volume>| {
            let Volume { host, node, read_only } = value;
            format!("{} {} {read_only} {nodes:?}", host.display(), node.display())
        };
        for (text, expected) in [
            ("src:/src/", "src /src false []"),
            ("/a:b@c:/d:ro@node-0,2", "/a:b@c /d true [0, 2]"),
            ("/a:/b@c/:rw", "/a /b@c false []"),
            ("/a:/b@all", r#""all" is not a node: write @node-0,node-1"#),
            ("/a:/b:z", "write a volume as HOST:NODE[:ro], where NODE starts with a slash"),
            ("/a:/b/../c", "write /b/../c without `..`"),
            ("/a:/", "a node needs its own /: choose another path"),
        ] {
            assert_eq!(text.parse().map_or_else(|reason| reason, describe), expected);
        }
    }
}
