//! The last listing of our capsules, which all pods share.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use berth_fault::Fault;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::api::Api;
use super::capsule::{Capsule, OWNER_LABEL, UID_LABEL};

/// By the uid of their pod, oldest first.
type Capsules = Result<Arc<HashMap<String, Vec<Capsule>>>, Fault>;

pub struct Listing {
    /// No capsule with another gets past here, so none is ever adopted or deleted.
    owner: String,
    period: Duration,
    last: Mutex<Option<Taken>>,
}

struct Taken {
    began: Instant,
    ended: Instant,
    capsules: Capsules,
}

impl Listing {
    pub fn new(owner: String, period: Duration) -> Self {
        Self { owner, period, last: Mutex::default() }
    }

    /// One that is at most a period old, and that began after `change`. An earlier one could lack
    /// a capsule that was just made, which would then be made again.
    pub async fn since(&self, api: &Api, change: Option<Instant>) -> Capsules {
        let mut last = self.last.lock().await;
        let serves =
            |taken: &&Taken| taken.ended.elapsed() < self.period && Some(taken.began) > change;
        if let Some(taken) = last.as_ref().filter(serves) {
            return taken.capsules.clone();
        }
        let began = Instant::now();
        let capsules = api.list().await.map(|all| {
            let mut by_pod = HashMap::<_, Vec<_>>::new();
            for capsule in all.into_iter().filter(|it| it.label(OWNER_LABEL) == Some(&self.owner)) {
                if let Some(uid) = capsule.label(UID_LABEL) {
                    by_pod.entry(uid.to_owned()).or_default().push(capsule);
                }
            }
            Arc::new(by_pod)
        });
        last.insert(Taken { began, ended: Instant::now(), capsules }).capsules.clone()
    }
}
