//! A machine's drives: first planned, which only reads, and then made.

use std::os::unix::fs::lchown;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_state::{Durability, Record};
use berth_vm::disk::{self, Format};
use berth_vm::{Access, Drive, Medium};
use serde::{Deserialize, Serialize};

use super::jail::{self, Share};
use super::settings::Settings;
use super::{cloud_init, image, volumes};
use crate::blocking;
use crate::pod::{Hindrance, Member, Observed, PodContext};
use crate::volume::Volumes;

type Chore = Box<dyn FnOnce() -> Result<(), Fault> + Send>;

#[derive(Default)]
pub struct Disks {
    /// The root first.
    pub drives: Vec<Drive>,
    pub shares: Vec<Share>,
    /// What a persistent root is to grow to before it boots.
    pub root_size: Option<u64>,
    chores: Vec<Chore>,
}

/// What the root overlay lies on. It is written once the overlay is whole.
#[derive(Serialize, Deserialize)]
struct Origin {
    /// As the spec named it.
    image: String,
    name: String,
    id: String,
    base: PathBuf,
}

impl Record for Origin {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Durable;
}

impl Disks {
    /// Also returns the image's name and id, for the status.
    pub async fn plan(
        pod: &PodContext,
        member: &Member,
        settings: &Settings,
        volumes: &Volumes,
        observed: &Observed,
    ) -> Result<(Self, (String, String)), Hindrance> {
        let mut disks = Self::default();
        let (root, others) = volumes::attached(pod, member, volumes).await?;
        let mut identity = (member.image().to_owned(), String::new());
        disks.root_size = root.as_ref().and_then(|root| root.size(settings.root_size));
        match root {
            None => identity = disks.add_overlay(pod, member, settings, observed).await?,
            Some(root) if root.has_disk() => root.add_to(&mut disks, None)?,
            Some(root) => {
                let boot = image::obtain(pod, member, observed).await?;
                root.add_to(&mut disks, Some(boot.base))?;
                identity = (boot.name, boot.id);
            }
        }
        others.into_iter().try_for_each(|volume| volume.add_to(&mut disks, None))?;

        // In memory, since it may hold what came from Secrets.
        let (seed, path) =
            (cloud_init::seed(pod, member).await?, pod.folder.machine_memory().join("seed"));
        let medium = Medium::file(disks.share(&path, "seed", false), Format::Raw);
        disks.add("cloud-init", medium, Access::Disc);
        disks.later(move || seed.write(&path).and_then(|()| hand_over(&path)));
        Ok((disks, identity))
    }

    /// The overlay lasts as long as the pod names the same image, whatever that name comes to mean.
    async fn add_overlay(
        &mut self,
        pod: &PodContext,
        member: &Member,
        settings: &Settings,
        observed: &Observed,
    ) -> Result<(String, String), Hindrance> {
        let folder = pod.folder.machine_disks();
        let (path, record) = (folder.join("root.qcow2"), folder.join("root.json"));
        let read = record.clone();
        let known = blocking(move || {
            let origin = Origin::load(&read)
                .or_fault(Code::StateUnusable, || "cannot tell what the VM's root disk lies on")?;
            Ok::<_, Fault>(origin.map(|it| (disk::inspect(&it.value.base), it.value)))
        });
        let (base, identity) = match known.await? {
            Some((Ok(base), origin)) if origin.image == member.image() => {
                (base, (origin.name, origin.id))
            }
            known => {
                let boot = image::obtain(pod, member, observed).await?;
                let is_new = known.is_none_or(|(_, origin)| origin.id != boot.id);
                let origin = Origin {
                    image: member.image().into(),
                    name: boot.name.clone(),
                    id: boot.id.clone(),
                    base: boot.base.path.clone(),
                };
                let (base, path, size) = (boot.base.clone(), path.clone(), settings.root_size);
                self.later(move || {
                    let unwritable = || "cannot write the VM's root disk";
                    if is_new {
                        (berth_state::remove_tree(&record).and(berth_state::remove_tree(&path)))
                            .or_fault(Code::StateUnusable, unwritable)?;
                        disk::overlay(&base, &path, size)?;
                        hand_over(&path)?;
                    }
                    origin.save(&record).or_fault(Code::StateUnusable, unwritable)
                });
                (boot.base, (boot.name, boot.id))
            }
        };
        let backing = Some(Medium::file(self.share(&base.path, "base", false), base.format));
        let medium = Medium::file(self.share(&path, "root", true), Format::Qcow2);
        self.drives.push(Drive {
            serial: "root".into(),
            medium,
            backing,
            access: Access::Writable,
        });
        Ok(identity)
    }

    pub(super) fn add(&mut self, serial: &str, medium: Medium, access: Access) {
        self.drives.push(Drive { serial: serial.into(), medium, backing: None, access });
    }

    /// Returns where QEMU finds `source`.
    pub(super) fn share(&mut self, source: &Path, name: &str, writable: bool) -> PathBuf {
        let target = Path::new("/vm").join(name);
        let share =
            Share { source: source.into(), target: target.clone(), writable, is_device: false };
        self.shares.push(share);
        target
    }

    pub(super) fn later(&mut self, chore: impl FnOnce() -> Result<(), Fault> + Send + 'static) {
        self.chores.push(Box::new(chore));
    }

    /// Blocks on the disk.
    pub fn make(self) -> Result<(), Fault> {
        self.chores.into_iter().try_for_each(|chore| chore())
    }
}

/// Gives a disk to QEMU's user. It follows no symlink, since a pod may have written the folder.
pub(super) fn hand_over(path: &Path) -> Result<(), Fault> {
    lchown(path, Some(jail::USER), Some(jail::USER))
        .or_fault(Code::VmDiskUnusable, || format!("cannot give {} to QEMU's user", path.display()))
}
