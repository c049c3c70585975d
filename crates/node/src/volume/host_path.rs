//! A path of the node, checked against the type that the pod expects of it.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, OpenOptionsExt};
use std::path::{Component, Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use k8s_openapi::api::core::v1::HostPathVolumeSource;
use rustix::mount::{self, MountPropagationFlags};

use super::propagation::Need;

pub fn prepare(source: &HostPathVolumeSource) -> Result<PathBuf, Fault> {
    let (path, kind) =
        (PathBuf::from("/").join(&source.path), source.type_.as_deref().unwrap_or_default());
    let shown = path.display();
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Fault::new(
            Code::VolumeSetupFailed,
            format!("the hostPath {shown} must not contain '..'"),
        )
        .fix("write the path in full"));
    }
    if !path.exists() {
        match kind {
            // With no type, it is the stock runtime that makes a missing path.
            "" | "DirectoryOrCreate" => DirBuilder::new().recursive(true).mode(0o755).create(&path),
            "FileOrCreate" => {
                File::options().append(true).create(true).mode(0o644).open(&path).map(drop)
            }
            _ => Ok(()),
        }
        .or_fault(Code::VolumeSetupFailed, || format!("cannot create {shown} on the node"))
        .map_err(|fault| fault.fix("create it or its folder on the node, or correct the path"))?;
    }
    let (noun, is_right): (&str, fn(&fs::FileType) -> bool) = match kind {
        "Directory" | "DirectoryOrCreate" => ("directory", fs::FileType::is_dir),
        "File" | "FileOrCreate" => ("file", fs::FileType::is_file),
        "Socket" => ("socket file", FileTypeExt::is_socket),
        "CharDevice" => ("character device", FileTypeExt::is_char_device),
        "BlockDevice" => ("block device", FileTypeExt::is_block_device),
        _ => return Ok(path),
    };
    let wrong = Fault::new(
        Code::VolumeSetupFailed,
        format!("hostPath type check failed: {shown} is not a {noun}"),
    );
    match fs::metadata(&path) {
        Ok(found) if is_right(&found.file_type()) => Ok(path),
        Ok(_) => Err(wrong.fix("correct the path or its type")),
        Err(error) => Err(wrong
            .caused_by(&error)
            .fix("create it on the node, or use a type that ends in OrCreate")),
    }
}

/// Mounts `/proc` at `view`, with the daemon as process 1. Calico and Cilium enter "the host" by
/// way of that process, and on a node of a local cluster it is the real machine's init.
pub fn show_processes(view: &Path, need: Need) -> io::Result<()> {
    berth_runtime::unmount(view)?;
    fs::create_dir_all(view)?;
    mount::mount_bind_recursive("/proc", view)?;
    // Or the next mount would cover the node's own /proc/1 too.
    mount::mount_change(view, MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    mount::mount_bind("/proc/self", view.join("1"))?;
    need.provide(view)
}
