//! A pod's volumes as disks. A folder holds one, a file or a block device is one, and the files of
//! a Secret or a ConfigMap are written into one.
//!
//! A folder is shared with QEMU whole, so that what another pod has put in it is opened only by
//! QEMU, in its jail.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_vm::disk::{self, Base, Format};
use berth_vm::{Access, Medium};

use super::disks::{Disks, hand_over};
use super::jail::{self, Share};
use crate::pod::{Member, PodContext};
use crate::volume::{self, Volumes};
use crate::{blocking, resources};

/// A folder's disk, by its format. KubeVirt has the same name for a raw one.
const NAMES: [(Format, &str); 2] = [(Format::Qcow2, "disk.qcow2"), (Format::Raw, "disk.img")];

/// For a folder whose volume names no size.
const USUAL_SIZE: u64 = 1 << 30;

/// Every pod gets this one unasked, and a token on a disk would never be renewed.
const AUTOMATIC_TOKEN: &str = "kube-api-access-";

/// A device counts as blank if it begins with this many zeros.
const HEAD: usize = 1 << 20;

pub struct Attached {
    name: String,
    path: PathBuf,
    read_only: bool,
    kind: Kind,
}

enum Kind {
    /// They go into this image.
    Files(PathBuf),
    Folder {
        found: Option<Format>,
        size: Option<u64>,
    },
    /// A file or a block device. Only a root's format is ever taken from its contents.
    Whole {
        is_device: bool,
        found: Option<Format>,
    },
}

/// The persistent root, if there is one, and the others in the order of the pod's volumes.
pub async fn attached(
    pod: &PodContext,
    member: &Member,
    volumes: &Volumes,
) -> Result<(Option<Attached>, Vec<Attached>), Fault> {
    let (mut root, mut others) = (None, Vec::new());
    for volume in pod.desired.spec().volumes.iter().flatten() {
        let name = volume.name.clone();
        let place = volumes.get(&name).filter(|_| !name.starts_with(AUTOMATIC_TOKEN));
        let Some(place) = place.cloned() else { continue };
        let mut devices = member.spec.volume_devices.iter().flatten();
        let is_root = devices.any(|device| device.name == name && device.device_path == "/");
        let mut mounts = member.spec.volume_mounts.iter().flatten();
        let read_only = place.read_only
            || mounts.any(|mount| mount.name == name && mount.read_only == Some(true));
        if is_root && read_only {
            let summary = format!("the volume {name:?} is read-only, and cannot be the VM's root");
            return Err(Fault::new(Code::VmSettingInvalid, summary).fix("use a writable claim"));
        }
        let path = place.path.clone();
        let mut kind = match volume::holds_files(volume) {
            true => Kind::Files(pod.folder.machine_memory().join(format!("volume.{name}"))),
            false => blocking(move || examine(&path, is_root))
                .await
                .or_fault(Code::VolumeSetupFailed, || format!("cannot read the volume {name:?}"))?,
        };
        if let Kind::Folder { size, .. } = &mut kind {
            let limit = volume.empty_dir.as_ref().and_then(|folder| folder.size_limit.clone());
            let asked = limit.or(volume::claimed_size(pod, volume).await?);
            *size = asked.and_then(|size| resources::amount("storage", &size).try_into().ok());
        }
        let attached = Attached { name, path: place.path, read_only, kind };
        if is_root { root = Some(attached) } else { others.push(attached) }
    }
    Ok((root, others))
}

fn examine(path: &Path, is_root: bool) -> io::Result<Kind> {
    let kind = fs::metadata(path)?.file_type();
    if kind.is_dir() {
        let found = NAMES.iter().find(|(_, name)| path.join(name).symlink_metadata().is_ok());
        return Ok(Kind::Folder { found: found.map(|&(format, _)| format), size: None });
    }
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is no folder, file or block device"));
    }
    let mut found = Some(Format::Raw);
    if is_root {
        let mut head = Vec::new();
        File::open(path)?.take(HEAD as u64).read_to_end(&mut head)?;
        found = match head.starts_with(b"QFI\xfb") {
            true => Some(Format::Qcow2),
            false => found.filter(|_| head.iter().any(|&byte| byte != 0)),
        };
    }
    Ok(Kind::Whole { is_device: kind.is_block_device(), found })
}

impl Attached {
    pub fn has_disk(&self) -> bool {
        matches!(
            self.kind,
            Kind::Folder { found: Some(_), .. } | Kind::Whole { found: Some(_), .. }
        )
    }

    /// The size that its disk is to have. Only one in a folder can be given any.
    pub fn size(&self, asked: Option<u64>) -> Option<u64> {
        match self.kind {
            Kind::Folder { size, .. } => asked.or(size),
            _ => None,
        }
    }

