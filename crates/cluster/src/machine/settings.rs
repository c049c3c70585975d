//! What a user may ask of a machine, and the wishes that cannot all come true.

use std::fmt;
use std::net::Ipv4Addr;
use std::str::FromStr;
use std::time::Duration;

use berth_fault::{Code, Fault};
use berth_manifest::{Label, Taint, quoted};
use berth_network::{Namespace, NetworkKind, Routing, overlap};
use berth_tenancy::{POOL_LABEL, RESERVED_PREFIX};
use ipnet::Ipv4Net;
use serde::{Deserialize, Serialize};

use super::spec::{Own, Shared};
use crate::programs::Release;
use crate::settings::Argument;

const SHUTDOWN_GRACE: Duration = Duration::from_secs(60);

/// From flags and a config file. What they leave unsaid stays as it is.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    /// Keys of the settings that are to go back to their defaults.
    pub unset: Vec<String>,

    pub node_name: Option<String>,
    pub node_ip: Option<Ipv4Addr>,
    pub pool: Option<Label>,
    /// The only tenants that the node is to serve.
    pub reserved_for: Vec<String>,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub shutdown_grace: Option<Duration>,

    pub pod_range: Option<Ipv4Net>,
    pub service_range: Option<Ipv4Net>,
    pub network: Option<NetworkKind>,
    pub no_services: bool,
    pub service_proxy: Option<ServiceProxy>,
    pub no_dns: bool,
    pub no_ingress: bool,
    pub routing: Option<Routing>,
    pub floating_address: Option<Ipv4Addr>,
    pub api_names: Vec<String>,
    pub arguments: Vec<Argument>,
    pub certificate_lifetime: Option<Duration>,
    pub release: Option<Release>,
}

/// What serves Services.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ServiceProxy {
    Builtin,
    KubeProxy,
    /// A third-party network that replaces kube-proxy.
    Network,
}

impl FromStr for ServiceProxy {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        serde_json::from_value(text.into()).map_err(|_| "use builtin, kube-proxy or network")
    }
}

impl Wishes {
    /// The settings for which no value means "none".
    pub const UNSETTABLE: [&str; 6] =
        ["labels", "noDns", "noIngress", "floatingAddress", "apiNames", "controlPlaneArgs"];

    /// `old`, or nothing if `key` is to be unset.
    fn kept<T: Clone + Default>(&self, key: &str, old: &T) -> T {
        if self.unset.iter().any(|unset| unset == key) { T::default() } else { old.clone() }
    }

    /// `toward` is the API server, whose route shows which address is the machine's.
    pub(super) async fn own(
        &self,
        old: Option<&Own>,
        toward: Option<Ipv4Addr>,
    ) -> Result<Own, Fault> {
        let hostname = || rustix::system::uname().nodename().to_string_lossy().to_lowercase();
        let name =
            self.node_name.clone().or(old.map(|old| old.name.clone())).unwrap_or_else(hostname);
        let address = match self.node_ip.or(old.map(|old| old.address)) {
            None => {
                berth_network::default_address(&Namespace::current()?, toward.map(Into::into))
                    .await?
            }
            given => given,
        };
        let address = address.ok_or_else(|| {
            conflict("this machine has no route that shows which address is its own")
                .fix("set --node-ip")
        })?;
        if let Some(Own { name, address, .. }) =
            old.filter(|old| (&old.name, old.address) != (&name, address))
        {
            return Err(conflict(format!(
                "this machine is in the cluster as {name}, at {address}"
            ))
            .fix("to change either, run `berth reset` first"));
        }

        let reserve =
            |tenant| Label::new(&format!("{RESERVED_PREFIX}{tenant}"), "").map_err(conflict);
        let mut new: Vec<_> = self.reserved_for.iter().map(reserve).collect::<Result<_, _>>()?;
        new.extend(self.labels.iter().chain(&self.pool).cloned());
        if self.pool.is_some() && self.labels.iter().any(|label| label.key == POOL_LABEL) {
            return Err(
                conflict("the pool is set twice").fix(format!("remove the label {POOL_LABEL}"))
            );
        }
        let mut labels = old.map(|old| self.kept("labels", &old.labels)).unwrap_or_default();
        labels.retain(|label| new.iter().all(|other| other.key != label.key));
        labels.extend(new);
        labels.sort_by(|a, b| a.key.cmp(&b.key));
        Ok(Own {
            name,
            address,
            labels,
            taints: either(&self.taints, old.map_or(&[], |old| &old.taints)),
            shutdown_grace: self
                .shutdown_grace
                .or(old.map(|old| old.shutdown_grace))
                .unwrap_or(SHUTDOWN_GRACE),
        })
    }

