//! Deployments.

use super::field::Field;
use super::metadata;
use crate::limits;
use crate::suggest::quoted;

pub(super) fn spec(spec: &Field) {
    spec.get("replicas").within(0..=limits::REPLICAS.into());
    spec.get("revisionHistoryLimit").at_least(0);
    let ready = spec.get("minReadySeconds");
    ready.at_least(0);
    spec.get("progressDeadlineSeconds").at_least(ready.number().unwrap_or(0) + 1);

    let (selector, template) = (spec.get("selector"), spec.get("template"));
    selector.required();
    template.required();
    if selector.is_set() && selector.set_fields().next().is_none() {
        selector.refuse("needs matchLabels or matchExpressions");
    }
    let labels = template.get("metadata").get("labels");
    if let Some(key) = metadata::unmet_term(&selector, &labels).filter(|_| template.is_set()) {
        labels.refuse(format!("spec.selector does not match these labels on {}", quoted(key)));
    }

    let pod = template.get("spec");
    let restart = pod.get("restartPolicy");
    if restart.is("OnFailure") || restart.is("Never") {
        restart.refuse("must be Always in a Deployment; use a Pod for work that ends");
    }
    pod.get("activeDeadlineSeconds").forbidden("not allowed in a Deployment");
}

pub(super) fn strategy(strategy: &Field) {
    let (kind, rolling) = (strategy.get("type"), strategy.get("rollingUpdate"));
    kind.one_of(&["RollingUpdate", "Recreate"]);
    if kind.is("Recreate") {
        return rolling.forbidden("not allowed with the type Recreate");
    }
    let (surge, unavailable) = (rolling.get("maxSurge"), rolling.get("maxUnavailable"));
    match (count_or_percent(&surge), count_or_percent(&unavailable)) {
        (Some(0), Some(0)) => unavailable.refuse("cannot be 0 when maxSurge is 0"),
        (_, Some(101..)) if unavailable.text().is_some() => {
            unavailable.refuse("cannot exceed 100%")
        }
        _ => {}
    }
}

fn count_or_percent(field: &Field) -> Option<i64> {
    field.at_least(0);
    let Some(text) = field.text() else { return field.number() };
    let percent = text.strip_suffix('%').and_then(|number| number.parse::<u32>().ok());
    if percent.is_none() {
        field.refuse(format!("{} must be an unquoted number, or a percentage", quoted(text)));
    }
    percent.map(i64::from)
}