    /// One that has no disk yet gets a copy of `original`, or else a blank one.
    pub fn add_to(self, disks: &mut Disks, original: Option<Base>) -> Result<(), Fault> {
        let Self { name, path, read_only, kind } = self;
        let (within, writable) = (format!("volumes/{name}"), !read_only);
        let new_format = original.as_ref().map_or(Format::Qcow2, |base| base.format);
        let medium = match kind {
            Kind::Files(image) => {
                let (shared, label) = (disks.share(&image, &within, false), name.clone());
                disks.later(move || write_files(&path, &image, &label));
                Medium::file(shared, Format::Raw)
            }
            Kind::Folder { found: None, .. } if read_only => {
                let summary = format!("the volume {name:?} is read-only, and holds no disk");
                return Err(Fault::new(Code::VmDiskUnusable, summary)
                    .fix("put a disk.qcow2 or a raw disk.img in it, or make it writable"));
            }
            Kind::Folder { found, size } => {
                let format = found.unwrap_or(new_format);
                let file = NAMES[usize::from(format == Format::Raw)].1;
                let shared = disks.share(&path, &within, writable).join(file);
                let file = path.join(file);
                if writable {
                    disks.later(move || provide(&path, &file, original, size));
                }
                Medium::file(shared, format)
            }
            Kind::Whole { is_device, found } => {
                let target = Path::new(if is_device { "/dev" } else { "/vm" }).join(within);
                if !is_device {
                    check_owner(&path, writable)?;
                }
                disks.shares.push(Share {
                    source: path.clone(),
                    target: target.clone(),
                    writable,
                    is_device,
                });
                if let Some(base) = original {
                    disks.later(move || fill(&path, &base, is_device));
                }
                Medium { path: target, format: found.unwrap_or(new_format), is_device }
            }
        };
        disks.add(&name, medium, if read_only { Access::ReadOnly } else { Access::Writable });
        Ok(())
    }
}

/// Makes the disk `file`, unless `folder` has it.
fn provide(
    folder: &Path,
    file: &Path,
    original: Option<Base>,
    size: Option<u64>,
) -> Result<(), Fault> {
    // Two pods may have one claim.
    let lock = || File::open(folder).and_then(|it| Ok(it.try_lock().map(|()| it)?));
    let _turn =
        lock().or_fault(Code::VmDiskUnusable, || format!("{} is in use", folder.display()))?;
    match original {
        _ if file.symlink_metadata().is_ok() => {}
        Some(base) => disk::copy(&base, file, None)?,
        None => disk::blank(file, size.unwrap_or(USUAL_SIZE))?,
    }
    hand_over(file)
}

/// A file of the node's keeps its owner.
fn check_owner(path: &Path, writable: bool) -> Result<(), Fault> {
    let needed = if writable { 0o6 } else { 0o4 };
    let allows =
        |found: &fs::Metadata| found.uid() == jail::USER || found.mode() & needed == needed;
    if fs::metadata(path).as_ref().is_ok_and(allows) {
        return Ok(());
    }
    let summary = format!("QEMU's user may not use {}", path.display());
    Err(Fault::new(Code::VmDiskUnusable, summary)
        .fix(format!("give it to the user {}", jail::USER)))
}

/// Copies `base` onto a blank device. Its head goes last, so that half a copy still looks blank.
fn fill(path: &Path, base: &Base, is_device: bool) -> Result<(), Fault> {
    let copy = || {
        let (mut from, mut to) = (File::open(&base.path)?, File::options().write(true).open(path)?);
        let room = to.seek(io::SeekFrom::End(0))?;
        if is_device && room < base.size {
            return Err(io::Error::other(format!("it has {room} bytes, of {}", base.size)));
        }
        let mut head = Vec::new();
        (&mut from).take(HEAD as u64).read_to_end(&mut head)?;
        to.seek(io::SeekFrom::Start(head.len() as u64))?;
        io::copy(&mut from, &mut to)?;
        to.sync_all()?;
        to.write_all_at(&head, 0)?;
        to.sync_all()
    };
    copy().or_fault(Code::VmDiskUnusable, || format!("cannot copy the image to {}", path.display()))
}

fn write_files(folder: &Path, image: &Path, label: &str) -> Result<(), Fault> {
    let files = volume::read_files(folder)
        .or_fault(Code::VolumeSetupFailed, || format!("cannot read the volume {label:?}"))?;
    let files = files.into_iter().map(|(path, file)| (path.to_string_lossy().into(), file.bytes));
    berth_vm::seed::files(image, label, &BTreeMap::from_iter(files))?;
    hand_over(image)
}
