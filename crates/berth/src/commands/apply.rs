//! `berth apply` and `berth delete`.

use std::path::PathBuf;
use std::process::ExitCode;

use berth_manifest::arktos::{self, Converted, KeyPair};
use berth_manifest::{FieldPath, Located, Object, ObjectKey};
use berth_node::source::files::Outcome;
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client};

use crate::local::{self, Daemon};
use crate::remote::{self, Place};
use crate::{Context, Usage, reach};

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

    /// The objects, once it is known that this machine can run all of them.
    pub fn runnable(&self, namespace: &str) -> anyhow::Result<Vec<Object>> {
        let Converted { documents, warnings, key_pairs } = self.read()?;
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

async fn apply_there(client: &Client, converted: Converted) -> anyhow::Result<()> {
    converted.warnings.iter().for_each(warn);
    for pair in &converted.key_pairs {
        if is_missing(client, pair).await {
            warn(&pair.warning);
        }
    }
    remote::apply(client, &converted.documents).await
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
    match args.place.client(context).await? {
        Some(client) => apply_there(&client, args.files.read()?).await,
        None => apply_here(args.files.runnable(args.place.local_namespace())?, context).await,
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
    let documents = files.read()?.documents;
    let all_found = match place.client(context).await? {
        Some(client) => remote::delete(&client, &documents, args.grace_period).await?,
        None => {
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
