//! Who owns a volume's files: the pod's `fsGroup`, if it has one.

use crate::pod::PodContext;

pub fn fs_group(pod: &PodContext) -> Option<u32> {
    pod.desired.security().fs_group?.try_into().ok()
}

/// The user that every container runs as, if the pod says so.
pub fn sole_user(pod: &PodContext) -> Option<u32> {
    let mut users =
        pod.desired.members.iter().filter(|member| member.role != crate::pod::Role::Ephemeral).map(
            |member| {
                let own =
                    member.spec.security_context.as_ref().and_then(|security| security.run_as_user);
                own.or(pod.desired.security().run_as_user)
            },
        );
    let first = users.next()??;
    users.all(|user| user == Some(first)).then_some(first)?.try_into().ok()
}
