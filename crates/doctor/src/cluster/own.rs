//! A berth node words its own faults, so the doctor only has to read them back.

use berth_fault::{Code, Fault};

use crate::{Certainty, Finding, log};

/// The fault in a status or an event, if berth wrote it.
pub fn read(reason: &str, message: &str) -> Option<Finding> {
    let (rest, fix) = split(message.trim(), ". Fix: ");
    let (summary, evidence) = split(rest, ". Evidence: ");
    evidence.or(fix)?;
    let named = Code::ALL.iter().copied().find(|code| code.reason() == reason);
    // Where Kubernetes has a reason of its own, the words tell the code.
    let known = || log::known_fault(message).map(|finding| finding.code);
    let code = named.or_else(known).or(match reason {
        "StartError" | "CreateContainerError" => Some(Code::LaunchFailed),
        "FailedMount" => Some(Code::VolumeSetupFailed),
        "FailedCreatePodSandBox" => Some(Code::SandboxSetupFailed),
        _ => None,
    });
    let fault = Fault {
        code: code.unwrap_or(Code::Unknown),
        summary: without_back_off(summary).into(),
        evidence: evidence.into_iter().map(String::from).collect(),
        fix: fix.map(String::from),
    };
    Some(Finding::new(
        fault,
        if code.is_some() { Certainty::Confirmed } else { Certainty::Suspected },
    ))
}

fn split<'a>(text: &'a str, mark: &str) -> (&'a str, Option<&'a str>) {
    text.split_once(mark).map_or((text, None), |(before, after)| (before, Some(after)))
}

/// These prefixes come and go, and differ from one pod to the next.
fn without_back_off(summary: &str) -> &str {
    let prefixes = [("Back-off pulling image ", "\": "), ("back-off ", "): ")];
    let rest = |(start, end)| Some(summary.strip_prefix(start)?.split_once(end)?.1);
    prefixes.into_iter().find_map(rest).unwrap_or(summary)
}
