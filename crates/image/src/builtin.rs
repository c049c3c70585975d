//! The built-in image: a copy of berth's own executable, with what it needs to start.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};
use berth_state::Lock;
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{Endianness, ReadCache};
use serde_json::json;
use tar::EntryType;

use crate::digest::Hashed;
use crate::layer::Expected;
use crate::manifest::Configuration;
use crate::store::{Naming, OrUnusable, Work};
use crate::{Image, Reference, Store};

/// The name of the built-in image.
pub const BUILTIN: &str = "localhost/berth/probe";

/// The label that says which file the image was made from.
const SOURCE: &str = "berth.executable";

const PASSWD: &str = "root:x:0:0::/:/berth\nnobody:x:65534:65534::/:/berth\n";
const GROUP: &str = "root:x:0:\nnobody:x:65534:\n";

impl Store {
    /// The built-in image, made from `executable` unless it already is.
    pub fn builtin(&self, executable: &Path) -> Result<Image, Fault> {
        let unreadable = || format!("cannot make the built-in image from {}", executable.display());
        let file = File::open(executable).or_fault(Code::ImageNotFound, unreadable)?;
        let source = identity(&file).or_fault(Code::ImageNotFound, unreadable)?;
        let reference: Reference = BUILTIN.parse()?;
        let current = || {
            let is_ours = |image: &Image| {
                image.config.labels().as_ref().and_then(|labels| labels.get(SOURCE))
                    == Some(&source)
            };
            self.find_imported(&reference).map(|image| image.filter(is_ours))
        };
        if let Some(image) = current()? {
            return Ok(image);
        }
        // The first pods of a node all come at once, and one copy is enough.
        let lock = self.path("builtin.lock");
        let _alone = Lock::exclusive(&lock).or_unusable(&lock)?;
        if let Some(image) = current()? {
            return Ok(image);
        }

        let libraries = libraries(&file).or_fault(Code::MissingLoader, unreadable)?;
        let work = Work::begin(self)?;
        let tar = work.scratch_path();
        let open = || File::open(&tar);
        write_layer(&tar, file, &libraries).or_unusable(&tar)?;
        let diff_id = open().and_then(|tar| Hashed::new(tar).finish()).or_unusable(&tar)?;
        work.pin(&[diff_id])?;
        if !self.has_layer(diff_id) {
            work.add_layer(open().or_unusable(&tar)?, Expected { blob: None, diff_id })?;
        }
        let configuration = json!({
            "config": {"Entrypoint": ["/berth", "probe"], "Env": ["PATH=/"], "Labels": {SOURCE: source}},
            "rootfs": {"type": "layers", "diff_ids": [diff_id]},
        });
        let configuration = Configuration::parse(configuration.to_string().as_bytes(), 1)?;
        work.add_image(&configuration, Naming { reference, tenant: None, manifest: None })
    }
}

/// Changes when the file is replaced or rewritten. It leaves out the device, which differs for
/// each node that sees the file through an overlay of its own.
fn identity(file: &File) -> io::Result<String> {
    let file = file.metadata()?;
    Ok(format!("{}-{}-{}.{}", file.ino(), file.size(), file.mtime(), file.mtime_nsec()))
}

/// The loader and libraries of a dynamic executable, as a path in the image and one on the host.
fn libraries(executable: &File) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    let Some(loader) = interpreter(executable).map_err(io::Error::other)? else {
        return Ok(Vec::new());
    };
    // Only the loader knows where it would look. It gets the open file, because a path such as
    // /proc/self/exe would mean the loader itself.
    let listing = Command::new(&loader)
        .args(["--list", "/proc/self/fd/0"])
        .env_remove("LD_PRELOAD")
        .stdin(executable.try_clone()?)
        .output()?;
    if !listing.status.success() {
        return Err(io::Error::other(String::from_utf8_lossy(&listing.stderr).trim().to_owned()));
    }
    // The image has no ld.so.cache, but a loader always searches the folder it is installed in.
    let installed = fs::canonicalize(&loader)?;
    let mut files = vec![(loader, installed.clone())];
    for line in String::from_utf8_lossy(&listing.stdout).lines() {
        if let Some((name, found)) = line.trim().split_once(" => ")
            && let Some((path, _address)) = found.rsplit_once(" (")
            && !name.contains('/')
        {
            files.push((installed.with_file_name(name), path.into()));
        }
    }
    Ok(files)
}

fn interpreter(executable: &File) -> object::Result<Option<PathBuf>> {
    let data = ReadCache::new(executable);
    let elf = ElfFile64::<Endianness, _>::parse(&data)?;
    for segment in elf.elf_program_headers() {
        if let Some(path) = segment.interpreter(elf.endian(), &data)? {
            return Ok(Some(String::from_utf8_lossy(path).into_owned().into()));
        }
    }
    Ok(None)
}

fn write_layer(
    tar: &Path,
    mut executable: File,
    libraries: &[(PathBuf, PathBuf)],
) -> io::Result<()> {
    let mut builder = tar::Builder::new(BufWriter::with_capacity(1 << 20, File::create_new(tar)?));
    let mut add = |path: &Path, kind, mode, size, content: &mut dyn Read| {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_size(size);
        builder.append_data(&mut header, path.strip_prefix("/").unwrap_or(path), content)
    };
    add(Path::new("tmp"), EntryType::Directory, 0o1777, 0, &mut io::empty())?;
    for (path, text) in [("etc/passwd", PASSWD), ("etc/group", GROUP)] {
        add(Path::new(path), EntryType::Regular, 0o644, text.len() as u64, &mut text.as_bytes())?;
    }
    io::Seek::rewind(&mut executable)?;
    add(
        Path::new("berth"),
        EntryType::Regular,
        0o755,
        executable.metadata()?.len(),
        &mut executable,
    )?;
    for (path, source) in libraries {
        let mut library = File::open(source)?;
        add(path, EntryType::Regular, 0o755, library.metadata()?.len(), &mut library)?;
    }
    io::Write::flush(&mut builder.into_inner()?)
}
