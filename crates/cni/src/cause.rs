//! From a call that failed to the reason why.

use std::io;
use std::path::Path;
use std::process::ExitStatus;

use berth_fault::{Code, Fault};
use rustix::thread::CapabilitySet;

use crate::answer::{Answer, last_words, quote};
use crate::{Config, Folders};

/// The specification's codes for a wrong version, an unknown field and an invalid config.
const CONFIG_ERRORS: [u64; 3] = [1, 2, 7];

/// What plugins say, in lower case, for the causes that have a fix of their own.
const KNOWN: [(&[&str], Code, &str); 7] = [
    (
        &["no ip addresses available", "range is full", "no available addresses", "no more free"],
        Code::AddressRangeFull,
        "delete pods from the node, or give its network a wider range",
    ),
    (
        &["operation not permitted", "you must be root"],
        Code::CniAgentLacksPrivilege,
        "give CAP_NET_ADMIN and CAP_SYS_ADMIN to whatever makes that change: the network's agent, \
         or berth, whose capabilities a plugin inherits",
    ),
    (
        &["already has an ip address different"],
        Code::BridgeHasWrongAddress,
        "on the node, delete that bridge with `ip link delete`; the plugin makes it again",
    ),
    (
        &["already exists", "file exists", "duplicate allocation", "already added"],
        Code::CniRepeatedAdd,
        "berth sends a DEL before each further ADD, so the plugin has kept something: update it, \
         or remove what it names",
    ),
    (
        &["is unauthorized", ": unauthorized", "provide credentials", "token has expired"],
        Code::CniTokenExpired,
        "restart the network's agent on this node, which writes a new token",
    ),
    (
        &["toomanyrequests", "too many requests"],
        Code::CniAgentRateLimited,
        "wait, since berth tries again, or raise the agent's rate limit",
    ),
    (
        &[
            ".sock: connect: ",
            "subnet.env: no such file",
            "nodename: no such file",
            "unable to connect to cilium",
        ],
        Code::LeftoverCniConfig,
        "the network's agent is not running on this node: look at its pod, or, if that network \
         was removed, remove its config too",
    ),
];

/// One call to one plugin.
#[derive(Clone, Copy)]
pub struct Call<'a> {
    pub folders: &'a Folders,
    pub config: &'a Config,
    pub kind: &'a str,
    pub verb: &'a str,
}

impl Call<'_> {
    pub fn unstarted(self, program: &Path, error: &io::Error) -> Fault {
        self.folders.examine_one(self.kind).unwrap_or_else(|| {
            let summary = format!("cannot run the plugin {}", program.display());
            let fix = match error.kind() {
                io::ErrorKind::ExecutableFileBusy => "wait: a program is still writing that file",
                _ => "run it by hand on the node",
            };
            Fault::new(Code::CniPluginFailed, summary).caused_by(error).fix(fix)
        })
    }

    /// `doings` and `log` are what the process shows of itself.
    pub fn hung(self, how: &str, doings: Vec<String>, log: &str) -> Fault {
        let Self { kind, verb, .. } = self;
        let fault = Fault::new(Code::CniPluginHangs, format!("the plugin {kind} {how} {verb}"));
        let words = last_words(log).map(|words| format!("its last words were: {words}"));
        (doings.into_iter().chain(words).chain([self.source()]).fold(fault, Fault::evidence))
            .fix("look at the network's agent on this node, and at what the plugin is waiting for")
    }

    pub fn failed(self, status: ExitStatus, answer: &Answer, log: &str) -> Fault {
        let Self { kind, verb, .. } = self;
        let complaint = answer.error.as_ref();
        let said = (complaint.map(|complaint| quote(&complaint.text)))
            .or_else(|| last_words(log))
            .or_else(|| last_words(&answer.noise));
        if let Some(fault) = self.unrunnable(said.as_deref().unwrap_or_default()) {
            let symptom = said.unwrap_or_else(|| status.to_string());
            return fault.evidence(format!("{kind} failed {verb} with: {symptom}"));
        }
        let own_log = "read the plugin's own log, and its agent's";
        let (mut code, what, mut fix) = match (complaint, &answer.result) {
            (Some(_), Some(_)) => {
                (Code::CniOutputMalformed, "printed a result, then failed", own_log)
            }
            (None, _) if status.success() => (
                Code::CniOutputMalformed,
                "printed no result for",
                "update or reinstall the plugin",
            ),
            (Some(complaint), _) if CONFIG_ERRORS.contains(&complaint.code) => {
                (Code::CniConfigInvalid, "refused", "correct that config, or update the plugin")
            }
            _ => (Code::CniPluginFailed, "failed", own_log),
        };
        let lower = said.as_deref().unwrap_or_default().to_lowercase();
        if let Some(known) = KNOWN.iter().find(|row| row.0.iter().any(|sign| lower.contains(sign)))
        {
            (_, code, fix) = *known;
        }
        let summary = match said {
            Some(said) => format!("the plugin {kind} {what} {verb}: {said}"),
            None => format!("the plugin {kind} {what} {verb}, and printed nothing"),
        };
        let mut fault = Fault::new(code, summary).evidence(format!("it ended with {status}"));
        if code == Code::CniAgentLacksPrivilege {
            fault.evidence.extend(lacking_capabilities());
        }
        fault.evidence(self.source()).fix(fix)
    }

    /// A program that cannot run, be it the plugin or one that the plugin's error names. What Go
    /// says of those, such as "no such file or directory" of a file that exists, only misleads.
    fn unrunnable(self, said: &str) -> Option<Fault> {
        let after =
            |lead| said.split_once(lead).and_then(|(_, rest)| rest.split([':', '"']).next());
        let executed = after("fork/exec ").and_then(|path| path.rsplit('/').next());
        let named = after("failed to find plugin \"").or(executed.filter(|name| {
            // It may be any program of the host's, such as iptables.
            self.folders.find(name).is_ok()
        }));
        let plugin = self.config.plugins.iter().find(|plugin| plugin.kind == self.kind);
        let mut suspects = named.into_iter().chain(plugin.into_iter().flat_map(|it| it.programs()));
        suspects.find_map(|kind| self.folders.examine_one(kind))
    }

    fn source(self) -> String {
        format!("the network {} is configured in {}", self.config.name, self.config.path.display())
    }
}

fn lacking_capabilities() -> Option<String> {
    let held = rustix::thread::capabilities(None).ok()?.effective;
    let needed =
        [(CapabilitySet::NET_ADMIN, "CAP_NET_ADMIN"), (CapabilitySet::SYS_ADMIN, "CAP_SYS_ADMIN")];
    Some(match needed.into_iter().find(|(capability, _)| !held.contains(*capability)) {
        Some((_, name)) => format!("berth itself lacks {name}"),
        None => "berth runs it with both CAP_NET_ADMIN and CAP_SYS_ADMIN".into(),
    })
}
