//! What every netlink user here shares: connections, lookups, and the kernel's errors as faults.

use std::error::Error;
use std::io;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::AsFd;
use std::time::Duration;

use berth_fault::{Code, Fault};
use ipnet::Ipv4Net;
use nlink::netlink::messages::{AddressMessage, LinkMessage, RouteMessage};
use nlink::netlink::types::link::OperState;
use nlink::netlink::types::route::RouteProtocol;
use nlink::{Connection, Ipv4Route, Route};

use crate::Namespace;

/// The index of `lo` in every namespace.
pub(crate) const LOOPBACK: u32 = 1;

/// Marks our routes: `ip route show proto 98`. The number is an ASCII `b`, and unassigned.
pub(crate) const PROTOCOL: u8 = 98;

/// The kernel looks at carrier changes at least once a second; this allows for a busy machine.
const CARRIER_PATIENCE: Duration = Duration::from_secs(10);

const DUMP_RETRIES: usize = 100;

/// A connection for one namespace's links, addresses and routes.
pub(crate) type Links = Connection<Route>;

pub(crate) fn links(namespace: &Namespace) -> Result<Links, Fault> {
    Links::new_in(namespace.as_fd()).to(|| "open a netlink socket")
}

/// A connection that can commit large transactions.
pub(crate) fn nftables(namespace: &Namespace) -> Result<Connection<nlink::Nftables>, Fault> {
    /// A transaction is one datagram. This is only a limit, and takes no memory.
    const LARGEST: usize = 256 << 20;
    let connection = Connection::new_in(namespace.as_fd()).to(|| "reach nftables")?;
    // It is refused in a user namespace, where the usual limit must do.
    _ = rustix::net::sockopt::set_socket_send_buffer_size_force(connection.socket(), LARGEST);
    Ok(connection)
}

/// A route to `range`, marked as ours.
pub(crate) fn route(range: impl Into<Ipv4Net>) -> Ipv4Route {
    let range = range.into();
    Ipv4Route::new(range.network(), range.prefix_len()).protocol(RouteProtocol::Other(PROTOCOL))
}

/// Whether it has the mark that [`route`] gives.
pub(crate) fn is_ours(route: &RouteMessage) -> bool {
    route.protocol().number() == PROTOCOL
}

pub(crate) async fn host_routes(links: &Links) -> Result<Vec<RouteMessage>, Fault> {
    dump(|| links.get_routes()).await.to(|| "list the host's routes")
}

pub(crate) async fn host_addresses(links: &Links) -> Result<Vec<AddressMessage>, Fault> {
    dump(|| links.get_addresses()).await.to(|| "list the host's addresses")
}

pub(crate) async fn find_link(links: &Links, name: &str) -> Result<Option<LinkMessage>, Fault> {
    links.get_link_by_name(name).await.to(|| format!("look up the link {name}"))
}

pub(crate) async fn link_index(links: &Links, name: &str) -> Result<u32, Fault> {
    links.resolve_interface(&name.into()).await.to(|| format!("look up the link {name}"))
}

pub(crate) async fn delete_link(links: &Links, name: &str) -> Result<(), Fault> {
    unless_gone(links.del_link(name).await).to(|| format!("delete the link {name}"))
}

/// Asks for a list again when the kernel reports that it changed while it was being read.
pub(crate) async fn dump<T, F>(request: impl Fn() -> F) -> nlink::Result<T>
where
    F: Future<Output = nlink::Result<T>>,
{
    for _ in 0..DUMP_RETRIES {
        match request().await {
            Err(error) if error.is_dump_interrupted() => {}
            result => return result,
        }
    }
    request().await
}

