//! The volumes that berth cannot provide.

use k8s_openapi::api::core::v1::{PodSpec, Volume};

use crate::key::is_plain_name;
use crate::pod::support::{NOT_A_NAME, Unsupported, first, within};

pub fn in_volume(volume: &Volume) -> Option<Unsupported> {
    const SUPPORTED: [&str; 7] =
        ["name", "emptyDir", "hostPath", "configMap", "secret", "downwardAPI", "projected"];
    let fields = serde_json::to_value(volume).ok()?;
    if let Some(field) =
        fields.as_object()?.keys().find(|field| !SUPPORTED.contains(&field.as_str()))
    {
        return Some(Unsupported {
            field: field.clone(),
            reason: "berth has no driver for this kind of volume",
        });
    }
    let medium = volume.empty_dir.as_ref().and_then(|folder| folder.medium.as_deref());
    first([
        (!is_plain_name(&volume.name), "name", NOT_A_NAME),
        (
            !matches!(medium, None | Some("" | "Memory")),
            "emptyDir.medium",
            "berth offers no huge pages",
        ),
    ])
    .or_else(|| {
        within("projected.sources", volume.projected.as_ref()?.sources.as_ref(), |source| {
            first([
                (
                    source.cluster_trust_bundle.is_some(),
                    "clusterTrustBundle",
                    "berth projects no trust bundles",
                ),
                (source.pod_certificate.is_some(), "podCertificate", "it is an alpha field"),
            ])
        })
    })
}

/// The first field that only an API server can give a meaning.
pub fn needs_control_plane(spec: &PodSpec) -> Option<Unsupported> {
    const NEEDS_ONE: &str = "it needs a control plane, which berth cluster create makes";
    within("volumes", spec.volumes.as_ref(), |volume| {
        within("projected.sources", volume.projected.as_ref()?.sources.as_ref(), |source| {
            first([(source.service_account_token.is_some(), "serviceAccountToken", NEEDS_ONE)])
        })
    })
}
