//! A cluster in one tar file: etcd's own snapshots, and all that another machine needs to serve them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, Write};
use std::net::IpAddr;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use ring::digest::{Context, SHA256};
use rustix::fs::{Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::spec::Shared;
use super::{Machine, RELAY};
use crate::Progress;
use crate::files::{self, OrCannot};
use crate::pki::{Authorities, Pki};
use crate::supervisor::tenants::store;

const HEAD: &str = "cluster.json";
pub const STORE: &str = "etcd.db";
pub const TENANTS_STORE: &str = "tenants.db";
const VERSION: u32 = 1;
const LARGEST_HEAD: u64 = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    version: u32,
    pub authorities: Authorities,
    pub shared: Shared,
    pub servers: Vec<IpAddr>,
    /// The text of the tenants' records and keys, by path in their folder.
    pub tenants: BTreeMap<PathBuf, String>,
    #[serde(skip)]
    file: PathBuf,
}

impl Snapshot {
    pub fn open(file: &Path) -> Result<Self, Fault> {
        let head: Self = read_entry(file, HEAD, |entry| {
            Ok(serde_json::from_reader(io::BufReader::new(entry.take(LARGEST_HEAD)))?)
        })?;
        let is_plain = |path: &PathBuf| {
            path.components().all(|part| matches!(part, std::path::Component::Normal(_)))
        };
        if head.version > VERSION {
            return Err(unusable(file).evidence("a newer berth made it").fix("upgrade berth"));
        }
        if !head.tenants.keys().all(is_plain) {
            return Err(unusable(file).evidence("it names a file outside the tenants' folder"));
        }
        Ok(Self { file: file.into(), ..head })
    }

    pub fn copy(&self, entry: &str, to: &Path) -> Result<(), Fault> {
        files::write_secret(to, "", berth_state::Durability::Volatile)?;
        read_entry(&self.file, entry, |entry| io::copy(entry, &mut File::create(to)?).map(drop))
    }

    pub fn unusable(&self) -> Fault {
        unusable(&self.file)
    }
}

impl Machine {
    /// The file holds every Secret and the authorities' keys, so only its owner may read it.
    pub async fn save_snapshot(
        &self,
        file: &Path,
        owner: files::Owner,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        let spec = self.server_spec("take a snapshot")?;
        let (etcd, mut stores) =
            (self.etcd(spec.own.address)?, vec![(STORE, self.scratch_file()?)]);
        let mut servers: Vec<_> =
            self.other_servers(&spec).iter().map(|server| server.ip()).collect();
        match etcd.members().await {
            Ok(members) => {
                servers =
                    members.iter().filter_map(|member| Some(member.address()?.into())).collect();
                etcd.snapshot(&mut stores[0].1).await?;
            }
            Err(fault) => {
                progress(Progress::Warning(format!(
                    "taking etcd's file, which may lack the latest writes: {fault}"
                )));
                servers.push(spec.own.address.into());
                copy_idle_store(&self.home.0, &mut stores[0].1)?;
            }
        }

        // Afterwards, so that each Tenant in the store above has its record.
        let (folder, mut tenants) = (self.home.tenants_folder(), BTreeMap::new());
        read_keys(&folder, Path::new(""), &mut tenants)?;
        let shared_store = folder.join(store::FOLDER);
        if shared_store.join("etcd").exists() {
            let mut copy = self.scratch_file()?;
            if let Err(error) =
                store::snapshot(&Pki::at(&shared_store.join("pki")), &mut copy).await
            {
                progress(Progress::Warning(format!(
                    "taking the file of the tenants' etcd: {error}"
                )));
                copy = self.scratch_file()?;
                copy_idle_store(&shared_store, &mut copy)?;
            }
            stores.push((TENANTS_STORE, copy));
        } else if self.hosted_tenants()?.is_empty() && self.cluster_has_tenants().await {
            let advice = "the tenants' objects are left out. For those, save on the server that this shows: \
                          kubectl get configmap berth-tenants-server -n kube-system -o yaml";
            progress(Progress::Warning(advice.into()));
        }

        let (authorities, shared) = (self.pki().export()?, spec.shared);
        let head = Snapshot {
            version: VERSION,
            authorities,
            shared,
            servers,
            tenants,
            file: PathBuf::new(),
        };
        let (head, mut header) = (serde_json::json!(head).to_string(), tar::Header::new_gnu());
        header.set_size(head.len() as u64);
        header.set_mode(0o600);
        files::write_tar(file, 0o600, |tar| {
            tar.append_data(&mut header, HEAD, head.as_bytes()).or_cannot("write", file)?;
            let add = |(name, store): &mut (&str, File)| {
                store.rewind().and_then(|()| tar.append_file(name, store))
            };
            stores.iter_mut().try_for_each(add).or_cannot("write", file)
        })?;
        files::give(file, owner)
    }

