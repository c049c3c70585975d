//! Makes and removes what a pod's containers share: namespaces, address, cgroup and files.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::Path;

use berth_fault::{Code, Fault, OrFault};
use berth_network::Bandwidth;
use berth_runtime::{IdRange, Layout, Namespace};
use rustix::mount::MountFlags;

use super::{Desired, Isolation, PodContext, names, resolver, sysctls};
use crate::blocking;
use crate::network::cni::{Cni, forwarding};
use crate::network::{subnets, wishes};
use crate::resources::{Allowance, Qos};

/// Which of the network, UTS and IPC namespaces the pod has for itself.
pub fn namespaces(pod: &Desired) -> Vec<Namespace> {
    let network = [Namespace::Network, Namespace::Uts].into_iter().filter(|_| !pod.host_network());
    network.chain((pod.spec().host_ipc != Some(true)).then_some(Namespace::Ipc)).collect()
}

/// Can be repeated after a failure or a crash. `on_stall` hears of a plugin that keeps it waiting.
pub async fn create(
    mut pod: PodContext,
    on_stall: impl Fn(Fault) + Send + Sync,
) -> Result<(), Fault> {
    names::check_hostname(&pod.desired, &pod.node().dns.domain)?;
    // Under plugins, those annotations are theirs.
    let is_ours = pod.tenant.network.cni.is_none();
    let bandwidth = if is_ours { wishes::bandwidth(&pod.desired)? } else { Bandwidth::default() };
    pod.address = subnets::settle(&pod).await?;
    let resolv_conf = resolver::resolv_conf(&pod).await;
    let (here, Isolation { ids, .. }) = (pod.clone(), Isolation::settle(&pod).await?);
    blocking(move || {
        let cgroup = here.cgroup();
        (cgroup
            .create_branch()
            .and_then(|()| cgroup.limit(&Allowance::of_pod(&here.desired).to_oci())))
        .or_fault(Code::CgroupUnusable, || "cannot create the pod's cgroup")?;
        cgroup
            .limit_processes(here.node().pod_max_pids)
            .or_fault(Code::CgroupUnusable, || "cannot limit the pod's processes")?;
        let layout = Layout {
            namespaces: &namespaces(&here.desired),
            ids,
            hostname: &here.hostname(),
            sysctls: sysctls::to_set(&here.desired),
        };
        (here.folder.namespaces().create(&layout))
            .or_fault(Code::SandboxSetupFailed, || "cannot create the pod's namespaces")?;
        write_files(&here, &resolv_conf)
            .or_fault(Code::SandboxSetupFailed, || "cannot write the pod's files")
    })
    .await?;
    let network = &pod.tenant.network;
    tokio::try_join!(network.policy.admit(&pod), network.services.admit(&pod))?;
    if let Some(cni) = network.cni.as_ref().filter(|_| !pod.desired.host_network()) {
        return attach_by_plugins(&pod, cni, ids, on_stall).await;
    }
    if let Some(address) = pod.address {
        let namespace =
            berth_network::Namespace::open(pod.folder.namespaces().path(Namespace::Network))?;
        network.vpc()?.attach(&namespace, address).await?;
        if bandwidth != Bandwidth::default() {
            network.vpc()?.limit(&namespace, address, bandwidth).await?;
        }
        network.services.attached(&pod, address).await?;
    }
    Ok(())
}

async fn attach_by_plugins(
    pod: &PodContext,
    cni: &Cni,
    ids: Option<IdRange>,
    on_stall: impl Fn(Fault) + Send + Sync,
) -> Result<(), Fault> {
    let (network, sandbox) = (&pod.tenant.network, pod.folder.namespaces());
    let namespace = berth_network::Namespace::open(sandbox.path(Namespace::Network))?;
    network.vpc()?.raise_loopback(&namespace).await?;
    // As it would inherit on any node that routes. If it is off later, a plugin has done that.
    _ = sandbox.set_network_sysctl(forwarding::SYSCTL, "1", ids);
    let address = cni.attach(pod, on_stall).await?;
    network.note_lease(&pod.key, address);

    let pod = PodContext { address: Some(address), ..pod.clone() };
    let here = pod.clone();
    let finish = move || {
        // The pod's own settings overrule the plugins', as they do under other runtimes.
        let culprit = forwarding::culprit(&here);
        for (name, value) in sysctls::of_network(&here.desired) {
            sandbox.set_network_sysctl(&name, value, ids)?;
        }
        if let Some(culprit) = culprit.filter(|_| forwarding::culprit(&here).is_none()) {
            here.announce(None, forwarding::overruled(&culprit));
        }
        write_hosts(&here)
    };
    blocking(finish)
        .await
        .or_fault(Code::SandboxSetupFailed, || "cannot finish the pod's network")?;
    network.services.attached(&pod, address).await
}

fn write_files(pod: &PodContext, resolv_conf: &str) -> io::Result<()> {
    let shared_memory = pod.folder.shared_memory();
    if pod.desired.spec().host_ipc != Some(true) && !berth_runtime::is_mount(&shared_memory) {
        fs::create_dir_all(&shared_memory)?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        rustix::mount::mount("shm", &shared_memory, "tmpfs", flags, c"mode=1777,size=65536k")?;
    }
    overwrite(&pod.folder.etc("hostname"), &(pod.hostname() + "\n"))?;
    overwrite(&pod.folder.etc("resolv.conf"), resolv_conf)?;
    write_hosts(pod)
}

pub fn write_hosts(pod: &PodContext) -> io::Result<()> {
    let leases = pod.tenant.network.watch_leases();
    let text = {
        let (leases, named) = (leases.borrow(), pod.tenant.source.view().names_pods);
        let peers = leases
            .iter()
            .filter(|(key, _)| named && key.namespace == pod.key.namespace && **key != pod.key);
        names::hosts(
            &pod.desired,
            &pod.node().dns.domain,
            pod.address,
            peers.map(|(key, &address)| (key.name.as_str(), address)),
        )
    };
    overwrite(&pod.folder.etc("hosts"), &text)
}

/// In place, since containers have this very file mounted, and without ever leaving it empty.
fn overwrite(path: &Path, text: &str) -> io::Result<()> {
    let file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.set_permissions(fs::Permissions::from_mode(0o644))?;
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)
}

/// Carries on past a failure, and reports the first. Can be repeated.
pub async fn remove(pod: PodContext) -> Result<(), Fault> {
    let address = pod.address.or(pod.tenant.network.address_of(&pod.key));
    let detached = match (&pod.tenant.network.cni, address, pod.tenant.network.vpc()) {
        (Some(cni), ..) => {
            cni.detach(&pod).await;
            Ok(())
        }
        (None, Some(address), Ok(vpc)) => vpc.detach(address).await,
        // The link goes with the namespace.
        _ => Ok(()),
    };
    pod.tenant.network.services.release(&pod);
    let removed = blocking(move || {
        // In every class, since a pod whose record was lost has no known one.
        let cgroup = (Qos::ALL.iter())
            .try_for_each(|class| class.pod_cgroup(&pod.node().cgroup, &pod.key).destroy())
            .or_fault(Code::CgroupUnusable, || "cannot remove the pod's cgroup");
        let files = pod
            .folder
            .clear()
            .or_fault(Code::SandboxSetupFailed, || "cannot remove the pod's volumes");
        let leases = pod.node().images.store.release_prefix(&pod.node().lease_holder(&pod.key, ""));
        cgroup.and(files).and(leases.map(drop))
    });
    detached.and(removed.await)
}
