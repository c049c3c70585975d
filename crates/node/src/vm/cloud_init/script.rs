//! The script by which a guest mounts the pod's volumes and learns its environment. Pure.

use std::fmt::Write;

use k8s_openapi::api::core::v1::Container;
use serde_json::json;

use crate::container::environment::Environment;

const FUNCTIONS: &str = include_str!("functions.sh");

/// Virtlet's place for it.
const ENVIRONMENT: &str = "/etc/cloud/environment";

pub fn write(container: &Container, environment: &Environment) -> String {
    let mut script = FUNCTIONS.to_owned();
    let mut call = |words: &[&str]| {
        let quoted = words[1..].iter().map(|word| format!(" '{}'", word.replace('\'', r"'\''")));
        _ = writeln!(script, "{}{}", words[0], String::from_iter(quoted));
    };
    let variables = environment.0.iter().map(|(name, value)| format!("{name}={value}\n"));
    call(&["berth_write", ENVIRONMENT, &String::from_iter(variables)]);
    for device in container.volume_devices.iter().flatten().filter(|it| it.device_path != "/") {
        call(&["berth_link", &device.name, &device.device_path]);
    }
    let mut mounts: Vec<_> = container.volume_mounts.iter().flatten().collect();
    // So that none covers one beneath it.
    mounts.sort_by_key(|mount| mount.mount_path.len());
    for mount in mounts {
        let expanded = mount.sub_path_expr.as_ref().map(|text| environment.expand(text));
        let part = expanded.as_ref().or(mount.sub_path.as_ref()).map_or("", String::as_str);
        call(&["berth_mount", &mount.name, &mount.mount_path, part]);
    }
    script
}

/// Has cloud-init run `script` early in every boot, whatever the user data says.
pub fn vendor_data(script: &str) -> String {
    // A persistent root meets a new MAC address in each pod.
    let config = "updates: {network: {when: [boot]}}";
    let parts = json!([
        {"type": "text/cloud-config", "content": config},
        {"type": "text/cloud-boothook", "content": script},
    ]);
    format!("#cloud-config-archive\n{parts}\n")
}
