//! A Node's labels and taints, as the kubelet's flags write them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::suggest::{did_you_mean, quoted};
use crate::validate::format::{Format, LABEL_VALUE, QUALIFIED_NAME};

pub(crate) const EFFECTS: [&str; 3] = ["NoSchedule", "PreferNoSchedule", "NoExecute"];

/// The labels in Kubernetes' own domains that NodeRestriction lets a node give itself.
const NODES_OWN_DOMAINS: [&str; 2] = ["kubelet.kubernetes.io", "node.kubernetes.io"];
const NODES_OWN_LABELS: [&str; 10] = [
    "beta.kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "beta.kubernetes.io/os",
    "failure-domain.beta.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "kubernetes.io/arch",
    "kubernetes.io/hostname",
    "kubernetes.io/os",
    "topology.kubernetes.io/region",
    "topology.kubernetes.io/zone",
];

/// `KEY=VALUE`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub key: String,
    pub value: String,
}

/// `KEY[=VALUE]:EFFECT`. It serializes as the API's type of that name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

impl Label {
    pub fn new(key: &str, value: &str) -> Result<Self, String> {
        let checked = |part, text: &str, format: Format| match format.accepts(text) {
            true => Ok(text.to_owned()),
            false => Err(format!("the {part} {} must be {}", quoted(text), format.description)),
        };
        let key = checked("key", key, QUALIFIED_NAME)?;
        Ok(Self { key, value: checked("value", value, LABEL_VALUE)? })
    }

    /// Whether the API server would take this label from the node itself.
    pub fn is_open_to_nodes(&self) -> bool {
        let Some((prefix, _)) = self.key.split_once('/') else { return true };
        let is_in = |domain: &str| {
            prefix.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        !["kubernetes.io", "k8s.io"].into_iter().any(is_in)
            || NODES_OWN_DOMAINS.into_iter().any(is_in)
            || NODES_OWN_LABELS.contains(&self.key.as_str())
    }
}

impl FromStr for Label {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("write a label as KEY=VALUE")?;
        Self::new(key, value)
    }
}

impl fmt::Display for Label {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.key, self.value)
    }
}

impl FromStr for Taint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (pair, effect) = (text.rsplit_once(':'))
            .ok_or("write a taint as KEY[=VALUE]:EFFECT, such as gpu=true:NoSchedule")?;
        if !EFFECTS.contains(&effect) {
            let (known, hint) = (EFFECTS.join(", "), did_you_mean(effect, EFFECTS));
            return Err(format!("the effect {} is none of {known}{hint}", quoted(effect)));
        }
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let Label { key, value } = Label::new(key, value)?;
        Ok(Self { key, value, effect: effect.into() })
    }
}

impl fmt::Display for Taint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}:{}", self.key, self.value, self.effect)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_may_not_name_its_own_role() {
        let is_open = |key| Label::new(key, "").unwrap().is_open_to_nodes();
        for key in ["disk", "notk8s.io/a", "topology.kubernetes.io/zone", "a.node.kubernetes.io/b"]
        {
            assert!(is_open(key), "{key}");
        }
        for key in ["node-role.kubernetes.io/worker", "kubernetes.io/role", "a.k8s.io/b"] {
            assert!(!is_open(key), "{key}");
        }
    }

    #[test]
    fn a_taint_has_an_effect_and_may_lack_a_value() {
        let read = |text: &str| text.parse::<Taint>().map(|taint| taint.to_string());
        assert_eq!(read("gpu=true:NoExecute").unwrap(), "gpu=true:NoExecute");
        assert_eq!(read("a.io/gpu:NoSchedule"), read("a.io/gpu=:NoSchedule"));
        assert!(read("gpu:noschedule").unwrap_err().ends_with(r#"did you mean "NoSchedule"?"#));
        assert!(read("gpu=true").unwrap_err().contains("KEY[=VALUE]:EFFECT"));
        assert!(read("a b:NoSchedule").unwrap_err().starts_with(r#"the key "a b" must be"#));
    }
}
