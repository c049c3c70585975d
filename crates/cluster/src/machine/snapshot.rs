//! A cluster in one tar file: etcd's own snapshot, and all that another machine needs to serve it.

use std::fs::{self, File};
use std::io::{self, Read, Seek};
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_fault::{Code, Fault, OrFault};

use serde::{Deserialize, Serialize};

use super::spec::{Shared, Spec};
use super::{AuthorityHash, Machine, etcd};
use crate::Progress;
use crate::files::{self, OrCannot};
use crate::pki::{Authorities, Pki};
use crate::supervisor::stage::peer_url;

const HEAD: &str = "cluster.json";
const STORE: &str = "etcd.db";
const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Snapshot {
    version: u32,
    authorities: Authorities,
    pub shared: Shared,
    #[serde(skip)]
    file: PathBuf,
}

impl Snapshot {
    pub fn open(file: &Path) -> Result<Self, Fault> {
        let head: Self =
            read_entry(file, HEAD, |entry| Ok(serde_json::from_reader(entry.take(1 << 20))?))?;
        if head.version > VERSION {
            return Err(unusable(file).evidence("a newer berth made it").fix("upgrade berth"));
        }
        Ok(Self { file: file.into(), ..head })
    }
}

impl Machine {
    /// The file holds every Secret and the authorities' keys, so only its owner may read it.
    pub async fn save_snapshot(&self, file: &Path, owner: files::Owner) -> Result<(), Fault> {
        let spec = self.server_spec("take a snapshot")?;
        // It has no name, so nothing is left if this is killed.
        let flags =
            rustix::fs::OFlags::TMPFILE | rustix::fs::OFlags::RDWR | rustix::fs::OFlags::CLOEXEC;
        let store =
            rustix::fs::open(&self.home.0, flags, rustix::fs::Mode::RUSR | rustix::fs::Mode::WUSR);
        let mut store =
            File::from(store.map_err(io::Error::from).or_cannot("write in", &self.home.0)?);
        self.etcd(spec.own.address)?.snapshot(&mut store).await?;

        let head = Snapshot {
            version: VERSION,
            authorities: self.pki().export()?,
            shared: spec.shared,
            file: PathBuf::new(),
        };
        let head = serde_json::json!(head).to_string();
        let mut header = tar::Header::new_gnu();
        header.set_size(head.len() as u64);
        header.set_mode(0o600);
        files::write_tar(file, 0o600, |tar| {
            (tar.append_data(&mut header, HEAD, head.as_bytes()))
                .and_then(|()| store.rewind())
                .and_then(|()| tar.append_file(STORE, &mut store))
                .or_cannot("write", file)
        })?;
        files::give(file, owner)
    }

    /// Stops the server, and makes its store that of `snapshot`, with itself as the only member.
    /// Until the new store is whole, nothing is changed.
    pub(super) async fn restore(
        &self,
        snapshot: &Snapshot,
        spec: &mut Spec,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        if let Some(old) = self.stored()? {
            let theirs =
                snapshot.authorities.get("ca.crt").and_then(|pem| AuthorityHash::of_pem(pem));
            if theirs != AuthorityHash::of_pem(&self.authority()?) {
                return Err(unusable(&snapshot.file)
                    .evidence("it is of another cluster")
                    .fix("run `berth reset` first"));
            }
            self.refuse_other_servers(&old).await?;
            spec.shared.generation = spec.shared.generation.max(old.shared.generation);
        }
        progress(Progress::Phase("Restoring the snapshot".into()));
        let restored = self.home.0.join("etcd.restored");
        self.unpack(snapshot, spec, &restored).inspect_err(|_| drop(files::remove(&restored)))?;

        self.stop_agent().await?;
        Pki::import(&self.home.pki_folder(), &snapshot.authorities)?;
        let (store, aside) = (self.home.0.join("etcd"), self.home.0.join("etcd.replaced"));
        if store.exists() {
            files::remove(&aside)?;
            fs::rename(&store, &aside).or_cannot("move", &store)?;
        }
        fs::rename(&restored, &store).or_cannot("create", &store)?;
        spec.shared.advance();
        spec.entry = spec.api();
        spec.is_founder = true;
        self.forget_servers()
    }

    /// They would go on as a second cluster with the same authority.
    async fn refuse_other_servers(&self, old: &Spec) -> Result<(), Fault> {
        let members = self.etcd(old.own.address)?.members().await.unwrap_or_default();
        let known = self.other_servers(old).into_iter();
        let mut others: Vec<_> = known
            .chain(members.iter().filter_map(|it| Some((it.address()?, etcd::PORT).into())))
            .collect();
        others.retain(|server| server.ip() != old.own.address);
        match self.reach_etcd(&others).await {
            Ok((etcd, _)) => Err(Fault::new(
                Code::EtcdUnavailable,
                format!("another server still runs, at {}", etcd.host()),
            )
            .fix("run `berth reset` on every other server, restore here, and join them again")),
            Err(_) => Ok(()),
        }
    }

    fn unpack(&self, snapshot: &Snapshot, spec: &Spec, folder: &Path) -> Result<(), Fault> {
        let (tool, is_recent) =
            spec.programs.as_ref().and_then(crate::Programs::restorer).ok_or_else(|| {
                Fault::new(
                    Code::ControlPlaneMissing,
                    "the control plane's folder has no etcdutl or etcdctl",
                )
                .fix("put the one that came with etcd beside it")
            })?;
        let (copy, peer) =
            (self.home.0.join(STORE), peer_url((spec.own.address, etcd::PORT).into()));
        files::remove(folder)?;
        files::write_secret(&copy, "", berth_state::Durability::Volatile)?;
        let mut command = Command::new(tool);
        command
            .env_clear()
            .args(["snapshot", "restore"])
            .arg(&copy)
            .arg("--data-dir")
            .arg(folder)
            .args([
                format!("--name={}", spec.own.name),
                format!("--initial-cluster={}={peer}", spec.own.name),
                format!("--initial-advertise-peer-urls={peer}"),
                // A new id, so that no member of the old cluster is taken for a peer.
                format!("--initial-cluster-token={}", hex::encode(berth_state::random::<8>())),
            ]);
        // So that every watcher lists again, instead of waiting for a revision that it has passed.
        command
            .args(["--bump-revision=1000000000", "--mark-compacted"].iter().filter(|_| is_recent));
        let said =
            read_entry(&snapshot.file, STORE, |entry| io::copy(entry, &mut File::create(&copy)?))
                .and_then(|_| {
                    command
                        .output()
                        .or_fault(Code::ControlPlaneMissing, || "cannot run etcd's tool")
                });
        files::remove(&copy)?;
        let said = said?;
        let complaint = String::from_utf8_lossy(&said.stderr);
        let fault =
            unusable(&snapshot.file).evidence(complaint.trim().lines().last().unwrap_or_default());
        said.status.success().then_some(()).ok_or(fault)
    }
}

fn read_entry<T>(
    file: &Path,
    name: &str,
    read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> Result<T, Fault> {
    let find = || {
        let mut tar = tar::Archive::new(File::open(file)?);
        let is_it = |entry: &tar::Entry<File>| entry.path().is_ok_and(|path| path.ends_with(name));
        let entry = tar.entries()?.map_while(Result::ok).find(is_it);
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
