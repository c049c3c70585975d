//! Weighs the signs that a scan noted against its clues, and words one finding for each kind.

use std::rc::Rc;

use berth_fault::{Code, Fault};

use super::quote::{Entry, Hit};
use super::scan::{Sample, Scan};
use crate::catalogue::template::{Details, fill};
use crate::catalogue::{CATALOGUE, Kind, Sign};
use crate::{Certainty, Finding};

const MAX_QUOTES: usize = 3;

pub fn findings(scan: &Scan) -> Vec<Finding> {
    let mut findings: Vec<Finding> = Vec::new();
    let mut explained: Vec<&Sample> = Vec::new();
    for (kind, sign, samples) in scan.signs() {
        let seen = |clue: &String| !scan.clue(clue).is_empty();
        if findings.iter().any(|finding| finding.code == kind.code)
            || (sign.last_resort && !findings.is_empty())
            || !sign.given.iter().all(seen)
            || sign.unless.iter().any(seen)
        {
            continue;
        }
        // The scan could not know which of the signs that depend on clues would hold.
        let open = |sample: &&Sample| {
            kind.code != Code::Unknown
                || !explained.iter().any(|known| Rc::ptr_eq(&known.entry, &sample.entry))
        };
        let samples: Vec<_> = samples.iter().filter(open).collect();
        if let Some(finding) = finding(scan, kind, sign, &samples) {
            findings.push(finding);
            explained.extend(samples);
        }
    }
    findings
}

fn finding(scan: &Scan, kind: &Kind, sign: &Sign, samples: &[&Sample]) -> Option<Finding> {
    let mut sightings: Vec<(String, Details)> = Vec::new();
    let listing = Listing::of(scan, sign)?;
    for sample in samples {
        let entry = Entry::new(&sample.entry);
        // klog's header is no pattern, and so has no place of its own.
        let hits = entry.hits(&sign.text).chain(sign.klog_errors.then(Hit::default));
        let Some(hit) = { hits }.find(|hit| listing.fits(&hit.details)) else {
            continue;
        };
        let quote = entry.quote(&hit, kind.code == Code::Unknown);
        let mut details = hit.details;
        for more in entry.hits(&sign.with).chain(entry.hits(&kind.details)) {
            add(&mut details, more.details);
        }
        // Unknown failures have no details to tell them apart by.
        let new = |(known, its): &(String, Details)| match kind.code {
            Code::Unknown => without_numbers(known) != without_numbers(&quote),
            _ => *its != details,
        };
        if sightings.len() < MAX_QUOTES && sightings.iter().all(new) {
            sightings.push((quote, details));
        }
    }
    let mut details = sightings.first()?.1.clone();
    let mut evidence: Vec<_> = sightings.into_iter().map(|(quote, _)| quote).collect();
    let count: u64 = samples.iter().map(|sample| sample.count).sum();
    if count > evidence.len() as u64 && !sign.needs_clues() {
        evidence.push(format!("{count} entries of the log are like this"));
    }
    let listings = sign.missing_from.iter().chain(&sign.under);
    for clue in sign.given.iter().chain(&sign.confirmed_by).chain(listings) {
        if let Some((entry, hit)) = read_clue(scan, clue).next() {
            let quote = entry.quote(&hit, sign.missing_from.as_ref() == Some(clue));
            evidence.extend(Some(quote).filter(|quote| !evidence.contains(quote)));
            add(&mut details, hit.details);
        }
    }
    let summary = fill(sign.summary.as_ref().unwrap_or(&kind.summary), &details);
    let fix = Some(fill(sign.fix.as_ref().unwrap_or(&kind.fix), &details));
    let fault = Fault { code: kind.code, summary, evidence, fix };
    let settled = !sign.suspected || sign.confirmed_by.iter().any(|it| !scan.clue(it).is_empty());
    Some(match (&kind.check, &kind.suspects) {
        _ if settled => Finding::confirmed(fault),
        (Some(check), Some(suspects)) => {
            Finding::suspected(fault, &fill(check, &details), &fill(suspects, &details))
        }
        _ => Finding::new(fault, Certainty::Suspected),
    })
}

fn add(details: &mut Details, more: Details) {
    for (name, value) in more {
        details.entry(name).or_insert(value);
    }
}

fn without_numbers(text: &str) -> Vec<&str> {
    text.split(' ').filter(|word| !word.contains(|letter: char| letter.is_ascii_digit())).collect()
}

fn read_clue<'a>(scan: &'a Scan, clue: &'a str) -> impl Iterator<Item = (Entry, Hit)> + 'a {
    scan.clue(clue).iter().filter_map(move |sample| {
        let entry = Entry::new(&sample.entry);
        let hit = entry.hits(&CATALOGUE.clues[clue].text).next()?;
        Some((entry, hit))
    })
}

/// Some faults show only in how a line compares with a listing elsewhere in the paste.
enum Listing {
    Irrelevant,
    Addresses(Vec<String>),
    Domains(Vec<String>),
}

impl Listing {
    /// `None` if the sign needs a listing that the log lacks, or that was kept only in part.
    fn of(scan: &Scan, sign: &Sign) -> Option<Self> {
        let words = |clue: &str| {
            read_clue(scan, clue).flat_map(|(entry, hit)| entry.words_from(&hit)).collect()
        };
        match (&sign.missing_from, &sign.under) {
            (Some(clue), _) => {
                let samples = scan.clue(clue);
                let whole = !samples.is_empty() && samples.iter().all(|sample| sample.count == 1);
                whole.then(|| Self::Addresses(words(clue)))
            }
            (None, Some(clue)) => Some(Self::Domains(words(clue))),
            (None, None) => Some(Self::Irrelevant),
        }
    }

    fn fits(&self, details: &Details) -> bool {
        match self {
            Self::Irrelevant => true,
            Self::Addresses(listed) => {
                details.get("address").is_some_and(|it| !listed.contains(it))
            }
            Self::Domains(domains) => details.get("name").is_some_and(|name| {
                domains.iter().any(|domain| name.to_lowercase().ends_with(&format!(".{domain}")))
            }),
        }
    }
}
