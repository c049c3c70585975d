//! The shape of a machine, from its pod's resources and annotations. Pure.

use berth_fault::{Code, Fault};
use berth_manifest::vm::{Power, annotation};
use berth_vm::Bus;

use crate::pod::{Desired, Member};
use crate::resources;

const CPU_COUNT: &str = "VirtletVCPUCount";
const CPU_MODEL: &str = "VirtletCPUModel";
const DISK_DRIVER: &str = "VirtletDiskDriver";
const ROOT_SIZE: &str = "VirtletRootVolumeSize";
const UUID: &str = "VirtletSystemUUID";

/// Virtlet's default.
const USUAL_MEMORY: i64 = 1 << 30;

/// No Linux distribution's kernel unpacks itself in less.
const LEAST_MEMORY: i64 = 64 << 20;

/// More would need an IOMMU in the guest.
const MOST_CPUS: u32 = 255;

#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    pub cpus: u32,
    pub mebibytes: u64,
    pub host_model: bool,
    pub bus: Bus,
    pub root_size: Option<u64>,
    pub uuid: Option<String>,
}

impl Settings {
    pub fn of(pod: &Desired, member: &Member, node_memory: i64) -> Result<Self, Fault> {
        let metadata = &pod.pod.metadata;
        Power::of(metadata).map_err(invalid)?;
        // The container's own, or else the pod's; a limit, or else a request.
        let amount = |name| {
            [member.spec.resources.as_ref(), pod.spec().resources.as_ref()]
                .into_iter()
                .find_map(|each| resources::limit(each, name).or(resources::request(each, name)))
        };
        let cpus = read(pod, CPU_COUNT, "a number from 1 to 255", |text| {
            text.parse().ok().filter(|count| (1..=MOST_CPUS).contains(count))
        })?;
        let whole = amount("cpu").unwrap_or(1).cast_unsigned().div_ceil(1000);
        let uuid = |text: &str| {
            let is_hex = text.chars().all(|each| each == '-' || each.is_ascii_hexdigit());
            (is_hex && text.split('-').map(str::len).eq([8, 4, 4, 4, 12])).then(|| text.to_owned())
        };
        let host_model = read(pod, CPU_MODEL, "host-model", |text| {
            matches!(text, "host-model" | "host-passthrough").then_some(())
        })?;
        let bus = read(pod, DISK_DRIVER, "scsi or virtio", |text| match text {
            "scsi" => Some(Bus::Scsi),
            "virtio" => Some(Bus::Virtio),
            _ => None,
        })?;
        Ok(Self {
            cpus: cpus.unwrap_or(u32::try_from(whole).unwrap_or(MOST_CPUS).min(MOST_CPUS)),
            mebibytes: mebibytes(amount("memory").unwrap_or(USUAL_MEMORY), node_memory)?,
            host_model: host_model.is_some(),
            bus: bus.unwrap_or(Bus::Scsi),
            root_size: read(pod, ROOT_SIZE, "a size such as 4Gi", |text| {
                berth_manifest::quantity::parse(text).ok()?.units().try_into().ok()
            })?,
            uuid: read(pod, UUID, "a UUID", uuid)?.or(metadata.uid.as_deref().and_then(uuid)),
        })
    }
}

fn invalid(summary: String) -> Fault {
    Fault::new(Code::VmSettingInvalid, summary).fix("correct the annotation, or remove it")
}

fn read<T>(
    pod: &Desired,
    key: &str,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, Fault> {
    let text = annotation(&pod.pod.metadata, key).filter(|text| !text.is_empty());
    let wrong = |text| invalid(format!("{key} is {text:?}, and not {expected}"));
    text.map(|text| parse(text).ok_or_else(|| wrong(text))).transpose()
}

fn mebibytes(bytes: i64, node_memory: i64) -> Result<u64, Fault> {
    let whole = bytes >> 20;
    if bytes < LEAST_MEMORY {
        let size = if whole > 0 { format!("{whole} MiB") } else { format!("{bytes} bytes") };
        return Err(Fault::new(Code::VmMemoryTooSmall, format!("no guest can boot in {size}"))
            .evidence(format!("berth starts none with less than {} MiB", LEAST_MEMORY >> 20))
            .fix("raise resources.limits.memory: most cloud images need 512Mi"));
    }
    if bytes > node_memory {
        let summary = format!("the node has too little memory for a guest of {whole} MiB");
        return Err(Fault::new(Code::VmMemoryTooSmall, summary)
            .evidence(format!("it has {} MiB in all", node_memory >> 20))
            .fix(
                "lower resources.limits.memory, or request as much, so that the pod goes elsewhere",
            ));
    }
    Ok(whole.cast_unsigned())
}

/// Virtlet's annotations that the pod has, and that mean nothing here.
pub fn ignored(pod: &Desired) -> impl Iterator<Item = &String> {
    let is_read = |key: &str| {
        [CPU_COUNT, CPU_MODEL, DISK_DRIVER, ROOT_SIZE, UUID].contains(&key)
            // The network is always set up by DHCP.
            || key == "VirtletForceDHCPNetworkConfig"
            || berth_manifest::cloud_init::ALL.contains(&key)
    };
    let keys = pod.pod.metadata.annotations.iter().flat_map(|all| all.keys());
    keys.filter(move |key| key.starts_with("Virtlet") && !is_read(key))
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn settings(annotations: Value, resources: Value) -> Result<Settings, String> {
        let pod = json!({
            "metadata": {"annotations": annotations},
            "spec": {"containers": [{"name": "vm", "resources": resources}]},
        });
        let pod = Desired::new(serde_json::from_value(pod).unwrap());
        Settings::of(&pod, &pod.members[0], 8 << 30).map_err(|fault| fault.summary)
    }

    #[test]
    fn resources_size_the_machine() {
        let size = |resources| settings(json!({}), resources).map(|it| (it.cpus, it.mebibytes));
        assert_eq!(size(json!({})), Ok((1, 1024)));
        assert_eq!(size(json!({"requests": {"cpu": "1500m", "memory": "200M"}})), Ok((2, 190)));
        let both = json!({"requests": {"cpu": "1", "memory": "1Gi"}, "limits": {"cpu": "4", "memory": "2Gi"}});
        assert_eq!(size(both), Ok((4, 2048)));
        let refusal = |memory| size(json!({"limits": {"memory": memory}})).unwrap_err();
        assert_eq!(refusal("512m"), "no guest can boot in 1 bytes");
        assert_eq!(refusal("9Gi"), "the node has too little memory for a guest of 9216 MiB");
    }

    #[test]
    fn a_wrong_annotation_is_named() {
        let good = json!({CPU_COUNT: "3", ROOT_SIZE: "4Gi", DISK_DRIVER: "virtio"});
        let good = settings(good, json!({})).unwrap();
        assert_eq!((good.cpus, good.root_size, good.bus), (3, Some(4 << 30), Bus::Virtio));
        for key in [CPU_COUNT, CPU_MODEL, DISK_DRIVER, ROOT_SIZE, UUID, berth_manifest::vm::POWER] {
            let refusal = settings(json!({key: "-1,x"}), json!({})).unwrap_err();
            assert!(refusal.starts_with(&format!("{key} is \"-1,x\", and not ")), "{refusal}");
        }
    }
}
