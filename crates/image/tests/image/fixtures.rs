//! Small images, a store to put them in, and ways to look at the result.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};

use berth_fault::{Code, Fault};
use berth_image::{Digest, Image, Keychain, Progress, PullOptions, Reference, Registries, Store};
use berth_rig::images::Layout;
use berth_rig::{require, run, scratch, sh};
use serde_json::{Value, json};
use tar::EntryType;

use crate::server::{Request, serve};

pub const APP: &str = "localhost/app:1";
/// The address that [`Node::guest`] may not dial.
pub const BARRED: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

/// A layer, written entry by entry with no check on what the entries say.
pub struct Layer(tar::Builder<Vec<u8>>);

impl Layer {
    pub fn new() -> Self {
        Self(tar::Builder::new(Vec::new()))
    }

    pub fn file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        self.entry(path, EntryType::Regular, content.as_ref(), |_| ())
    }

    pub fn folder(self, path: &str, mode: u32) -> Self {
        self.entry(path, EntryType::Directory, b"", |header| header.set_mode(mode))
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(path, EntryType::Symlink, b"", |header| {
            header.set_link_name_literal(target).unwrap()
        })
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(path, EntryType::Link, b"", |header| {
            header.set_link_name_literal(target).unwrap()
        })
    }

    /// PAX records for the next entry.
    pub fn pax(mut self, records: &[(&str, &[u8])]) -> Self {
        self.0.append_pax_extensions(records.iter().copied()).unwrap();
        self
    }

    pub fn entry(
        mut self,
        path: &str,
        kind: EntryType,
        content: &[u8],
        adjust: impl FnOnce(&mut tar::Header),
    ) -> Self {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(kind);
        header.set_mode(0o644);
        header.set_mtime(1_000_000_000);
        header.set_size(content.len() as u64);
        adjust(&mut header);
        header.set_cksum();
        self.0.append(&header, content).unwrap();
        self
    }

    pub fn bytes(self) -> Vec<u8> {
        self.0.into_inner().unwrap()
    }
}

/// An image named [`APP`], assembled by umoci.
pub fn layout(layers: impl IntoIterator<Item = Layer>) -> Layout {
    let folder = scratch();
    let layout = Layout::new(&folder.join("layout"), APP);
    for layer in layers {
        fs::write(folder.join("layer.tar"), layer.bytes()).unwrap();
        layout.add_layer(&folder.join("layer.tar"));
    }
    layout
}

pub fn save(layout: &Layout) -> PathBuf {
    let archive = scratch().join("image.tar");
    layout.save(&archive);
    archive
}

/// An archive of an image whose one file, `/content`, holds `content`.
pub fn archive_of(content: impl AsRef<[u8]>) -> PathBuf {
    save(&layout([Layer::new().file("content", content)]))
}

/// What the image of [`archive_of`] holds.
pub fn content(image: &Image) -> String {
    fs::read_to_string(image.layers.last().unwrap().join("content")).unwrap()
}

/// Text that gzip can only halve.
pub fn noise(bytes: usize) -> String {
    (0..bytes / 64).map(|index| Digest::of(&index.to_le_bytes()).hex()).collect()
}

pub fn name(text: &str) -> Reference {
    text.parse().unwrap()
}

pub fn skopeo(arguments: &[&str]) -> String {
    run(require("skopeo", "skopeo")
        .args(["--insecure-policy", "--tmpdir"])
        .arg(scratch())
        .args(arguments))
}

/// The manifest that a registry serves for `image`.
pub fn manifest(image: &str) -> (Digest, Value) {
    let raw = skopeo(&["inspect", "--raw", "--tls-verify=false", &format!("docker://{image}")]);
    (Digest::of(raw.as_bytes()), serde_json::from_str(&raw).unwrap())
}

/// Serves an image of one `layer`, said to be `diff_id`, and returns its name. `blob` gets each
/// request for the layer.
pub fn forged(
    layer: Value,
    diff_id: Digest,
    blob: impl Fn(Request) + Send + Sync + 'static,
) -> String {
    let configuration = json!({"rootfs": {"diff_ids": [diff_id]}}).to_string();
    let id = Digest::of(configuration.as_bytes());
    let config = json!({"digest": id, "size": configuration.len()});
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": [layer]}).to_string();
    let host = serve(move |request| match &request.line {
        line if line.contains("/manifests/") => request.respond("200 OK", &manifest),
        line if line.ends_with(&id.hex()) => request.respond("200 OK", &configuration),
        _ => blob(request),
    });
    format!("{host}/forged")
}

