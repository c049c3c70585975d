//! What the doctor found, best first and safe to print.

use std::fmt;

use berth_fault::{Code, Fault};
use serde::Serialize;

use crate::catalogue::CATALOGUE;
use crate::redact::redact;

const IF_SO: &str = ". If so, ";
const SUSPECTS: &str = ". Other suspects: ";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Certainty {
    Confirmed,
    /// The evidence fits other causes too. The fix begins with the check that settles it.
    Suspected,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Finding {
    pub code: Code,
    pub certainty: Certainty,
    pub summary: String,
    pub evidence: Vec<String>,
    pub fix: String,
}

impl Finding {
    pub fn new(fault: Fault, certainty: Certainty) -> Self {
        let Fault { code, summary, evidence, fix } = fault;
        Self { code, certainty, summary, evidence, fix: fix.unwrap_or_default() }
    }

    pub fn confirmed(fault: Fault) -> Self {
        Self::new(fault, Certainty::Confirmed)
    }

    /// A suspicion, with the command that settles it and what else looks the same.
    pub(crate) fn suspected(mut fault: Fault, check: &str, suspects: &str) -> Self {
        let fix = fault.fix.unwrap_or_default();
        fault.fix = Some(format!("to be sure, run `{check}`{IF_SO}{fix}{SUSPECTS}{suspects}"));
        Self::new(fault, Certainty::Suspected)
    }

    /// Settles a suspicion, whose check and other suspects are then of no use.
    pub(crate) fn confirm(&mut self, evidence: String) {
        let fix = self.fix.split_once(IF_SO).and_then(|(_, rest)| rest.split_once(SUSPECTS));
        self.fix = fix.map_or(&*self.fix, |(fix, _)| fix).into();
        self.certainty = Certainty::Confirmed;
        self.evidence.push(evidence);
    }

    fn redacted(self) -> Self {
        let evidence = self.evidence.iter().map(|line| redact(line)).collect();
        Self { summary: redact(&self.summary), evidence, fix: redact(&self.fix), ..self }
    }
}

/// The only form in which findings are printed, so that none can skip redaction.
#[derive(Debug, Serialize)]
pub struct Report {
    findings: Vec<Finding>,
}

impl Report {
    /// Folds repeats, and ranks: causes before their symptoms, then by certainty, then as given.
    pub fn new(found: impl IntoIterator<Item = Finding>) -> Self {
        let mut findings: Vec<Finding> = Vec::new();
        for finding in found.into_iter().map(Finding::redacted) {
            let same = |known: &&mut Finding| {
                known.code == finding.code && known.summary == finding.summary
            };
            let Some(known) = findings.iter_mut().find(same) else {
                findings.push(finding);
                continue;
            };
            if finding.certainty < known.certainty {
                (known.certainty, known.fix) = (finding.certainty, finding.fix);
            }
            for line in finding.evidence {
                if !known.evidence.contains(&line) {
                    known.evidence.push(line);
                }
            }
        }
        if findings.len() > 1 {
            let codes: Vec<_> = findings.iter().map(|finding| finding.code).collect();
            findings.sort_by_cached_key(|finding| {
                (finding.code == Code::Unknown, depth(finding.code, &codes), finding.certainty)
            });
        }
        Self { findings }
    }

    pub fn findings(&self) -> &[Finding] {
        &self.findings
    }
}

/// The length of the longest chain of causes, among `found`, that leads to `code`.
fn depth(code: Code, found: &[Code]) -> usize {
    let causes = (CATALOGUE.kinds.iter())
        .filter(|kind| kind.explains.contains(&code) && found.contains(&kind.code));
    causes.map(|cause| 1 + depth(cause.code, found)).max().unwrap_or(0)
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.findings.is_empty() {
            return writeln!(f, "No fault found.");
        }
        for (index, finding) in self.findings.iter().enumerate() {
            let certainty = match finding.certainty {
                _ if finding.code == Code::Unknown => "",
                Certainty::Confirmed => " (confirmed)",
                Certainty::Suspected => " (suspected)",
            };
            let gap = if index == 0 { "" } else { "\n" };
            writeln!(f, "{gap}{}{certainty}: {}", finding.code.name(), finding.summary)?;
            for (index, line) in finding.evidence.iter().enumerate() {
                writeln!(f, "  {:9} {line}", if index == 0 { "Evidence:" } else { "" })?;
            }
            if !finding.fix.is_empty() {
                writeln!(f, "  Fix:      {}", finding.fix)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn folds_repeats_and_puts_a_cause_before_its_symptom() {
        let finding = |code, certainty, evidence| {
            Finding::new(Fault::new(code, "it broke").evidence(evidence).fix("mend it"), certainty)
        };
        let report = Report::new([
            finding(Code::Unknown, Certainty::Suspected, "?"),
            finding(Code::PodUnschedulable, Certainty::Confirmed, "pod a"),
            finding(Code::KvmDeviceUnavailable, Certainty::Suspected, "token=hunter2"),
            finding(Code::PodUnschedulable, Certainty::Confirmed, "pod b"),
            finding(Code::PodUnschedulable, Certainty::Confirmed, "pod a"),
        ]);
        let expected = "\
kvm-device-unavailable (suspected): it broke
  Evidence: token=[redacted]
  Fix:      mend it

pod-unschedulable (confirmed): it broke
  Evidence: pod a
            pod b
  Fix:      mend it

unknown: it broke
  Evidence: ?
  Fix:      mend it
";
        assert_eq!(report.to_string(), expected);
    }
}
