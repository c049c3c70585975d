//! `berth get`.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context as _;
use berth_tenancy::{SYSTEM, Spec, Tenant};
use futures::future::join_all;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, Service, ServicePort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::ListParams;
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::timeout;

use crate::remote::{self, Place};
use crate::{Context, Usage, local, reach, summary, table, tenants};

#[derive(clap::Args)]
pub struct Args {
    kind: Kind,
    /// Only the one of this name
    name: Option<String>,
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    /// In every tenant
    #[arg(short = 'T', long, conflicts_with = "tenant")]
    all_tenants: bool,
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    pub place: Place,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Kind {
    #[value(alias = "pod", alias = "po")]
    Pods,
    #[value(alias = "service", alias = "svc")]
    Services,
    #[value(alias = "node", alias = "no")]
    Nodes,
    #[value(alias = "tenant")]
    Tenants,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Wide,
    Json,
    Yaml,
}

/// A tenant whose API server takes longer is left out, so that the others show.
const PATIENCE: Duration = Duration::from_secs(10);

/// An object, and its tenant if that is to be shown.
type Row<K> = (Option<String>, K);

pub async fn run(args: Args, context: &Context) -> anyhow::Result<ExitCode> {
    if !args.place.is_remote()? {
        match args.kind {
            Kind::Pods => args.print(args.in_scope(local::pods(context).await?), pod_columns)?,
            Kind::Services => {
                let services = local::services(context).await?.map(|services| services.all);
                args.print(args.in_scope(services.unwrap_or_default()), service_columns)?;
            }
            Kind::Nodes => return Err(Usage::needs_cluster("nodes").into()),
            Kind::Tenants => return Err(Usage::needs_cluster("tenants").into()),
        }
        return Ok(ExitCode::SUCCESS);
    }
    match args.kind {
        Kind::Pods => args.gather(context, |client| args.scope(client), pod_columns).await,
        Kind::Services => args.gather(context, |client| args.scope(client), service_columns).await,
        Kind::Nodes => args.gather(context, Api::all, node_columns).await,
        Kind::Tenants => {
            let all = tenants::list(&args.place.connect_to(None, context).await?).await?;
            args.print(all.into_iter().map(|tenant| (None, tenant)).collect(), tenant_columns)?;
            Ok(ExitCode::SUCCESS)
        }
    }
}

pub fn print_tenants(all: &[Tenant]) {
    print_table(
        all.iter().map(|tenant| {
            [vec![("NAME", tenant.name_any(), false)], tenant_columns(tenant)].concat()
        }),
        false,
    );
}

fn print_table(rows: impl Iterator<Item = Vec<Column>>, is_wide: bool) {
    let shown = |row: Vec<Column>| {
        row.into_iter()
            .filter(|(.., wide)| is_wide || !wide)
            .map(|(heading, cell, _)| (heading, cell))
            .unzip()
    };
    let (headers, cells): (Vec<Vec<_>>, _) = rows.map(shown).unzip();
    table::print(headers.first().map_or(&[], Vec::as_slice), cells);
}

/// A heading, its cell, and whether it shows only with `-o wide`.
type Column = (&'static str, String, bool);

impl Args {
    fn in_scope<K: Resource>(&self, mut objects: Vec<K>) -> Vec<Row<K>> {
        let namespace = Some(self.place.local_namespace());
        objects.retain(|each| self.all_namespaces || each.meta().namespace.as_deref() == namespace);
        objects.into_iter().map(|each| (self.all_tenants.then(|| SYSTEM.into()), each)).collect()
    }

    fn scope<K: Resource<DynamicType = (), Scope = NamespaceResourceScope>>(
        &self,
        client: Client,
    ) -> Api<K> {
        if self.all_namespaces { Api::all(client) } else { Api::default_namespaced(client) }
    }

    /// Prints what the tenant has, or what each has.
    async fn gather<K>(
        &self,
        context: &Context,
        scope: impl Fn(Client) -> Api<K>,
        columns: fn(&K) -> Vec<Column>,
    ) -> anyhow::Result<ExitCode>
    where
        K: Resource<DynamicType = ()> + Clone + std::fmt::Debug + Serialize + DeserializeOwned,
    {
        let list = async |tenant: Option<&str>| {
            let client = self.place.connect_to(tenant, context).await?;
            anyhow::Ok(scope(client).list(&ListParams::default()).await?.items)
        };
        let (mut rows, mut status) = (Vec::new(), ExitCode::SUCCESS);
        if self.all_tenants {
            let all = tenants::list(&self.place.connect(context).await?).await?;
            let names: Vec<_> = all.iter().map(Tenant::name_any).collect();
            let lists =
                join_all(names.iter().map(|name| timeout(PATIENCE, list(Some(name))))).await;
            for (name, listed) in names.iter().zip(lists) {
                match listed.unwrap_or_else(|_| Err(anyhow::anyhow!("it does not answer"))) {
                    Ok(objects) => {
                        rows.extend(objects.into_iter().map(|it| (Some(name.clone()), it)))
                    }
                    Err(error) => {
                        eprintln!(
                            "error: the tenant {name} is left out: {}",
                            remote::explain(&error)
                        );
                        status = ExitCode::FAILURE;
                    }
                }
            }
        } else {
            rows.extend(list(self.place.tenant.as_deref()).await?.into_iter().map(|it| (None, it)));
        }
        self.print(rows, columns).map(|()| status)
    }

    fn print<K>(&self, mut rows: Vec<Row<K>>, columns: fn(&K) -> Vec<Column>) -> anyhow::Result<()>
    where
        K: Resource<DynamicType = ()> + Serialize,
    {
        rows.retain(|(_, object)| self.name.as_ref().is_none_or(|name| object.name_any() == *name));
        rows.iter_mut().for_each(|(_, object)| object.meta_mut().managed_fields = None);
        // As `berth apply` reads it.
        let mut items = rows.iter().map(|(tenant, object)| {
            let mut item = json!(object);
            tenant.iter().for_each(|tenant| item["metadata"]["tenant"] = json!(tenant));
            item
        });
        let document = match &self.name {
            Some(name) if !self.all_tenants || rows.is_empty() => {
                items.next().with_context(|| format!("{} {name:?} not found", K::plural(&())))?
            }
            _ => json!({"apiVersion": "v1", "kind": "List", "items": Vec::from_iter(items)}),
        };
        let row = |(tenant, object): &Row<K>| {
            let namespace = object.namespace().filter(|_| self.all_namespaces);
            let names = [
                ("TENANT", tenant.clone()),
                ("NAMESPACE", namespace),
                ("NAME", Some(object.name_any())),
            ];
            let names =
                names.into_iter().filter_map(|(heading, cell)| Some((heading, cell?, false)));
            names.chain(columns(object)).collect()
        };
        match self.output {
            Some(Format::Json) => println!("{document:#}"),
            Some(Format::Yaml) => print!("{}", serde_saphyr::to_string(&document)?),
            _ if rows.is_empty() => eprintln!("No {} found.", K::plural(&())),
            wide => print_table(rows.iter().map(row), wide.is_some()),
        }
        Ok(())
    }
}

fn or_none(cell: Option<&String>) -> String {
    cell.map_or("<none>".into(), String::clone)
}

fn pod_columns(pod: &Pod) -> Vec<Column> {
    let restarts: i32 = summary::statuses(pod).map(|container| container.restart_count).sum();
    let hindrance = summary::statuses(pod)
        .find_map(summary::hindrance)
        .map(|(_, message)| message.replace('\n', " "));
    vec![
        ("READY", summary::ready(pod), false),
        ("STATUS", summary::status(pod), false),
        ("RESTARTS", restarts.to_string(), false),
        ("AGE", age(&pod.metadata), false),
        ("IP", or_none(pod.status.as_ref().and_then(|status| status.pod_ip.as_ref())), true),
        ("NODE", or_none(pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref())), true),
        (
            "MESSAGE",
            hindrance
                .or(pod.status.as_ref().and_then(|status| status.message.clone()))
                .unwrap_or_default(),
            true,
        ),
    ]
}

fn service_columns(service: &Service) -> Vec<Column> {
    let spec = service.spec.clone().unwrap_or_default();
    let list = |items: Vec<String>| or_none(Some(&items.join(",")).filter(|_| !items.is_empty()));
    let external = match (spec.type_.as_deref(), reach::external_addresses(service)) {
        (Some("ExternalName"), _) => or_none(spec.external_name.as_ref()),
        (Some("LoadBalancer"), addresses) if addresses.is_empty() => "<pending>".into(),
        (_, addresses) => list(addresses),
    };
    let port = |port: &ServicePort| {
        let on_node = port.node_port.map(|number| format!(":{number}")).unwrap_or_default();
        format!("{}{on_node}/{}", port.port, port.protocol.as_deref().unwrap_or("TCP"))
    };
    let selector = spec.selector.iter().flatten().map(|(key, value)| format!("{key}={value}"));
    vec![
        ("TYPE", or_none(spec.type_.as_ref()), false),
        ("CLUSTER-IP", or_none(spec.cluster_ip.as_ref()), false),
        ("EXTERNAL-IP", external, false),
        ("PORT(S)", list(spec.ports.iter().flatten().map(port).collect()), false),
        ("AGE", age(&service.metadata), false),
        ("SELECTOR", list(selector.collect()), true),
    ]
}

fn node_columns(node: &Node) -> Vec<Column> {
    let status = node.status.clone().unwrap_or_default();
    let ready = summary::is_node_ready(node);
    let address = status.addresses.iter().flatten().find(|each| each.type_ == "InternalIP");
    let info = status.node_info.clone().unwrap_or_default();
    vec![
        ("STATUS", if ready { "Ready" } else { "NotReady" }.into(), false),
        ("AGE", age(&node.metadata), false),
        ("VERSION", info.kubelet_version, false),
        ("INTERNAL-IP", or_none(address.map(|each| &each.address)), true),
        ("CONTAINER-RUNTIME", info.container_runtime_version, true),
    ]
}

fn tenant_columns(tenant: &Tenant) -> Vec<Column> {
    let (spec, status) = (Spec::read(&tenant.spec), &tenant.status);
    // With a mistake in its spec a tenant runs as it did before, which is not on record here.
    let shown = |show: fn(&Spec) -> String| spec.as_ref().map_or("<unknown>".into(), show);
    let pools =
        shown(|spec| if spec.pools.is_empty() { "<all>".into() } else { spec.pools.join(",") });
    vec![
        ("STATUS", format!("{:?}", status.phase), false),
        ("POOLS", pools, false),
        ("NODES", status.nodes.unwrap_or(0).to_string(), false),
        ("AGE", age(&tenant.metadata), false),
        ("POD-RANGE", shown(|spec| spec.pod_range.to_string()), true),
        ("SERVICE-RANGE", shown(|spec| spec.service_range.to_string()), true),
        ("SERVER", or_none(status.server.map(|server| server.to_string()).as_ref()), true),
        ("MESSAGE", status.message.clone().unwrap_or_default().replace('\n', " "), false),
    ]
}

fn age(metadata: &ObjectMeta) -> String {
    let seconds = metadata
        .creation_timestamp
        .as_ref()
        .map_or(0, |time| Timestamp::now().duration_since(time.0).as_secs());
    match seconds.max(0) {
        seconds @ 0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
