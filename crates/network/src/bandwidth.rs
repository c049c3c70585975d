//! Limits on a pod's traffic: a token bucket at each end of its veth.

use berth_fault::{Code, Fault};
use nlink::netlink::tc::TbfConfig;
use nlink::util::{Bytes, Rate};

use crate::netlink::Links;

/// In bytes a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bandwidth {
    pub ingress: Option<u64>,
    pub egress: Option<u64>,
}

/// Limits what leaves by `link` to `rate` bytes a second. Can be repeated.
pub(crate) async fn limit(links: &Links, link: &str, rate: u64) -> Result<(), Fault> {
    // A packet that is larger than the bucket never passes, and a veth's can have 64 KiB.
    let burst = (rate / 100).clamp(66 << 10, 1 << 30);
    // A longer queue would add more than 25 ms.
    let queue = burst + (rate / 40).min(1 << 30);
    let bucket = TbfConfig::new().rate(Rate::bytes_per_sec(rate));
    let bucket = bucket.burst(Bytes::new(burst)).limit(Bytes::new(queue));
    links.replace_qdisc(link, bucket.build()).await.map_err(|error| {
        Fault::new(Code::KernelFeatureMissing, "cannot limit the pod's bandwidth")
            .caused_by(&error)
            .fix("run `modprobe sch_tbf`, or remove the pod's bandwidth annotations")
    })
}
