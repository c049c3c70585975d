//! berth's manifests are applied at every start, so that an upgrade reaches them. A few of their
//! fields are only first values, and must not undo what has been chosen since.

use kube::ResourceExt;
use kube::api::{DynamicObject, ListParams};

/// Gives `object` the choices that the cluster has made about it.
pub async fn keep(api: &kube::Api<DynamicObject>, object: &mut DynamicObject) -> kube::Result<()> {
    let kind = object.types.as_ref().map(|types| types.kind.clone()).unwrap_or_default();
    match kind.as_str() {
        "StorageClass" | "IngressClass" => {
            let mark = format!("{}.kubernetes.io/is-default-class", kind.to_lowercase());
            keep_default(object, &mark, &api.list(&ListParams::default()).await?.items);
        }
        "Deployment" => {
            if let Some(found) = api.get_opt(&object.name_any()).await? {
                object.data["spec"]["replicas"] = found.data["spec"]["replicas"].clone();
            }
        }
        _ => {}
    }
    Ok(())
}

/// A class keeps the mark that it has. A new one is the default only if no other is.
fn keep_default(class: &mut DynamicObject, mark: &str, existing: &[DynamicObject]) {
    let value = |class: &DynamicObject| class.annotations().get(mark).cloned();
    let is_taken = existing.iter().any(|other| value(other).as_deref() == Some("true"));
    let kept = match existing.iter().find(|found| found.metadata.name == class.metadata.name) {
        Some(found) => value(found),
        None => value(class).filter(|_| !is_taken),
    };
    match kept {
        Some(kept) => class.annotations_mut().insert(mark.into(), kept),
        None => class.annotations_mut().remove(mark),
    };
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_start_never_takes_the_default_back() {
        let class = |&(name, value): &(&str, Option<&str>)| -> DynamicObject {
            let annotations = value.map(|value| json!({"mark": value}));
            let metadata = json!({"name": name, "annotations": annotations});
            serde_json::from_value(json!({"metadata": metadata})).unwrap()
        };
        let applied = |existing: &[_]| {
            let mut ours = class(&("ours", Some("true")));
            keep_default(&mut ours, "mark", &Vec::from_iter(existing.iter().map(class)));
            ours.annotations().get("mark").cloned().unwrap_or_default()
        };
        assert_eq!(applied(&[("theirs", Some("false"))]), "true");
        assert_eq!(applied(&[("ours", Some("true"))]), "true");
        assert_eq!(applied(&[("ours", Some("false"))]), "false");
        assert_eq!(applied(&[("ours", None)]), "");
        assert_eq!(applied(&[("theirs", Some("true"))]), "");
    }
}
