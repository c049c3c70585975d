//! Where glibc's and musl's loaders look for a library, and in what order.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

use super::libraries::Loaded;
use super::root::Root;

const MAX_CACHE: u64 = 4 << 20;
const MAX_CONFIG: u64 = 16 << 10;
/// musl's loader is its whole C library, and answers to these names.
const PARTS_OF_MUSL: [&str; 7] =
    ["libc.", "libpthread.", "librt.", "libm.", "libdl.", "libutil.", "libxnet."];

pub fn is_musl(interpreter: &Path) -> bool {
    musl_cpu(interpreter).is_some()
}

fn musl_cpu(interpreter: &Path) -> Option<&str> {
    interpreter.file_name()?.to_str()?.strip_prefix("ld-musl-")?.split('.').next()
}

pub struct Search<'a> {
    pub musl: bool,
    library_path: Option<&'a str>,
    cache: HashMap<String, Vec<PathBuf>>,
    defaults: Vec<PathBuf>,
    /// What `$LIB` may stand for. Each distribution builds its own value into the loader.
    lib: Vec<String>,
}

impl<'a> Search<'a> {
    pub fn new(
        root: &Root,
        library_path: Option<&'a str>,
        program: &Loaded,
        loader: &Loaded,
    ) -> io::Result<Self> {
        let cpu = program.elf.cpu;
        let multiarch = cpu.multiarch_folder().map(|folder| format!("lib/{folder}"));
        let sized = if cpu.wide { "lib64" } else { "lib32" };
        let lib: Vec<_> = multiarch.into_iter().chain([sized.into(), "lib".into()]).collect();
        let interpreter = program.elf.interpreter.as_deref().unwrap_or(&loader.path);
        if let Some(cpu) = musl_cpu(interpreter) {
            let prefix = interpreter.ancestors().nth(2).unwrap_or(Path::new("/"));
            let list = root.read(&prefix.join(format!("etc/ld-musl-{cpu}.path")), MAX_CONFIG)?;
            let list = list.as_deref().unwrap_or(b"/lib:/usr/local/lib:/usr/lib");
            let list = String::from_utf8_lossy(list);
            let folders = list.split([':', '\n']).filter(|folder| !folder.is_empty());
            let defaults = folders.map(PathBuf::from).collect();
            return Ok(Self { musl: true, library_path, cache: HashMap::new(), defaults, lib });
        }
        let cache = root.read(Path::new("/etc/ld.so.cache"), MAX_CACHE)?;
        let cache = cache.as_deref().and_then(parse_cache).unwrap_or_default();
        let usual = lib.iter().flat_map(|lib| ["/", "/usr"].map(|top| Path::new(top).join(lib)));
        let mut defaults: Vec<_> = usual.collect();
        // A loader with a prefix of its own, as under Nix, searches there.
        let home = loader.path.parent().filter(|home| !defaults.iter().any(|known| known == home));
        defaults.extend(home.map(PathBuf::from));
        Ok(Self { musl: false, library_path, cache, defaults, lib })
    }

    pub fn is_built_in(&self, name: &str) -> bool {
        self.musl && PARTS_OF_MUSL.iter().any(|part| name.starts_with(part))
    }

