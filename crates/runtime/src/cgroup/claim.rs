//! Obtains the one subtree that a node or a cluster manages.

use std::io;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, Record};
use rustix::io::Errno;

use super::{Cgroup, hierarchy, read};

impl Record for Cgroup {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Cgroup {
    /// Returns the subtree that `record` names, or else makes one called `name` and records it.
    /// Either way the calling process moves into the subtree's child `leaf`.
    ///
    /// A parent can choose the subtree for its child by saving a `Cgroup` to `record` first.
    pub fn claim(record: &Path, name: &str, leaf: &str) -> Result<Self, Fault> {
        Self::check_host()?;
        let subtree = match Self::load_live(record).filter(Self::exists) {
            Some(subtree) => subtree,
            None if Path::new("/run/systemd/system").is_dir() => {
                delegated_scope(name).map_err(|error| {
                    unusable(error).fix("berth asks systemd over D-Bus: install and start dbus")
                })?
            }
            None => Self::choose(name).map_err(unusable)?,
        };
        subtree.ensure(record).or_fault(Code::StateUnusable, || "cannot record berth's cgroup")?;
        let leaf = subtree.child(leaf);
        // The move comes first: v2 delegates no controller from a cgroup that holds a process.
        (subtree.create().and_then(|()| leaf.create()))
            .and_then(|()| leaf.enter())
            .and_then(|()| subtree.delegate())
            .map_err(unusable)?;
        Ok(subtree)
    }

    /// Destroys the subtree that `record` names, and then the record. Can be repeated.
    /// The caller must not be inside the subtree.
    pub fn release(record: &Path) -> io::Result<()> {
        if let Some(subtree) = Self::load_live(record) {
            subtree.destroy()?;
        }
        berth_state::remove_tree(record)
    }

    /// Moves the calling process to the nearest cgroup above this one that takes it. Under v2,
    /// one that gives controllers to its children takes none, unless it is the root.
    pub fn leave(&self) -> io::Result<()> {
        let parent = self.parent();
        parent.enter().or_else(|error| match error.kind() {
            io::ErrorKind::ResourceBusy => parent.leave(),
            _ => Err(error),
        })
    }

    /// If this removed cgroup was a scope, ends the scope. systemd may miss that a cgroup emptied
    /// just before it was removed, and would then keep the unit for ever.
    pub(super) fn end_scope(&self) {
        let is_a = |folder: &Path, kind: &str| folder.extension().is_some_and(|own| own == kind);
        if let Some(folder) = self.folders().next()
            && is_a(folder, "scope")
            && folder.parent().is_some_and(|parent| is_a(parent, "slice"))
            && let Some(scope) = folder.file_name().and_then(|name| name.to_str())
        {
            // It fails if systemd did notice.
            _ = ask_systemd(&["StopUnit", "ss", scope, "replace"]);
        }
    }

    fn choose(name: &str) -> io::Result<Self> {
        match Self::current()? {
            // Beneath our own, so that any limit on us also holds for the pods.
            own @ Self::V1(_) => Ok(own.child(name)),
            // Our own cgroup holds the caller's shell, so it cannot have children with limits.
            Self::V2(_) => {
                let root = Self::V2(hierarchy::MOUNT.into());
                root.delegate()?;
                Ok(root.child(name))
            }
        }
    }

