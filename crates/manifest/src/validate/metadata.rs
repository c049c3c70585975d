//! Names, labels, annotations and label selectors.

use super::field::Field;
use super::format::{
    ANNOTATION_KEY, DNS_LABEL, DNS_SUBDOMAIN, LABEL_VALUE, QUALIFIED_NAME, SERVICE_NAME,
};

const ANNOTATION_BYTES: usize = 256 << 10;

/// The identity of a whole object, which a template need not have.
pub(super) fn object(object: &Field) {
    let metadata = object.get("metadata");
    metadata.get("name").required().matches(match object.get("kind").text() {
        Some("Service") => SERVICE_NAME,
        Some("Namespace") => DNS_LABEL,
        _ => DNS_SUBDOMAIN,
    });
    metadata.get("namespace").matches(DNS_LABEL);
}

pub(super) fn labels_and_annotations(metadata: &Field) {
    labels(&metadata.get("labels"));
    let annotations = metadata.get("annotations");
    let mut bytes = 0;
    for (key, value) in annotations.set_fields() {
        value.check_text(key, ANNOTATION_KEY);
        bytes += key.len() + value.text().map_or(0, str::len);
    }
    if bytes > ANNOTATION_BYTES {
        annotations.refuse(format!("larger than the limit of {} KiB", ANNOTATION_BYTES >> 10));
    }
}

pub(super) fn labels(labels: &Field) {
    for (key, value) in labels.set_fields() {
        value.check_text(key, QUALIFIED_NAME);
        value.matches(LABEL_VALUE);
    }
}

pub(super) fn selector(selector: &Field) {
    labels(&selector.get("matchLabels"));
    for expression in selector.get("matchExpressions").items() {
        let (operator, values) = (expression.get("operator"), expression.get("values"));
        expression.get("key").required().matches(QUALIFIED_NAME);
        operator.required().one_of(&["In", "NotIn", "Exists", "DoesNotExist"]);
        match operator.text() {
            Some("In" | "NotIn") => values.required().items().for_each(|v| v.matches(LABEL_VALUE)),
            Some("Exists" | "DoesNotExist") => values.forbidden("only for In and NotIn"),
            _ => {}
        }
    }
}

/// The key of the first term of `selector` that `labels` do not meet.
pub(super) fn unmet_term<'a>(selector: &Field<'a>, labels: &Field) -> Option<&'a str> {
    let mut wanted = selector.get("matchLabels").set_fields();
    let label = wanted.find(|(key, value)| value.is_set() && labels.value[key] != *value.value);
    label.map(|(key, _)| key).or_else(|| {
        selector.get("matchExpressions").items().find_map(|expression| {
            let key = expression.get("key").text()?;
            let label = &labels.value[key];
            let is_listed = expression.get("values").items().any(|value| value.value == label);
            let is_met = match expression.get("operator").text()? {
                "In" => is_listed,
                "NotIn" => !is_listed,
                "Exists" => !label.is_null(),
                "DoesNotExist" => label.is_null(),
                _ => true,
            };
            (!is_met).then_some(key)
        })
    })
}