    /// The paths to try for `name`. `chain` runs from the file that needs it back to the program.
    pub fn candidates<'s>(
        &'s self,
        name: &'s str,
        chain: &'s [&Loaded],
    ) -> Box<dyn Iterator<Item = PathBuf> + 's> {
        let (asker, program) = (chain[0], chain[chain.len() - 1]);
        if name.contains('/') {
            return Box::new(self.expand(Some(name), asker));
        }
        let given = self.expand(self.library_path, program);
        let file = move |folder: PathBuf| folder.join(name);
        let defaults = self.defaults.iter().cloned().map(file);
        if self.musl {
            let inherited = chain.iter().flat_map(|file| {
                self.expand(file.elf.runpath.as_deref().or(file.elf.rpath.as_deref()), file)
            });
            return Box::new(given.chain(inherited).map(file).chain(defaults));
        }
        // RUNPATH serves only the file that has it, and turns RPATH off.
        let inherited = (chain.iter())
            .filter(|file| asker.elf.runpath.is_none() && file.elf.runpath.is_none())
            .flat_map(|file| self.expand(file.elf.rpath.as_deref(), file));
        let own = self.expand(asker.elf.runpath.as_deref(), asker);
        let cached = self.cache.get(name).into_iter().flatten().cloned();
        Box::new(inherited.chain(given).chain(own).map(file).chain(cached).chain(defaults))
    }

    fn expand<'s>(
        &'s self,
        list: Option<&'s str>,
        owner: &'s Loaded,
    ) -> impl Iterator<Item = PathBuf> + 's {
        let origin = owner.path.parent().unwrap_or(Path::new("/")).to_string_lossy();
        let entries = list.into_iter().flat_map(|list| list.split(':'));
        entries.filter(|entry| !entry.is_empty()).flat_map(move |entry| {
            let entry = entry.replace("${ORIGIN}", "$ORIGIN").replace("${LIB}", "$LIB");
            let entry = entry.replacen("$ORIGIN", &origin, 1);
            let values = if entry.contains("$LIB") { self.lib.len() } else { 1 };
            self.lib[..values].iter().map(move |lib| entry.replace("$LIB", lib).into())
        })
    }
}

/// The paths of each name in `ld.so.cache`. Before glibc 2.32, a table in an older format comes
/// first.
fn parse_cache(file: &[u8]) -> Option<HashMap<String, Vec<PathBuf>>> {
    let number = |bytes: &[u8], at: usize| {
        usize::try_from(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?)).ok()
    };
    let cache = match file.starts_with(b"ld.so-1.7.0") {
        true => file.get(number(file, 12)?.checked_mul(12)?.checked_add(16 + 7)? & !7..)?,
        false => file,
    };
    let string = |at| {
        let rest = cache.get(at..)?;
        let length = rest.iter().take(512).position(|&byte| byte == 0)?;
        str::from_utf8(&rest[..length]).ok()
    };
    let count = number(cache.strip_prefix(b"glibc-ld.so.cache1.1")?, 0)?;
    let mut paths: HashMap<String, Vec<PathBuf>> = HashMap::new();
    for entry in cache.get(48..)?.chunks_exact(24).take(count.min(32_768)) {
        let (name, path) = (string(number(entry, 4)?)?, string(number(entry, 8)?)?);
        paths.entry(name.into()).or_default().push(path.into());
    }
    Some(paths)
}

/// The folders that `ld.so.conf` names. The loader never reads it: `ldconfig` does, for the cache.
pub fn configured_folders(root: &Root) -> io::Result<Vec<PathBuf>> {
    let mut files = vec![PathBuf::from("/etc/ld.so.conf")];
    let mut folders = Vec::new();
    // A file may include itself.
    for _ in 0..64 {
        let Some(file) = files.pop() else { break };
        let text = root.read(&file, MAX_CONFIG)?.unwrap_or_default();
        for line in String::from_utf8_lossy(&text).lines() {
            let line = line.split('#').next().unwrap_or_default().trim();
            match line.strip_prefix("include").map(str::trim) {
                Some(pattern) => files.extend(matching(root, &file.with_file_name(pattern))?),
                None if line.starts_with('/') => folders.push(line.into()),
                None => {}
            }
        }
    }
    Ok(folders)
}

/// The files that fit `pattern`, whose last name may hold one `*`.
fn matching(root: &Root, pattern: &Path) -> io::Result<Vec<PathBuf>> {
    let halves = pattern.file_name().and_then(|name| name.to_str()?.split_once('*'));
    let (Some(folder), Some((start, end))) = (pattern.parent(), halves) else {
        return Ok(vec![pattern.into()]);
    };
    let fits = |name: &String| name.starts_with(start) && name.ends_with(end);
    Ok(root.list(folder)?.into_iter().filter(fits).map(|name| folder.join(name)).collect())
}
