//! `berth tenant`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_cluster::{Cluster, ClusterName, Progress};
use berth_fault::{Code, Fault};
use berth_network::Ipv4Net;
use berth_tenancy::{NAMESPACE, POOL_LABEL, PortRange, Quota, SYSTEM, Spec, Subnet, Tenant};
use k8s_openapi::api::core::v1::{Node, Secret};
use k8s_openapi::api::networking::v1::ServiceCIDR;
use kube::api::{Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::get;
use crate::interrupts::interrupt;
use crate::phases::{confirm, showing};
use crate::{Context, Usage, remote, tenants};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Start a tenant's control plane, and have the nodes serve it
    Create {
        #[arg(value_parser = tenants::name)]
        name: String,
        #[command(flatten)]
        grants: Box<Grants>,
        #[command(flatten)]
        site: Site,
    },
    /// Remove a tenant, with its pods, its network and its data
    Delete {
        #[arg(value_parser = tenants::name)]
        name: String,
        /// Do not ask first
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        site: Site,
    },
    /// List the tenants
    List {
        #[command(flatten)]
        site: Site,
    },
}

#[derive(clap::Args)]
pub struct Site {
    /// A local cluster [default: the only one]
    #[arg(long, value_name = "NAME", conflicts_with = "kubeconfig")]
    cluster: Option<ClusterName>,
    /// The cluster's tenant system [default: $KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

#[derive(clap::Args)]
pub struct Grants {
    /// The pools whose nodes serve it [default: all nodes]
    #[arg(long, value_name = "POOL,...", value_delimiter = ',')]
    pools: Vec<String>,
    /// The most that it may have of each node, such as cpu=2,memory=4Gi,pods=50
    #[arg(long, value_name = "LIMITS")]
    quota: Option<Quota>,
    /// Its pods' addresses, a /24 for each node [default: 10.244.0.0/16]
    #[arg(long, value_name = "RANGE")]
    pod_range: Option<Ipv4Net>,
    /// Its Services' addresses [default: 10.96.0.0/16, or an external control plane's own]
    #[arg(long, value_name = "RANGE")]
    service_range: Option<Ipv4Net>,
    /// A range that its pods may ask for by name, on any node
    #[arg(long = "subnet", value_name = "NAME=RANGE")]
    subnets: Vec<Subnet>,
    /// What its pods may call its VPC, besides the tenant's name
    #[arg(long, value_name = "NAME")]
    vpc: Option<String>,
    /// The nodes' ports that it may take, such as 80,443,31000-31099 [default: 1024-65535]
    #[arg(long, value_name = "PORTS", value_delimiter = ',')]
    ports: Vec<PortRange>,
    /// Private networks that its pods may reach
    #[arg(long, value_name = "RANGE,...", value_delimiter = ',')]
    egress: Vec<Ipv4Net>,
    /// Start no control plane, and use the one that this kubeconfig administers
    #[arg(long, value_name = "FILE")]
    external: Option<PathBuf>,
}

pub async fn run(command: Command, context: &Context) -> anyhow::Result<()> {
    match command {
        Command::Create { name, grants, site } => {
            let (began, (system, cluster)) = (Instant::now(), site.connect(context).await?);
            let (spec, kubeconfig) = grants.resolve().await?;
            check_pools(&system, &spec).await?;
            create(&system, &name, &spec, kubeconfig).await?;
            eprintln!("Waiting for its control plane and its nodes");
            tenants::await_ready(&system, &name).await?;
            println!("Tenant {name} is ready after {:.1} s. Try:\n", began.elapsed().as_secs_f32());
            match cluster {
                Some(cluster) => println!("  {}", super::cluster::first_command(&cluster, &name)?),
                None => println!("  berth get nodes --tenant {name}"),
            }
        }
        Command::Delete { name, yes, site } => {
            if name == SYSTEM {
                return Err(Usage(
                    "the tenant system owns the nodes, and cannot be deleted".into(),
                )
                .into());
            }
            let (system, _) = site.connect(context).await?;
            let uid = tenants::find(&system, &name).await?.uid();
            if !yes {
                confirm(
                    &format!("this deletes every pod, volume and object of the tenant {name}"),
                    &name,
                )?;
            }
            Api::<Tenant>::all(system.clone()).delete(&name, &<_>::default()).await?;
            let mut told = None;
            let is_gone = |tenant: Option<Tenant>| {
                let Some(tenant) = tenant.filter(|tenant| tenant.uid() == uid) else {
                    return Some(());
                };
                let message = tenant
                    .status
                    .message
                    .filter(|_| tenant.status.phase == berth_tenancy::Phase::Deleting);
                if let Some(message) = message.filter(|message| told.as_ref() != Some(message)) {
                    eprintln!("{}", told.insert(message));
                }
                None
            };
            tenants::watch(&system, &name, is_gone).await;
            println!("Deleted tenant {name}");
        }
        Command::List { site } => {
            get::print_tenants(&tenants::list(&site.connect(context).await?.0).await?)
        }
    }
    Ok(())
}

/// Creates those of `wanted` that are missing, and waits for every tenant. `fix` is for a wait that is cut short.
pub fn start_all(
    kubeconfig: &Path,
    wanted: &[String],
    timeout: Option<Duration>,
    fix: &str,
) -> anyhow::Result<()> {
    showing(async |show| {
        let start = async {
            let system = remote::config(Some(kubeconfig)).await?.try_into()?;
            let mut all: BTreeSet<_> =
                tenants::list(&system).await?.iter().map(Tenant::name_any).collect();
            for name in wanted {
                if all.insert(name.clone()) {
                    create(&system, name, &Spec::default(), None).await?;
                }
            }
            for name in all.iter().filter(|&name| name != SYSTEM) {
                show(Progress::Phase(format!("Starting the tenant {name}")));
                tenants::await_ready(&system, name).await?;
            }
            Ok(())
        };
        tokio::select! {
            started = start => started,
            why = interrupt(timeout) => {
                let summary = format!("{why} while waiting for the tenants");
                Err(Fault::new(Code::TenantUnavailable, summary).fix(fix).into())
            }
        }
    })
}

/// Returns before the tenant is ready. `kubeconfig` is that of an external control plane.
async fn create(
    system: &Client,
    name: &str,
    spec: &Spec,
    kubeconfig: Option<String>,
) -> anyhow::Result<()> {
    if tenants::list(system).await?.iter().any(|tenant| tenant.name_any() == name) {
        let fault =
            Fault::new(Code::ObjectConflict, format!("a tenant named {name} already exists"));
        return Err(fault
            .fix(format!("choose another name, or change it with: kubectl edit tenant {name}"))
            .into());
    }
    if let Some(text) = kubeconfig {
        let data = json!({Tenant::KUBECONFIG: k8s_openapi::ByteString(text.into())});
        let secret = Patch::Apply(
            json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": Tenant::secret(name)}, "data": data}),
        );
        let secrets = Api::<Secret>::namespaced(system.clone(), NAMESPACE);
        secrets.patch(&Tenant::secret(name), &PatchParams::apply("berth").force(), &secret).await?;
    }
    Api::all(system.clone()).create(&<_>::default(), &Tenant::new(name, spec)).await?;
    Ok(())
}

/// A Tenant may name a pool that has no node yet, but on a command line that is a slip.
async fn check_pools(system: &Client, spec: &Spec) -> anyhow::Result<()> {
    let nodes = Api::<Node>::all(system.clone()).list_metadata(&<_>::default()).await?;
    let pools: BTreeSet<_> =
        nodes.iter().filter_map(|node| node.labels().get(POOL_LABEL)).collect();
    let Some(unknown) = spec.pools.iter().find(|pool| !pools.contains(pool)) else { return Ok(()) };
    let known = match Vec::from_iter(pools.into_iter().cloned()).join(", ") {
        none if none.is_empty() => format!("give nodes the label {POOL_LABEL}"),
        all => format!("the pools are {all}"),
    };
    Err(Usage(format!("no node is in the pool {unknown:?}: {known}")).into())
}

impl Site {
    async fn connect(&self, context: &Context) -> anyhow::Result<(Client, Option<Cluster>)> {
        let has_kubeconfig = self.kubeconfig.is_some()
            || std::env::var_os("KUBECONFIG").is_some_and(|it| !it.is_empty());
        let cluster = match &self.cluster {
            Some(name) => Some(Cluster::at(context.state_dir(), name.clone())?),
            None if has_kubeconfig => None,
            None => match <[_; 1]>::try_from(Cluster::list(context.state_dir())?) {
                Ok([only]) => Some(only),
                Err(_) => {
                    return Err(Usage(
                        "name the cluster: add --cluster NAME or --kubeconfig FILE".into(),
                    )
                    .into());
                }
            },
        };
        let path =
            cluster.as_ref().map(Cluster::kubeconfig).transpose()?.or(self.kubeconfig.clone());
        Ok((remote::config(path.as_deref()).await?.try_into()?, cluster))
    }
}

impl Grants {
    /// Also returns the kubeconfig of an external control plane.
    async fn resolve(self) -> anyhow::Result<(Spec, Option<String>)> {
        let Self { pools, quota, pod_range, service_range, subnets, vpc, ports, egress, external } =
            self;
        let (usual, quota) = (Spec::default(), quota.unwrap_or_default());
        let (kubeconfig, its_own) = match &external {
            Some(path) => visit(path).await.map(|(text, range)| (Some(text), range))?,
            None => (None, None),
        };
        let spec = Spec {
            pod_range: pod_range.unwrap_or(usual.pod_range),
            service_range: service_range.or(its_own).unwrap_or(usual.service_range),
            external: external.is_some(),
            pools,
            quota,
            vpc,
            subnets,
            ports,
            egress,
        };
        spec.check().map_err(Usage)?;
        Ok((spec, kubeconfig))
    }
}

/// The kubeconfig at `path`, and the service range of its control plane.
async fn visit(path: &Path) -> anyhow::Result<(String, Option<Ipv4Net>)> {
    let unusable = |why: String| Usage(format!("cannot use {}: {why}", path.display()));
    let bytes = std::fs::read(path).map_err(|error| unusable(error.to_string()))?;
    let text = berth_manifest::text(&bytes).ok_or_else(|| unusable("it is not text".into()))?;
    let kubeconfig = berth_tenancy::portable(&text).map_err(unusable)?;
    let (text, client) =
        (serde_saphyr::to_string(&kubeconfig)?, remote::configure(kubeconfig).await?.try_into()?);
    let ranges = Api::<ServiceCIDR>::all(client);
    let found = tokio::time::timeout(Duration::from_secs(15), ranges.get_opt("kubernetes")).await;
    let found = found.map_err(anyhow::Error::from).and_then(|found| Ok(found?));
    let found = anyhow::Context::with_context(found, || {
        format!("cannot reach the control plane of {}", path.display())
    })?;
    Ok((text, found.and_then(|it| it.spec?.cidrs?.iter().find_map(|range| range.parse().ok()))))
}
