//! The pods of a Deployment, where there is no controller to make them.

use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Pod, PodTemplateSpec};
use serde_json::json;

use crate::shape::Shape;
use crate::{Kind, defaults, limits};

/// The label that tells the pods of one template from those of the next.
const TEMPLATE_HASH_LABEL: &str = "pod-template-hash";

/// The pods that `deployment` asks for, defaulted, and named `NAME-TEMPLATEHASH-INDEX`.
///
/// Scaling leaves the names of the other pods alone, and a change to the template changes them all.
pub fn replicas(deployment: &Deployment) -> Vec<Pod> {
    let Some(spec) = &deployment.spec else { return Vec::new() };
    let name = deployment.metadata.name.as_deref().unwrap_or_default();
    let hash = template_hash(name, &spec.template);

    let template = spec.template.metadata.clone().unwrap_or_default();
    let mut labels = template.labels.unwrap_or_default();
    labels.insert(TEMPLATE_HASH_LABEL.to_owned(), hash.clone());
    let mut pod = json!({
        "metadata": {
            "namespace": deployment.metadata.namespace,
            "labels": labels,
            "annotations": template.annotations,
        },
        "spec": spec.template.spec,
    });
    defaults::apply(&mut pod, Shape::of(Kind::Pod));
    let pod: Pod = serde_json::from_value(pod).expect("a pod with its defaults is still a pod");

    // A pod's name is its hostname, so the index must fall within 63 characters.
    let stem = format!("{name:.47}");
    let stem = stem.trim_end_matches(['.', '-']);
    (0..spec.replicas.unwrap_or(1).min(limits::REPLICAS))
        .map(|index| {
            let mut pod = pod.clone();
            pod.metadata.name = Some(format!("{stem}-{hash}-{index}"));
            pod
        })
        .collect()
}

/// FNV-1a, spelled out because a hash that changed with a release would replace every pod. It
/// covers the name, so that two long names stay apart once they are cut.
fn template_hash(name: &str, template: &PodTemplateSpec) -> String {
    let mut content = json!([name, template]);
    content.sort_all_objects();
    let hash = content.to_string().bytes().fold(0xcbf2_9ce4_8422_2325_u64, |hash, byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
    });
    spell(hash, 10)
}

/// `number` in the alphabet of Kubernetes' generated names, which cannot form a word.
pub(crate) fn spell(number: u64, length: u32) -> String {
    const ALPHABET: &[u8; 27] = b"bcdfghjklmnpqrstvwxz2456789";
    let digit = |place| (number / 27_u64.pow(place) % 27) as usize;
    (0..length).map(|place| char::from(ALPHABET[digit(place)])).collect()
}
