//! Which AppArmor profile confines a container, and the loading of the default one.

use std::fs;
use std::io::{self, Write};
use std::process::{Command, Stdio};

use berth_fault::{Code, Fault};
use k8s_openapi::api::core::v1::Container;

use super::privileges::is_privileged;
use crate::host::find_program;
use crate::pod::Desired;

const DEFAULT: &str = "berth-default";
const LOADED: &str = "/sys/kernel/security/apparmor/profiles";

/// What pods used before there was a field. An API server copies it there, and a file does not.
/// The container's name follows.
pub const ANNOTATION: &str = "container.apparmor.security.beta.kubernetes.io/";

#[derive(Debug, PartialEq, Eq)]
enum Wish<'a> {
    Unstated,
    Unconfined,
    Default,
    Named(&'a str),
}

/// `None` if it is unconfined. Blocks on the disk, and perhaps on `apparmor_parser`.
pub fn profile(pod: &Desired, container: &Container) -> Result<Option<String>, Fault> {
    let refuse = |why: String| {
        Fault::new(Code::SecurityProfileUnusable, "cannot enforce securityContext.appArmorProfile")
            .evidence(why)
    };
    let wish = wish(pod, container);
    let loaded = match (&wish, fs::read_to_string(LOADED)) {
        (Wish::Unconfined, _) | (Wish::Unstated, Err(_)) => return Ok(None),
        (_, Ok(loaded)) => loaded,
        (_, Err(error)) => {
            return Err(refuse(format!("AppArmor is not enabled on the host: {LOADED}: {error}"))
                .fix("remove the field, or run the pod on a node with AppArmor"));
        }
    };
    // Each line is "NAME (MODE)".
    let is_loaded =
        |name| loaded.lines().any(|line| line.rsplit_once(" (").is_some_and(|(it, _)| it == name));
    match wish {
        Wish::Named(name) if is_loaded(name) => Ok(Some(name.into())),
        Wish::Named(name) => Err(refuse(format!("the profile {name:?} is not loaded"))
            .fix("load it on the node with apparmor_parser")),
        _ if is_privileged(container) => Ok(None),
        _ => match if is_loaded(DEFAULT) { Ok(()) } else { load_default() } {
            Ok(()) => Ok(Some(DEFAULT.into())),
            Err(error) if wish == Wish::Unstated => {
                tracing::warn!("{} runs without AppArmor: {error}", container.name);
                Ok(None)
            }
            Err(error) => {
                Err(refuse(error.to_string()).fix("install AppArmor's tools on the node"))
            }
        },
    }
}

/// The container's field comes first, then its annotation, then the pod's field.
fn wish<'a>(pod: &'a Desired, container: &'a Container) -> Wish<'a> {
    let own = container.security_context.as_ref().and_then(|own| own.app_armor_profile.as_ref());
    let annotations = pod.pod.metadata.annotations.as_ref();
    let annotation =
        annotations.and_then(|all| all.get(&format!("{ANNOTATION}{}", container.name)));
    match (own, annotation.map(String::as_str)) {
        (None, Some("unconfined")) => Wish::Unconfined,
        (None, Some("runtime/default")) => Wish::Default,
        (None, Some(name)) if !name.is_empty() => {
            Wish::Named(name.strip_prefix("localhost/").unwrap_or(name))
        }
        _ => match own.or(pod.security().app_armor_profile.as_ref()) {
            None => Wish::Unstated,
            Some(field) if field.type_ == "Unconfined" => Wish::Unconfined,
            Some(field) if field.type_ == "RuntimeDefault" => Wish::Default,
            Some(field) => Wish::Named(field.localhost_profile.as_deref().unwrap_or_default()),
        },
    }
}

/// Only AppArmor's own compiler can write what the kernel loads.
fn load_default() -> io::Result<()> {
    let program = find_program("apparmor_parser");
    let program = program.ok_or_else(|| io::Error::other("apparmor_parser is not installed"))?;
    let mut command = Command::new(program);
    command.args(["--replace", "--skip-cache"]).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut parser = command.spawn()?;
    if let Some(mut input) = parser.stdin.take() {
        // If it has died, its own words say more than a broken pipe.
        _ = input.write_all(include_bytes!("apparmor.profile"));
    }
    let output = parser.wait_with_output()?;
    let complaint = || String::from_utf8_lossy(&output.stderr).trim().to_owned();
    output.status.success().then_some(()).ok_or_else(|| io::Error::other(complaint()))
}
