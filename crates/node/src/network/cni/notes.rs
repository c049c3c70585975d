//! What is worth saying of a network that has attached a pod without complaint.

use std::net::{Ipv4Addr, UdpSocket};
use std::path::Path;

use berth_cni::Attachment;
use berth_fault::{Code, Fault};
use berth_network::Namespace;

use crate::network::api_address;
use crate::pod::PodContext;
use crate::source::Event;

const BRIDGE_FILTER: &str = "/proc/sys/net/bridge/bridge-nf-call-iptables";

pub fn on_attachment(pod: &PodContext, attachment: &Attachment) {
    let faults = [unrouted(pod, attachment), unfiltered(attachment)];
    faults.iter().flatten().for_each(|fault| pod.announce(None, Event::fault(fault)));
}

fn unrouted(pod: &PodContext, attachment: &Attachment) -> Option<Fault> {
    let address = api_address::of(pod.tenant.source.view())?;
    // This looks the route up, and sends nothing.
    let dial = || UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?.connect(address);
    let error = Namespace::open(attachment.namespace()).ok()?.run(dial).ok()?.err()?;
    let config = attachment.config.as_ref()?.path.display();
    Some(
        Fault::new(Code::ServiceAddressNotRouted, "the pod has no route to any Service, or to DNS")
            .evidence(format!("in its namespace, {address}: {error}"))
            .fix(format!(r#"in {config}, give the ipam "routes": [{{"dst": "0.0.0.0/0"}}]"#)),
    )
}

/// Between two pods on a bridge, a reply would pass no netfilter hook, and so stay untranslated.
fn unfiltered(attachment: &Attachment) -> Option<Fault> {
    let is_bridge = |link: &&str| Path::new("/sys/class/net").join(link).join("bridge").is_dir();
    let bridge = attachment.host_links().find(is_bridge)?;
    let evidence = match std::fs::read_to_string(BRIDGE_FILTER) {
        Ok(setting) if setting.trim() == "1" => return None,
        Ok(_) => format!("{BRIDGE_FILTER} is 0"),
        Err(_) => format!("there is no {BRIDGE_FILTER}"),
    };
    let summary = format!("the pod cannot reach a Service's pods on its own bridge, {bridge}");
    Some(Fault::new(Code::BrNetfilterNotLoaded, summary).evidence(evidence).fix(
        "on the node, run `modprobe br_netfilter; sysctl net.bridge.bridge-nf-call-iptables=1`",
    ))
}
