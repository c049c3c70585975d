//! The ADDs that have failed, and whether they show that the node can start no pod.
//!
//! One pod's annotation can make a plugin fail, and that must not close the node to all others.

use std::collections::BTreeMap;

use berth_fault::{Code, Fault};

#[derive(Default)]
pub struct Troubles {
    /// What STATUS last said.
    status: Option<Fault>,
    /// By the uids of the pods that are still waiting.
    pods: BTreeMap<String, Trouble>,
    /// Whether what is installed has ever attached a pod.
    is_proven: bool,
}

struct Trouble {
    fault: Fault,
    /// Pods of one controller share their mistakes.
    owner: String,
    /// Another pod has been attached while this one was failing.
    is_its_own: bool,
}

impl Troubles {
    /// Something else has been installed.
    pub fn begin_afresh(&mut self, is_proven: bool) {
        *self = Self { is_proven, ..Self::default() };
    }

    pub fn set_status(&mut self, fault: Option<Fault>) {
        self.status = fault.map(|new| steady(self.status.take(), new));
    }

    /// Returns the fault to show.
    pub fn failed(&mut self, pod: &str, owner: &str, fault: Fault) -> Fault {
        let old = self.pods.remove(pod);
        let is_its_own =
            old.as_ref().is_some_and(|old| old.is_its_own && old.fault.code == fault.code);
        let fault = steady(old.map(|old| old.fault), fault);
        self.pods
            .insert(pod.into(), Trouble { fault: fault.clone(), owner: owner.into(), is_its_own });
        fault
    }

    pub fn succeeded(&mut self, pod: &str) {
        self.forget(pod);
        self.is_proven = true;
        self.pods.values_mut().for_each(|trouble| trouble.is_its_own = true);
    }

    pub fn forget(&mut self, pod: &str) {
        self.pods.remove(pod);
    }

    pub fn of(&self, pod: &str) -> Option<Fault> {
        self.pods.get(pod).map(|trouble| trouble.fault.clone())
    }

    pub fn of_the_node(&self) -> Option<Fault> {
        let shared = || self.pods.values().filter(|trouble| !trouble.is_its_own);
        let stops_all = |trouble: &&Trouble| {
            let code = trouble.fault.code;
            let is_widespread =
                shared().any(|other| other.fault.code == code && other.owner != trouble.owner);
            match code {
                Code::AddressRangeFull | Code::CniRepeatedAdd | Code::CniAgentRateLimited => false,
                Code::CniPluginFailed | Code::NetworkSetupFailed => {
                    is_widespread && !self.is_proven
                }
                Code::CniPluginHangs | Code::CniOutputMalformed | Code::CniConfigInvalid => {
                    is_widespread || !self.is_proven
                }
                // The others are about the plugin's program, its agent or the node.
                _ => true,
            }
        };
        self.status.clone().or_else(|| Some(shared().find(stops_all)?.fault.clone()))
    }
}

/// Keeps `old` if `new` differs only in ids, times and addresses. Otherwise each attempt would
/// be an event, and a write to the Node.
pub fn steady(old: Option<Fault>, new: Fault) -> Fault {
    let gist = |fault: &Fault| fault.to_string().replace(|each: char| each.is_ascii_hexdigit(), "");
    old.filter(|old| old.code == new.code && gist(old) == gist(&new)).unwrap_or(new)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is a pod, whose first letter is its owner, and how its ADD ended.
    fn closes_the_node(steps: &[(&str, Option<Code>)]) -> bool {
        let mut troubles = Troubles::default();
        for &(pod, code) in steps {
            match code {
                Some(code) => drop(troubles.failed(pod, &pod[..1], Fault::new(code, "it failed"))),
                None => troubles.succeeded(pod),
            }
        }
        troubles.of_the_node().is_some()
    }

    #[test]
    fn only_what_would_stop_any_pod_closes_the_node() {
        let [full, failed, hangs, no_agent] = [
            Code::AddressRangeFull,
            Code::CniPluginFailed,
            Code::CniPluginHangs,
            Code::LeftoverCniConfig,
        ]
        .map(Some);
        for (steps, expected) in [
            (&[("a", full), ("b", full)][..], false),
            (&[("a1", failed), ("a2", failed)], false),
            (&[("a", failed), ("b", failed)], true),
            (&[("c", None), ("a", failed), ("b", failed)], false),
            (&[("a", hangs)], true),
            (&[("c", None), ("a", hangs)], false),
            (&[("c", None), ("a", hangs), ("b", hangs)], true),
            (&[("c", None), ("a", no_agent)], true),
            (&[("a", no_agent), ("c", None), ("a", no_agent)], false),
        ] {
            assert_eq!(closes_the_node(steps), expected, "{steps:?}");
        }
    }

    #[test]
    fn a_new_id_is_no_new_fault() {
        let fault = |text| Fault::new(Code::CniPluginFailed, text);
        assert_eq!(steady(Some(fault("no veth1a2")), fault("no veth9f")), fault("no veth1a2"));
        assert_eq!(steady(Some(fault("no veth1a2")), fault("no link")), fault("no link"));
    }
}
