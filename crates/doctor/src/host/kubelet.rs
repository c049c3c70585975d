//! The kubelet's settings, from its flags and its config file.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::process::Process;

/// Where kubeadm puts it. A kubelet whose runtime is down keeps exiting, and leaves only this.
const USUAL_CONFIG: &str = "/var/lib/kubelet/config.yaml";

pub struct Kubelet {
    pub runs: bool,
    pub socket: Option<PathBuf>,
    /// `None` if its config could not be read.
    pub cgroup_driver: Option<String>,
    pub resolv_conf: Option<PathBuf>,
    program: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Config {
    container_runtime_endpoint: Option<String>,
    cgroup_driver: Option<String>,
    resolv_conf: Option<String>,
}

impl Kubelet {
    pub fn find(processes: &[Process]) -> Option<Self> {
        let process = processes.iter().find(|process| process.name() == "kubelet");
        let path = match process {
            Some(process) => process.path(&["--config"]),
            None => Some(Path::new(USUAL_CONFIG).exists().then(|| USUAL_CONFIG.into())?),
        };
        let drop_ins = process.and_then(|it| it.path(&["--config-dir"]));
        let drop_ins = drop_ins.iter().flat_map(|folder| super::expand(&folder.join("*.conf")));
        let read = |path| serde_saphyr::from_str(&super::read(path).ok()?).ok();
        let configs: Option<Vec<Config>> = path.into_iter().chain(drop_ins).map(read).collect();
        let flag = |name| process.and_then(|it| it.flag(&[name])).map(String::from);
        let setting = |name, in_config: fn(&Config) -> Option<&str>, default: &str| {
            let last =
                |all: &Vec<Config>| all.iter().rev().find_map(in_config).unwrap_or(default).into();
            flag(name).or_else(|| configs.as_ref().map(last))
        };
        let socket = setting(
            "--container-runtime-endpoint",
            |it| it.container_runtime_endpoint.as_deref(),
            "",
        );
        let resolv_conf =
            setting("--resolv-conf", |it| it.resolv_conf.as_deref(), "/etc/resolv.conf");
        Some(Self {
            runs: process.is_some(),
            socket: socket.as_deref().and_then(socket_path),
            cgroup_driver: setting("--cgroup-driver", |it| it.cgroup_driver.as_deref(), "cgroupfs"),
            resolv_conf: resolv_conf.map(PathBuf::from),
            program: process.map(Process::program).or_else(|| Some("/usr/bin/kubelet".into())),
        })
    }

    /// Whether it dates from before the CRI's v1, by the names of services in its program.
    pub fn lacks_cri_v1(&self) -> bool {
        let has = |name: &str| self.program.as_ref().and_then(|path| contains(path, name).ok());
        has("runtime.v1.RuntimeService") == Some(false)
            && has("runtime.v1alpha2.RuntimeService") == Some(true)
    }
}

pub fn socket_path(endpoint: &str) -> Option<PathBuf> {
    let path = endpoint.strip_prefix("unix://").unwrap_or(endpoint);
    path.starts_with('/').then(|| path.into())
}

fn contains(path: &Path, text: &str) -> std::io::Result<bool> {
    let (mut file, mut window) = (File::open(path)?, Vec::new());
    while file.by_ref().take(1 << 20).read_to_end(&mut window)? > 0 {
        if memchr::memmem::find(&window, text.as_bytes()).is_some() {
            return Ok(true);
        }
        window.drain(..window.len().saturating_sub(text.len()));
    }
    Ok(false)
}
