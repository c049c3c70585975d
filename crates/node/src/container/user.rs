//! Who a container runs as: the pod's word, else the image's, looked up in the image's own files.

use berth_fault::{Code, Fault};
use berth_image::Image;
use k8s_openapi::api::core::v1::{Container, LinuxContainerUser};

use super::image_files;
use crate::pod::Desired;

#[derive(Debug, PartialEq, Eq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    /// Begins with `gid`, so that a setgid program cannot shed it (CVE-2022-2989).
    pub groups: Vec<u32>,
    pub home: String,
}

impl User {
    pub fn status(&self) -> LinuxContainerUser {
        let groups = self.groups.iter().map(|&group| group.into()).collect();
        LinuxContainerUser {
            uid: self.uid.into(),
            gid: self.gid.into(),
            supplemental_groups: Some(groups),
        }
    }
}

pub fn resolve(pod: &Desired, container: &Container, image: &Image) -> Result<User, Fault> {
    let file = |path| image_files::read(&image.layers, path).unwrap_or_default();
    let declared = image.config.user().as_deref().unwrap_or_default();
    choose(pod, container, declared, &file("/etc/passwd"), &file("/etc/group"))
}

/// The lines of `passwd` or `group`, as fields, with the third as a number.
fn rows(text: &str) -> impl Iterator<Item = (Vec<&str>, u32)> {
    text.lines().map(|line| line.trim().split(':').collect::<Vec<_>>()).filter_map(|fields| {
        let id = fields.get(2)?.parse().ok()?;
        Some((fields, id))
    })
}

/// Kubernetes allows no id past `i32::MAX`, and the highest would mean "unchanged" to the kernel.
fn id(number: i64) -> Result<u32, Fault> {
    let id = i32::try_from(number).ok().and_then(|id| u32::try_from(id).ok());
    id.ok_or_else(|| {
        Fault::new(Code::UserUnusable, format!("{number} is not a valid user or group id"))
            .fix("choose an id from 0 to 2147483647")
    })
}

fn look_up(name: &str, file: &str, text: &str) -> Result<u32, Fault> {
    if let Ok(number) = name.parse() {
        return id(number);
    }
    let found = rows(text).find(|(fields, _)| fields[0] == name).ok_or_else(|| {
        Fault::new(
            Code::UserUnusable,
            format!("the image's USER names {name:?}, which is not in its /etc/{file}"),
        )
        .fix("set securityContext.runAsUser and runAsGroup, or correct the image")
    })?;
    id(found.1.into())
}

fn choose(
    pod: &Desired,
    container: &Container,
    declared: &str,
    passwd: &str,
    group: &str,
) -> Result<User, Fault> {
    let (own, shared) = (container.security_context.clone().unwrap_or_default(), pod.security());
    let (declared_user, declared_group) = declared.split_once(':').unwrap_or((declared, ""));
    let asked = own.run_as_user.or(shared.run_as_user);
    let uid = match asked {
        Some(uid) => id(uid)?,
        None if declared_user.is_empty() => 0,
        None => look_up(declared_user, "passwd", passwd)?,
    };
    if own.run_as_non_root.or(shared.run_as_non_root) == Some(true) {
        require_non_root(uid, asked.is_some(), declared_user)?;
    }

    let entry =
        rows(passwd).find(|&(_, id)| id == uid).map(|(fields, _)| fields).unwrap_or_default();
    let gid = match own.run_as_group.or(shared.run_as_group) {
        Some(gid) => id(gid)?,
        None if asked.is_none() && !declared_group.is_empty() => {
            look_up(declared_group, "group", group)?
        }
        None => id(entry.get(3).and_then(|gid| gid.parse().ok()).unwrap_or(0))?,
    };
    let mut more: Vec<i64> = shared
        .fs_group
        .iter()
        .chain(shared.supplemental_groups.iter().flatten())
        .copied()
        .collect();
    if let Some(name) =
        entry.first().filter(|_| shared.supplemental_groups_policy.as_deref() != Some("Strict"))
    {
        let has_it = |fields: &[&str]| {
            fields.get(3).is_some_and(|members| members.split(',').any(|each| each == *name))
        };
        more.extend(
            rows(group).filter(|(fields, _)| has_it(fields)).map(|(_, gid)| i64::from(gid)),
        );
    }
    more.sort_unstable();
    more.dedup();
    let others = more.into_iter().filter(|&other| other != i64::from(gid)).map(id);
    let groups = std::iter::once(Ok(gid)).chain(others).collect::<Result<_, _>>()?;
    Ok(User {
        uid,
        gid,
        groups,
        home: entry.get(5).filter(|home| !home.is_empty()).unwrap_or(&"/").to_string(),
    })
}

fn require_non_root(uid: u32, asked: bool, declared: &str) -> Result<(), Fault> {
    let root = |summary| {
        Err(Fault::new(Code::UserUnusable, summary)
            .fix("set securityContext.runAsUser to an id above 0"))
    };
    match uid {
        0 if asked => root("container's runAsUser breaks non-root policy"),
        0 => root("container has runAsNonRoot and image will run as root"),
        // The kubelet refuses this too, and a pod that runs here should run there.
        _ if !asked && declared.parse::<u32>().is_err() => Err(Fault::new(
            Code::NonNumericUserWithRunAsNonRoot,
            format!("container has runAsNonRoot and image has non-numeric user ({declared}), cannot verify user is non-root"),
        )
        .fix(format!("set securityContext.runAsUser: {uid}, which is that user's id in the image"))),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[track_caller]
    fn check(security: Value, declared: &str, expected: &str) {
        let passwd = "root:x:0:0::/root:/bin/sh\nweb:x:33:34::/var/www:/bin/false\n";
        let group = "root:x:0:\nweb:x:34:\nlogs:x:4:syslog,web\n";
        let pod = crate::pod::tests::pod(json!({"securityContext": security}));
        let found = match choose(&pod, &pod.members[0].spec, declared, passwd, group) {
            Ok(User { uid, gid, groups, home }) => format!("{uid}:{gid} {groups:?} {home}"),
            Err(fault) => fault.to_string(),
        };
        assert!(found.contains(expected), "{found}");
    }

    #[test]
    fn the_pod_overrides_the_image() {
        check(json!({}), "", "0:0 [0] /root");
        check(json!({}), "web", "33:34 [34, 4] /var/www");
        check(json!({}), "33:logs", "33:4 [4] /var/www");
        check(json!({"runAsUser": 1000}), "web:web", "1000:0 [0] /");
        check(json!({"runAsGroup": 9, "fsGroup": 7}), "web", "33:9 [9, 4, 7] /var/www");
        check(json!({"supplementalGroupsPolicy": "Strict"}), "web", "33:34 [34] /var/www");
    }

    #[test]
    fn an_unusable_user_is_named() {
        check(json!({}), "ghost", "\"ghost\", which is not in its /etc/passwd");
        check(json!({}), "4294967295", "4294967295 is not a valid");
        check(json!({"runAsNonRoot": true}), "", "image will run as root");
        check(json!({"runAsNonRoot": true}), "web", "Fix: set securityContext.runAsUser: 33");
    }
}