    /// Fails if the host lacks a controller that every container needs, or its cgroups are locked.
    pub(crate) fn check_host() -> Result<(), Fault> {
        let missing = |what: &str, evidence: String, fix: String| {
            let summary = format!("this host has no {what}");
            Err(Fault::new(Code::CgroupUnusable, summary).evidence(evidence).fix(fix))
        };
        let mount = Path::new(hierarchy::MOUNT);
        let own = match Self::current() {
            Ok(own) => own,
            Err(error) => {
                let fix = format!("run `mount -t cgroup2 none {}`", mount.display());
                return missing("cgroups", error.to_string(), fix);
            }
        };
        let needed = match &own {
            Self::V1(_) => &["memory", "cpu", "devices"][..],
            Self::V2(_) => &["memory", "cpu"],
        };
        for controller in needed {
            let boot = format!("boot with cgroup_enable={controller} on the kernel's command line");
            let (evidence, fix) = match &own {
                Self::V1(_) if own.folder(controller).is_some_and(Path::exists) => continue,
                Self::V1(_) => (
                    format!("no hierarchy under {} has it", mount.display()),
                    format!(
                        "run `mount -t cgroup -o {controller} cgroup {}`, or {boot}",
                        mount.join(controller).display()
                    ),
                ),
                Self::V2(_) => {
                    let list = mount.join("cgroup.controllers");
                    let names = read(&list).unwrap_or_default();
                    if names.split_whitespace().any(|name| name == *controller) {
                        continue;
                    }
                    let fix = format!("{boot}; in a container, have the host delegate it");
                    (format!("{} lists only [{}]", list.display(), names.trim()), fix)
                }
            };
            return missing(&format!("{controller} cgroup"), evidence, fix);
        }
        let is_locked = |folder: &&Path| {
            rustix::fs::access(*folder, rustix::fs::Access::WRITE_OK) == Err(Errno::ROFS)
        };
        match own.folders().find(is_locked) {
            Some(folder) => Err(unusable(super::at(folder, Errno::ROFS.into()))),
            None => Ok(()),
        }
    }
}

/// Asks systemd for a scope that holds this process and that systemd will leave alone.
fn delegated_scope(name: &str) -> io::Result<Cgroup> {
    let pid = std::process::id().to_string();
    // With the pid, since an earlier scope of this name may not have been collected yet.
    let scope = format!("{name}-{pid}.scope");
    let unlimited = u64::MAX.to_string();
    let call = [
        &["StartTransientUnit", "ssa(sv)a(sa(sv))", &scope, "fail", "5"][..],
        &["PIDs", "au", "1", &pid, "Delegate", "b", "true"],
        // In a shutdown it then stops after berth's unit, which ends the pods in good order.
        &["Before", "as", "1", "berth.service"],
        &["TasksMax", "t", &unlimited, "OOMPolicy", "s", "continue", "0"],
    ];
    ask_systemd(&call.concat())?;
    // The call only queues a job.
    let deadline = Instant::now() + Duration::from_secs(30);
    while Instant::now() < deadline {
        let own = Cgroup::current()?;
        if own.folders().all(|folder| folder.ends_with(&scope)) {
            return Ok(own);
        }
        std::thread::sleep(Duration::from_millis(2));
    }
    Err(io::Error::other(format!("systemd never moved this process into {scope}")))
}

/// `call` is a method of systemd's manager, its signature, and its arguments.
fn ask_systemd(call: &[&str]) -> io::Result<()> {
    let output = Command::new("busctl")
        .args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .arg("org.freedesktop.systemd1.Manager")
        .args(call)
        .output()
        .map_err(|error| io::Error::new(error.kind(), format!("running busctl: {error}")))?;
    if output.status.success() {
        return Ok(());
    }
    let reason = String::from_utf8_lossy(&output.stderr);
    Err(io::Error::other(format!("asking systemd for a scope: {}", reason.trim())))
}

fn unusable(error: io::Error) -> Fault {
    let fault = Fault::new(Code::CgroupUnusable, "cannot create berth's cgroup").caused_by(&error);
    match error.kind() {
        io::ErrorKind::ReadOnlyFilesystem | io::ErrorKind::PermissionDenied => {
            fault.fix("make /sys/fs/cgroup writable; in a container, run it privileged")
        }
        io::ErrorKind::ResourceBusy => fault.fix(
            "move the processes of the root cgroup into a child: mkdir /sys/fs/cgroup/init && \
             xargs -n1 </sys/fs/cgroup/cgroup.procs >/sys/fs/cgroup/init/cgroup.procs",
        ),
        _ => fault,
    }
}
