//! A container's files: an OCI bundle, what the spec leaves unsaid, and the record of its run.

use std::fmt;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, ProcessId, Record};
use jiff::Timestamp;
use oci_spec::runtime::Spec;
use rustix::fs::{CWD, FileType, Mode};
use serde::{Deserialize, Serialize};

use crate::Cgroup;
use crate::log::Stream;

/// Names one run of a container. A restart gets a new id.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ContainerId(String);

impl ContainerId {
    pub fn random() -> Self {
        Self(hex::encode(berth_state::random::<32>()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for ContainerId {
    type Error = String;

    fn try_from(id: String) -> Result<Self, String> {
        match id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            true => Ok(Self(id)),
            false => Err(format!("{id:?} is not a container id")),
        }
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Everything that it takes to start a container.
#[derive(Debug)]
pub struct Bundle {
    pub spec: Spec,
    /// The image's unpacked layers, lowest first.
    pub layers: Vec<PathBuf>,
    /// Created with the container, beneath a parent that exists, and destroyed with it.
    pub cgroup: Cgroup,
    pub log: PathBuf,
    pub input: Input,
    /// The runc or crun that is to start it, instead of our own launcher.
    pub runtime: Option<PathBuf>,
}

/// What a container reads on its standard input.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Input {
    Closed,
    /// Whatever those who attach may write.
    Open,
    /// What the first to attach writes, and then end-of-file.
    Once,
}

/// A process that has begun to run its own program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Started {
    pub process: ProcessId,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// 128 plus the signal for a killed process. `None` if the keeper was not there to see it.
    pub code: Option<i32>,
    pub out_of_memory: bool,
    pub at: Timestamp,
}

impl Exit {
    pub(crate) fn lost() -> Self {
        Self { code: None, out_of_memory: false, at: Timestamp::now() }
    }
}

/// The part of a bundle that the keeper reads. It never parses the spec: the child does.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub layers: Vec<PathBuf>,
    pub cgroup: Cgroup,
    pub log: PathBuf,
    pub input: Input,
    pub terminal: bool,
    pub new_pid_namespace: bool,
    pub runtime: Option<PathBuf>,
}

impl Record for Setup {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

/// What the keeper has seen of a container.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Run {
    pub started: Started,
    pub exit: Option<Exit>,
}

impl Record for Run {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

/// The files of one container.
#[derive(Clone, Debug)]
pub(crate) struct Folder {
    /// In memory, so that no launch waits on the disk and no exit is lost to a full one.
    bundle: PathBuf,
    /// What the container writes to its root. It is made first and removed last.
    disk: PathBuf,
}

impl Folder {
    pub const ROOT: &str = "rootfs";
    pub const UPPER: &str = "upper";
    pub const WORK: &str = "work";
    const BUNDLES: &str = "bundles";

    pub fn of(runtime: &Path, id: &ContainerId) -> Self {
        let bundle = runtime.join(Self::BUNDLES).join(id.as_str());
        Self { bundle, disk: Self::parent(runtime).join(id.as_str()) }
    }

    /// One with both parts in the same place, for a root that no container runs in.
    pub fn at(path: PathBuf) -> Self {
        Self { bundle: path.clone(), disk: path }
    }

    pub fn parent(runtime: &Path) -> PathBuf {
        runtime.join("containers")
    }

    /// Has the bundles under `runtime` kept in `memory`, by a link that the keeper follows too.
    pub fn keep_bundles_in(runtime: &Path, memory: &Path) -> io::Result<()> {
        let (link, memory) = (runtime.join(Self::BUNDLES), std::path::absolute(memory)?);
        for folder in [runtime, &memory] {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        }
        if fs::read_link(&link).is_ok_and(|target| target == memory) {
            return Ok(());
        }
        berth_state::remove_tree(&link)?;
        std::os::unix::fs::symlink(memory, link)
    }

    /// Every container that has a folder under `runtime`.
    pub fn ids(runtime: &Path) -> Vec<ContainerId> {
        let entries = fs::read_dir(Self::parent(runtime)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()?.try_into().ok()).collect()
    }

    pub fn path(&self) -> &Path {
        &self.bundle
    }

    pub fn disk(&self) -> &Path {
        &self.disk
    }

    pub fn fifo(&self, stream: Stream) -> PathBuf {
        self.bundle.join(stream.name())
    }

    pub fn setup(&self) -> Option<Setup> {
        Setup::load_live(&self.bundle.join("setup.json"))
    }

    pub fn run(&self) -> Option<Run> {
        Run::load_live(&self.bundle.join("run.json"))
    }

    pub fn record(&self, run: &Run) -> io::Result<()> {
        run.save(&self.bundle.join("run.json")).map_err(io::Error::other)
    }

    /// For a launch that failed before the program began.
    pub fn forget_run(&self) {
        _ = fs::remove_file(self.bundle.join("run.json"));
    }

    pub fn spec(&self) -> io::Result<Spec> {
        Ok(serde_json::from_slice(&fs::read(self.bundle.join("config.json"))?)?)
    }

    pub fn create(&self, bundle: Bundle) -> Result<(), Fault> {
        let Bundle { mut spec, layers, cgroup, log, input, runtime } = bundle;
        if runtime.is_some() {
            crate::launch::delegate::adapt(&mut spec, &self.bundle);
        }
        let setup = Setup {
            layers,
            cgroup,
            log,
            input,
            terminal: spec.process().as_ref().and_then(|process| process.terminal()) == Some(true),
            new_pid_namespace: runtime.is_none() && crate::launch::wants_new_pid_namespace(&spec),
            runtime,
        };
        // The record comes before the cgroup, so that `remove` finds whatever a crash left.
        self.write_files(&spec, &setup)
            .or_fault(Code::StateUnusable, || format!("cannot write {}", self.disk.display()))?;

        let resources = spec.linux().as_ref().and_then(|linux| linux.resources().as_ref());
        let make_cgroup = || {
            setup.cgroup.create()?;
            // Another runtime sets the limits itself.
            let Some(resources) = resources.filter(|_| setup.runtime.is_none()) else {
                return Ok(());
            };
            setup.cgroup.limit(resources)?;
            setup.cgroup.restrict_devices(resources.devices().as_deref().unwrap_or_default())
        };
        make_cgroup().or_fault(Code::CgroupUnusable, || "cannot set the container's limits")
    }

    /// Makes the folders that the overlay of its root takes.
    pub fn create_root(&self) -> io::Result<()> {
        let mut private = DirBuilder::new();
        private.recursive(true).mode(0o700).create(&self.disk)?;
        private.create(self.bundle.join(Self::ROOT))?;
        for name in [Self::UPPER, Self::WORK] {
            fs::create_dir(self.disk.join(name))?;
        }
        // The upper folder gives the container's root its mode, whatever our umask is.
        fs::set_permissions(self.disk.join(Self::UPPER), fs::Permissions::from_mode(0o755))
    }

    fn write_files(&self, spec: &Spec, setup: &Setup) -> io::Result<()> {
        self.create_root()?;
        for stream in Stream::BOTH {
            rustix::fs::mknodat(CWD, self.fifo(stream), FileType::Fifo, Mode::RWXU, 0)?;
        }
        fs::write(self.bundle.join("config.json"), serde_json::to_vec(spec)?)?;
        setup.save(&self.bundle.join("setup.json")).map_err(io::Error::other)
    }

    /// Kills what is left of the container, and removes its cgroup and files.
    pub fn remove(&self) -> io::Result<()> {
        if let Some(setup) = self.setup() {
            setup.cgroup.destroy()?;
        }
        berth_state::remove_tree(&self.bundle)?;
        berth_state::remove_tree(&self.disk)
    }
}
