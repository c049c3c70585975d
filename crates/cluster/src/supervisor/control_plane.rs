//! How the upstream programs are run: their credentials and their arguments.
//!
//! They start in the cluster's folder and name files from there, because some of their flags would
//! split a state folder's path at a comma.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::AsFd;
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_state::Durability;

use super::services::Services;
use super::{API_PORT, Supervisor};
use crate::files::{self, PRIVATE};
use crate::pki::{Authority, Identity};
use crate::programs::{API_SERVER, CONTROLLER_MANAGER, ETCD, SCHEDULER};
use crate::ranges::NODE_PREFIX_LEN;
use crate::sys;

/// On the loopback of the cluster's own namespace, which no node or pod shares.
pub const ETCD_ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2379);
const ETCD_PEER_URL: &str = "https://127.0.0.1:2380";

/// High enough that no client-side limit slows a burst of pods.
const REQUESTS_PER_SECOND: u32 = 2000;

const API_HOSTNAMES: [&str; 5] = [
    "localhost",
    "kubernetes",
    "kubernetes.default",
    "kubernetes.default.svc",
    "kubernetes.default.svc.cluster.local",
];

impl Supervisor<'_> {
    pub(super) fn issue_control_plane_credentials(&self) -> Result<(), Fault> {
        let mut addresses = vec![Ipv4Addr::LOCALHOST, self.lan.address()];
        // The `kubernetes` Service has the first address of its range.
        addresses.extend(self.spec.service_range.hosts().next());
        let certificates = [
            ("etcd", Authority::Etcd, Identity::peer(ETCD, Ipv4Addr::LOCALHOST)),
            ("etcd-client", Authority::Etcd, Identity::client(API_SERVER)),
            ("api", Authority::Cluster, Identity::server(API_SERVER, &API_HOSTNAMES, &addresses)),
            ("kubelet-client", Authority::Cluster, Identity::administrator(API_SERVER)),
            ("front-proxy", Authority::FrontProxy, Identity::client("front-proxy")),
        ];
        for (stem, authority, identity) in certificates {
            self.pki.issue(stem, authority, &identity)?;
        }
        for program in [CONTROLLER_MANAGER, SCHEDULER] {
            self.issue_kubeconfig(program, &Identity::client(&format!("system:{program}")))?;
        }
        Ok(())
    }

    /// Writes `STEM.kubeconfig`, for a client inside the cluster's network.
    pub(super) fn issue_kubeconfig(&self, stem: &str, identity: &Identity) -> Result<(), Fault> {
        let text = self.pki.kubeconfig(self.cluster.name(), self.api_address(), identity)?;
        let path = self.pki.path(&format!("{stem}.kubeconfig"));
        files::write_secret(&path, &text, Durability::Volatile)
    }

    /// The user's arguments come last, where they override ours.
    pub(super) fn start_program(
        &self,
        services: &mut Services,
        name: &str,
        mut command: Command,
    ) -> Result<(), Fault> {
        let theirs = self.spec.arguments.iter().filter(|argument| argument.program == name);
        command.args(theirs.map(|argument| &argument.flag));
        services.start(name, command)
    }

    pub(super) fn etcd(&self) -> Result<Command, Fault> {
        files::make_folder(&self.cluster.folder().join("etcd"), PRIVATE)?;
        let mut command = self.program(ETCD)?;
        command.args([
            &format!("--listen-client-urls=https://{ETCD_ADDRESS}"),
            &format!("--advertise-client-urls=https://{ETCD_ADDRESS}"),
            &format!("--listen-peer-urls={ETCD_PEER_URL}"),
            &format!("--initial-advertise-peer-urls={ETCD_PEER_URL}"),
            &format!("--initial-cluster=server-0={ETCD_PEER_URL}"),
            "--name=server-0",
            "--data-dir=etcd",
            "--logger=zap",
            // A lone member still waits out an election timeout before it leads.
            "--heartbeat-interval=25",
            "--election-timeout=125",
        ]);
        for side in ["", "peer-"] {
            command.args([
                format!("--{side}client-cert-auth"),
                format!("--{side}trusted-ca-file=pki/etcd-ca.crt"),
                format!("--{side}cert-file=pki/etcd.crt"),
                format!("--{side}key-file=pki/etcd.key"),
            ]);
        }
        Ok(command)
    }

    /// Whether the API server has MutatingAdmissionPolicy v1beta1. One that lacks it, and is asked
    /// for it, admits nothing at all.
    pub(super) fn has_mutating_policies(&self) -> bool {
        let said =
            Command::new(self.spec.programs.folder().join(API_SERVER)).arg("--version").output();
        let said = String::from_utf8(said.map(|said| said.stdout).unwrap_or_default());
        let minor = said.ok().and_then(|text| text.split('.').nth(1)?.parse().ok());
        minor.is_some_and(|minor: u32| (34..=36).contains(&minor))
    }

    pub(super) fn api_server(&self, mutates: bool) -> Result<Command, Fault> {
        let mut command = self.program(API_SERVER)?;
        if mutates {
            command.args([
                "--feature-gates=MutatingAdmissionPolicy=true",
                "--runtime-config=admissionregistration.k8s.io/v1beta1=true",
            ]);
        }
        command.args([
            &format!("--bind-address={}", self.lan.address()),
            &format!("--advertise-address={}", self.lan.address()),
            &format!("--secure-port={API_PORT}"),
            &format!("--service-cluster-ip-range={}", self.spec.service_range),
            "--tls-cert-file=pki/api.crt",
            "--tls-private-key-file=pki/api.key",
            "--allow-privileged",
            "--feature-gates=ImageVolume=true",
            "--profiling=false",
            // Storage
            &format!("--etcd-servers=https://{ETCD_ADDRESS}"),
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

    pub(super) fn controller_manager(&self) -> Result<Command, Fault> {
        let mut command = self.controller(CONTROLLER_MANAGER)?;
        command.args([
            "--use-service-account-credentials",
            "--service-account-private-key-file=pki/service-account.key",
            "--root-ca-file=pki/ca.crt",
            "--cluster-signing-cert-file=pki/ca.crt",
            "--cluster-signing-key-file=pki/ca.key",
            "--allocate-node-cidrs",
            &format!("--node-cidr-mask-size={NODE_PREFIX_LEN}"),
            &format!("--cluster-cidr={}", self.spec.pod_range),
            &format!("--service-cluster-ip-range={}", self.spec.service_range),
            // etcd 3.4 cannot serve streaming lists, so each one would fail and be repeated.
            "--feature-gates=WatchListClient=false",
            // It creates this folder, by default under the real host's /usr.
            "--flex-volume-plugin-dir=run/volume-plugins",
        ]);
        Ok(command)
    }

    pub(super) fn scheduler(&self) -> Result<Command, Fault> {
        self.controller(SCHEDULER)
    }

    /// The only one of its kind, so it need not wait for the lease of the process it replaces.
    fn controller(&self, name: &str) -> Result<Command, Fault> {
        let mut command = self.program(name)?;
        command.args([
            &format!("--kubeconfig=pki/{name}.kubeconfig"),
            "--leader-elect=false",
            "--secure-port=0",
            &format!("--kube-api-qps={REQUESTS_PER_SECOND}"),
            &format!("--kube-api-burst={REQUESTS_PER_SECOND}"),
        ]);
        Ok(command)
    }

    fn program(&self, name: &str) -> Result<Command, Fault> {
        self.confine(name, Command::new(self.spec.programs.folder().join(name)))
    }

    /// Puts a program in the cluster's network and a cgroup of its own, with none of the user's
    /// variables: a proxy setting would send its requests for nodes and pods to that proxy.
    pub(super) fn confine(&self, name: &str, mut command: Command) -> Result<Command, Fault> {
        command.env_clear().current_dir(self.cluster.folder());
        let network = (self.child_cgroup(name)?.hold(&mut command))
            .and_then(|()| self.lan.namespace().as_fd().try_clone_to_owned())
            .or_fault(Code::ClusterStartFailed, || format!("cannot prepare to start {name}"))?;
        sys::join_before_exec(&mut command, vec![network]);
        Ok(command)
    }
}
