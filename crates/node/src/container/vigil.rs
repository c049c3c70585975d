//! Watches for the repair of a container that is backing off, so that it need not wait that out.
//!
//! It looks and does not listen: an import comes from another process, binfmt_misc and a closed
//! socket announce nothing, and a host that has used up its inotify watches must recover too.

use std::time::SystemTime;

use berth_fault::Code;
use berth_fault::program::Machine;
use berth_image::Reference;

use crate::ailments::RECHECK;
use crate::blocking;
use crate::network::HostPort;
use crate::pod::{PodContext, Run};

/// What a container is backing off from.
#[derive(Clone)]
pub enum Setback {
    Pull(Code),
    Exit(Box<Run>),
}

/// All that may have a bearing on a setback.
#[derive(PartialEq)]
struct Circumstances {
    /// What the name of its image means, and then those of the pod's image volumes.
    images: Vec<Option<String>>,
    registry_settings: Vec<Option<SystemTime>>,
    emulated: Vec<&'static str>,
    is_port_taken: bool,
}

/// Returns once another attempt may go better than the last.
pub async fn await_repair(pod: PodContext, name: String, setback: Setback) {
    let look = || {
        let (pod, name, setback) = (pod.clone(), name.clone(), setback.clone());
        blocking(move || Circumstances::of(&pod, &name, &setback))
    };
    let mut before = look().await;
    // A machine's run names its boot disk, which need not be an image of the store.
    if let (Setback::Exit(run), false) = (&setback, pod.desired.is_vm()) {
        // These may have changed since the run began, and so before our first look.
        before.images.iter_mut().take(1).flatten().for_each(|id| id.clone_from(&run.image_id));
        before.is_port_taken = setback.code() == Some(Code::HostPortTaken);
    }
    loop {
        tokio::time::sleep(RECHECK).await;
        let now = look().await;
        let lost_image =
            before.images.iter().flatten().count() > now.images.iter().flatten().count();
        if now != before && !lost_image {
            return;
        }
        before = now;
    }
}

impl Setback {
    fn code(&self) -> Option<Code> {
        match self {
            Self::Pull(code) => Some(*code),
            Self::Exit(run) => run.fault.as_ref().map(|fault| fault.code),
        }
    }
}

impl Circumstances {
    fn of(pod: &PodContext, name: &str, setback: &Setback) -> Self {
        let (images, member) = (&pod.node().images, pod.desired.member(name));
        let is_pull = matches!(setback, Setback::Pull(_));
        let volumes = pod.desired.spec().volumes.iter().flatten().filter(|_| is_pull);
        let volumes = volumes.filter_map(|volume| volume.image.as_ref()?.reference.as_deref());
        let owner = pod.tenant.image_owner();
        let meaning = |name: &str| {
            let reference: Reference = name.parse().ok()?;
            Some(super::image::id(&images.store.find(&owner, &reference).ok()??))
        };
        let settings = [&images.registries, &images.docker_config].into_iter().filter(|_| is_pull);
        Self {
            images: member
                .map(|member| member.image())
                .into_iter()
                .chain(volumes)
                .map(meaning)
                .collect(),
            registry_settings: settings.map(|file| file.metadata().ok()?.modified().ok()).collect(),
            emulated: match setback.code() {
                Some(Code::WrongArchitectureImage) => Machine::this().emulated(),
                _ => Vec::new(),
            },
            is_port_taken: setback.code() == Some(Code::HostPortTaken)
                && member.is_some_and(|member| {
                    HostPort::check_listeners(&HostPort::of(member)).is_err()
                }),
        }
    }
}
