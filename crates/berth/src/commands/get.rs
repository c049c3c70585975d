//! `berth get`.

use anyhow::Context as _;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Node, Pod, Service, ServicePort};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;
use kube::api::ListParams;
use kube::core::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt};
use serde_json::json;

use crate::remote::Place;
use crate::{Context, Usage, local, reach, summary, table};

#[derive(clap::Args)]
pub struct Args {
    kind: Kind,
    /// Only the one of this name
    name: Option<String>,
    /// In every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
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
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Wide,
    Json,
    Yaml,
}

pub async fn run(args: Args, context: &Context) -> anyhow::Result<()> {
    let all = ListParams::default();
    match (args.kind, args.place.client(context).await?) {
        (Kind::Pods, None) => args.print(args.in_scope(local::pods(context).await?), pod_columns),
        (Kind::Pods, Some(client)) => args.print(args.list(client).await?, pod_columns),
        (Kind::Services, None) => {
            let services = local::services(context).await?.map(|services| services.all);
            args.print(args.in_scope(services.unwrap_or_default()), service_columns)
        }
        (Kind::Services, Some(client)) => args.print(args.list(client).await?, service_columns),
        (Kind::Nodes, Some(client)) => {
            args.print(Api::<Node>::all(client).list(&all).await?.items, node_columns)
        }
        (Kind::Nodes, None) => {
            Err(Usage("nodes belong to a cluster: add --cluster NAME or --kubeconfig FILE".into())
                .into())
        }
    }
}

/// A heading, its cell, and whether it shows only with `-o wide`.
type Column = (&'static str, String, bool);

impl Args {
    fn in_scope<K: Resource>(&self, mut objects: Vec<K>) -> Vec<K> {
        let namespace = Some(self.place.local_namespace());
        objects.retain(|each| self.all_namespaces || each.meta().namespace.as_deref() == namespace);
        objects
    }

    async fn list<K>(&self, client: Client) -> kube::Result<Vec<K>>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
        K: Clone + std::fmt::Debug + serde::de::DeserializeOwned,
    {
        let api = if self.all_namespaces {
            Api::<K>::all(client)
        } else {
            Api::default_namespaced(client)
        };
        Ok(api.list(&ListParams::default()).await?.items)
    }

    fn print<K>(&self, mut objects: Vec<K>, columns: fn(&K) -> Vec<Column>) -> anyhow::Result<()>
    where
        K: Resource<DynamicType = ()> + serde::Serialize,
    {
        objects.retain(|object| self.name.as_ref().is_none_or(|name| object.name_any() == *name));
        objects.iter_mut().for_each(|object| object.meta_mut().managed_fields = None);
        let document = match &self.name {
            Some(name) => json!(
                objects
                    .first()
                    .with_context(|| format!("{} {name:?} not found", K::plural(&())))?
            ),
            None => json!({"apiVersion": "v1", "kind": "List", "items": objects}),
        };
        let row = |object: &K| {
            let namespace = object
                .namespace()
                .filter(|_| self.all_namespaces)
                .map(|namespace| ("NAMESPACE", namespace, false));
            let all = namespace
                .into_iter()
                .chain([("NAME", object.name_any(), false)])
                .chain(columns(object));
            all.filter(|(.., wide)| !wide || self.output.is_some())
                .map(|(heading, cell, _)| (heading, cell))
                .unzip()
        };
        match (self.output, objects.first().map(row)) {
            (Some(Format::Json), _) => println!("{document:#}"),
            (Some(Format::Yaml), _) => print!("{}", serde_saphyr::to_string(&document)?),
            (_, None) => eprintln!("No {} found.", K::plural(&())),
            (_, Some::<(Vec<_>, Vec<_>)>((header, _))) => {
                table::print(&header, objects.iter().map(|object| row(object).1).collect())
            }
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
