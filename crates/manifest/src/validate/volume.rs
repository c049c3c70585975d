//! Volumes, the files in them, and mounts.

use super::field::{Field, unique};
use super::format::{DNS_LABEL, FILE_PATH, HOST_PATH, SUB_PATH};
use super::{env, resources};

const HOST_PATH_TYPES: [&str; 8] = [
    "",
    "Directory",
    "DirectoryOrCreate",
    "File",
    "FileOrCreate",
    "Socket",
    "CharDevice",
    "BlockDevice",
];

const FILE_FIELDS: [&str; 5] = [
    "metadata.name",
    "metadata.namespace",
    "metadata.uid",
    "metadata.labels",
    "metadata.annotations",
];

pub(super) fn volume(volume: &Field) {
    volume.get("name").required().matches(DNS_LABEL);
    let sources: Vec<_> = volume.set_fields().filter(|(kind, _)| *kind != "name").collect();
    // There is at least one: a volume without any has become an emptyDir.
    volume.at_most_one(sources.iter().map(|(kind, _)| *kind));
    for (kind, field) in &sources {
        source(kind, field);
    }
}

fn source(kind: &str, source: &Field) {
    let required: &[&str] = match kind {
        "configMap" => &["name"],
        "secret" => &["secretName"],
        "hostPath" => &["path"],
        "persistentVolumeClaim" => &["claimName"],
        "ephemeral" => &["volumeClaimTemplate"],
        "csi" => &["driver"],
        "nfs" => &["server", "path"],
        _ => &[],
    };
    for field in required {
        source.get(field).required();
    }
    if matches!(kind, "configMap" | "secret" | "downwardAPI" | "projected") {
        mode(&source.get("defaultMode"));
    }
    match kind {
        "emptyDir" => resources::not_negative(&source.get("sizeLimit")),
        "hostPath" => {
            source.get("path").matches(HOST_PATH);
            source.get("type").one_of(&HOST_PATH_TYPES);
        }
        "projected" => unique(source.get("sources").items().flat_map(|projection| {
            let kinds = ["configMap", "secret", "downwardAPI"].map(|kind| projection.get(kind));
            kinds
                .into_iter()
                .flat_map(|kind| kind.get("items").items())
                .map(|item| item.get("path"))
        })),
        _ => {}
    }
}

pub(super) fn projection(projection: &Field) {
    projection.at_most_one(projection.set_fields().map(|(kind, _)| kind));
    for (kind, source) in projection.set_fields() {
        match kind {
            "configMap" | "secret" => _ = source.get("name").required(),
            "serviceAccountToken" => {
                source.get("path").required().matches(FILE_PATH);
                source.get("expirationSeconds").within(600..=1 << 32);
            }
            _ => {}
        }
    }
}

pub(super) fn key_to_path(item: &Field) {
    item.get("key").required();
    file(item);
}

pub(super) fn downward_file(item: &Field) {
    file(item);
    item.exactly_one_of(&["fieldRef", "resourceFieldRef"]);
    env::field_selector(&item.get("fieldRef"), &FILE_FIELDS);
    let resource = item.get("resourceFieldRef");
    if resource.is_set() {
        resource.get("containerName").required();
    }
}

pub(super) fn mount(mount: &Field) {
    mount.get("name").required();
    mount.get("mountPath").required();
    let (path, expression) = (mount.get("subPath"), mount.get("subPathExpr"));
    path.matches(SUB_PATH);
    expression.matches(SUB_PATH);
    if path.is_set() {
        expression.forbidden("cannot be used together with subPath");
    }
    mount.get("mountPropagation").one_of(&["None", "HostToContainer", "Bidirectional"]);
    let recursive = mount.get("recursiveReadOnly");
    recursive.one_of(&["Disabled", "IfPossible", "Enabled"]);
    if !recursive.is("Disabled") && !mount.get("readOnly").is(true) {
        recursive.forbidden("needs readOnly: true");
    }
}

fn file(item: &Field) {
    item.get("path").required().matches(FILE_PATH);
    mode(&item.get("mode"));
}

fn mode(mode: &Field) {
    if mode.number().is_some_and(|mode| !(0..=0o777).contains(&mode)) {
        mode.refuse("must be from 0 to 0777; octal needs its leading 0, and JSON needs decimal");
    }
}
