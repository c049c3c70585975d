//! `resolv.conf`, the host's or a pod's.

use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::net::IpAddr;
use std::path::Path;

use rustix::fs::{Mode, OFlags, ResolveFlags};

const LARGEST_FILE: u64 = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ResolvConf {
    pub servers: Vec<String>,
    pub search: Vec<String>,
    pub options: Vec<String>,
}

impl ResolvConf {
    /// The settings of the host whose root is `root`.
    pub fn of_host(root: &Path) -> Self {
        Self::parse(&read(root, "etc/resolv.conf").unwrap_or_default())
    }

    /// The servers behind systemd-resolved's, if the host runs that.
    pub fn of_resolved(root: &Path) -> Self {
        Self::parse(&read(root, "run/systemd/resolve/resolv.conf").unwrap_or_default())
    }

    pub fn parse(text: &str) -> Self {
        let mut conf = Self::default();
        for line in text.trim_start_matches('\u{feff}').lines() {
            let line = line.split(['#', ';']).next().unwrap_or_default();
            let mut words = line.split_whitespace().map(String::from);
            match words.next().as_deref() {
                Some("nameserver") => conf.servers.extend(words.next()),
                Some("search" | "domain") => {
                    let domains = words.map(|domain| domain.trim_end_matches('.').to_owned());
                    // A bare dot would make musl fail every search.
                    conf.search = domains.filter(|domain| !domain.is_empty()).collect();
                }
                Some("options") => conf.options.extend(words),
                _ => {}
            }
        }
        conf
    }

    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.servers.iter().filter_map(|server| server.parse().ok())
    }
}

impl fmt::Display for ResolvConf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut line = |key: &str, words: &[String]| match words {
            [] => Ok(()),
            // The API server lets an option hold anything, and a newline would begin a setting.
            words => writeln!(f, "{key} {}", words.join(" ").replace(['\n', '\r'], " ")),
        };
        line("search", &self.search)?;
        self.servers.chunks(1).try_for_each(|server| line("nameserver", server))?;
        line("options", &self.options)
    }
}

/// The file is often a link, whose absolute target must be taken from `root` too.
fn read(root: &Path, path: &str) -> io::Result<String> {
    let root = rustix::fs::open(root, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let open = || rustix::fs::openat2(&root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT);
    // The kernel gives up on a `..` if anything is mounted or renamed meanwhile, anywhere.
    let mut attempts = std::iter::repeat_with(open).take(100);
    let file = attempts.find(|file| !matches!(file, Err(rustix::io::Errno::AGAIN)));
    let mut bytes = Vec::new();
    File::from(file.ok_or(io::ErrorKind::WouldBlock)??)
        .take(LARGEST_FILE)
        .read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_file_is_read_through_its_own_links_however_it_was_saved() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir(root.path().join("etc")).unwrap();
        std::os::unix::fs::symlink("/elsewhere", root.path().join("etc/resolv.conf")).unwrap();
        let text = b"\xef\xbb\xbfnameserver 192.0.2.1\r\n# caf\xe9\r\nsearch . corp.test. ; old";
        fs::write(root.path().join("elsewhere"), text).unwrap();
        let conf = ResolvConf::of_host(root.path());
        assert_eq!(conf.to_string(), "search corp.test\nnameserver 192.0.2.1\n");
    }
}