/// A store, and the options and progress of its pulls.
pub struct Node {
    pub folder: PathBuf,
    pub store: Store,
    pub options: PullOptions,
    pub progress: Arc<Mutex<Vec<Progress>>>,
}

impl Node {
    pub fn new() -> Self {
        Self::at(&scratch().join("images"))
    }

    /// Pulls as a guest, and takes any file for a disk.
    pub fn guest() -> Self {
        let mut node = Self::new();
        node.options.guest = Some(Arc::new(|address| (address == BARRED).then_some("test")));
        node.options.disks = Some(|_| Ok(()));
        node
    }

    pub fn at(folder: &Path) -> Self {
        let progress: Arc<Mutex<Vec<_>>> = Arc::default();
        let log = progress.clone();
        let report = Arc::new(move |step| log.lock().unwrap().push(step));
        let options = PullOptions { progress: Some(report), ..PullOptions::default() };
        Self { folder: folder.into(), store: Store::open(folder).unwrap(), options, progress }
    }

    pub fn with_registries(mut self, yaml: &str) -> Self {
        let path = self.folder.with_file_name("registries.yaml");
        fs::write(&path, yaml).unwrap();
        self.options.registries = Registries::load(&path).unwrap();
        self
    }

    /// Adds a pull secret for `key`.
    pub fn with_login(mut self, key: &str, login: Value) -> Self {
        let config = json!({"auths": {key: login}}).to_string();
        self.options.keychain.extend(Keychain::from_docker_config(config.as_bytes()).unwrap());
        self
    }

    pub fn import(&self, archive: &Path) -> Result<Image, Fault> {
        Ok(self.store.import(File::open(archive).unwrap(), None)?.remove(0).1)
    }

    pub fn pull(&self, image: &str) -> Result<Image, Fault> {
        self.pull_as("system", image)
    }

    pub fn pull_as(&self, tenant: &str, image: &str) -> Result<Image, Fault> {
        block_on(self.store.pull(tenant, &name(image), &self.options))
    }

    pub fn find(&self, tenant: &str, image: &str) -> Option<Image> {
        self.store.find(tenant, &name(image)).unwrap()
    }

    /// How many entries one of the store's folders has.
    pub fn count(&self, folder: &str) -> usize {
        fs::read_dir(self.folder.join(folder)).unwrap().count()
    }

    pub fn steps(&self, wanted: impl Fn(&Progress) -> bool) -> usize {
        self.progress.lock().unwrap().iter().filter(|step| wanted(step)).count()
    }

    #[track_caller]
    pub fn assert_empty(&self) {
        assert_eq!(["names", "layers", "work"].map(|folder| self.count(folder)), [0; 3]);
    }
}

pub fn block_on<T>(future: impl Future<Output = T> + Send) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

/// Checks that `outcome` is a fault with this code and a fix, which says `words` somewhere.
#[track_caller]
pub fn assert_fault<T: std::fmt::Debug>(
    outcome: Result<T, Fault>,
    code: Code,
    words: &str,
) -> Fault {
    let fault = outcome.unwrap_err();
    assert!(fault.code == code && fault.to_string().contains(words), "{:?}: {fault}", fault.code);
    assert!(fault.fix.is_some(), "{fault}");
    fault
}

/// Mounts an image as a container would get it.
pub fn mount(image: &Image) -> PathBuf {
    let at = scratch();
    let lower: Vec<_> = image.layers.iter().rev().map(|layer| layer.to_str().unwrap()).collect();
    let options = format!("lowerdir={},upperdir=upper,workdir=work,volatile", lower.join(":"));
    inside(&at, &format!("mkdir upper work root; mount -t overlay -o {options} overlay root"));
    at.join("root")
}

pub fn inside(folder: &Path, script: &str) -> String {
    sh(&format!("cd {}; {script}", folder.display()))
}

/// A command that runs the current test again, for what needs a process of its own.
pub fn this_test() -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact", "--nocapture"]);
    command
}
