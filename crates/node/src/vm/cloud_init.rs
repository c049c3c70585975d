//! What a pod tells its guest's cloud-init.

use berth_fault::Fault;
use berth_manifest::vm::annotation;
use berth_vm::seed::Seed;

use crate::pod::{Member, PodContext};

pub async fn seed(pod: &PodContext, _: &Member) -> Result<Seed, Fault> {
    let text = |key| annotation(&pod.desired.pod.metadata, key).unwrap_or_default();
    Ok(Seed {
        instance_id: pod.key.uid.clone(),
        hostname: pod.hostname(),
        ssh_keys: text("VirtletSSHKeys").lines().map(String::from).collect(),
        user_data: text("VirtletCloudInitUserDataScript").into(),
        ..Seed::default()
    })
}
