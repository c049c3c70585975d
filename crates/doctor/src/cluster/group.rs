//! Makes one finding of the cases that have a like root, and names its victims.

use std::cmp::Reverse;

use berth_fault::Code;
use kube::ResourceExt;

use super::pod::PodExt;
use super::{Case, Scope, Subject};
use crate::Finding;

const MAX_NAMES: usize = 10;

pub fn findings(cases: &[Case<'_>], roots: &[usize], scope: &Scope) -> Vec<Finding> {
    // Each group is the cases that are roots, and those that follow from them.
    let mut groups: Vec<(Vec<&Case<'_>>, Vec<&Case<'_>>)> = Vec::new();
    let mut group_of = vec![0; cases.len()];
    for (at, case) in cases.iter().enumerate().filter(|&(at, _)| roots[at] == at) {
        let known = groups.iter().position(|(alike, _)| is_like(alike[0], case));
        group_of[at] = known.unwrap_or_else(|| {
            groups.push(<_>::default());
            groups.len() - 1
        });
        groups[group_of[at]].0.push(case);
    }
    for (at, case) in cases.iter().enumerate().filter(|&(at, _)| roots[at] != at) {
        groups[group_of[roots[at]]].1.push(case);
    }
    let is_asked = |case: &&Case<'_>| match case.subject {
        Subject::Pod(pod) => scope.covers(pod),
        Subject::Node(_) => matches!(scope, Scope::Cluster),
    };
    groups.retain(|(causes, victims)| causes.iter().chain(victims).any(is_asked));
    groups.sort_by_key(|(causes, victims)| Reverse(causes.len() + victims.len()));
    groups.iter().map(|(causes, victims)| finding(causes, victims, scope)).collect()
}

fn is_like(a: &Case<'_>, b: &Case<'_>) -> bool {
    if a.finding.code != b.finding.code {
        return false;
    }
    let workload = |case: &Case<'_>| case.pod().map(PodExt::workload);
    a.finding.summary == b.finding.summary
        || match a.finding.code {
            Code::Unknown => gist(a).len() > 2 && gist(a) == gist(b) && !is_withheld(a),
            _ => a.pod().is_some() && workload(a) == workload(b),
        }
}

/// The first evidence, less the names and numbers that differ from one pod to the next.
fn gist<'a>(case: &'a Case<'_>) -> Vec<&'a str> {
    let name = case.pod().map(ResourceExt::name_any).unwrap_or_default();
    let is_part = |letter: char| letter.is_alphanumeric() || letter == '-';
    let words =
        case.finding.evidence.iter().take(1).flat_map(|it| it.split(move |it| !is_part(it)));
    words
        .filter(|word| !word.is_empty() && *word != name && !word.contains(char::is_numeric))
        .collect()
}

/// Evidence that says nothing of the cause is alike for any two pods.
fn is_withheld(case: &Case<'_>) -> bool {
    let first = case.finding.evidence.first();
    first.is_some_and(|it| it.ends_with("given Secrets") || it.starts_with("its last event"))
}

fn finding(causes: &[&Case<'_>], victims: &[&Case<'_>], scope: &Scope) -> Finding {
    let is_asked = |case: &Case<'_>| case.pod().is_some_and(|pod| scope.covers(pod));
    let best = causes.iter().min_by_key(|case| (!is_asked(case), case.finding.certainty));
    let mut finding = best.expect("a group starts with its root").finding.clone();
    finding.evidence.extend(roll_call(causes).map(|names| format!("seen in {names}")));
    if let Some(names) = roll_call(victims) {
        let example = victims.iter().find(|case| is_asked(case)).unwrap_or(&victims[0]);
        finding.evidence.push(format!("it holds up {names}"));
        let symptom = example.finding.evidence.first().unwrap_or(&example.finding.summary);
        finding.evidence.push(format!("there it shows as: {symptom}"));
    }
    finding
}

/// As in "the node a and 2 pods (shop/web-1, shop/web-2)".
fn roll_call(cases: &[&Case<'_>]) -> Option<String> {
    let (mut nodes, mut pods) = (Vec::new(), Vec::new());
    for case in cases {
        match case.subject {
            Subject::Node(node) => nodes.push(node.name_any()),
            Subject::Pod(pod) => pods.push(pod.label()),
        }
    }
    let kinds = [("node", nodes), ("pod", pods)].into_iter();
    let parts = kinds.filter_map(|(kind, names)| match &names[..] {
        [] => None,
        [name] => Some(format!("the {kind} {name}")),
        _ => Some(format!("{} {kind}s ({})", names.len(), some_of(&names))),
    });
    parts.reduce(|nodes, pods| format!("{nodes} and {pods}"))
}

pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(MAX_NAMES) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
