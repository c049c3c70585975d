//! The kinds of fault and how each shows in a log, read from the files in `catalogue/`. The README
//! there describes the format.

#[cfg(test)]
mod manual;
pub mod pattern;
pub mod template;

use std::collections::BTreeMap;
use std::sync::LazyLock;

use berth_fault::Code;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use self::pattern::{Pattern, Patterns};

/// In the order that breaks ties between findings.
const KINDS: [&str; 7] = [
    include_str!("../../catalogue/programs.yaml"),
    include_str!("../../catalogue/plugins.yaml"),
    include_str!("../../catalogue/network.yaml"),
    include_str!("../../catalogue/runtime.yaml"),
    include_str!("../../catalogue/pods.yaml"),
    include_str!("../../catalogue/everyday.yaml"),
    include_str!("../../catalogue/unknown.yaml"),
];
const CLUES: &str = include_str!("../../catalogue/clues.yaml");
const OWN: &str = include_str!("../../catalogue/berth.yaml");

pub static CATALOGUE: LazyLock<Catalogue> = LazyLock::new(Catalogue::load);

pub struct Catalogue {
    pub kinds: Vec<Kind>,
    pub clues: BTreeMap<String, Sign>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Kind {
    pub code: Code,
    pub summary: String,
    pub fix: String,
    /// What else looks the same, and the command that tells them apart.
    pub suspects: Option<String>,
    pub check: Option<String>,
    /// The kinds that are symptoms of this one.
    #[serde(default)]
    pub explains: Vec<Code>,
    /// The clues that show the fault to be over, if they come later.
    #[serde(default)]
    pub until: Vec<String>,
    /// Optional matches in a sign's entry, for their holes.
    #[serde(default)]
    pub details: Patterns,
    /// The first that holds gives the finding.
    pub signs: Vec<Sign>,
    /// For the manual alone.
    #[cfg_attr(not(test), expect(dead_code))]
    sees: Option<String>,
    #[cfg_attr(not(test), expect(dead_code))]
    cause: Option<String>,
}

/// Something to look for in each entry of a log.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, rename_all = "kebab-case")]
pub struct Sign {
    pub text: Patterns,
    /// An entry with a klog header has the text if, and only if, its level is `E` or `F`.
    pub klog_errors: bool,
    pub with: Patterns,
    pub without: Patterns,

    /// Clues that the log must all have, and must not have.
    pub given: Vec<String>,
    pub unless: Vec<String>,
    /// A clue that the log has, and which does not list this sign's `{address}`.
    pub missing_from: Option<String>,
    /// A clue that lists a domain of this sign's `{name}`.
    pub under: Option<String>,
    /// Holds only if nothing else is found.
    pub last_resort: bool,

    pub suspected: bool,
    /// Clues, any of which settles a suspicion.
    pub confirmed_by: Vec<String>,
    pub summary: Option<String>,
    pub fix: Option<String>,

    /// Of a clue in an `until`: it ends only the faults of the same pod.
    pub per_pod: bool,
}

impl Sign {
    /// Whether an entry that has the text has the sign.
    pub fn admits(&self, squeezed: &[u8]) -> bool {
        (self.with.0.is_empty() || self.with.any(squeezed)) && !self.without.any(squeezed)
    }

    pub fn needs_clues(&self) -> bool {
        !self.given.is_empty() || self.missing_from.is_some() || self.under.is_some()
    }
}

impl Catalogue {
    pub fn explains(&self, cause: Code, symptom: Code) -> bool {
        self.kinds.iter().any(|kind| kind.code == cause && kind.explains.contains(&symptom))
    }

    fn load() -> Self {
        let mut kinds: Vec<Kind> = KINDS.into_iter().flat_map(parse::<Vec<Kind>>).collect();
        let mut messages: BTreeMap<String, Patterns> = parse(OWN);
        for &code in Code::ALL.iter().filter(|&&code| code != Code::Unknown) {
            let own = Kind::own(code, messages.remove(&code.name()));
            match kinds.iter_mut().find(|kind| kind.code == code) {
                Some(kind) => kind.signs.extend(own.signs),
                None => kinds.push(own),
            }
        }
        assert!(messages.is_empty(), "berth.yaml has a key that is no code");
        Self { kinds, clues: parse(CLUES) }
    }
}

impl Kind {
    /// A fault as berth itself reports it: by its code in a pod's status, or by one of `messages`
    /// beside its evidence or fix.
    fn own(code: Code, messages: Option<Patterns>) -> Self {
        let patterns = |line: &str| Patterns(Pattern::parse(line).into_iter().collect());
        let reason = format!("(reason:|reason=|Warning|/{{containers:number}}) {}", code.reason());
        let by_reason = Sign { text: patterns(&reason), ..Sign::default() };
        let with = patterns("(Evidence|Fix):");
        let by_message = messages.map(|text| Sign { text, with, ..Sign::default() });
        let meaning = code.meaning().trim_end_matches('.');
        let summary = match meaning.split_once(' ') {
            Some((article @ ("The" | "A" | "An"), rest)) => {
                format!("{} {rest}", article.to_lowercase())
            }
            _ => meaning.into(),
        };
        Self {
            code,
            summary,
            fix: "{fix|read the whole message, in `kubectl describe` or berth's log}".into(),
            suspects: None,
            check: None,
            explains: Vec::new(),
            until: vec!["started".into()],
            details: patterns("Fix: {fix:text}"),
            signs: by_message.into_iter().chain([by_reason]).collect(),
            sees: None,
            cause: None,
        }
    }
}

fn parse<T: DeserializeOwned>(yaml: &str) -> T {
    serde_saphyr::from_str(yaml).unwrap_or_else(|error| panic!("the catalogue is wrong: {error}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn is_consistent() {
        let signs = CATALOGUE.kinds.iter().flat_map(|kind| &kind.signs);
        for sign in signs.chain(CATALOGUE.clues.values()) {
            for pattern in sign.text.0.iter().chain(&sign.with.0).chain(&sign.without.0) {
                assert!(!pattern.is_match(b""), "{:?} matches anything", pattern.anchors);
            }
            let anchored = sign.text.0.iter().all(|pattern| !pattern.anchors.is_empty());
            assert!(anchored, "a line of `text` lacks five literal characters in a row");
        }
        for kind in &CATALOGUE.kinds {
            let mut clues: Vec<_> = kind.until.iter().collect();
            for sign in &kind.signs {
                clues.extend(sign.given.iter().chain(&sign.unless).chain(&sign.confirmed_by));
                clues.extend(sign.missing_from.iter().chain(&sign.under));
                let advised = kind.check.is_some() && kind.suspects.is_some();
                assert!(
                    !sign.suspected || advised || kind.code == Code::Unknown,
                    "{}",
                    kind.summary
                );
            }
            for clue in clues {
                assert!(CATALOGUE.clues.contains_key(clue), "there is no clue {clue}");
            }
        }
    }

    #[test]
    fn no_kind_is_its_own_cause() {
        let mut left: Vec<_> = CATALOGUE.kinds.iter().collect();
        while !left.is_empty() {
            let is_root = |kind: &&Kind| !left.iter().any(|it| it.explains.contains(&kind.code));
            let root = left.iter().position(is_root).expect("`explains` has no cycle");
            left.remove(root);
        }
    }
}
