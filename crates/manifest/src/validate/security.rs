//! Security contexts.

use std::ops::RangeInclusive;

use super::field::{Field, unique};
use super::format::{SUB_PATH, SYSCTL_NAME};
use crate::shape::Shape;

const ID: RangeInclusive<i64> = 0..=i32::MAX as i64;

pub(super) fn pod(context: &Field) {
    for field in ["runAsUser", "runAsGroup", "fsGroup"] {
        context.get(field).within(ID);
    }
    context.get("supplementalGroups").items().for_each(|group| group.within(ID));
    context.get("supplementalGroupsPolicy").one_of(&["Merge", "Strict"]);
    context.get("fsGroupChangePolicy").one_of(&["Always", "OnRootMismatch"]);
    let sysctls = || context.get("sysctls").items().map(|sysctl| sysctl.get("name"));
    sysctls().for_each(|name| name.required().matches(SYSCTL_NAME));
    unique(sysctls());
}

pub(super) fn container(context: &Field) {
    for field in ["runAsUser", "runAsGroup"] {
        context.get(field).within(ID);
    }
    context.get("procMount").one_of(&["Default", "Unmasked"]);
    let escalation = context.get("allowPrivilegeEscalation");
    let is_admin = context.get("capabilities").get("add").items().any(|c| c.is("CAP_SYS_ADMIN"));
    if escalation.is(false) && (is_admin || context.get("privileged").is(true)) {
        escalation.refuse("cannot be false in a container that is privileged or has CAP_SYS_ADMIN");
    }
}

/// A seccomp or an AppArmor profile.
pub(super) fn profile(profile: &Field) {
    let (kind, local) = (profile.get("type"), profile.get("localhostProfile"));
    kind.required().one_of(&["RuntimeDefault", "Unconfined", "Localhost"]);
    if !kind.is("Localhost") {
        return local.forbidden("only for the type Localhost");
    }
    local.required();
    // AppArmor's is the name of a loaded profile, not a file.
    if matches!(profile.shape, Shape::Struct("SeccompProfile", _)) {
        local.matches(SUB_PATH);
    }
}
