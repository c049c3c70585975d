//! `berth apply` and `berth delete`.

mod cluster;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use berth_manifest::arktos::{self, Converted, KeyPair};
use berth_manifest::{Document, Errors, FieldPath, Located, Object, ObjectKey};
use berth_node::source::files::Outcome;
use berth_tenancy::SYSTEM;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use crate::local::{self, Daemon};
use crate::remote::Place;
use crate::{Context, Usage, reach, tenants};

#[derive(clap::Args)]
pub struct Files {
    /// Manifest files or folders, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true, num_args = 1..)]
    pub paths: Vec<PathBuf>,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    pub place: Place,
}

#[derive(clap::Args)]
#[group(skip)]
pub struct DeleteArgs {
    #[command(flatten)]
    pub objects: Args,
    /// Seconds between SIGTERM and SIGKILL [default: each pod's own]
    #[arg(long, value_name = "SECONDS")]
    grace_period: Option<u32>,
    /// Succeed even if an object is not there
    #[arg(long)]
    ignore_not_found: bool,
}

impl Files {
    /// The documents, with Arktos's made plain.
    pub fn read(&self) -> anyhow::Result<Converted> {
        Ok(arktos::convert(berth_manifest::read(&self.paths)?)?)
    }

    /// The same for `berth run`, which has no tenants.
    fn read_for_here(&self) -> anyhow::Result<Converted> {
        let converted = self.read()?;
        match converted.needs_tenants.is_empty() {
            true => Ok(converted),
            false => Err(Errors::from(converted.needs_tenants).into()),
        }
    }

    /// The objects, once it is known that this machine can run all of them.
    pub fn runnable(&self, namespace: &str) -> anyhow::Result<Vec<Object>> {
        let Converted { documents, warnings, key_pairs, .. } = self.read_for_here()?;
        let objects = berth_manifest::objects(&documents, namespace)?;
        for Located { value, origin } in &objects {
            let (prefix, metadata, spec) = match value {
                Object::Pod(pod) => ("spec", pod.metadata.clone(), pod.spec.clone()),
                Object::Deployment(deployment) => {
                    let template = deployment.spec.clone().unwrap_or_default().template;
                    ("spec.template.spec", template.metadata.unwrap_or_default(), template.spec)
                }
                _ => continue,
            };
            let mut spec = spec.unwrap_or_default();
            berth_manifest::vm::normalize(&metadata, &mut spec);
            if let Some(unsupported) = berth_node::source::files::unsupported_field(&spec) {
                let field = FieldPath::default().join(prefix).join(&unsupported.field);
                let document = documents.iter().find(|document| document.origin == *origin);
                let origin = document.map_or(origin.clone(), |document| document.locate(&field));
                return Err(Usage(format!(
                    "{origin}: {field}: berth cannot honour this field: {}",
                    unsupported.reason
                ))
                .into());
            }
        }
        warnings.iter().chain(key_pairs.iter().map(|pair| &pair.warning)).for_each(warn);
        Ok(objects.into_iter().map(|located| located.value).collect())
    }
}

pub fn warn(warning: &berth_manifest::Error) {
    eprintln!("warning: {warning}");
}

/// Only a cluster that says so lacks the Secret: the user may have no right to ask.
async fn is_missing(client: &Client, pair: &KeyPair) -> bool {
    let namespace = pair.namespace.as_deref().unwrap_or(client.default_namespace());
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    matches!(secrets.get_metadata_opt(&pair.name).await, Ok(None))
}

/// The documents of one tenant. With `None`, it is whoever the kubeconfig is for.
type Batch = (Option<String>, Vec<Document>);

/// Those of `system` come first, since they may make the other tenants.
fn by_tenant(place: &Place, converted: &mut Converted) -> Result<Vec<Batch>, Usage> {
    let mut batches = BTreeMap::<_, Vec<_>>::new();
    for (document, named) in converted.documents.drain(..).zip(&converted.tenants) {
        if let Some((named, flag)) =
            named.as_ref().zip(place.tenant.as_ref()).filter(|(a, b)| a != b)
        {
            let origin = document.locate(&FieldPath::default().join("metadata.tenant"));
            return Err(Usage(format!(
                "{origin}: metadata.tenant is {named:?}, but --tenant is {flag:?}"
            )));
        }
        let tenant = named.clone().or(place.tenant.clone()).filter(|tenant| tenant != SYSTEM);
        batches.entry(tenant).or_default().push(document);
    }
    Ok(batches.into_iter().collect())
}

