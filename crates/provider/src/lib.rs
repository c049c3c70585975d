//! Virtual nodes: Nodes whose pods run elsewhere.
//!
//! A [`Fleet`] keeps some Nodes registered with one API server, and gives each of their pods a task
//! (`worker`). That task asks a [`Provider`] for a [`Report`], and words it as the pod's status.
//! Nothing is stored here: a restart learns everything from the API server and the provider.

mod bound;
mod events;
mod fleet;
mod kubelet;
mod nodes;
mod report;
mod room;
mod simulated;
mod status;
mod worker;
pub mod zun;

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use berth_fault::Fault;
pub use berth_node::elsewhere::Share;
use k8s_openapi::api::core::v1::Pod;

pub use self::fleet::{Fleet, VirtualNode};
pub use self::kubelet::Kubelet;
pub use self::report::{Instance, Report, State};
pub use self::room::Room;
pub use self::simulated::Simulated;

/// The key of every virtual node's taint. It is virtual-kubelet's, so that its manifests fit.
pub const TAINT: &str = "virtual-kubelet.io/provider";

/// Somewhere to run pods. Every call can be repeated, and those for one pod never overlap.
pub trait Provider: Send + Sync + 'static {
    /// As `--provider` and the label `berth/provider` have it.
    const NAME: &str;
    /// The value of the node's [`TAINT`].
    const TAINT_VALUE: &str;

    /// How long to wait before asking again about something that is under way.
    fn period(&self) -> Duration;

    /// What the next process must find on the Node.
    fn annotations(&self) -> BTreeMap<&str, &str> {
        BTreeMap::new()
    }

    /// An earlier process gave this pod an address. It is told before any pod is run.
    fn adopt(&self, _uid: &str, _address: IpAddr) {}

    /// Starts the pod, unless it has been started, and says how it stands. An error means that
    /// this is not known.
    fn run(&self, pod: &Pod) -> impl Future<Output = Result<Report, Fault>> + Send;

    /// Takes away whatever the pod has. True once nothing is left.
    fn remove(&self, uid: &str) -> impl Future<Output = Result<bool, Fault>> + Send;

    /// The uids of the pods for which this fleet, and no one else, has left something there.
    fn holdings(&self) -> impl Future<Output = Result<Vec<String>, Fault>> + Send;
}

/// No task panics while it holds a lock, and none leaves a table half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