/// Waits until a link that has gained its carrier can send. The kernel starts the link's queue from
/// a work item and drops packets until then. Since Linux 6.8, asking about the link runs that item.
pub(crate) async fn await_carrier(links: &Links, name: &str) -> Result<(), Fault> {
    let wait = async {
        while let Some(link) = find_link(links, name).await? {
            if link.operstate() == Some(OperState::Up) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        Err(io::Error::from_raw_os_error(libc::ENODEV)).to(|| format!("bring {name} up"))
    };
    tokio::time::timeout(CARRIER_PATIENCE, wait).await.to(|| format!("bring {name} up"))?
}

pub(crate) fn ipv4(address: Option<&IpAddr>) -> Option<Ipv4Addr> {
    match address? {
        IpAddr::V4(address) => Some(*address),
        IpAddr::V6(_) => None,
    }
}

/// Reads a sysctl under `net/ipv4`.
pub(crate) fn sysctl(namespace: &Namespace, name: &str) -> Result<String, Fault> {
    let path = format!("/proc/sys/net/ipv4/{name}");
    let text = namespace.run(|| std::fs::read_to_string(&path)).flatten();
    Ok(text.to(|| format!("read {path}"))?.trim().into())
}

/// Sets a sysctl under `net/ipv4`, unless it has that value: `/proc/sys` is often read-only.
pub(crate) fn set_sysctl(namespace: &Namespace, name: &str, value: &str) -> Result<(), Fault> {
    let path = format!("/proc/sys/net/ipv4/{name}");
    let set = || match std::fs::read_to_string(&path)?.trim() == value {
        true => Ok(()),
        false => std::fs::write(&path, value),
    };
    namespace.run(set).flatten().to(|| format!("set {path} to {value}"))
}

/// Counts the removal of something that is not there as done.
pub(crate) fn unless_gone(removal: nlink::Result<()>) -> nlink::Result<()> {
    removal.or_else(|error| match error.errno() {
        Some(libc::ENOENT | libc::ENODEV | libc::ESRCH) => Ok(()),
        _ if error.is_not_found() => Ok(()),
        _ => Err(error),
    })
}

/// Turns a failed system call or request into a fault, with the fix that its errno suggests.
pub(crate) trait Attempt<T> {
    /// `action` completes the sentence "cannot ...".
    fn to<S: AsRef<str>>(self, action: impl FnOnce() -> S) -> Result<T, Fault>;
}

impl<T, E: Error + 'static> Attempt<T> for Result<T, E> {
    fn to<S: AsRef<str>>(self, action: impl FnOnce() -> S) -> Result<T, Fault> {
        self.map_err(|error| {
            let (code, fix) = diagnose(errno(&error));
            Fault::new(code, format!("cannot {}", action().as_ref())).caused_by(&error).fix(fix)
        })
    }
}

fn errno(error: &(dyn Error + 'static)) -> Option<i32> {
    std::iter::successors(Some(error), |&error| error.source()).find_map(|error| {
        let from_netlink = error.downcast_ref().and_then(nlink::Error::errno);
        from_netlink.or_else(|| error.downcast_ref().and_then(io::Error::raw_os_error))
    })
}

fn diagnose(errno: Option<i32>) -> (Code, &'static str) {
    match errno {
        Some(libc::EPERM | libc::EACCES) => {
            (Code::NotRoot, "run berth as root, with CAP_NET_ADMIN and CAP_SYS_ADMIN")
        }
        Some(libc::EOPNOTSUPP | libc::EPROTONOSUPPORT | libc::EAFNOSUPPORT) => (
            Code::KernelFeatureMissing,
            "run `modprobe -a veth bridge nf_tables`, or boot a kernel that has them",
        ),
        Some(libc::EROFS) => (
            Code::NetworkSetupFailed,
            "set that value on the host, or run berth where /proc/sys/net is writable",
        ),
        Some(libc::ENOSPC) => {
            (Code::NetworkSetupFailed, "raise the sysctl user.max_net_namespaces")
        }
        Some(libc::EMFILE) => (Code::NetworkSetupFailed, "raise berth's limit on open files"),
        _ => (
            Code::NetworkSetupFailed,
            "check `dmesg`, and whether another program changes berth's links, routes or rules",
        ),
    }
}
