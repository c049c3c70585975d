//! The leases of the host-local plugin that no sandbox owns.

use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_cni::{Config, Folders};
use berth_fault::{Code, Fault};

use super::runtime::Runtime;
use super::{Examination, socket};

const USUAL_FOLDER: &str = "/var/lib/cni/networks";
/// A runtime lists a sandbox only once it has its network, so a young lease gets a second look.
const YOUNG: Duration = Duration::from_secs(60);
const SECOND_LOOK: Duration = Duration::from_secs(2);

struct Lease {
    address: IpAddr,
    owner: String,
    is_young: bool,
}

/// `runtime` is `None` under berth.
pub async fn examine(folders: &Folders, runtime: Option<&Runtime>, exam: &mut Examination) {
    // Podman and nerdctl share these folders, and their containers are no sandboxes.
    let is_theirs = |config: &Config| {
        ["podman", "nerdctl"].iter().any(|it| config.path.to_string_lossy().contains(it))
    };
    let configs = folders.configs().into_iter().filter_map(|(_, config)| config.ok());
    for folder in configs.filter(|config| !is_theirs(config)).map(|config| folder(&config)) {
        let Some((all, mut leaked)) = count(&folder, runtime, exam).await else { continue };
        if leaked.iter().any(|lease| lease.is_young) {
            tokio::time::sleep(SECOND_LOOK).await;
            let (_, still) = count(&folder, runtime, exam).await.unwrap_or_default();
            leaked.retain(|lease| {
                still.iter().any(|it| (it.address, &it.owner) == (lease.address, &lease.owner))
            });
        }
        exam.confirm((!leaked.is_empty()).then(|| fault(&folder, all, &leaked)));
    }
}

fn folder(config: &Config) -> PathBuf {
    let moved = config.plugins.iter().find_map(|it| it.body.get("ipam")?["dataDir"].as_str());
    Path::new(moved.unwrap_or(USUAL_FOLDER)).join(&config.name)
}

/// How many leases there are, and those without an owner.
async fn count(
    folder: &Path,
    runtime: Option<&Runtime>,
    exam: &mut Examination,
) -> Option<(usize, Vec<Lease>)> {
    let mut leases = match read(folder) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return None,
        leases => leases.map_err(|error| exam.cannot_read(folder, &error)).ok()?,
    };
    let owners = match runtime {
        Some(runtime) => socket::sandboxes(runtime).await,
        None => Some(berths_sandboxes()),
    };
    let Some(owners) = owners else {
        exam.gaps.push(
            "the leases were not checked, since the runtime does not list its sandboxes".into(),
        );
        return None;
    };
    let all = leases.len();
    leases.retain(|lease| !owners.contains(&lease.owner));
    leases.sort_by_key(|lease| lease.address);
    Some((all, leases))
}

fn berths_sandboxes() -> Vec<String> {
    let pinned = std::fs::read_dir("/run/netns").into_iter().flatten().flatten();
    pinned.filter_map(|it| Some(it.file_name().to_str()?.strip_prefix("cni-")?.into())).collect()
}

/// A lease is a file that is named after its address, and whose first line is its owner.
fn read(folder: &Path) -> std::io::Result<Vec<Lease>> {
    let mut leases = Vec::new();
    for file in folder.read_dir()?.flatten() {
        let Ok(address) = file.file_name().to_string_lossy().parse() else { continue };
        let text = match super::read(file.path()) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
            text => text?,
        };
        let age =
            file.metadata().and_then(|it| it.modified()).ok().and_then(|it| it.elapsed().ok());
        let owner = text.lines().next().unwrap_or_default().trim().into();
        leases.push(Lease { address, owner, is_young: age.is_none_or(|age| age < YOUNG) });
    }
    Ok(leases)
}

fn fault(folder: &Path, all: usize, leaked: &[Lease]) -> Fault {
    let summary = format!(
        "{} of the {all} leases in {} belong to no sandbox",
        leaked.len(),
        folder.display()
    );
    let addresses: Vec<_> = leaked.iter().map(|lease| lease.address.to_string()).collect();
    let quoted = format!("'{}'", folder.to_string_lossy().replace('\'', r"'\''"));
    let first = &leaked[0];
    let evidence = match first.owner.get(..12).unwrap_or(&first.owner) {
        "" => format!("the file of {} is empty", first.address),
        owner => format!("{} is leased to {owner}, which the node does not have", first.address),
    };
    let fault = Fault::new(Code::IpamLeakedLeases, summary).evidence(evidence);
    fault.fix(format!("run `cd {quoted} && rm {}`", addresses.join(" ")))
}
