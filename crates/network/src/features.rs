//! Whether the kernel has the kinds of link and firewall that the pod network is made of.

use berth_fault::{Code, Fault};
use nlink::netlink::link::VethLink;

use crate::Namespace;
use crate::fabric::tunnel;
use crate::netlink::{self, Attempt, Links};

/// One fault for each of veth, nftables and VXLAN that is missing. Needs root, and changes nothing.
pub async fn features() -> Vec<Fault> {
    let ask = async {
        let namespace = Namespace::create()?;
        let links = netlink::links(&namespace)?;
        let answers = [
            check_veth(&links, "trial").await,
            check_nftables(&namespace).await,
            tunnel::check_support(&links, "trial").await,
        ];
        Ok(answers.into_iter().filter_map(Result::err).collect())
    };
    ask.await.unwrap_or_else(|fault| vec![fault])
}

/// Asks for a pair with an impossible MTU, which only a kernel that has veth gets to object to.
pub(crate) async fn check_veth(links: &Links, name: &str) -> Result<(), Fault> {
    match links.add_link(VethLink::new(name, name).mtu(1)).await {
        Err(error) if error.errno() == Some(libc::EOPNOTSUPP) => {
            Err(missing("veth links", "veth", "CONFIG_VETH").caused_by(&error))
        }
        _ => Ok(()),
    }
}

pub(crate) async fn check_nftables(namespace: &Namespace) -> Result<(), Fault> {
    let missing = || missing("nftables", "nf_tables", "CONFIG_NF_TABLES");
    let connection = netlink::nftables(namespace).map_err(|fault| match fault.code {
        Code::KernelFeatureMissing => Fault { evidence: fault.evidence, ..missing() },
        _ => fault,
    })?;
    match netlink::dump(|| connection.list_tables()).await {
        // The socket is that of every netfilter subsystem, and this is its word for an unknown one.
        Err(error) if matches!(error.errno(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {
            Err(missing().caused_by(&error))
        }
        listed => listed.map(drop).to(|| "list the nftables tables"),
    }
}

fn missing(feature: &str, module: &str, option: &str) -> Fault {
    Fault::new(Code::KernelFeatureMissing, format!("the kernel has no {feature}")).fix(format!(
        "run `modprobe {module}`, or boot a kernel that is built with {option}; after an upgrade \
         of the kernel, reboot"
    ))
}
