//! The volumes that berth cannot provide.

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::{PersistentVolumeSpec, PodSpec, Volume};

use crate::key::is_plain_name;
use crate::pod::support::{NOT_A_NAME, Unsupported, first, within};

pub fn in_volume(volume: &Volume) -> Option<Unsupported> {
    const KNOWN: &str = "name configMap downwardAPI emptyDir ephemeral hostPath image \
        persistentVolumeClaim projected secret";
    if let Some(driver) = other_driver(volume, KNOWN) {
        return Some(driver);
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

pub fn in_persistent_volume(name: &str, spec: &PersistentVolumeSpec) -> Result<(), Fault> {
    const KNOWN: &str = "accessModes capacity claimRef hostPath local mountOptions nodeAffinity \
        persistentVolumeReclaimPolicy storageClassName volumeAttributesClassName volumeMode";
    let has_options = spec.mount_options.as_ref().is_some_and(|options| !options.is_empty());
    let is_block = spec.volume_mode.as_deref() == Some("Block");
    let found = other_driver(spec, KNOWN).or(first([
        (is_block, "volumeMode", "berth attaches block volumes only to VMs"),
        (has_options, "mountOptions", "berth binds the folder as the node has mounted it"),
    ]));
    let Some(Unsupported { field, reason }) = found else { return Ok(()) };
    let summary = format!("berth cannot honour spec.{field} of the PersistentVolume {name:?}");
    Err(Fault::new(Code::UnsupportedPodField, summary)
        .evidence(reason)
        .fix("use a plain local or hostPath volume, or run the pod on another kind of node"))
}

/// Each kind of volume is a field, so any field but the `known` ones is a kind that berth lacks.
fn other_driver(source: &impl serde::Serialize, known: &str) -> Option<Unsupported> {
    let fields = serde_json::to_value(source).ok()?;
    let field =
        fields.as_object()?.keys().find(|field| known.split(' ').all(|one| one != *field))?;
    Some(Unsupported {
        field: field.clone(),
        reason: "berth has no driver for this kind of volume",
    })
}

/// The first field that only an API server can give a meaning.
pub fn needs_control_plane(spec: &PodSpec) -> Option<Unsupported> {
    const NEEDS_ONE: &str = "it needs a control plane, which berth cluster create makes";
    within("volumes", spec.volumes.as_ref(), |volume| {
        first([
            (volume.persistent_volume_claim.is_some(), "persistentVolumeClaim", NEEDS_ONE),
            (volume.ephemeral.is_some(), "ephemeral", NEEDS_ONE),
        ])
        .or_else(|| {
            within("projected.sources", volume.projected.as_ref()?.sources.as_ref(), |source| {
                first([(source.service_account_token.is_some(), "serviceAccountToken", NEEDS_ONE)])
            })
        })
    })
}
