//! Pods that route packets, such as k3s's load balancer, under a plugin that turns forwarding off
//! in each pod, as Calico does.

use berth_fault::{Code, Fault};
use berth_manifest::quoted;
use berth_network::Namespace;

use crate::blocking;
use crate::container::read_log_tail;
use crate::pod::PodContext;
use crate::source::Event;

pub const SYSCTL: &str = "net.ipv4.ip_forward";

/// How programs speak of it, in lower case.
const MENTIONS: [&str; 4] = ["ip_forward", "ip forward", "ipv4 forward", "ip-forward"];

/// Who has turned it off, if the pod's network is a plugin's and it is off there.
pub fn culprit(pod: &PodContext) -> Option<String> {
    let attachment = pod.tenant.network.cni.as_ref()?.live.borrow().get(&pod.key.uid).cloned()?;
    let read = || std::fs::read_to_string("/proc/sys/net/ipv4/ip_forward");
    let setting = Namespace::open(attachment.namespace()).ok()?.run(read).ok()?.ok()?;
    let config = attachment.config.as_ref().filter(|_| setting.trim() == "0")?;
    Some(format!("a plugin of {} ({})", config.path.display(), config.chain()))
}

/// For a pod whose own sysctl has overruled the plugin.
pub fn overruled(culprit: &str) -> Event {
    let message = format!("IP forwarding is on, as the pod asks, though {culprit} turned it off");
    Event::normal(Code::PodIpForwardOff.reason(), message)
}

/// For a run that has failed. If it speaks of forwarding, and that is off, this says so, and then
/// ends with `Some` when the network is configured anew: only a new sandbox can have that repair.
pub fn explain_failure(
    pod: PodContext,
    name: String,
    run: u32,
) -> Option<impl Future<Output = Option<()>>> {
    // At once, since a pod that does not restart is about to lose its namespace.
    let culprit = culprit(&pod)?;
    Some(async move {
        let (spec, log) = (&pod.desired.member(&name)?.spec, pod.folder.log(&name, run));
        let tail = blocking(move || read_log_tail(&log)).await;
        let command = spec.command.iter().chain(&spec.args).flatten();
        let line = (command.chain(&tail).flat_map(|text| text.lines()))
            .rfind(|line| MENTIONS.iter().any(|mention| line.to_lowercase().contains(mention)))?;
        let summary = format!("the container needs IP forwarding, and {culprit} turned it off");
        let fault = Fault::new(Code::PodIpForwardOff, summary)
            .evidence(format!("{SYSCTL} is 0 in the pod's namespace"))
            .evidence(format!("the container failed after {}", quoted(line.trim())))
            .fix(format!(
                "set the sysctl {SYSCTL} to \"1\" in the pod's securityContext, or allow it in \
                 the CNI config; for Calico, \"container_settings\": {{\"allow_ip_forwarding\": true}}"
            ));
        pod.announce(Some(&name), Event::fault(&fault));
        reconfigured(&pod).await
    })
}

/// Ends when the pod's network has a config other than the one that attached it.
async fn reconfigured(pod: &PodContext) -> Option<()> {
    let cni = pod.tenant.network.cni.as_ref()?;
    let attachment = cni.live.borrow().get(&pod.key.uid).cloned()?;
    let old = attachment.config.as_ref()?;
    let mut installed = cni.installed.subscribe();
    let changed = installed.wait_for(|now| now.as_ref().is_ok_and(|now| now.config != *old));
    changed.await.ok().map(drop)
}
