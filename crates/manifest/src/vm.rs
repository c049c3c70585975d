//! How a pod says that it is a virtual machine, and what may be asked of one.
//!
//! Requests are annotations and answers are conditions, so that the right to patch a pod is the
//! right to control its machine.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use k8s_openapi::api::core::v1::{EmptyDirVolumeSource, Pod, PodSpec, Volume, VolumeDevice};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

pub const RUNTIME_CLASS: &str = "vm";

/// The annotation, and its value, that make a pod a VM under Virtlet.
pub const TARGET_RUNTIME: (&str, &str) = ("kubernetes.io/target-runtime", "virtlet.cloud");

/// The annotation that holds a [`Power`].
pub const POWER: &str = "berth/vm-power";

/// The annotation that holds an [`Action`]. Each new value is carried out once.
pub const ACTION: &str = "berth/vm-action";

/// The condition whose reason is the [`Power`] that the machine has reached, or why it has none.
pub const RUNNING_CONDITION: &str = "berth/VmRunning";

/// The condition whose message is the last [`ACTION`], a colon, and what came of it.
pub const ACTION_CONDITION: &str = "berth/VmAction";

/// The reason for which a stopped machine's container waits.
pub const STOPPED: &str = "VmStopped";

const LONGEST_NAME: usize = 63;

pub fn annotation<'a>(metadata: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    metadata.annotations.as_ref()?.get(key).map(|value| value.trim())
}

pub fn is_vm(pod: &Pod) -> bool {
    pod.spec.as_ref().is_some_and(|spec| has_class(spec) || is_virtlet(&pod.metadata, spec))
}

pub fn has_class(spec: &PodSpec) -> bool {
    spec.runtime_class_name.as_deref() == Some(RUNTIME_CLASS)
}

fn is_virtlet(metadata: &ObjectMeta, spec: &PodSpec) -> bool {
    let (key, value) = TARGET_RUNTIME;
    spec.runtime_class_name.is_none() && annotation(metadata, key) == Some(value)
}

/// Rewrites Virtlet's ways of saying things as ours. Leaves a pod of containers alone.
pub fn normalize(metadata: &ObjectMeta, spec: &mut PodSpec) {
    if is_virtlet(metadata, spec) {
        spec.runtime_class_name = Some(RUNTIME_CLASS.into());
    }
    if !has_class(spec) {
        return;
    }
    for volume in spec.volumes.iter_mut().flatten() {
        let Some(size) = scratch_disk_size(volume) else { continue };
        let source = EmptyDirVolumeSource { size_limit: Some(size), medium: None };
        (volume.flex_volume, volume.empty_dir) = (None, Some(source));
        // Virtlet attaches one whether or not the container names it.
        for container in &mut spec.containers {
            let name = volume.name.clone();
            let device = VolumeDevice { device_path: format!("/dev/{name}"), name };
            container.volume_devices.get_or_insert_default().push(device);
        }
    }
}

/// The capacity of one of Virtlet's `qcow2` flexVolumes, in which a bare number is mebibytes.
fn scratch_disk_size(volume: &Volume) -> Option<Quantity> {
    let flex = volume.flex_volume.as_ref()?;
    let options: &BTreeMap<_, _> = flex.options.as_ref()?;
    if flex.driver != "virtlet/flexvolume_driver" || options.get("type")? != "qcow2" {
        return None;
    }
    let capacity = options.get("capacity").map_or("1024", |capacity| capacity.trim());
    let number = capacity.trim_end_matches(char::is_alphabetic);
    let unit = match &capacity[number.len()..] {
        "B" | "bytes" => "",
        "KB" => "k",
        "k" | "K" | "KiB" => "Ki",
        "MB" => "M",
        "" | "M" | "MiB" => "Mi",
        "GB" => "G",
        "G" | "GiB" => "Gi",
        "TB" => "T",
        "T" | "TiB" => "Ti",
        _ => return None,
    };
    Some(Quantity(format!("{}{unit}", number.trim().parse::<u64>().ok()?)))
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Power {
    #[default]
    Running,
    Paused,
    Stopped,
}

impl Power {
    /// What the pod asks for.
    pub fn of(metadata: &ObjectMeta) -> Result<Self, String> {
        let Some(asked) = annotation(metadata, POWER) else { return Ok(Self::Running) };
        let mut all = [Self::Running, Self::Paused, Self::Stopped].into_iter();
        all.find(|power| power.name().eq_ignore_ascii_case(asked))
            .ok_or_else(|| format!("{POWER} is {asked:?}, and not Running, Paused or Stopped"))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "Running",
            Self::Paused => "Paused",
            Self::Stopped => "Stopped",
        }
    }
}

