//! Which cluster a command is for, if any, and applying manifests to it.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context as _;
use berth_manifest::Document;
use hyper_util::client::proxy::matcher::Matcher;
use kube::api::{DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::discovery::Scope;
use kube::{Api, Client, Config, ResourceExt};

use crate::{Context, Usage, tenants};

/// With no cluster named, a command speaks to what `berth run` started.
#[derive(clap::Args)]
pub struct Place {
    /// A local cluster
    #[arg(long, value_name = "NAME", conflicts_with = "kubeconfig")]
    cluster: Option<String>,
    /// Any cluster [default: $KUBECONFIG]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// A tenant of that cluster [default: system]
    #[arg(long, value_name = "NAME", value_parser = tenants::name)]
    pub tenant: Option<String>,
    /// The namespace [default: the kubeconfig's, or "default"]
    #[arg(short, long)]
    namespace: Option<String>,
}

impl Place {
    pub fn is_local(&self) -> bool {
        self.cluster.is_none()
            && self.kubeconfig.is_none()
            && std::env::var_os("KUBECONFIG").is_none_or(|paths| paths.is_empty())
    }

    pub fn names_cluster(&self) -> bool {
        self.cluster.is_some() || self.kubeconfig.is_some() || self.tenant.is_some()
    }

    pub fn names_namespace(&self) -> bool {
        self.namespace.is_some()
    }

    pub fn local_namespace(&self) -> &str {
        self.namespace.as_deref().unwrap_or("default")
    }

    /// A client whose default namespace is the one that the command is for.
    pub async fn client(&self, context: &Context) -> anyhow::Result<Option<Client>> {
        match self.is_remote()? {
            true => self.connect(context).await.map(Some),
            false => Ok(None),
        }
    }

    pub fn is_remote(&self) -> Result<bool, Usage> {
        match self.is_local()
            && self.tenant.as_deref().is_some_and(|it| it != berth_tenancy::SYSTEM)
        {
            true => Err(Usage::needs_cluster("tenants")),
            false => Ok(!self.is_local()),
        }
    }

    /// With no cluster named, this is the one in `~/.kube/config`.
    pub async fn connect(&self, context: &Context) -> anyhow::Result<Client> {
        self.connect_to(self.tenant.as_deref(), context).await
    }

    /// The same for `tenant`. With `None`, it is whoever the kubeconfig is for.
    pub async fn connect_to(
        &self,
        tenant: Option<&str>,
        context: &Context,
    ) -> anyhow::Result<Client> {
        let mut config = match (&self.cluster, &self.kubeconfig) {
            (Some(name), _) => {
                config(Some(&berth_cluster::kubeconfig_path(context.state_dir(), name)?)).await?
            }
            (None, path) => config(path.as_deref()).await?,
        };
        if let Some(tenant) = tenant.filter(|&tenant| tenant != berth_tenancy::SYSTEM) {
            config = configure(tenants::kubeconfig(&config.try_into()?, tenant).await?).await?;
        }
        if let Some(namespace) = &self.namespace {
            config.default_namespace.clone_from(namespace);
        }
        Ok(config.try_into()?)
    }
}

/// Reads the kubeconfig at `path`, or those that `KUBECONFIG` names.
pub async fn config(path: Option<&Path>) -> Result<Config, Usage> {
    configure(
        path.map_or_else(Kubeconfig::read, Kubeconfig::read_from)
            .map_err(|error| unusable(&error))?,
    )
    .await
}

fn unusable(error: &dyn std::error::Error) -> Usage {
    Usage(format!("cannot use the kubeconfig: {}", berth_fault::chain(error)))
}

pub async fn configure(file: Kubeconfig) -> Result<Config, Usage> {
    let names_proxy = file
        .clusters
        .iter()
        .flat_map(|each| &each.cluster)
        .any(|cluster| cluster.proxy_url.is_some());
    let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default())
        .await
        .map_err(|error| unusable(&error))?;
    // kube takes HTTPS_PROXY whatever the server's address. kubectl heeds NO_PROXY, and never
    // sends loopback to a proxy that the kubeconfig itself does not name.
    let loopback = matches!(config.cluster_url.host(), Some("127.0.0.1" | "localhost" | "[::1]"));
    if !names_proxy && (loopback || Matcher::from_env().intercept(&config.cluster_url).is_none()) {
        config.proxy_url = None;
    }
    Ok(config)
}

/// An object of any kind, and where it goes.
struct Placed {
    api: Api<DynamicObject>,
    object: DynamicObject,
    /// As kubectl prints it: `deployment.apps/web`.
    label: String,
}

