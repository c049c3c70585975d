//! Debian's docker-registry on a sealed host.

use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Child;

use crate::{eventually, require, run, scratch};

/// How a [`Registry`] differs from an open one on loopback with plain HTTP.
#[derive(Clone, Debug, Default)]
pub struct Options {
    /// Listen here instead.
    pub address: Option<Ipv4Addr>,
    /// Listen at this port, and not at any free one.
    pub port: Option<u16>,
    /// Ask for this user and password, by basic authentication.
    pub login: Option<(String, String)>,
    /// More settings, such as `REGISTRY_HTTP_TLS_KEY`.
    pub environment: Vec<(&'static str, String)>,
}

/// A running registry, stopped on drop.
pub struct Registry {
    address: SocketAddr,
    folder: PathBuf,
    login: Option<(String, String)>,
    process: Child,
}

impl Registry {
    /// One that anyone may use.
    pub fn start() -> Self {
        Self::start_with(Options::default())
    }

    /// One that wants this user and password.
    pub fn with_login(user: &str, password: &str) -> Self {
        Self::start_with(Options {
            login: Some((user.into(), password.into())),
            ..Options::default()
        })
    }

    pub fn start_with(Options { address, port, login, environment }: Options) -> Self {
        let folder = scratch();
        let address = address.unwrap_or(Ipv4Addr::LOCALHOST);
        let address = port.map_or_else(|| free_address(address), |port| (address, port).into());
        let mut config = format!(
            "version: 0.1\nhttp: {{addr: '{address}'}}\nstorage: {{filesystem: {{rootdirectory: data}}}}\n"
        );
        if let Some((user, password)) = &login {
            let line = run(require("htpasswd", "apache2-utils").args(["-Bbn", user, password]));
            fs::write(folder.join("htpasswd"), line).expect("the password file");
            config += "auth: {htpasswd: {realm: test, path: htpasswd}}\n";
        }
        fs::write(folder.join("config.yml"), config).expect("the registry's settings");
        let log = File::create(folder.join("log")).expect("the registry's log");
        let process = require("docker-registry", "docker-registry")
            .args(["serve", "config.yml"])
            .current_dir(&folder)
            .envs(environment)
            .stdout(log.try_clone().expect("a descriptor"))
            .stderr(log)
            .spawn()
            .expect("docker-registry starts");
        let mut registry = Self { address, folder, login, process };
        eventually("the registry to listen", || {
            let exited = registry.process.try_wait().expect("the registry's status");
            assert!(exited.is_none(), "docker-registry exited:\n{}", registry.log());
            TcpStream::connect(address).map_err(|error| error.to_string())
        });
        registry
    }

    /// `ADDRESS:PORT`, as an image's name starts.
    pub fn host(&self) -> String {
        self.address.to_string()
    }

    /// Pushes an OCI archive as `name`, such as `team/app:1`, and returns the image's full name.
    pub fn push(&self, archive: &Path, name: &str) -> String {
        self.copy(&format!("oci-archive:{}", archive.display()), name, &[])
    }

    /// Pushes from any skopeo `source`, with more `flags` for `skopeo copy`.
    pub fn copy(&self, source: &str, name: &str, flags: &[&str]) -> String {
        let image = format!("{}/{name}", self.address);
        let login =
            self.login.iter().map(|(user, password)| format!("--dest-creds={user}:{password}"));
        run(require("skopeo", "skopeo")
            .args(["--insecure-policy", "--tmpdir"])
            .arg(&self.folder)
            .args(["copy", "--quiet", "--dest-tls-verify=false"])
            .args(login)
            .args(flags)
            .args([source, &format!("docker://{image}")]));
        image
    }

    /// The file in which it keeps the blob or manifest with this digest.
    pub fn blob_file(&self, digest: &str) -> PathBuf {
        let hex = digest.trim_start_matches("sha256:");
        self.folder.join(format!("data/docker/registry/v2/blobs/sha256/{}/{hex}/data", &hex[..2]))
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.folder.join("log")).unwrap_or_default()
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

/// `address` with a port that nothing listens on. A sealed host has no one else to take it.
pub fn free_address(address: Ipv4Addr) -> SocketAddr {
    TcpListener::bind((address, 0)).and_then(|socket| socket.local_addr()).expect("a free port")
}