/// Written as its words. Anything after a `#` only tells one request from the last.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Reboot,
    Snapshot(String),
    /// With no name, to the newest.
    Restore(Option<String>),
    DeleteSnapshot(String),
}

impl FromStr for Action {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let request = text.split('#').next().unwrap_or_default();
        match request.split_whitespace().collect::<Vec<_>>()[..] {
            ["reboot"] => Ok(Self::Reboot),
            ["snapshot", name] => snapshot_name(name).map(Self::Snapshot),
            ["restore"] => Ok(Self::Restore(None)),
            ["restore", name] => snapshot_name(name).map(Some).map(Self::Restore),
            ["delete-snapshot", name] => snapshot_name(name).map(Self::DeleteSnapshot),
            _ => {
                Err("an action is reboot, snapshot NAME, restore [NAME] or delete-snapshot NAME"
                    .into())
            }
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Reboot => write!(f, "reboot"),
            Self::Snapshot(name) => write!(f, "snapshot {name}"),
            Self::Restore(None) => write!(f, "restore"),
            Self::Restore(Some(name)) => write!(f, "restore {name}"),
            Self::DeleteSnapshot(name) => write!(f, "delete-snapshot {name}"),
        }
    }
}

/// It begins with a letter, because QEMU can take a number for another snapshot's id.
pub fn snapshot_name(name: &str) -> Result<String, String> {
    let is_allowed = |each: char| each.is_ascii_alphanumeric() || "-_.".contains(each);
    let is_good = name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.len() <= LONGEST_NAME
        && name.chars().all(is_allowed);
    is_good.then(|| name.into()).ok_or_else(|| {
        format!(
            "a snapshot's name begins with a letter, and has at most {LONGEST_NAME} letters, \
            digits, dashes, dots and underscores"
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_action_reads_back_as_it_is_written() {
        for action in [Action::Reboot, Action::Restore(None), Action::Snapshot("v1.2".into())] {
            assert_eq!(format!("{action} #a7").parse(), Ok(action));
        }
        for wrong in ["", "reboot now", "snapshot", "snapshot 1", "restore a,b", "halt"] {
            assert!(wrong.parse::<Action>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn virtlets_pod_becomes_a_plain_one() {
        let disk = |capacity: &str| {
            let options = json!({"type": "qcow2", "capacity": capacity});
            json!({"name": "data", "flexVolume": {"driver": "virtlet/flexvolume_driver", "options": options}})
        };
        let pod = json!({
            "metadata": {"annotations": {"kubernetes.io/target-runtime": "virtlet.cloud"}},
            "spec": {"containers": [{"name": "vm"}], "volumes": [disk("1024MB"), disk("lots")]},
        });
        let pod: Pod = serde_json::from_value(pod).unwrap();
        assert!(is_vm(&pod));
        let mut spec = pod.spec.unwrap();
        normalize(&pod.metadata, &mut spec);
        let spec = json!(spec);
        assert_eq!(spec["runtimeClassName"], "vm");
        assert_eq!(spec["volumes"][0], json!({"name": "data", "emptyDir": {"sizeLimit": "1024M"}}));
        assert_eq!(spec["volumes"][1], disk("lots"));
        assert_eq!(spec["containers"][0]["volumeDevices"][0]["name"], "data");
    }
}
