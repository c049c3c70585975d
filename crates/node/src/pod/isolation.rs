//! What sets a pod apart beyond the usual: ids of its own, or another runtime. Both are settled
//! with its sandbox and recorded, so that every container and every later daemon finds the same.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, PoisonError};

use berth_fault::{Code, Fault, OrFault};
use berth_runtime::IdRange;
use berth_state::{Durability, Record};
use serde::{Deserialize, Serialize};

use super::{Desired, PodContext, PodFolder, runtime_class};
use crate::blocking;

/// Far above what `useradd` hands out, and within what systemd leaves to containers.
const FIRST_ID: u32 = 0x4000_0000;
const RANGES: u32 = 0x3000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Isolation {
    pub ids: Option<IdRange>,
    /// The program of the pod's RuntimeClass, unless that is our own launcher.
    pub runtime: Option<std::path::PathBuf>,
}

impl Record for Isolation {
    const VERSION: u32 = 1;
    const DURABILITY: Durability = Durability::Volatile;
}

impl Isolation {
    /// Can be repeated. The ids are the pod's until its sandbox is removed.
    pub async fn settle(pod: &PodContext) -> Result<Self, Fault> {
        static ALLOCATION: Mutex<()> = Mutex::new(());
        if is_usual(&pod.desired) {
            return Ok(Self::default());
        }
        let (runtime, pod) = (runtime_class::program(pod).await?, pod.clone());
        blocking(move || {
            let _turn = ALLOCATION.lock().unwrap_or_else(PoisonError::into_inner);
            let ids = (pod.desired.spec().host_users == Some(false)).then(|| allocate(&pod));
            let (isolation, path) =
                (Self { ids: ids.transpose()?, runtime }, pod.folder.isolation());
            std::fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| isolation.save(&path).map_err(std::io::Error::other))
                .or_fault(Code::StateUnusable, || "cannot record the pod's sandbox")?;
            Ok(isolation)
        })
        .await
    }

    /// What was settled.
    pub fn of(pod: &PodContext) -> Result<Self, Fault> {
        if is_usual(&pod.desired) {
            return Ok(Self::default());
        }
        Self::load_live(&pod.folder.isolation()).ok_or_else(|| {
            Fault::new(Code::SandboxSetupFailed, "the record of the pod's sandbox is gone")
                .fix("delete the pod and create it again")
        })
    }
}

fn is_usual(pod: &Desired) -> bool {
    pod.spec().host_users != Some(false) && (pod.spec().runtime_class_name.is_none() || pod.is_vm())
}

fn allocate(pod: &PodContext) -> Result<IdRange, Fault> {
    if let Some(lodging) = pod.tenant.lodging() {
        return Ok(IdRange { first: lodging.terms().grant.id.first_user() });
    }
    let held_by = |folder: &PodFolder| Isolation::load_live(&folder.isolation())?.ids;
    let taken: Vec<_> = PodFolder::all(&pod.node().folder).iter().filter_map(held_by).collect();
    // From a random place, so that nodes that share a kernel seldom pick alike.
    let start = u32::try_from(RandomState::new().hash_one(()) % u64::from(RANGES)).unwrap_or(0);
    let range = |index| IdRange { first: FIRST_ID + index % RANGES * IdRange::LENGTH };
    held_by(&pod.folder)
        .or_else(|| (start..start + RANGES).map(range).find(|ids| !taken.contains(ids)))
        .ok_or_else(|| Fault::new(Code::SandboxSetupFailed, "every range of user ids is in use"))
}
