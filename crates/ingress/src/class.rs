//! Which Ingresses are berth's to serve.

use std::collections::BTreeMap;

use berth_daemon::Name;
use jiff::Timestamp;
use k8s_openapi::api::networking::v1::{Ingress, IngressClass};
use kube::ResourceExt;

/// Stored in IngressClasses, so it never changes.
const CONTROLLER: &str = "berth/ingress";
const IS_DEFAULT: &str = "ingressclass.kubernetes.io/is-default-class";
const LEGACY_CLASS: &str = "kubernetes.io/ingress.class";

#[derive(PartialEq)]
pub struct Class {
    is_ours: bool,
    is_default: bool,
    created: Option<Timestamp>,
}

impl Class {
    pub fn of(class: IngressClass) -> Option<Self> {
        Some(Self {
            is_default: class.annotations().get(IS_DEFAULT).is_some_and(|value| value == "true"),
            created: class.creation_timestamp().map(|time| time.0),
            is_ours: class.spec?.controller? == CONTROLLER,
        })
    }
}

/// `None` stands for the default class.
pub fn asked_class(ingress: &Ingress) -> Option<String> {
    let named = ingress.spec.as_ref().and_then(|spec| spec.ingress_class_name.as_ref());
    named.or(ingress.annotations().get(LEGACY_CLASS)).cloned()
}

pub fn is_served(asked: Option<&str>, classes: &BTreeMap<Name, Class>) -> bool {
    let class = match asked {
        Some(name) => classes.get(&Name::new("", name)),
        // Of several defaults the API server takes the newest, and then the first by name.
        None => {
            let defaults = classes.values().filter(|class| class.is_default);
            defaults.rev().max_by_key(|class| class.created)
        }
    };
    class.is_some_and(|class| class.is_ours)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    #[test]
    fn an_ingress_is_served_by_its_field_its_annotation_or_the_newest_default() {
        let class = |name: &str, controller: &str, year: u16, is_default: bool| {
            let metadata = json!({
                "creationTimestamp": format!("{year}-01-01T00:00:00Z"),
                "annotations": {IS_DEFAULT: is_default.to_string()},
            });
            let class = json!({"metadata": metadata, "spec": {"controller": controller}});
            (Name::new("", name), Class::of(from_value(class).unwrap()).unwrap())
        };
        let served = |ours: bool, theirs: bool, ingress: Value| {
            let classes =
                [class("berth", CONTROLLER, 2020, ours), class("other", "a/b", 2021, theirs)];
            is_served(asked_class(&from_value(ingress).unwrap()).as_deref(), &classes.into())
        };
        let field = |name: &str| json!({"spec": {"ingressClassName": name}});
        let legacy = |name: &str| json!({"metadata": {"annotations": {LEGACY_CLASS: name}}});
        assert!(served(false, true, field("berth")));
        assert!(served(false, true, legacy("berth")));
        assert!(served(true, false, json!({})));
        assert!(!served(true, false, field("other")));
        assert!(!served(true, false, legacy("absent")));
        assert!(!served(false, false, json!({})));
        assert!(!served(true, true, json!({})));
    }
}
