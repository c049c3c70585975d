//! Which cluster a command is for, if any, and the way to it.

use std::path::{Path, PathBuf};

use hyper_util::client::proxy::matcher::Matcher;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};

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

/// An error with all its causes. Those of kube are reworded, since it prints its own types.
pub fn explain(error: &anyhow::Error) -> String {
    let text = berth_fault::chain(&**error);
    let Some(cause) = error.chain().find_map(|it| it.downcast_ref::<kube::Error>()) else {
        return text;
    };
    let plain = match cause {
        kube::Error::Api(status) => status.message.clone(),
        kube::Error::Service(_) | kube::Error::HyperError(_) => format!(
            "cannot reach the API server: {}; if it is a local cluster's, `berth cluster list` \
             shows whether that has stopped",
            error.root_cause()
        ),
        _ => return text,
    };
    text.replace(&berth_fault::chain(cause), &plain)
}
