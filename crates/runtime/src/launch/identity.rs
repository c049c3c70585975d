//! Gives up privilege: limits, user, groups and capabilities, in the one order that works.

use berth_fault::Fault;
use oci_spec::runtime::{Capabilities, LinuxCapabilities, PosixRlimitType, Process};
use rustix::fs::{Gid, Mode, Uid};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::Step;

/// Has the next exec, here or in a child, change to the process's AppArmor profile.
/// Call it while `/proc` is still the host's: a container could fake its own (CVE-2019-16884).
pub fn request_apparmor(process: &Process) -> Result<(), Fault> {
    let Some(profile) = process.apparmor_profile() else { return Ok(()) };
    std::fs::write("/proc/thread-self/attr/apparmor/exec", format!("exec {profile}"))
        .step(&format!("change to the AppArmor profile {profile}"))
}

/// `filtered` says that a seccomp filter is still to be installed.
pub fn assume(process: &Process, filtered: bool) -> Result<(), Fault> {
    rustix::process::umask(Mode::from_raw_mode(process.user().umask().unwrap_or(0o022)));
    limit_open_files(process).step("set the limit on open files")?;
    let no_new_privileges = process.no_new_privileges() == Some(true);
    if no_new_privileges {
        thread::set_no_new_privs(true).step("set no_new_privs")?;
    }

    // We cannot grant what we lack ourselves, as CAP_SYS_RESOURCE on many CI hosts.
    let held = thread::capabilities(None).step("read capabilities")?.permitted;
    let granted = |set: fn(&LinuxCapabilities) -> &Option<Capabilities>| {
        let names = process.capabilities().iter().flat_map(set).flatten();
        held & names.filter_map(|name| CapabilitySet::from_name(&name.to_string())).collect()
    };
    bound_capabilities(granted(LinuxCapabilities::bounding)).step("drop capabilities")?;
    switch_user(process).step("switch to the container's user")?;
    // Installing a filter takes this or no_new_privs. It ends at the exec, which works out the
    // capabilities afresh from the bounding and inheritable sets.
    let mut lent = CapabilitySet::empty();
    lent.set(CapabilitySet::SYS_ADMIN, filtered && !no_new_privileges);
    let sets = CapabilitySets {
        effective: granted(LinuxCapabilities::effective) | lent,
        permitted: granted(LinuxCapabilities::permitted) | lent,
        inheritable: granted(LinuxCapabilities::inheritable),
    };
    thread::set_capabilities(None, sets).step("set capabilities")
}

/// Lowers the request to our own hard limit, which we may be unable to raise.
fn limit_open_files(process: &Process) -> rustix::io::Result<()> {
    let ours = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    for limit in process.rlimits().iter().flatten() {
        if limit.typ() != PosixRlimitType::RlimitNofile {
            return Err(Errno::OPNOTSUPP);
        }
        let limit =
            Rlimit { current: Some(limit.soft().min(ours)), maximum: Some(limit.hard().min(ours)) };
        rustix::process::setrlimit(Resource::Nofile, limit)?;
    }
    Ok(())
}

/// By number, so that a capability newer than this code is dropped too.
fn bound_capabilities(kept: CapabilitySet) -> rustix::io::Result<()> {
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        if !kept.contains(capability) {
            match thread::remove_capability_from_bounding_set(capability) {
                // Past the last that this kernel has.
                Err(Errno::INVAL) => break,
                other => other?,
            }
        }
    }
    thread::clear_ambient_capability_set()
}

fn switch_user(process: &Process) -> rustix::io::Result<()> {
    let user = process.user();
    // To the kernel this id means "no change", which would leave us root.
    if [user.uid(), user.gid()]
        .iter()
        .chain(user.additional_gids().iter().flatten())
        .any(|&id| id == u32::MAX)
    {
        return Err(Errno::INVAL);
    }
    let groups: Vec<Gid> =
        user.additional_gids().iter().flatten().map(|&id| Gid::from_raw(id)).collect();
    thread::set_keep_capabilities(true)?;
    thread::set_thread_groups(&groups)?;
    thread::set_thread_gid(Gid::from_raw(user.gid()))?;
    thread::set_thread_uid(Uid::from_raw(user.uid()))?;
    thread::set_keep_capabilities(false)
}