    /// `old`, with these wishes in place of what they speak of.
    pub(super) fn shared(&self, old: &Shared) -> Shared {
        Shared {
            pod_range: self.pod_range.or(old.pod_range),
            service_range: self.service_range.or(old.service_range),
            network: self.network.unwrap_or(old.network),
            service_proxy: self.service_proxy.unwrap_or(old.service_proxy),
            no_dns: self.no_dns || self.kept("noDns", &old.no_dns),
            no_ingress: self.no_ingress || self.kept("noIngress", &old.no_ingress),
            routing: self.routing.unwrap_or(old.routing),
            floating_address: self
                .floating_address
                .or(self.kept("floatingAddress", &old.floating_address)),
            api_names: either(&self.api_names, &self.kept("apiNames", &old.api_names)),
            arguments: either(&self.arguments, &self.kept("controlPlaneArgs", &old.arguments)),
            certificate_lifetime: self.certificate_lifetime.unwrap_or(old.certificate_lifetime),
            release: Release::merge(self.release.as_ref(), old.release.as_ref()),
            ..old.clone()
        }
    }

    /// What is wrong with `shared`, which these wishes have led to, whatever the host is like.
    pub(super) fn contradictions(&self, shared: &Shared) -> Vec<Fault> {
        let mut faults = Vec::new();
        let is_cni = shared.network == NetworkKind::Cni;
        if self.no_services && shared.service_proxy == ServiceProxy::Builtin {
            let fault = conflict("nothing would serve Services")
                .evidence("berth's own proxy is turned off, and no other is named")
                .fix("drop --no-services, or say what takes its place: --service-proxy kube-proxy, or network");
            let stuck =
                "the network's agent could never reach the API server, so no pod would start";
            faults.push(if is_cni { fault.evidence(stuck) } else { fault });
        }
        if shared.service_proxy == ServiceProxy::Network && !is_cni {
            faults.push(
                conflict("Services are left to a third-party network, and there is none")
                    .fix("add --network cni, or drop --service-proxy"),
            );
        }
        if is_cni && self.routing.is_some() {
            faults.push(
                conflict("routing is for the builtin network: with cni, the plugins route")
                    .fix("drop --routing"),
            );
        }
        if let (Some(pods), Some(services)) = (shared.pod_range, shared.service_range)
            && overlap(pods, services)
        {
            faults.push(
                conflict(format!("the pod range {pods} overlaps the service range {services}"))
                    .fix("change one, or leave the choice to berth"),
            );
        }
        for range in shared.pod_range.iter().chain(&shared.service_range) {
            if let Some(address) = shared.floating_address.filter(|address| range.contains(address))
            {
                faults.push(
                    conflict(format!("the floating address {address} is inside {range}"))
                        .fix("choose a free address of the servers' own network"),
                );
            }
        }
        faults
    }

    /// A DNS name in lower case, as Kubernetes and certificates want one.
    pub fn parse_name(text: &str) -> Result<String, String> {
        Self::name_within(text, 63)
    }

    /// A load balancer's may be longer than any node's.
    pub fn parse_api_name(text: &str) -> Result<String, String> {
        Self::name_within(text, 253)
    }

    fn name_within(text: &str, most: usize) -> Result<String, String> {
        let is_label = |label: &str| {
            let is_allowed =
                |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
            !label.is_empty() && label.bytes().all(is_allowed) && label.trim_matches('-') == label
        };
        match text.len() <= most && text.split('.').all(is_label) {
            true => Ok(text.into()),
            false => Err(format!(
                "{} is not a name of up to {most} lowercase letters, digits, dots and inner hyphens",
                quoted(text)
            )),
        }
    }
}

impl Own {
    /// What a worker may not do to its Node. `old` is the machine as it joined.
    pub(super) fn overreach(&self, old: Option<&Self>) -> Vec<Fault> {
        let new =
            self.labels.iter().filter(|label| !old.is_some_and(|old| old.labels.contains(label)));
        let refused =
            new.filter(|label| !label.is_open_to_nodes() || old.is_some() && grants_tenants(label));
        let fault = |label| {
            conflict(format!("a worker may not give itself the label {label}"))
            .fix(format!("leave it out, and as an administrator run: kubectl label --overwrite node {} {label}", self.name))
        };
        refused.map(fault).collect()
    }
}

