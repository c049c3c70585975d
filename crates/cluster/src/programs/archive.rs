//! One tar file with all that a machine needs to install berth with no network.
//!
//! ```text
//! berth               the executable
//! programs/CPU/NAME   the control plane and its tools
//! images/N            image archives, for the pods
//! ```

use std::env::consts::ARCH;
use std::fs::{self, File, Permissions};
use std::io::{self, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault, OrFault};
use berth_image::Store;

use super::{CONTROL_PLANE, Programs, TOOLS};
use crate::Progress;
use crate::files::{self, OrCannot, PUBLIC};

pub struct Archive {
    pub file: PathBuf,
    /// Takes the images.
    pub store: Store,
    /// Where to keep the programs.
    pub cache: PathBuf,
}

impl Archive {
    /// `images` are files that `berth image import` takes.
    pub fn write(file: &Path, programs: &Programs, images: &[PathBuf]) -> Result<(), Fault> {
        let present = CONTROL_PLANE
            .into_iter()
            .chain(TOOLS)
            .filter_map(|name| Some((name, programs.tool(name)?)));
        let mut entries = vec![("berth".into(), crate::process::own_executable()?)];
        entries.extend(present.map(|(name, path)| (format!("programs/{ARCH}/{name}"), path)));
        entries.extend(
            images
                .iter()
                .enumerate()
                .map(|(number, path)| (format!("images/{number}"), path.clone())),
        );
        files::write_tar(file, 0o644, |tar| {
            entries.iter().try_for_each(|(name, path)| {
                let added =
                    File::open(path).and_then(|mut opened| tar.append_file(name, &mut opened));
                added.or_fault(Code::ArchiveUnusable, || {
                    format!("cannot add {} to the archive", path.display())
                })
            })
        })
    }

    /// Also imports the images.
    pub(super) fn unpack(&self, progress: &dyn Fn(Progress)) -> Result<Programs, Fault> {
        progress(Progress::Phase(format!("Unpacking {}", self.file.display())));
        let cache = std::path::absolute(&self.cache).or_cannot("find", &self.cache)?;
        // Another archive gets another folder, so that whatever runs the last one's is restarted.
        let file = self.file.metadata().map_err(|error| self.unusable().caused_by(&error))?;
        let edition =
            berth_state::host_tag(Path::new(&format!("{} {:?}", file.len(), file.modified())));
        super::install(&cache.join(format!("archive-{edition}")), |folder| {
            let other_cpu =
                self.read(folder).map_err(|error| self.unusable().caused_by(&error))??;
            (Programs { folder: folder.into() }).check().map_err(|_| match other_cpu {
                Some(cpu) => {
                    self.unusable().evidence(format!("it is for {cpu}, and this machine is {ARCH}"))
                }
                None => self.unusable().evidence("it has no whole control plane"),
            })
        })
    }

    /// Returns the CPU of any programs that were passed over.
    fn read(&self, folder: &Path) -> io::Result<Result<Option<String>, Fault>> {
        let (mut tar, mut other_cpu) =
            (tar::Archive::new(BufReader::new(File::open(&self.file)?)), None);
        for entry in tar.entries()? {
            let mut entry = entry?;
            let name = entry.path()?.to_string_lossy().into_owned();
            match name.trim_start_matches("./").split('/').collect::<Vec<_>>()[..] {
                _ if !entry.header().entry_type().is_file() => {}
                ["programs", ARCH, program]
                    if CONTROL_PLANE.contains(&program) || TOOLS.contains(&program) =>
                {
                    let mut file = File::create(folder.join(program))?;
                    if io::copy(&mut entry, &mut file)? < entry.size() {
                        return Err(io::Error::other(format!("it ends in the middle of {name}")));
                    }
                    fs::set_permissions(folder.join(program), Permissions::from_mode(PUBLIC))?;
                }
                ["programs", cpu, _] if cpu != ARCH => other_cpu = Some(cpu.into()),
                ["images", _] => {
                    if let Err(fault) = self.store.import(entry, None) {
                        return Ok(Err(
                            fault.evidence(format!("it is {name} in {}", self.file.display()))
                        ));
                    }
                }
                _ => {}
            }
        }
        Ok(Ok(other_cpu))
    }

    fn unusable(&self) -> Fault {
        Fault::new(Code::ArchiveUnusable, format!("cannot use the archive {}", self.file.display()))
            .fix("make one with `berth archive FILE`, on a machine with the same CPU")
    }
}
