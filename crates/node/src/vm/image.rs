//! Finds or fetches the disk that a machine boots.

use berth_vm::disk::{self, Base};

use crate::pod::{Hindrance, Member, Observed, PodContext};
use crate::{blocking, container};

pub struct BootDisk {
    pub name: String,
    pub id: String,
    pub base: Base,
}

/// From a URL, a containerDisk or an import, and leased until the pod's sandbox is removed.
pub async fn obtain(
    pod: &PodContext,
    member: &Member,
    observed: &Observed,
) -> Result<BootDisk, Hindrance> {
    let (reference, image) = container::image::obtain(pod, member, observed).await?;
    let id = image.id.to_string();
    let base = blocking(move || disk::inspect(&disk::find(&image.layers)?)).await?;
    Ok(BootDisk { name: reference.to_string(), id, base })
}
