//! How a node is run: its host, its credentials, its cgroup and its daemon's arguments.

use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_state::Record;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::Supervisor;
use crate::files::{self, PRIVATE, bad_record};
use crate::host::{BERTH_FOLDER, Host, HostSpec, Mooring};
use crate::name::short_node_name;
use crate::pki::{Authority, Identity};
use crate::settings::{NetworkSettings, NodeSettings};
use crate::spec::NodeSpec;

/// A node that lacks only its daemon.
pub struct Node {
    pub name: String,
    pub address: Ipv4Addr,
    pub host: Mooring,
    pub settings: NodeSettings,
    /// The time of the last report of an earlier daemon.
    pub stale_report: Option<Time>,
    /// berth's executable, as the node sees it.
    berth: PathBuf,
    folder: PathBuf,
}

impl Supervisor<'_> {
    pub(super) async fn prepare_node(&self, spec: &NodeSpec) -> Result<Node, Fault> {
        let NodeSpec { index, settings } = spec.clone();
        let name = self.cluster.name().node(index);
        let (network, address) = self.lan.add_host(index).await?;
        self.plane().issue_kubeconfig(&name, &Identity::node(&name))?;
        self.pki.issue(
            &name,
            Authority::Cluster,
            &Identity::server(&name, &[&name], &[address]),
        )?;

        let folder = self.cluster.nodes_folder().join(&name);
        files::make_folder(&folder, PRIVATE)?;
        // The daemon claims the subtree that it finds recorded, and moves into a leaf of it.
        let cgroup = self.child_cgroup(&short_node_name(index))?;
        cgroup.save(&folder.join("cgroup.json")).map_err(bad_record)?;

        let mut berth_folder = crate::process::own_executable()?;
        let berth = Path::new(BERTH_FOLDER).join(berth_folder.file_name().unwrap_or_default());
        berth_folder.pop();
        let storage = self.cluster.hosts_folder().join(&name);
        files::make_folder(&storage, PRIVATE)?;
        let host = HostSpec {
            name: name.clone(),
            address,
            storage,
            state: self.cluster.state().into(),
            node_folder: folder.clone(),
            volumes: settings.volumes.clone(),
            berth_folder,
        };
        let host = Mooring::create(host, network).await?;
        Ok(Node { name, address, host, settings, stale_report: None, berth, folder })
    }

    pub(super) fn node_daemon(&self, node: &Node) -> Result<Command, Fault> {
        let Node { name, .. } = node;
        // The supervisor's main thread stays on the real host, so these paths lead there from
        // inside the node. A later `docker login` is seen even if it creates the file's folder.
        let real_host = format!("/proc/{}", std::process::id());
        let mut docker_config = OsString::from(format!("{real_host}/root"));
        docker_config.push(&self.spec.docker_config);

        let mut command = Command::new(&node.berth);
        command.arg("--state-dir").arg(self.cluster.state()).args(["node", "--serve-tenants"]);
        command.args(["--node-name", name, "--node-ip", &node.address.to_string()]);
        let NetworkSettings { kind, no_services, no_dns } = self.spec.network;
        command.args(["--network", &kind.to_string()]);
        command.args(no_services.then_some("--no-services")).args(no_dns.then_some("--no-dns"));
        command.args(["--routing", &self.spec.routing.to_string()]);
        command.args(["--cluster-cidr", &self.spec.pod_range.to_string()]);
        command.arg("--node-dir").arg(&node.folder);
        command.arg("--kubeconfig").arg(self.pki.path(&format!("{name}.kubeconfig")));
        command.arg("--tls-cert-file").arg(self.pki.path(&format!("{name}.crt")));
        command.arg("--tls-private-key-file").arg(self.pki.path(&format!("{name}.key")));
        command.arg("--client-ca-file").arg(self.pki.path("ca.crt"));
        command.arg("--pull-netns").arg(format!("{real_host}/ns/net"));
        command.arg("--resolver-root").arg(format!("{real_host}/root"));
        command.arg("--docker-config").arg(docker_config);
        // For when someone has deleted the Node, and the daemon makes it again.
        let NodeSettings { labels, taints, .. } = &node.settings;
        let labels = labels.iter().filter(|label| label.is_open_to_nodes());
        command.args(labels.map(|label| format!("--node-labels={label}")));
        command.args(taints.iter().map(|taint| format!("--register-with-taints={taint}")));
        // The rest of the environment stays, for its proxy and trust settings. This may name a
        // folder that only the real host has.
        command.env_remove("TMPDIR");
        // No proxy has a route into the cluster's network.
        let theirs = std::env::var("NO_PROXY").or_else(|_| std::env::var("no_proxy")).ok();
        let exempt: Vec<_> = theirs.into_iter().chain([self.lan.address().to_string()]).collect();
        command.env("NO_PROXY", exempt.join(","));

        let host = Host::open(node.host.anchor).or_fault(Code::ClusterStartFailed, || {
            format!("cannot enter the namespaces of {name}")
        })?;
        host.hold(&mut command);
        Ok(command)
    }
}
