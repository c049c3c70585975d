//! A tap through which a virtual machine takes the place of a pod's `eth0`.
//!
//! Each of the two links sends out whatever the other takes in, and the guest has `eth0`'s MAC
//! address. So the far end sees an ordinary pod, whoever made the link. `eth0` keeps its address
//! and routes, where a plugin expects to find them and where each boot reads them again.

mod device;

use std::net::{Ipv4Addr, UdpSocket};

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::netlink::MessageBuilder;
use nlink::netlink::action::{ActionList, MirredAction};
use nlink::netlink::devconf::AddrGenMode;
use nlink::netlink::filter::{FilterConfig, U32Filter};
use nlink::netlink::tc::IngressConfig;
use nlink::netlink::types::route::RouteType;
use nlink::{EthProto, FilterPriority, Ipv4Address, TcHandle};

use crate::Namespace;
use crate::netlink::{self, Attempt, Links, ipv4};
use crate::veth::INNER_NAME;
use crate::worker::Worker;

pub const NAME: &str = "tap0";

/// The tap's own address, from which DHCP is answered. It is seen nowhere else.
pub const SERVER: Ipv4Addr = Ipv4Addr::new(169, 254, 98, 67);

const DHCP_PORT: u16 = 67;
const UDP: u8 = 17;
const MAIN_TABLE: u32 = 254;

/// How a pod's `eth0` is set up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub mac: [u8; 6],
    pub mtu: u32,
    pub address: Ipv4Net,
    /// Each destination, and its gateway unless it is on the link.
    pub routes: Vec<(Ipv4Net, Option<Ipv4Addr>)>,
}

pub async fn interface(pod: &Namespace) -> Result<Interface, Fault> {
    let pod = pod.clone();
    Worker::start()?.run(async move { read(&netlink::links(&pod)?).await }).await
}

async fn read(links: &Links) -> Result<Interface, Fault> {
    let lacks = |what: &str| {
        Fault::new(Code::NetworkSetupFailed, format!("the pod has no {what} for a guest to take"))
            .fix("use a network plugin that gives pods an Ethernet link with an IPv4 address")
    };
    let link = netlink::find_link(links, INNER_NAME).await?.ok_or_else(|| lacks(INNER_NAME))?;
    let (index, mac) = (link.ifindex(), link.address().and_then(|mac| mac.try_into().ok()));
    let addresses = netlink::dump(|| links.get_addresses()).await.to(|| "list addresses")?;
    let address = addresses
        .iter()
        .filter(|each| each.ifindex() == index)
        .find_map(|each| Ipv4Net::new(ipv4(each.primary_address())?, each.prefix_len()).ok());
    let routes = netlink::dump(|| links.get_routes()).await.to(|| "list routes")?;
    let routes = (routes.iter())
        .filter(|route| route.is_ipv4() && route.route_type() == RouteType::Unicast)
        .filter(|route| route.table_id() == MAIN_TABLE && route.oif() == Some(index))
        .filter_map(|route| {
            let to = ipv4(route.destination()).unwrap_or(Ipv4Addr::UNSPECIFIED);
            Some((Ipv4Net::new(to, route.dst_len()).ok()?, ipv4(route.gateway())))
        });
    Ok(Interface {
        mac: mac.ok_or_else(|| lacks("MAC address"))?,
        mtu: link.mtu().unwrap_or(1500),
        address: address.ok_or_else(|| lacks("IPv4 address"))?,
        routes: routes.collect(),
    })
}

/// Makes a tap that the user `owner` may open, and joins it to `eth0`. Can be repeated.
pub async fn create(pod: &Namespace, owner: u32) -> Result<(), Fault> {
    let pod = pod.clone();
    let job = async move {
        let links = netlink::links(&pod)?;
        if netlink::find_link(&links, NAME).await?.is_none() {
            pod.run(|| device::create(NAME, owner)).flatten().map_err(|error| {
                Fault::new(Code::KernelFeatureMissing, "cannot create a tap device")
                    .caused_by(&error)
                    .fix("run `modprobe tun`; in a container, pass it /dev/net/tun")
            })?;
        }
        join(&links).await
    };
    Worker::start()?.run(job).await
}

/// Joins a new `eth0` to the tap, if the namespace has one.
pub(crate) async fn join(links: &Links) -> Result<(), Fault> {
    let Some(tap) = netlink::find_link(links, NAME).await? else { return Ok(()) };
    let Some(outer) = netlink::find_link(links, INNER_NAME).await? else { return Ok(()) };
    let (tap, mtu, outer) = (tap.ifindex(), outer.mtu().unwrap_or(1500), outer.ifindex());
    let set_up = async {
        // This only spares the guest a neighbour, and fails where there is no IPv6.
        _ = links.set_addr_gen_mode_by_index(tap, AddrGenMode::None).await;
        links.set_link_mtu_by_index(tap, mtu).await?;
        links.set_link_up_by_index(tap).await?;
        let added = links.add_address(Ipv4Address::with_index(tap, SERVER, 32)).await;
        added.or_else(|error| if error.is_already_exists() { Ok(()) } else { Err(error) })
    };
    set_up.await.to(|| format!("set up {NAME}"))?;
    redirect(links, tap, outer).await.map_err(|error| {
        Fault::new(Code::KernelFeatureMissing, format!("cannot join {NAME} to {INNER_NAME}"))
            .caused_by(&error)
            .fix("run `modprobe -a sch_ingress cls_u32 act_mirred`")
    })
}

async fn redirect(links: &Links, tap: u32, outer: u32) -> nlink::Result<()> {
    let parent = TcHandle::major_only(0xffff);
    for (from, to) in [(tap, outer), (outer, tap)] {
        // Its filters go with it. There is none the first time.
        _ = links.del_qdisc_by_index(from, TcHandle::INGRESS).await;
        links.add_qdisc_by_index(from, IngressConfig::new()).await?;
        let last = FilterPriority::new(2);
        links
            .add_filter_by_index_full(from, parent, None, EthProto::ALL, last, Redirect(to))
            .await?;
    }
    // A match with no action lets the packet in. The port is only a port in a first fragment.
    let dhcp = U32Filter::new().match_ip_proto(UDP).add_key(0, 0x1fff, 4).match_dst_port(DHCP_PORT);
    let first = FilterPriority::new(1);
    links.add_filter_by_index_full(tap, parent, None, EthProto::IP, first, dhcp).await
}

/// Sends every packet out of the link with this index. nlink's own u32 filter takes no actions, and
/// some kernels lack `matchall`.
struct Redirect(u32);

impl FilterConfig for Redirect {
    fn kind(&self) -> &'static str {
        "u32"
    }

    fn classid(&self) -> Option<u32> {
        None
    }

    fn write_options(&self, builder: &mut MessageBuilder) -> nlink::Result<()> {
        const TCA_U32_ACT: u16 = 7;
        U32Filter::new().add_key(0, 0, 0).write_options(builder)?;
        let actions = builder.nest_start(TCA_U32_ACT);
        ActionList::new().with(MirredAction::redirect_to_egress(self.0)).write_to(builder)?;
        builder.nest_end(actions);
        Ok(())
    }
}

/// A non-blocking socket that hears the guest's DHCP requests, and can broadcast to it.
pub fn dhcp_socket(pod: &Namespace) -> Result<UdpSocket, Fault> {
    let open = || {
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, DHCP_PORT))?;
        socket.set_broadcast(true)?;
        socket.set_nonblocking(true)?;
        device::confine(&socket, NAME).map(|()| socket)
    };
    pod.run(open).flatten().to(|| "listen for the guest's DHCP requests")
}
