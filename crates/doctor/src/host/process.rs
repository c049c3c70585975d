//! The host's processes, whose command lines say where the node keeps its settings.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub struct Process {
    folder: PathBuf,
    arguments: Vec<String>,
}

impl Process {
    /// Leaves out those of another network namespace, such as the nodes of a nested cluster.
    pub fn all() -> Vec<Self> {
        // Unlike the namespace's link, this is open to any user, and is one inode for each.
        let network =
            |folder: &Path| fs::metadata(folder.join("net/dev")).ok().map(|file| file.ino());
        let own = network(Path::new("/proc/self"));
        let process = |folder: PathBuf| {
            folder.file_name()?.to_str()?.parse::<u32>().ok()?;
            let line = fs::read(folder.join("cmdline")).ok()?;
            let arguments = String::from_utf8_lossy(&line).split('\0').map(Into::into).collect();
            (network(&folder) == own).then_some(Self { folder, arguments })
        };
        let folders = fs::read_dir("/proc").into_iter().flatten().flatten();
        folders.filter_map(|entry| process(entry.path())).collect()
    }

    pub fn name(&self) -> &str {
        // k3s rewrites its command line as one word.
        let program = self.arguments[0].split(' ').next().unwrap_or_default();
        program.rsplit('/').next().unwrap_or_default()
    }

    pub fn is_berth(&self, command: &str) -> bool {
        let mut rest = self.arguments[1..].iter().map(String::as_str);
        let first = match rest.next() {
            Some("--state-dir") => rest.nth(1),
            Some(flag) if flag.starts_with("--state-dir=") => rest.next(),
            first => first,
        };
        self.name().starts_with("berth") && first == Some(command)
    }

    /// The last value of a flag that has any of `names`.
    pub fn flag(&self, names: &[&str]) -> Option<&str> {
        let value = |(at, argument): (usize, &'_ String)| match argument.split_once('=') {
            Some((name, _)) => names.contains(&name).then(|| &self.arguments[at][name.len() + 1..]),
            None if names.contains(&argument.as_str()) => {
                self.arguments.get(at + 1).map(|it| &**it)
            }
            None => None,
        };
        self.arguments.iter().enumerate().rev().find_map(value)
    }

    /// The same, for a path, which may be relative to where the process is.
    pub fn path(&self, names: &[&str]) -> Option<PathBuf> {
        Some(fs::read_link(self.folder.join("cwd")).unwrap_or_default().join(self.flag(names)?))
    }

    pub fn program(&self) -> PathBuf {
        self.folder.join("exe")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_a_command_line() {
        let of = |line: &str| Process {
            folder: PathBuf::new(),
            arguments: line.split(' ').map(Into::into).collect(),
        };
        let containerd = of("/usr/bin/containerd --config=/a -l debug -c /b=c");
        assert_eq!(containerd.name(), "containerd");
        assert_eq!(containerd.flag(&["--config"]), Some("/a"));
        assert_eq!(containerd.flag(&["--config", "-c"]), Some("/b=c"));
        assert_eq!(containerd.flag(&["--root"]), None);
        assert!(of("berth --state-dir /node node").is_berth("node"));
        assert!(!of("berth get node").is_berth("node"));
    }
}
