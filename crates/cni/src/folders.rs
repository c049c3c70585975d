//! Where configs and plugins are installed, and whether what is there can work.

use std::io;
use std::path::{Path, PathBuf};

use berth_fault::program::{self, Role};
use berth_fault::{Code, Fault};

use crate::Config;
use crate::config::is_plain;

/// Where distributions and installers put plugins.
const KNOWN_PLACES: [&str; 7] = [
    Folders::PROGRAMS,
    "/usr/lib/cni",
    "/usr/libexec/cni",
    "/home/kubernetes/bin",
    "/var/lib/cni/bin",
    "/var/lib/rancher/k3s/data/cni",
    "/var/snap/microk8s/current/opt/cni/bin",
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Folders {
    pub config: PathBuf,
    /// Searched in order.
    pub programs: Vec<PathBuf>,
}

impl Folders {
    pub const CONFIG: &str = "/etc/cni/net.d";
    pub const PROGRAMS: &str = "/opt/cni/bin";

    pub fn conventional() -> Self {
        Self { config: Self::CONFIG.into(), programs: vec![Self::PROGRAMS.into()] }
    }

    /// Every config, in the order in which runtimes consider them.
    pub fn configs(&self) -> Vec<(PathBuf, Result<Config, Fault>)> {
        let files = self.files().unwrap_or_default().into_iter();
        files.map(|path| (path.clone(), Config::read(&path))).collect()
    }

    /// The first config by name. If that is broken, the next would put pods on the wrong network.
    pub fn choose(&self) -> Result<Config, Fault> {
        let shown = self.config.display();
        let evidence = match self.files().as_deref() {
            Ok([first, ..]) => return Config::read(first),
            Ok([]) => format!("{shown} has no .conflist, .conf or .json file"),
            Err(error) => format!("{shown}: {error}"),
        };
        Err(Fault::new(Code::CniConfigMissing, "no pod network is installed on the node")
            .evidence(evidence)
            .fix("install one, such as Calico, Cilium or flannel; if you have, look at its pod on this node"))
    }

    fn files(&self) -> io::Result<Vec<PathBuf>> {
        files_in(&self.config, &["conflist", "conf", "json"])
    }

    /// The program of the plugin `kind`. A broken link counts, so that it is reported as one.
    pub fn find(&self, kind: &str) -> Result<PathBuf, Fault> {
        let within = |folder: &Path| {
            Some(folder.join(kind)).filter(|path| is_plain(kind) && path.symlink_metadata().is_ok())
        };
        if let Some(path) = self.programs.iter().find_map(|folder| within(folder)) {
            return Ok(path);
        }
        let searched: Vec<_> = self.programs.iter().map(|each| each.to_string_lossy()).collect();
        let first = searched.first().map_or(Self::PROGRAMS, |first| first);
        let summary = format!("the plugin {kind} is not in {}", searched.join(" or "));
        let fault = Fault::new(Code::CniPluginNotInBinDir, summary);
        Err(match KNOWN_PLACES.iter().find_map(|place| within(place.as_ref())) {
            Some(stray) => fault
                .evidence(format!("it is at {}", stray.display()))
                .fix(format!("on the node, run `cp {} {first}/`", stray.display())),
            None => fault
                .evidence("nor is it in any other folder where plugins are often installed")
                .fix(format!("install it in {first}, or correct the config that names it")),
        })
    }

    /// Why the plugin `kind` cannot run, as far as reading it shows.
    pub fn examine_one(&self, kind: &str) -> Option<Fault> {
        match self.find(kind) {
            Ok(path) => {
                program::check_on_host(&std::path::absolute(path).ok()?, Role::Plugin).ok()?
            }
            Err(fault) => Some(fault),
        }
    }

    /// The same for each program that `config` needs.
    pub fn examine(&self, config: &Config) -> Vec<Fault> {
        let faults = config.programs().into_iter().filter_map(|kind| self.examine_one(kind));
        faults.map(|fault| fault.evidence(format!("{} needs it", config.path.display()))).collect()
    }
}

/// The regular files of `folder` that have one of `extensions`, by name.
pub(crate) fn files_in(folder: &Path, extensions: &[&str]) -> io::Result<Vec<PathBuf>> {
    let has_extension = |path: &Path| {
        path.extension().is_some_and(|own| extensions.iter().any(|each| own == *each))
    };
    let paths = folder.read_dir()?.flatten().map(|entry| entry.path());
    let mut files: Vec<_> = paths.filter(|path| has_extension(path) && path.is_file()).collect();
    files.sort();
    Ok(files)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_first_config_wins_even_if_it_is_broken() {
        let root = tempfile::tempdir().unwrap();
        let folders = Folders { config: root.path().into(), programs: vec![root.path().into()] };
        let write = |name: &str, text: &str| fs::write(root.path().join(name), text).unwrap();
        let chosen = || folders.choose().map(|config| config.name).map_err(|fault| fault.code);

        write("00-calico-kubeconfig", "");
        write("05-old.conflist.cilium_bak", "");
        assert_eq!(chosen(), Err(Code::CniConfigMissing));
        write("20-b.json", r#"{"name": "b", "type": "absent"}"#);
        assert_eq!(chosen(), Ok("b".into()));
        assert_eq!(folders.examine(&folders.choose().unwrap())[0].code, Code::CniPluginNotInBinDir);
        write("absent", "#!/bin/sh\n");
        assert_eq!(folders.examine(&folders.choose().unwrap())[0].code, Code::ProgramNotExecutable);
        write("10-a.conf", "{");
        assert_eq!(chosen(), Err(Code::CniConfigInvalid));
        assert_eq!(folders.configs().len(), 2);
    }
}
