//! `berth image`: the state folder's image store, which all its nodes share.

use std::fs::File;
use std::io::{IsTerminal, Read};
use std::path::{Path, PathBuf};

use anyhow::Result;
use berth_fault::{Code, Fault, OrFault};
use berth_image::{Image, Listed, PullOptions, Reference, Store};
use berth_vm::disk;
use indicatif::{HumanBytes, HumanDuration};

use crate::{Context, Usage, progress, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Download an image from its registry, or a disk from its URL
    Pull {
        /// The image, such as nginx:1.27
        #[arg(value_name = "REF")]
        reference: Reference,
        #[command(flatten)]
        target: Target,
    },
    /// Load an archive from `docker save`, `podman save` or skopeo, or a VM's disk
    Import {
        /// A Docker or OCI archive, or a qcow2 or raw disk; plain, gzip or zstd; - for standard input
        archive: PathBuf,
        /// Give the image this name instead of the one in the archive, or localhost/FILE for a disk
        #[arg(long, value_name = "REF")]
        name: Option<Reference>,
        #[command(flatten)]
        target: Target,
    },
    /// List the images in the store
    #[command(alias = "ls")]
    List {
        #[command(flatten)]
        target: Target,
    },
    /// Remove an image; containers that use it keep running
    #[command(alias = "rm")]
    Remove {
        /// The image, as `berth image list` names it
        #[arg(value_name = "REF")]
        reference: Reference,
        #[command(flatten)]
        target: Target,
    },
}

#[derive(clap::Args)]
pub struct Target {
    /// The local cluster that needs the image; all of them share one store
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
}

impl Target {
    fn store(&self, context: &Context) -> Result<Store, Fault> {
        let store = context.images()?;
        if let Some(name) = &self.cluster {
            let clusters = std::fs::read_dir(context.state_dir().join("clusters"));
            if !clusters.into_iter().flatten().flatten().any(|entry| entry.file_name() == **name) {
                return Err(Fault::new(
                    Code::ClusterNotFound,
                    format!("there is no cluster {name}"),
                )
                .fix("see the names with `berth cluster list`"));
            }
        }
        Ok(store)
    }
}

pub async fn run(command: Command, context: &Context) -> Result<()> {
    match command {
        Command::Pull { reference, target } => {
            let image = pull(&target.store(context)?, &reference, context).await?;
            println!("Pulled {}", describe(&reference, &image));
        }
        Command::Import { archive, name, target } => {
            let (file, store) = (open(&archive)?, target.store(context)?);
            let import = tokio::task::spawn_blocking(move || import(&store, file, &archive, name));
            for (reference, image) in import.await?.map_err(blame_input)? {
                println!("Imported {}", describe(&reference, &image));
            }
        }
        Command::List { target } => {
            let rows = target.store(context)?.list()?.into_iter().map(row).collect();
            table::print(&["IMAGE", "ID", "SIZE", "TENANT", "ADDED"], rows);
        }
        Command::Remove { reference, target } => {
            target.store(context)?.remove(&reference)?;
            println!("Removed {reference}");
        }
    }
    Ok(())
}

async fn pull(store: &Store, reference: &Reference, context: &Context) -> Result<Image, Fault> {
    if reference.is_builtin() {
        return store.builtin(Path::new("/proc/self/exe"));
    }
    let options = PullOptions {
        disks: Some(disk::check),
        progress: Some(progress::pull_bars()),
        ..context.pull_options()?
    };
    store.pull(berth_tenancy::SYSTEM, reference, &options).await
}

fn import(
    store: &Store,
    file: impl Read,
    path: &Path,
    name: Option<Reference>,
) -> Result<Vec<(Reference, Image)>, Fault> {
    let unreadable = || format!("cannot read {}", path.display());
    let (head, file) = berth_image::peek(file).or_fault(Code::ImageCorrupt, unreadable)?;
    if !disk::is_disk(&head) {
        return store.import(file, name.as_ref());
    }
    let name = name.or_else(|| name_of_disk(path)).ok_or_else(|| {
        Fault::new(Code::InvalidImageName, "the disk needs a name")
            .fix("give it one with `--name`, such as `--name localhost/debian:12`")
    })?;
    store.import_disk(file, &name, disk::check).map(|image| vec![(name, image)])
}

/// `localhost/debian-12` for `Debian-12.qcow2.gz`.
fn name_of_disk(path: &Path) -> Option<Reference> {
    let file = path.file_name()?.to_str()?.to_lowercase();
    let endings = [".gz", ".zst", ".img", ".qcow2", ".raw"];
    let stem = endings.iter().fold(&*file, |name, end| name.strip_suffix(end).unwrap_or(name));
    format!("localhost/{stem}").parse().ok()
}

fn open(archive: &Path) -> Result<Box<dyn Read + Send>, Usage> {
    if archive == Path::new("-") {
        if std::io::stdin().is_terminal() {
            return Err(Usage(
                "pipe an archive in: docker save IMAGE | berth image import -".into(),
            ));
        }
        return Ok(Box::new(std::io::stdin()));
    }
    match File::open(archive) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) => Err(Usage(format!("cannot read {}: {error}", archive.display()))),
    }
}

/// An archive that is damaged or has no name is unreadable input, not a failure of berth's.
fn blame_input(fault: Fault) -> anyhow::Error {
    match fault.code {
        Code::ImageCorrupt | Code::InvalidImageName | Code::VmDiskUnusable => {
            Usage(format!("{fault:#}")).into()
        }
        _ => fault.into(),
    }
}

fn describe(reference: &Reference, image: &Image) -> String {
    format!("{reference} ({}, {})", image.id.short(), HumanBytes(image.size))
}

fn row(Listed { reference, tenant, added, image }: Listed) -> Vec<String> {
    vec![
        reference.to_string(),
        image.id.short(),
        HumanBytes(image.size).to_string(),
        // The uid after its name tells one cluster's tenant from another's.
        tenant.as_deref().and_then(|owner| owner.split('/').next()).unwrap_or("<all>").into(),
        format!("{} ago", HumanDuration(added.elapsed().unwrap_or_default())),
    ]
}
