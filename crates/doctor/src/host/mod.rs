//! Findings from the node that the doctor runs on, whether berth or a kubelet makes it one.
//!
//! What the node should be like is learnt from its processes and their settings. The doctor then
//! reads files, asks the runtime and the resolver, and runs no plugin or other program.

mod cri;
mod kernel;
mod kubelet;
mod leases;
mod plugins;
mod process;
mod resolver;
mod runtime;
mod socket;
mod traffic;

use std::io::Read;
use std::path::{Path, PathBuf};

use berth_cni::Folders;
use berth_fault::Fault;

use self::kubelet::Kubelet;
use self::process::Process;
use self::runtime::Runtime;
use crate::Finding;

#[derive(Default)]
pub struct Examination {
    pub findings: Vec<Finding>,
    /// What could not be checked, and why.
    pub gaps: Vec<String>,
}

pub async fn examine() -> Examination {
    let mut exam = Examination::default();
    let processes = Process::all();
    let berth = processes.iter().find(|it| it.is_berth("node") || it.is_berth("daemon"));
    let is_berths = berth.is_some() || traffic::has_berths_links();
    // A host that berth has taken over may keep the old node's files, and run Docker's containerd.
    let kubelet = Kubelet::find(&processes).filter(|it| it.runs || !is_berths);
    let runtime = (kubelet.is_some() || !is_berths)
        .then(|| Runtime::find(&processes, kubelet.as_ref(), &mut exam))
        .flatten();
    if !is_berths && runtime.is_none() {
        exam.gaps.push("no kubelet, container runtime or berth node runs on this host".into());
    }

    let answers = match &runtime {
        Some(runtime) => socket::examine(runtime, kubelet.as_ref(), &mut exam).await,
        None => None,
    };
    let plugins_berth = berth.filter(|it| it.flag(&["--network"]) == Some("cni"));
    let folders = match (&runtime, plugins_berth) {
        (Some(runtime), _) => Some(runtime.folders(answers.as_ref())),
        (None, Some(berth)) => Some(berths_folders(berth)),
        (None, None) => (!is_berths).then(Folders::conventional),
    };
    let user = plugins::User {
        is_stock: runtime.is_some(),
        is_up: answers.is_some() || plugins_berth.is_some(),
    };
    let config = folders.as_ref().and_then(|folders| plugins::examine(folders, user, &mut exam));
    if let Some(folders) = folders.filter(|_| user.is_up) {
        leases::examine(&folders, runtime.as_ref(), &mut exam).await;
    }

    let needs = kernel::Needs {
        runtime: runtime.as_ref(),
        config: config.as_ref(),
        has_peers: berth.is_some_and(|it| it.is_berth("node")) && plugins_berth.is_none(),
    };
    kernel::examine(needs, &mut exam).await;
    traffic::examine(config.as_ref(), &processes, &mut exam).await;
    resolver::examine(kubelet.as_ref(), &mut exam).await;
    exam
}

fn berths_folders(berth: &Process) -> Folders {
    let usual = Folders::conventional();
    let programs =
        berth.flag(&["--cni-bin-dir"]).map(|all| all.split(',').map(Into::into).collect());
    Folders {
        config: berth.path(&["--cni-conf-dir"]).unwrap_or(usual.config),
        programs: programs.unwrap_or(usual.programs),
    }
}

impl Examination {
    fn cannot_read(&mut self, path: &Path, error: &std::io::Error) {
        self.gaps.push(format!("cannot read {}: {error}", path.display()));
    }

    fn confirm(&mut self, faults: impl IntoIterator<Item = Fault>) {
        self.findings.extend(faults.into_iter().map(Finding::confirmed));
    }
}

/// The text of a small file, however it was saved.
fn read(path: impl AsRef<Path>) -> std::io::Result<String> {
    const LARGEST: u64 = 4 << 20;
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(LARGEST).read_to_end(&mut bytes)?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into())
}

/// `None` if the kernel has no such setting.
fn sysctl(path: &str) -> Option<String> {
    Some(read(format!("/proc/sys/{path}")).ok()?.trim().into())
}

/// The files that match a path with at most one `*`, in its last part.
fn expand(pattern: &Path) -> Vec<PathBuf> {
    let name = pattern.file_name().unwrap_or_default().to_string_lossy();
    let (Some((start, end)), Some(folder)) = (name.split_once('*'), pattern.parent()) else {
        return vec![pattern.into()];
    };
    let fits = |name: &str| name.starts_with(start) && name.ends_with(end);
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let entries = entries.filter(|entry| fits(&entry.file_name().to_string_lossy()));
    let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
