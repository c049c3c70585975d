//! From what the pods saw to the rows of the table. It is a pure function.

use serde::Serialize;

use super::diagnosis::{Finding, Hop, diagnose};
use super::plan::{Kind, Path};
use super::survey::Survey;
use crate::commands::probe::trial::Ending;

#[derive(Serialize)]
pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub result: Standing,
    pub detail: String,
    pub findings: Vec<Finding>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Standing {
    Pass,
    Fail,
    /// It rests on a row that failed.
    Blocked,
    /// It cannot apply here.
    Skipped,
}

impl Standing {
    pub fn word(self) -> &'static str {
        match self {
            Self::Pass => "pass",
            Self::Fail => "FAIL",
            Self::Blocked => "blocked",
            Self::Skipped => "skipped",
        }
    }
}

struct Subject {
    name: &'static str,
    title: &'static str,
    kinds: &'static [Kind],
    /// Whether it has only the paths across nodes, or only the others.
    across: Option<bool>,
}

const fn subject(
    name: &'static str,
    title: &'static str,
    kinds: &'static [Kind],
    across: Option<bool>,
) -> Subject {
    Subject { name, title, kinds, across }
}

const STARTING: Subject = subject("pods", "pods start", &[], None);

const SUBJECTS: [Subject; 10] = [
    subject("same-node", "pod to pod, one node", &[Kind::Udp, Kind::Tcp], Some(false)),
    subject("same-node-mtu", "full-size packets, one node", &[Kind::Large], Some(false)),
    subject("across-nodes", "pod to pod, across nodes", &[Kind::Udp, Kind::Tcp], Some(true)),
    subject("across-nodes-mtu", "full-size packets, across nodes", &[Kind::Large], Some(true)),
    subject("cluster-ip", "ClusterIP", &[Kind::ClusterIp], None),
    subject("node-port", "NodePort", &[Kind::NodePort], None),
    subject("dns", "DNS", &[Kind::Dns], None),
    subject("api-service", "API service address", &[Kind::ApiService], None),
    subject("policy-allows", "policy lets the allowed in", &[Kind::Allowed], None),
    subject("policy-denies", "policy keeps the denied out", &[Kind::Denied], None),
];

pub fn judge(survey: &Survey) -> Vec<Row> {
    [starting(survey)].into_iter().chain(SUBJECTS.iter().map(|each| each.judge(survey))).collect()
}

fn starting(survey: &Survey) -> Row {
    let findings: Vec<_> = (survey.stuck.values())
        .map(|fault| Finding { hop: Hop::Pod, fault: fault.clone() })
        .collect();
    if !findings.is_empty() {
        return STARTING.failed(findings);
    }
    let mut detail = format!("on {}", count(survey.nodes.len(), "node"));
    if !survey.unready.is_empty() {
        detail += &format!("; left out as not ready: {}", survey.unready.join(", "));
    }
    STARTING.row(Standing::Pass, detail)
}

impl Subject {
    fn has(&self, path: Path) -> bool {
        self.kinds.contains(&path.kind) && self.across.is_none_or(|it| it == path.is_across())
    }

    fn judge(&self, survey: &Survey) -> Row {
        if self.across == Some(true) && survey.nodes.len() == 1 {
            return self.row(Standing::Skipped, "there is only one node".into());
        }
        if self.kinds == [Kind::ApiService] && !survey.has_api_server {
            return self.row(Standing::Skipped, "berth run has no API server".into());
        }
        let paths: Vec<Path> = survey.outcomes.keys().copied().filter(|&p| self.has(p)).collect();
        let (mut findings, mut obstacle) = (Vec::<Finding>::new(), None);
        // Silence on a path that is broken anyway is no proof of a policy.
        for &path in paths.iter().filter(|&&p| survey.failed(p) || p.kind == Kind::Denied) {
            match survey.obstacle(path) {
                Some(first) => obstacle = obstacle.or(Some(first)),
                None if survey.failed(path) => diagnose(survey, path).join(&mut findings),
                None => {}
            }
        }
        let needs =
            |other: &Self| self.row(Standing::Blocked, format!("needs \"{}\"", other.title));
        match obstacle.and_then(|path| SUBJECTS.iter().find(|other| other.has(path))) {
            _ if !findings.is_empty() => self.failed(findings),
            Some(other) => needs(other),
            None if paths.is_empty() && !survey.stuck.is_empty() => needs(&STARTING),
            None if paths.is_empty() => {
                self.row(Standing::Skipped, "no node has an IPv4 address".into())
            }
            None => self.row(Standing::Pass, count(paths.len() / self.kinds.len(), "path")),
        }
    }

    fn failed(&self, findings: Vec<Finding>) -> Row {
        let mut detail = findings[0].fault.summary.clone();
        if findings.len() > 1 {
            detail += &format!(", and {} more", findings.len() - 1);
        }
        Row { findings, ..self.row(Standing::Fail, detail) }
    }

    fn row(&self, result: Standing, detail: String) -> Row {
        Row { name: self.name, title: self.title, result, detail, findings: Vec::new() }
    }
}

impl Survey {
    /// False for a path that was not tried.
    pub fn failed(&self, path: Path) -> bool {
        self.outcomes.get(&path).is_some_and(|outcome| outcome.ending != Ending::Passed)
    }

    /// The first broken path of those that `path` is made of.
    fn obstacle(&self, path: Path) -> Option<Path> {
        let mut needs = path.needs(self.nodes.len()).into_iter();
        let broken = needs.find(|&need| need != path && self.failed(need))?;
        self.obstacle(broken).or(Some(broken))
    }
}

fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
