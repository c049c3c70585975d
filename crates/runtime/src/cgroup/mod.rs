//! Control groups, v1 and v2. berth manages one subtree and keeps every process in a leaf of it.

mod claim;
mod devices;
mod hierarchy;
mod limits;
mod usage;

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde::{Deserialize, Serialize};

pub use self::usage::MemoryUse;

/// A cgroup, by its folder in each hierarchy that berth uses. It need not exist.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Cgroup {
    /// Also for hybrid hosts, whose v2 hierarchy has no controllers.
    V1(Vec<Hierarchy>),
    V2(PathBuf),
}

/// A cgroup's folder in one v1 hierarchy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hierarchy {
    pub controllers: Vec<String>,
    pub folder: PathBuf,
}

/// The v2 controllers that berth passes down to its children.
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// How long killed processes get to leave. Only one stuck in the kernel takes this long.
const EMPTYING: Duration = Duration::from_secs(10);

impl Cgroup {
    /// The cgroup at the relative path `name` beneath this one.
    #[must_use]
    pub fn child(&self, name: &str) -> Self {
        self.map(|folder| folder.join(name))
    }

    #[must_use]
    pub fn parent(&self) -> Self {
        self.map(|folder| folder.parent().unwrap_or(folder).into())
    }

    fn map(&self, change: impl Fn(&Path) -> PathBuf) -> Self {
        let hierarchy = |old: &Hierarchy| Hierarchy { folder: change(&old.folder), ..old.clone() };
        match self {
            Self::V1(hierarchies) => Self::V1(hierarchies.iter().map(hierarchy).collect()),
            Self::V2(folder) => Self::V2(change(folder)),
        }
    }

    /// Creates this cgroup, whose parent must exist. Succeeds if it is already there.
    pub fn create(&self) -> io::Result<()> {
        for folder in self.folders() {
            match fs::create_dir(folder) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                other => other.map_err(|error| at(folder, error))?,
            }
        }
        Ok(())
    }

    /// Creates this cgroup as one that holds other cgroups, and never a process.
    pub fn create_branch(&self) -> io::Result<()> {
        self.create()?;
        self.delegate()
    }

    /// Passes the controllers that this cgroup has down to its children.
    fn delegate(&self) -> io::Result<()> {
        let Self::V2(folder) = self else { return Ok(()) };
        let offered = read(&folder.join("cgroup.controllers"))?;
        let wanted = offered.split_whitespace().filter(|name| CONTROLLERS.contains(name));
        let change: Vec<String> = wanted.map(|name| format!("+{name}")).collect();
        write(&folder.join("cgroup.subtree_control"), &change.join(" "))
    }

    pub fn exists(&self) -> bool {
        self.folders().all(Path::exists)
    }

    /// Moves the calling process, with all its threads, into this cgroup.
    pub fn enter(&self) -> io::Result<()> {
        self.folders().try_for_each(|folder| write(&folder.join("cgroup.procs"), "0"))
    }

    /// Arranges for `command`'s process to start in this cgroup.
    pub fn hold(&self, command: &mut std::process::Command) -> io::Result<()> {
        let open = |folder: &Path| {
            let path = folder.join(self.own_entry());
            fs::File::options().write(true).open(&path).map_err(|error| at(&path, error))
        };
        crate::sys::write_before_exec(command, self.folders().map(open).collect::<Result<_, _>>()?);
        Ok(())
    }

    /// Moves the calling process, which must have one thread, into this cgroup.
    pub(crate) fn enter_single_threaded(&self) -> io::Result<()> {
        self.folders().try_for_each(|folder| write(&folder.join(self.own_entry()), "0"))
    }

    /// Writing to v1's `tasks` skips a global lock that waits out an RCU grace period, some 15 ms.
    fn own_entry(&self) -> &'static str {
        match self {
            Self::V1(_) => "tasks",
            Self::V2(_) => "cgroup.procs",
        }
    }

    /// Kills every process in and beneath this cgroup, then removes it. Can be repeated.
    /// The caller must not be inside it.
    pub fn destroy(&self) -> io::Result<()> {
        let deadline = Instant::now() + EMPTYING;
        let mut pause = Duration::from_micros(200);
        loop {
            // Every hierarchy gets its turn even if one fails.
            let results: Vec<_> = self.folders().map(kill_and_remove).collect();
            match results.into_iter().collect::<io::Result<()>>() {
                Err(_) if Instant::now() < deadline => std::thread::sleep(pause),
                done => return done.inspect(|()| self.end_scope()),
            }
            pause = (pause * 2).min(Duration::from_millis(50));
        }
    }

    /// Whether the kernel has killed a process here for want of memory.
    pub fn was_out_of_memory(&self) -> bool {
        let file = match self {
            Self::V1(_) => "memory.oom_control",
            Self::V2(_) => "memory.events",
        };
        let events = self.folder("memory").and_then(|folder| read(&folder.join(file)).ok());
        events.is_some_and(|events| {
            events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|n| n != "0"))
        })
    }

    fn folders(&self) -> impl Iterator<Item = &Path> {
        let (v1, v2) = match self {
            Self::V1(hierarchies) => (hierarchies.as_slice(), None),
            Self::V2(folder) => (&[][..], Some(folder.as_path())),
        };
        v1.iter().map(|hierarchy| hierarchy.folder.as_path()).chain(v2)
    }

    /// Where a controller's `file` is, such as `cpu.shares`.
    fn path_of(&self, file: &str) -> io::Result<PathBuf> {
        let controller = file.split('.').next().unwrap_or_default();
        let missing =
            || io::Error::other(format!("this host has no {controller} cgroup for {file}"));
        Ok(self.folder(controller).ok_or_else(missing)?.join(file))
    }

    /// The folder that holds `controller`'s files.
    fn folder(&self, controller: &str) -> Option<&Path> {
        match self {
            Self::V2(folder) => Some(folder),
            Self::V1(hierarchies) => hierarchies
                .iter()
                .find(|hierarchy| hierarchy.controllers.iter().any(|name| name == controller))
                .map(|hierarchy| hierarchy.folder.as_path()),
        }
    }
}

/// One attempt at emptying and removing a cgroup's folder.
fn kill_and_remove(folder: &Path) -> io::Result<()> {
    let remove = || match fs::remove_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.map_err(|error| at(folder, error)),
    };
    if remove().is_ok() {
        return Ok(());
    }
    // `cgroup.kill` also catches a process that forks faster than we read. v1 has no such file.
    if write(&folder.join("cgroup.kill"), "1").is_err() {
        let members = read(&folder.join("cgroup.procs")).unwrap_or_default();
        for pid in members.lines().filter_map(|line| Pid::from_raw(line.parse().ok()?)) {
            _ = kill_process(pid, Signal::KILL);
        }
    }
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            _ = kill_and_remove(&entry.path());
        }
    }
    remove()
}

fn read(path: &Path) -> io::Result<String> {
    fs::read_to_string(path).map_err(|error| at(path, error))
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    fs::File::options()
        .write(true)
        .open(path)
        .and_then(|mut file| io::Write::write_all(&mut file, value.as_bytes()))
        .map_err(|error| {
            io::Error::new(
                error.kind(),
                format!("writing {value:?} to {}: {error}", path.display()),
            )
        })
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}
