//! Gathering what it takes to understand a cluster afterwards: logs and objects, and no credential.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::Fault;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, ListParams};

use crate::api::reason;
use crate::files::{self, OrCannot, Owner};
use crate::{Cluster, Progress};

/// By group and kind. It is a list of what to take, so that no new kind can leak anything. Secrets
/// are not in it, and nor are ConfigMaps, which are often used for the same.
const KINDS: [(&str, &str); 17] = [
    ("", "Event"),
    ("", "Namespace"),
    ("", "Node"),
    ("", "PersistentVolume"),
    ("", "PersistentVolumeClaim"),
    ("", "Pod"),
    ("", "Service"),
    ("apps", "DaemonSet"),
    ("apps", "Deployment"),
    ("apps", "ReplicaSet"),
    ("apps", "StatefulSet"),
    ("batch", "CronJob"),
    ("batch", "Job"),
    ("discovery.k8s.io", "EndpointSlice"),
    ("networking.k8s.io", "Ingress"),
    ("networking.k8s.io", "NetworkPolicy"),
    ("policy", "PodDisruptionBudget"),
];

const CALL_LIMIT: Duration = Duration::from_secs(30);

/// For a node's folder, each container log in it: a relative name, and the file.
pub type ContainerLogs<'a> = &'a dyn Fn(PathBuf) -> Vec<(PathBuf, PathBuf)>;

impl Cluster {
    /// Copies what there is into `folder`. A cluster that is stopped, or never came up, has less.
    pub async fn export_logs(
        &self,
        folder: &Path,
        owner: Owner,
        container_logs: ContainerLogs<'_>,
        progress: &dyn Fn(Progress),
    ) -> Result<(), Fault> {
        if !self.home.logs_folder().is_dir() {
            return Err(self.not_found());
        }
        let mut logs = Vec::new();
        for name in files::names_in(&self.home.logs_folder())? {
            logs.push((PathBuf::from(&name), self.home.logs_folder().join(name)));
        }
        for node in files::names_in(&self.nodes_folder())? {
            let within = Path::new("pods").join(&node);
            let found = container_logs(self.nodes_folder().join(node));
            logs.extend(found.into_iter().map(|(name, log)| (within.join(name), log)));
        }
        files::make_folder_for(folder, owner)?;
        for (name, log) in logs {
            match File::open(&log) {
                // Its pod has just gone.
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                opened => write(&folder.join(name), opened.or_cannot("read", &log)?, owner)?,
            }
        }

        let (Some(_), Ok(spec)) = (self.live(), self.spec()) else { return Ok(()) };
        let client = self.api(&spec).await?.client();
        let lists = KINDS.map(|(group, kind)| list(client.clone(), group, kind));
        match futures::future::try_join_all(lists).await {
            Ok(lists) => lists.into_iter().try_for_each(|(plural, yaml)| {
                write(&folder.join(format!("objects/{plural}.yaml")), yaml.as_bytes(), owner)
            })?,
            Err(why) => progress(Progress::Warning(format!("cannot read the objects: {why}"))),
        }
        Ok(())
    }
}

/// The kind's plural, and its objects as YAML.
async fn list(client: kube::Client, group: &str, kind: &str) -> Result<(String, String), String> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
    let api = kube::Api::<DynamicObject>::all_with(client, &resource);
    let listed = tokio::time::timeout(CALL_LIMIT, api.list(&ListParams::default())).await;
    let mut items = listed.map_err(|_| "the API server does not answer")?.map_err(reason)?.items;
    items.iter_mut().for_each(|item| item.metadata.managed_fields = None);
    let yaml = serde_saphyr::to_string(&items).map_err(|error| error.to_string())?;
    Ok((resource.plural, yaml))
}

fn write(path: &Path, mut contents: impl Read, owner: Owner) -> Result<(), Fault> {
    path.parent().map_or(Ok(()), |folder| files::make_folder_for(folder, owner))?;
    // A new file, so that root never writes through a link that was left under that name.
    _ = fs::remove_file(path);
    (File::create_new(path).and_then(|mut file| io::copy(&mut contents, &mut file)))
        .or_cannot("write", path)?;
    files::give(path, owner)
}
