//! What the kernel lacks of all that this node needs.

use std::path::Path;

use berth_cni::Config;
use berth_fault::{Code, Fault};
use rustix::fs::inotify;

use super::runtime::Runtime;
use super::{Examination, plugins, sysctl};
use crate::Finding;

/// Filesystems that cannot hold an overlay's upper layer, by their magic numbers.
const NO_UPPER_LAYER: [(i64, &str); 4] =
    [(0x794c_7630, "an overlay"), (0x6969, "NFS"), (0xff53_4d42, "CIFS"), (0xf15f, "eCryptfs")];
const TUNNELLING: [&str; 3] = ["flannel", "calico", "cilium-cni"];

pub struct Needs<'a> {
    /// `None` on berth's node, and on a host that is not yet a node.
    pub runtime: Option<&'a Runtime>,
    pub config: Option<&'a Config>,
    /// Whether berth's own network may have to reach other nodes.
    pub has_peers: bool,
}

pub async fn examine(needs: Needs<'_>, exam: &mut Examination) {
    let uses = |kinds: &[&str]| {
        needs.config.is_some_and(|it| it.programs().iter().any(|it| kinds.contains(it)))
    };
    let mut lacks = berth_runtime::host::kernel();
    lacks.extend(berth_network::features().await);
    if lacks.iter().any(|fault| fault.code == Code::NotRoot) {
        exam.gaps.push("the kernel's features were not tried, since that needs root".into());
        lacks.clear();
    }
    for fault in lacks {
        // A stock node does without the newer system calls, and without nftables.
        let is_basic = ["overlay", "veth", "namespace"].iter().any(|it| fault.summary.contains(it));
        match fault.code {
            Code::VxlanModuleMissing if needs.has_peers || uses(&TUNNELLING) => {
                let suspects = "none; but a network that routes directly does not need it";
                exam.findings.push(Finding::suspected(fault, "berth doctor -A", suspects));
            }
            Code::VxlanModuleMissing => {}
            _ if needs.runtime.is_none() || is_basic => exam.confirm([fault]),
            _ => {}
        }
    }
    exam.confirm(inotify_used_up());
    if let Some(runtime) = needs.runtime {
        exam.confirm(runtime.overlay_folder().and_then(|folder| unfit_for_overlays(&folder)));
        exam.confirm(needs.config.and_then(plugins::bridge).and_then(bridge_unfiltered));
    }
}

fn inotify_used_up() -> Option<Fault> {
    inotify::init(inotify::CreateFlags::CLOEXEC)
        .err()
        .filter(|&it| it == rustix::io::Errno::MFILE)?;
    let limit = sysctl("fs/inotify/max_user_instances")?;
    let fault = Fault::new(
        Code::InotifyLimitExhausted,
        "this user's allowance of inotify instances is used up",
    )
    .evidence(format!("one more is refused, and fs.inotify.max_user_instances is {limit}"))
    .fix("run `sysctl -w fs.inotify.max_user_instances=8192`, and keep that in /etc/sysctl.d");
    Some(fault)
}

/// By its kind, since a trial mount would write to the runtime's folder.
fn unfit_for_overlays(folder: &Path) -> Option<Fault> {
    let magic = rustix::fs::statfs(folder).ok()?.f_type;
    let (_, kind) =
        NO_UPPER_LAYER.iter().find(|(known, _)| i128::from(*known) == i128::from(magic))?;
    let summary = format!("the filesystem of {} cannot back an overlay", folder.display());
    let fault = Fault::new(Code::OverlayUnsupportedOnDataDir, summary)
        .evidence(format!("it is on {kind}"))
        .fix(
            "move it to ext4 or XFS (in a container, to a volume), or use the `native` snapshotter",
        );
    Some(fault)
}

/// kube-proxy must see the answers that one pod on a bridge sends to another.
fn bridge_unfiltered(bridge: &str) -> Option<Fault> {
    let (evidence, fix) = match sysctl("net/bridge/bridge-nf-call-iptables").as_deref() {
        Some("0") => ("is 0", "sysctl -w net.bridge.bridge-nf-call-iptables=1"),
        Some(_) => return None,
        None => (
            "does not exist",
            "modprobe br_netfilter && echo br_netfilter > /etc/modules-load.d/br_netfilter.conf",
        ),
    };
    let summary =
        format!("netfilter does not see what crosses {bridge}, so Services fail between its pods");
    let fault = Fault::new(Code::BrNetfilterNotLoaded, summary);
    Some(
        fault
            .evidence(format!("net.bridge.bridge-nf-call-iptables {evidence}"))
            .fix(format!("run `{fix}`")),
    )
}
