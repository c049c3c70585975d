//! Requests and limits.

use super::field::Field;
use super::format::QUALIFIED_NAME;
use crate::quantity::Amount;
use crate::suggest::did_you_mean;

const STANDARD: [&str; 3] = ["cpu", "memory", "ephemeral-storage"];

pub(super) fn requirements(resources: &Field) {
    let (limits, requests) = (resources.get("limits"), resources.get("requests"));
    limits.set_fields().for_each(|(name, limit)| entry(name, &limit));
    for (name, request) in requests.set_fields() {
        let limit = limits.get(name);
        // A request that only repeats its limit, as a defaulted one does, has the same faults.
        if request.value == limit.value {
            continue;
        }
        entry(name, &request);
        if (is_extended(name) || is_huge_pages(name)) && request.amount() != limit.amount() {
            request.refuse("needs an equal limit, as this resource cannot be overcommitted");
        } else {
            not_above(&request, &limit, "the limit");
        }
    }
}

/// Only an init container may have a limit above that of the pod as a whole.
pub(super) fn pod_level(spec: &Field) {
    for (name, pod_limit) in spec.get("resources").get("limits").set_fields() {
        for container in spec.get("containers").items() {
            let limit = container.get("resources").get("limits").get(name);
            not_above(&limit, &pod_limit, "the pod's limit");
        }
    }
}

pub(super) fn not_negative(quantity: &Field) {
    if quantity.amount().is_some_and(|amount| amount < Amount::ZERO) {
        quantity.refuse("cannot be negative");
    }
}

fn entry(name: &str, quantity: &Field) {
    if name.contains('/') {
        quantity.check_text(name, QUALIFIED_NAME);
    } else if !STANDARD.contains(&name) && !is_huge_pages(name) {
        quantity.refuse(format!("unknown resource{}", did_you_mean(name, STANDARD)));
    }
    not_negative(quantity);
    if is_extended(name) && quantity.amount().is_some_and(|amount| !amount.is_whole()) {
        quantity.refuse("must be a whole number");
    }
}

fn not_above(quantity: &Field, bound: &Field, bound_name: &str) {
    if let (Some(text), Some(bound_text)) = (quantity.text(), bound.text())
        && quantity.amount() > bound.amount()
    {
        quantity.refuse(format!("{text} is more than {bound_name} of {bound_text}"));
    }
}

fn is_extended(name: &str) -> bool {
    name.contains('/') && !name.contains("kubernetes.io/")
}

fn is_huge_pages(name: &str) -> bool {
    name.starts_with("hugepages-")
}
