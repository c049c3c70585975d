//! How the API server, the controller manager and the scheduler are run, for `system` or for another
//! tenant: their credentials and their arguments.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::process::Command;

use berth_fault::Fault;
use berth_state::Durability;
use ipnet::Ipv4Net;

use super::stage::Stage;
use crate::files;
use crate::pki::{Authority, Identity};
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, Programs, SCHEDULER};
use crate::ranges::NODE_PREFIX_LEN;

/// High enough that no client-side limit slows a burst of pods.
const REQUESTS_PER_SECOND: u32 = 2000;

pub const API_HOSTNAMES: [&str; 5] = [
    "localhost",
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
];

#[derive(Clone)]
pub struct ControlPlane {
    pub stage: Stage,
    /// What its kubeconfigs call it.
    pub name: String,
    /// Where the API server listens, inside the cluster's network.
    pub address: SocketAddrV4,
    /// Where the other programs reach it, or whichever of its kind is healthy.
    pub front: SocketAddrV4,
    /// Further names and addresses for its certificate.
    pub aliases: Vec<String>,
    /// The name of the server that it runs on.
    pub server: String,
    /// Whether its network is a local cluster's, which users reach by a forwarded port.
    pub is_local: bool,
    pub metrics_port: u16,
    pub etcd: SocketAddr,
    pub pod_range: Ipv4Net,
    pub service_range: Ipv4Net,
    pub no_ingress: bool,
}

impl ControlPlane {
    /// All but those for etcd.
    pub fn issue_credentials(&self) -> Result<(), Fault> {
        let mut addresses = vec![Ipv4Addr::LOCALHOST, *self.address.ip()];
        // The `kubernetes` Service has the first address of its range.
        addresses.extend(self.service_range.hosts().next());
        let names = Vec::from_iter(
            API_HOSTNAMES.into_iter().chain(self.aliases.iter().map(String::as_str)),
        );
        let certificates = [
            ("api", Authority::Cluster, Identity::server(API_SERVER, &names, &addresses)),
            ("kubelet-client", Authority::Cluster, Identity::administrator(API_SERVER)),
            ("front-proxy", Authority::FrontProxy, Identity::client("front-proxy")),
        ];
        for (stem, authority, identity) in certificates {
            self.stage.pki().issue(stem, authority, &identity)?;
        }
        for program in [CONTROLLER_MANAGER, SCHEDULER] {
            self.issue_kubeconfig(program, &Identity::client(&format!("system:{program}")))?;
        }
        Ok(())
    }

    /// Writes `STEM.kubeconfig`, for a client inside the cluster's network.
    pub fn issue_kubeconfig(&self, stem: &str, identity: &Identity) -> Result<(), Fault> {
        let text = self.stage.pki().kubeconfig(&self.name, self.front.into(), identity)?;
        let path = self.stage.pki().path(&format!("{stem}.kubeconfig"));
        files::write_secret(&path, &text, Durability::Volatile)
    }

    /// Whether the API server has MutatingAdmissionPolicy v1beta1. One that lacks it, and is asked
    /// for it, admits nothing at all.
    pub fn has_mutating_policies(&self) -> bool {
        let minor = Programs::at(&self.stage.programs).minor_release(API_SERVER);
        minor.is_ok_and(|minor| (34..=36).contains(&minor))
    }

    pub fn api_server(&self, mutates: bool) -> Result<Command, Fault> {
        let mut command = self.stage.program(API_SERVER)?;
        if mutates {
            command.args([
                "--feature-gates=MutatingAdmissionPolicy=true",
                "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            ]);
        }
        command.args([
            &format!("--bind-address={}", self.address.ip()),
            &format!("--advertise-address={}", self.address.ip()),
            &format!("--secure-port={}", self.address.port()),
            &format!("--service-cluster-ip-range={}", self.service_range),
            "--tls-cert-file=pki/api.crt",
            "--tls-private-key-file=pki/api.key",
            "--allow-privileged",
            "--feature-gates=ImageVolume=true",
            "--profiling=false",
            // Storage
            &format!("--etcd-servers=https://{}", self.etcd),
            "--etcd-cafile=pki/etcd-ca.crt",
            "--etcd-certfile=pki/etcd-client.crt",
            "--etcd-keyfile=pki/etcd-client.key",
            // Who may do what
            "--anonymous-auth=false",
            "--client-ca-file=pki/ca.crt",
            "--authorization-mode=Node,RBAC",
            "--enable-admission-plugins=NodeRestriction",
            "--service-account-issuer=https://kubernetes.default.svc.cluster.local",
            "--service-account-key-file=pki/service-account.pub",
            "--service-account-signing-key-file=pki/service-account.key",
            // Nodes
            "--kubelet-preferred-address-types=InternalIP",
            "--kubelet-certificate-authority=pki/ca.crt",
            "--kubelet-client-certificate=pki/kubelet-client.crt",
            "--kubelet-client-key=pki/kubelet-client.key",
            // Webhooks and aggregated APIs: straight to a pod, with no other node on the way.
            "--enable-aggregator-routing",
            "--proxy-client-cert-file=pki/front-proxy.crt",
            "--proxy-client-key-file=pki/front-proxy.key",
            "--requestheader-client-ca-file=pki/front-proxy-ca.crt",
            "--requestheader-allowed-names=front-proxy",
            "--requestheader-username-headers=X-Remote-User",
            "--requestheader-group-headers=X-Remote-Group",
            "--requestheader-extra-headers-prefix=X-Remote-Extra-",
            // Load
            "--enable-priority-and-fairness=false",
            &format!("--max-requests-inflight={REQUESTS_PER_SECOND}"),
            &format!("--max-mutating-requests-inflight={REQUESTS_PER_SECOND}"),
        ]);
        Ok(command)
    }

    pub fn controller_manager(&self) -> Result<Command, Fault> {
        let mut command = self.controller(CONTROLLER_MANAGER)?;
        command.args([
            "--use-service-account-credentials",
            "--service-account-private-key-file=pki/service-account.key",
            "--root-ca-file=pki/ca.crt",
            "--cluster-signing-cert-file=pki/ca.crt",
            "--cluster-signing-key-file=pki/ca.key",
            "--allocate-node-cidrs",
            &format!("--node-cidr-mask-size={NODE_PREFIX_LEN}"),
            &format!("--cluster-cidr={}", self.pod_range),
            &format!("--service-cluster-ip-range={}", self.service_range),
            // etcd 3.4 cannot serve streaming lists, so each one would fail and be repeated.
            "--feature-gates=WatchListClient=false",
            // It creates this folder, by default under the real host's /usr.
            "--flex-volume-plugin-dir=run/volume-plugins",
        ]);
        Ok(command)
    }

    pub fn scheduler(&self) -> Result<Command, Fault> {
        self.controller(SCHEDULER)
    }

    /// If it is the only one of its kind, it need not wait for the lease of the process it replaces.
    fn controller(&self, name: &str) -> Result<Command, Fault> {
        let mut command = self.stage.program(name)?;
        command.args([
            &format!("--kubeconfig=pki/{name}.kubeconfig"),
            "--leader-elect=false",
            "--secure-port=0",
            &format!("--kube-api-qps={REQUESTS_PER_SECOND}"),
            &format!("--kube-api-burst={REQUESTS_PER_SECOND}"),
        ]);
        Ok(command)
    }
}