    /// It has no name, so nothing is left if this process is killed.
    fn scratch_file(&self) -> Result<File, Fault> {
        let opened = rustix::fs::open(
            &self.home.0,
            OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC,
            Mode::RUSR | Mode::WUSR,
        );
        opened.map(File::from).map_err(io::Error::from).or_cannot("write in", &self.home.0)
    }

    async fn cluster_has_tenants(&self) -> bool {
        let Ok(api) = self.administrator(RELAY) else { return false };
        let tenants = kube::Api::<berth_tenancy::Tenant>::all(api.client());
        berth_daemon::patiently(tenants.list(&<_>::default()))
            .await
            .is_ok_and(|all| all.items.len() > 1)
    }
}

/// For an etcd that answers nobody, and so writes nothing. A snapshot is that file and its hash.
fn copy_idle_store(folder: &Path, to: &mut File) -> Result<(), Fault> {
    let (path, mut digest) = (folder.join("etcd/member/snap/db"), Context::new(&SHA256));
    let mut copy = || {
        let (mut from, mut buffer) = (File::open(&path)?, vec![0; 1 << 16]);
        while let length @ 1.. = from.read(&mut buffer)? {
            digest.update(&buffer[..length]);
            to.write_all(&buffer[..length])?;
        }
        to.write_all(digest.clone().finish().as_ref())
    };
    copy().or_cannot("copy", &path)
}

/// All of `root`/`folder` but the stores, and what a start makes again.
fn read_keys(
    root: &Path,
    folder: &Path,
    found: &mut BTreeMap<PathBuf, String>,
) -> Result<(), Fault> {
    for name in
        files::names_in(&root.join(folder))?.into_iter().filter(|name| !name.starts_with('.'))
    {
        let (path, is_top) = (folder.join(&name), folder.as_os_str().is_empty());
        let whole = root.join(&path);
        if whole.is_file() {
            found.insert(path, fs::read_to_string(&whole).or_cannot("read", &whole)?);
        } else if is_top || name == "pki" {
            read_keys(root, &path, found)?;
        }
    }
    Ok(())
}

fn read_entry<T>(
    file: &Path,
    name: &str,
    read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> Result<T, Fault> {
    let find = || {
        let mut tar = tar::Archive::new(File::open(file)?);
        let is_it = |entry: &tar::Entry<File>| entry.path().is_ok_and(|path| path.ends_with(name));
        let entry = tar.entries_with_seek()?.map_while(Result::ok).find(is_it);
        read(
            &mut entry
                .ok_or_else(|| io::Error::other(format!("it is not a tar file that has {name}")))?,
        )
    };
    find().map_err(|error| unusable(file).caused_by(&error))
}

fn unusable(file: &Path) -> Fault {
    Fault::new(Code::ArchiveUnusable, format!("cannot use the snapshot {}", file.display()))
        .fix("use a file that `berth snapshot save` wrote")
}
