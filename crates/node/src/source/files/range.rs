//! The service range: where ClusterIPs come from, when there is no API server to have one.

use std::net::Ipv4Addr;

use berth_fault::Fault;
use berth_network::{Ipv4Net, Namespace, Vpc};

use crate::node::NodeFolder;

/// Room for a thousand Services.
const PREFIX: u8 = 22;

/// A claim is an unreachable route. It is the wider, so that the route to the Services wins.
const CLAIM_PREFIX: u8 = PREFIX - 1;

/// A tag holds one range, and the node's own holds that of the pods.
fn tag(folder: &NodeFolder) -> String {
    berth_state::host_tag(&folder.path().join("services"))
}

/// Claims the range that `stored` is in or, if there is none or it has been taken, a free one.
pub async fn claim(folder: &NodeFolder, stored: Option<Ipv4Addr>) -> Result<Ipv4Net, Fault> {
    let (host, tag) = (Namespace::current()?, tag(folder));
    if let Some(address) = stored {
        let former = Ipv4Net::new_assert(address, CLAIM_PREFIX).trunc();
        if let Err(fault) = berth_network::reclaim_range(&host, &tag, former).await {
            tracing::warn!("the Services get new addresses: {}", fault.summary);
        }
    }
    let claimed = berth_network::claim_range(&host, &tag, CLAIM_PREFIX).await?;
    Ok(Ipv4Net::new_assert(claimed.network(), PREFIX))
}

pub async fn release(folder: &NodeFolder) -> Result<(), Fault> {
    Vpc::remove(&Namespace::current()?, &tag(folder)).await
}