/// A worker has these from the moment that it joins. Afterwards only an administrator changes them.
fn grants_tenants(label: &Label) -> bool {
    label.key == POOL_LABEL || label.key.starts_with(RESERVED_PREFIX)
}

impl Shared {
    /// Each setting that differs in `other`, by its key in a config file, with its value here.
    pub(super) fn differences(&self, other: &Self) -> Vec<(&'static str, String)> {
        fn differs<T: PartialEq + fmt::Debug>(
            key: &'static str,
            a: T,
            b: T,
        ) -> Option<(&'static str, String)> {
            (a != b).then(|| (key, format!("{a:?}").to_lowercase()))
        }
        let range = |range: Option<Ipv4Net>| range.unwrap_or_default();
        let address = |address: Option<Ipv4Addr>| Vec::from_iter(address);
        let flags = |it: &Self| {
            let all = it.arguments.iter();
            Vec::from_iter(all.map(|Argument { program, flag }| format!("{program}:{flag}")))
        };
        let all = [
            differs("podRange", range(self.pod_range), range(other.pod_range)),
            differs("serviceRange", range(self.service_range), range(other.service_range)),
            differs("network", self.network, other.network),
            (self.service_proxy != other.service_proxy)
                .then(|| ("serviceProxy", serde_json::json!(self.service_proxy).to_string())),
            differs("noDns", self.no_dns, other.no_dns),
            differs("noIngress", self.no_ingress, other.no_ingress),
            differs("routing", self.routing, other.routing),
            differs(
                "floatingAddress",
                address(self.floating_address),
                address(other.floating_address),
            ),
            differs("apiNames", &self.api_names, &other.api_names),
            differs("controlPlaneArgs", flags(self), flags(other)),
            differs("certificateLifetime", self.certificate_lifetime, other.certificate_lifetime),
        ];
        all.into_iter().flatten().collect()
    }
}

fn either<T: Clone>(new: &[T], old: &[T]) -> Vec<T> {
    if new.is_empty() { old } else { new }.to_vec()
}

pub(super) fn conflict(summary: impl Into<String>) -> Fault {
    Fault::new(Code::SettingsConflict, summary)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(wishes: &Wishes) -> Vec<String> {
        let faults = wishes.contradictions(&wishes.shared(&Shared::default()));
        faults.into_iter().map(|fault| fault.summary).collect()
    }

    #[test]
    fn a_third_party_network_needs_a_service_proxy() {
        let mut wishes = Wishes { network: Some(NetworkKind::Cni), ..Wishes::default() };
        assert_eq!(check(&wishes), [""; 0]);
        wishes.no_services = true;
        assert_eq!(check(&wishes), ["nothing would serve Services"]);
        wishes.service_proxy = "network".parse().ok();
        assert_eq!(check(&wishes), [""; 0]);
        wishes.network = None;
        assert_eq!(
            check(&wishes),
            ["Services are left to a third-party network, and there is none"]
        );
    }

    #[test]
    fn ranges_and_the_floating_address_are_apart() {
        let wishes = Wishes {
            pod_range: "10.0.0.0/8".parse().ok(),
            service_range: "10.96.0.0/16".parse().ok(),
            floating_address: "10.1.2.3".parse().ok(),
            ..Wishes::default()
        };
        let expected = [
            "the pod range 10.0.0.0/8 overlaps the service range 10.96.0.0/16",
            "the floating address 10.1.2.3 is inside 10.0.0.0/8",
        ];
        assert_eq!(check(&wishes), expected);
    }

    #[test]
    fn what_is_unsaid_stays() {
        let first = Wishes { no_dns: true, routing: Some(Routing::Vxlan), ..Wishes::default() };
        let old = first.shared(&Shared::default());
        assert_eq!(Wishes::default().shared(&old), old);
        let new = Wishes { routing: Some(Routing::Direct), ..Wishes::default() }.shared(&old);
        assert_eq!(old.differences(&new), [("routing", "vxlan".into())]);
        assert!(!Wishes { unset: vec!["noDns".into()], ..Wishes::default() }.shared(&old).no_dns);
    }

    #[test]
    fn a_load_balancer_may_have_a_longer_name_than_a_node() {
        let name = format!("{}.elb.eu-central-1.example.com", "a".repeat(49));
        assert!(Wishes::parse_name(&name).is_err());
        assert_eq!(Wishes::parse_api_name(&name), Ok(name));
    }
}
