//! Applying and deleting objects of any kind through an API server.

use std::time::Duration;

use anyhow::Context as _;
use berth_manifest::Document;
use kube::api::{DeleteParams, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::discovery::Scope;
use kube::{Api, Client, ResourceExt};

use crate::Usage;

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
