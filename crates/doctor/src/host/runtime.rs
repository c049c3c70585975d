//! Which container runtime the node uses, and how it is set up.

use std::path::{Path, PathBuf};

use berth_cni::Folders;
use berth_fault::{Code, Fault};
use serde_json::Value;

use super::Examination;
use super::kubelet::{Kubelet, socket_path};
use super::process::Process;

/// Each runtime's process, with its usual socket and config.
const KNOWN: [(&str, &str, &str); 4] = [
    (
        "containerd",
        "/run/k3s/containerd/containerd.sock",
        "/var/lib/rancher/k3s/agent/etc/containerd/config.toml",
    ),
    ("crio", "/run/crio/crio.sock", "/etc/crio/crio.conf"),
    ("cri-dockerd", "/run/cri-dockerd.sock", ""),
    ("containerd", "/run/containerd/containerd.sock", "/etc/containerd/config.toml"),
];

#[derive(Default)]
pub struct Runtime {
    pub name: &'static str,
    pub socket: PathBuf,
    pub runs: bool,
    pub config_path: PathBuf,
    /// The config and the files that amend it, the last word first.
    configs: Vec<Value>,
}

impl Runtime {
    /// `None` if the host shows no sign of one.
    pub fn find(
        processes: &[Process],
        kubelet: Option<&Kubelet>,
        exam: &mut Examination,
    ) -> Option<Self> {
        let running = |name: &str| processes.iter().find(|process| process.name() == name);
        let asked = std::env::var("CONTAINER_RUNTIME_ENDPOINT").ok();
        let asked = asked.as_deref().and_then(socket_path).or_else(|| kubelet?.socket.clone());
        let by_socket = |(_, socket, _): &&(&str, &str, &str)| match &asked {
            // /var/run is /run.
            Some(asked) => asked.to_string_lossy().ends_with(socket),
            None => Path::new(socket).exists(),
        };
        let &(name, socket, config) = (KNOWN.iter().find(by_socket))
            .or_else(|| KNOWN.iter().rfind(|(name, ..)| running(name).is_some()))
            .or(KNOWN.last().filter(|_| asked.is_some() || kubelet.is_some()))?;
        let process = running(name);
        let config_path =
            process.and_then(|it| it.path(&["--config", "-c"])).unwrap_or(config.into());
        let mut runtime = Self {
            name,
            socket: socket.into(),
            runs: process.is_some(),
            config_path,
            configs: Vec::new(),
        };
        runtime.read_configs(exam);
        let address = process.and_then(|it| it.path(&["--address", "-a", "--listen"]));
        let configured = || runtime.setting("grpc")?["address"].as_str().map(PathBuf::from);
        runtime.socket = asked.or(address).or_else(configured).unwrap_or(socket.into());
        Some(runtime)
    }

    fn read_configs(&mut self, exam: &mut Examination) {
        let main = self.config_path.clone();
        self.configs.extend(self.read_config(&main, exam));
        let imports = self.setting("imports").and_then(Value::as_array).into_iter().flatten();
        let mut patterns: Vec<_> =
            imports.filter_map(|it| Some(main.with_file_name(it.as_str()?))).collect();
        patterns.extend((self.name == "crio").then(|| main.with_file_name("crio.conf.d/*")));
        for path in patterns.iter().flat_map(|pattern| super::expand(pattern)) {
            self.configs.splice(..0, self.read_config(&path, exam));
        }
    }

    fn read_config(&self, path: &Path, exam: &mut Examination) -> Option<Value> {
        let text = match super::read(path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
            text => text.map_err(|error| exam.cannot_read(path, &error)).ok()?,
        };
        let error = match toml::from_str(&text) {
            Ok(config) => return Some(config),
            Err(error) => error,
        };
        // The file can hold registries' passwords, so its line is not quoted.
        let line = error
            .span()
            .map_or(0, |at| text.bytes().take(at.start).filter(|&it| it == b'\n').count());
        let summary =
            format!("{} cannot start, since {} is not valid TOML", self.name, path.display());
        let fault = Fault::new(Code::CriSocketUnreachable, summary)
            .evidence(format!("line {}: {}", line + 1, error.message()))
            .fix(format!("correct that line, and restart {}", self.name));
        exam.confirm([fault]);
        None
    }

    /// The tables around a key are renamed from release to release, so any table will do.
    pub fn setting(&self, key: &str) -> Option<&Value> {
        self.configs.iter().find_map(|config| find(config, key))
    }

    pub fn disables_cri(&self) -> bool {
        let lists = self.configs.iter().filter_map(|config| config["disabled_plugins"].as_array());
        lists.flatten().filter_map(Value::as_str).any(|it| it.split('.').any(|part| part == "cri"))
    }

    /// `live` is the config that containerd says it runs with.
    pub fn folders(&self, live: Option<&Value>) -> Folders {
        let paths = |keys: &[&str]| {
            keys.iter().find_map(|key| {
                let value =
                    live.and_then(|live| live["cni"].get(key)).or_else(|| self.setting(key))?;
                let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
                let all = all.iter().filter_map(Value::as_str).filter(|path| !path.is_empty());
                Some(all.map(PathBuf::from).collect::<Vec<_>>()).filter(|all| !all.is_empty())
            })
        };
        let usual = Folders::conventional();
        Folders {
            config: paths(&["confDir", "conf_dir", "network_dir"])
                .map_or(usual.config, |it| it[0].clone()),
            programs: paths(&["binDirs", "binDir", "bin_dirs", "bin_dir", "plugin_dirs"])
                .unwrap_or(usual.programs),
        }
    }

    /// The folder of its images and containers, if they are overlays.
    pub fn overlay_folder(&self) -> Option<PathBuf> {
        let snapshotter = self.setting("snapshotter").and_then(Value::as_str);
        let root = self.configs.iter().find_map(|config| config["root"].as_str());
        (self.name == "containerd" && matches!(snapshotter, None | Some("" | "overlayfs")))
            .then(|| root.unwrap_or("/var/lib/containerd").into())
    }
}

/// The first value of `key` at any depth.
pub fn find<'a>(value: &'a Value, key: &str) -> Option<&'a Value> {
    let table = value.as_object()?;
    table.get(key).or_else(|| table.values().find_map(|inner| find(inner, key)))
}