async fn place(client: &Client, document: &Document) -> anyhow::Result<Placed> {
    let origin = &document.origin;
    let object: DynamicObject = serde_json::from_value(document.value.clone())
        .map_err(|error| Usage(format!("{origin}: {error}")))?;
    let kind = object.types.as_ref().and_then(|types| GroupVersionKind::try_from(types).ok());
    let (kind, name) = kind.zip(object.metadata.name.as_ref()).ok_or_else(|| {
        Usage(format!("{origin}: an object needs apiVersion, kind and metadata.name"))
    })?;
    let (resource, capabilities) = kube::discovery::pinned_kind(client, &kind)
        .await
        .with_context(|| format!("{origin}: cannot find {} in the cluster", kind.kind))?;
    let api = match (capabilities.scope, object.namespace()) {
        (Scope::Cluster, _) => Api::all_with(client.clone(), &resource),
        (Scope::Namespaced, Some(namespace)) => {
            Api::namespaced_with(client.clone(), &namespace, &resource)
        }
        (Scope::Namespaced, None) => Api::default_namespaced_with(client.clone(), &resource),
    };
    let label = format!(
        "{}/{name}",
        format!("{}.{}", kind.kind.to_lowercase(), kind.group).trim_end_matches('.')
    );
    Ok(Placed { api, object, label })
}

fn refusal(document: &Document, error: kube::Error) -> anyhow::Error {
    match error {
        kube::Error::Api(status) if matches!(status.code, 400 | 422 | 500) => {
            Usage(format!("{}: {}", document.origin, status.message)).into()
        }
        kube::Error::Api(status) => anyhow::anyhow!("{}: {}", document.origin, status.message),
        error => error.into(),
    }
}

/// The kinds that another object cannot be admitted without.
const PREREQUISITES: [&str; 4] = ["Namespace", "ServiceAccount", "PriorityClass", "RuntimeClass"];

/// A kind that was defined a moment ago takes a moment more to be served.
async fn place_when_served(client: &Client, document: &Document) -> anyhow::Result<Placed> {
    for _ in 0..50 {
        match place(client, document).await {
            Err(error) if is_unknown_kind(&error) => {
                tokio::time::sleep(Duration::from_millis(100)).await
            }
            placed => return placed,
        }
    }
    place(client, document).await
}

fn is_unknown_kind(error: &anyhow::Error) -> bool {
    match error.downcast_ref() {
        Some(kube::Error::Api(status)) => status.code == 404,
        other => matches!(other, Some(kube::Error::Discovery(_))),
    }
}

/// Tries every object first, so that a mistake in the last does not leave the others applied.
pub async fn apply(client: &Client, documents: &[Document]) -> anyhow::Result<()> {
    let params = PatchParams::apply("berth").force().validation_strict();
    let brings = |kind: &str| documents.iter().any(|document| document.value["kind"] == kind);
    for document in documents {
        // Its kind or its namespace may be one that these very files make.
        let Placed { api, object, .. } = match place(client, document).await {
            Err(error) if is_unknown_kind(&error) && brings("CustomResourceDefinition") => continue,
            placed => placed?,
        };
        match api.patch(&object.name_any(), &params.clone().dry_run(), &Patch::Apply(&object)).await
        {
            Err(kube::Error::Api(status))
                if matches!(status.code, 403 | 404) && PREREQUISITES.into_iter().any(brings) => {}
            tried => drop(tried.map_err(|error| refusal(document, error))?),
        }
    }
    for document in documents {
        let Placed { api, object, label } = place_when_served(client, document).await?;
        api.patch(&object.name_any(), &params, &Patch::Apply(&object))
            .await
            .map_err(|error| refusal(document, error))?;
        println!("{label} applied");
    }
    Ok(())
}

/// False if any object was not there.
pub async fn delete(
    client: &Client,
    documents: &[Document],
    grace: Option<u32>,
) -> anyhow::Result<bool> {
    let params = DeleteParams { grace_period_seconds: grace, ..DeleteParams::background() };
    let mut all_found = true;
    for document in documents {
        let Placed { api, object, label } = match place(client, document).await {
            // It went with its definition.
            Err(error) if is_unknown_kind(&error) => continue,
            placed => placed?,
        };
        match api.delete(&object.name_any(), &params).await {
            Ok(_) => println!("{label} deleted"),
            Err(kube::Error::Api(status)) if status.code == 404 => {
                eprintln!("{label} not found");
                all_found = false;
            }
            Err(error) => return Err(refusal(document, error)),
        }
    }
    Ok(all_found)
}