async fn apply_there(
    place: &Place,
    mut converted: Converted,
    context: &Context,
) -> anyhow::Result<()> {
    let (system, batches) =
        (place.connect_to(None, context).await?, by_tenant(place, &mut converted)?);
    let brings = |tenant: &str| {
        let mut objects = batches.iter().flat_map(|(_, documents)| documents).map(|it| &it.value);
        objects.any(|object| object["kind"] == "Tenant" && object["metadata"]["name"] == tenant)
    };
    for tenant in batches.iter().flat_map(|(tenant, _)| tenant).filter(|tenant| !brings(tenant)) {
        tenants::find(&system, tenant).await?;
    }
    converted.warnings.iter().for_each(warn);
    for (tenant, documents) in &batches {
        if let Some(tenant) = tenant.as_ref().filter(|tenant| brings(tenant)) {
            tenants::await_ready(&system, tenant).await?;
        }
        let client = place.connect_to(tenant.as_deref(), context).await?;
        for pair in converted.key_pairs.iter().filter(|_| batches.len() == 1) {
            if is_missing(&client, pair).await {
                warn(&pair.warning);
            }
        }
        cluster::apply(&client, documents).await?;
    }
    Ok(())
}

/// False if any object was not there.
async fn delete_there(
    place: &Place,
    mut converted: Converted,
    grace: Option<u32>,
    context: &Context,
) -> anyhow::Result<bool> {
    let mut all_found = true;
    for (tenant, documents) in by_tenant(place, &mut converted)?.into_iter().rev() {
        let client = place.connect_to(tenant.as_deref(), context).await?;
        all_found &= cluster::delete(&client, &documents, grace).await?;
    }
    Ok(all_found)
}

fn print_outcomes(outcomes: &[(ObjectKey, Outcome)]) {
    for (key, outcome) in outcomes {
        match outcome {
            Outcome::Created => println!("{key} created"),
            Outcome::Configured => println!("{key} configured"),
            Outcome::Unchanged => println!("{key} unchanged"),
            Outcome::Deleted => println!("{key} deleted"),
            Outcome::NotFound => eprintln!("{key} not found"),
        }
    }
}

pub async fn apply(args: Args, context: &Context) -> anyhow::Result<()> {
    match args.place.is_remote()? {
        true => apply_there(&args.place, args.files.read()?, context).await,
        false => apply_here(args.files.runnable(args.place.local_namespace())?, context).await,
    }
}

pub async fn apply_here(objects: Vec<Object>, context: &Context) -> anyhow::Result<()> {
    local::warn_of_firewall(context).await?;
    let outcomes = Daemon::start(context).await?.client.apply(objects, false).await;
    local::retire_if_idle(context).await?;
    let outcomes = outcomes?;
    print_outcomes(&outcomes);
    reach::tell(&outcomes, context).await
}

pub async fn delete(args: DeleteArgs, context: &Context) -> anyhow::Result<ExitCode> {
    let Args { files, place } = args.objects;
    let all_found = match place.is_remote()? {
        true => delete_there(&place, files.read()?, args.grace_period, context).await?,
        false => {
            let documents = files.read_for_here()?.documents;
            let objects = berth_manifest::objects(&documents, place.local_namespace())?;
            let outcomes = delete_here(
                objects.iter().map(|object| object.value.key()).collect(),
                args.grace_period,
                context,
            )
            .await?;
            print_outcomes(&outcomes);
            outcomes.iter().all(|(_, outcome)| *outcome == Outcome::Deleted)
        }
    };
    Ok(if all_found || args.ignore_not_found { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Returns once the objects' pods are gone, and with the last of them the daemon.
pub async fn delete_here(
    keys: Vec<ObjectKey>,
    grace: Option<u32>,
    context: &Context,
) -> anyhow::Result<Vec<(ObjectKey, Outcome)>> {
    let Some(client) = local::existing(context).await? else {
        return Ok(keys.into_iter().map(|key| (key, Outcome::NotFound)).collect());
    };
    let outcomes = client.delete(keys, grace.map(i64::from)).await?;
    local::retire_if_idle(context).await?;
    Ok(outcomes)
}
