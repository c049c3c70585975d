//! The worker's part in running a virtual machine.

use berth_fault::Code;
use futures::FutureExt;

use super::Run;
use super::steps::{Job, Outcome, Slot};
use super::worker::Worker;
use crate::source::Event;
use crate::vm;
use crate::vm::guest::{Activity, Progress, Request, Sighting};

impl Worker {
    pub(super) fn tend_machine(&mut self, name: &str, run: &Run) {
        let (outcomes, id) = (self.outcomes.clone(), run.id.clone());
        let tell = move |seen| _ = outcomes.send(Outcome::Sighted(id.clone(), seen));
        let work = vm::tend(self.context(), name.into(), run.clone(), tell);
        self.spawn(Job::silent(work).held_in(Slot::Machine), &Ok(()));
        if self.observed.guest.has_rebooted_into(run) {
            self.conclude_request(Ok(()));
        }
        self.suit_probes();
    }

    pub(super) fn sighted(&mut self, seen: Sighting) {
        let was = self.observed.guest.sighting.as_ref().map_or(Activity::Running, |it| it.activity);
        let event = match seen.activity {
            Activity::Running => Event::normal("Resumed", "The VM runs again"),
            Activity::Paused => Event::normal("Paused", "The VM is paused"),
            Activity::DiskFull => Event::warning(
                "DiskFull",
                "The VM is paused until the filesystem that holds its disk has room",
            ),
        };
        if seen.activity != was {
            self.context().announce(None, event);
        }
        self.observed.guest.sighting = Some(seen);
        self.suit_probes();
    }

    /// The work for the request that has just been accepted, if QEMU has any.
    pub(super) fn begin_request(&mut self) -> Option<Job> {
        let request = self.observed.guest.request.clone()?;
        self.announce_outcome(&request);
        self.suit_probes();
        let action = request.text.parse().ok().filter(|_| request.progress == Progress::Working)?;
        let started =
            self.observed.container(self.desired.members.first()?.name()).running()?.started?;
        let work = vm::carry_out(self.context(), started, action).map(Outcome::Acted);
        Some(Job::new(work).if_unrecorded(|fault| Outcome::Acted(Err(fault.to_string()))))
    }

    pub(super) fn conclude_request(&mut self, outcome: Result<(), String>) {
        if let Some(request) = self.observed.guest.conclude(outcome).cloned() {
            self.announce_outcome(&request);
        }
        self.suit_probes();
    }

    fn announce_outcome(&self, request: &Request) {
        let message = request.condition().message.unwrap_or_default();
        let event = match request.progress {
            Progress::Done => Event::normal("VmActionSucceeded", message),
            Progress::Failed(_) => Event::warning(Code::VmActionFailed.reason(), message),
            Progress::Working | Progress::Rebooting(_) => return,
        };
        self.context().announce(None, event);
    }

    /// Probes rest while the guest stands still, or a pause would get it killed.
    fn suit_probes(&mut self) {
        let Some(name) = self.desired.members.first().map(|it| it.name().to_owned()) else {
            return;
        };
        let slot = Slot::Health(name.clone());
        if self.observed.guest.stands_still(&self.desired) {
            self.tasks.remove(&slot);
        } else if !self.tasks.contains_key(&slot) {
            self.check_health(&name);
        }
    }
}
