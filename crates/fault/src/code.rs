//! The catalogue of fault codes. Users match on these, so a code is never renamed or reused.

use serde::{Deserialize, Serialize};

macro_rules! catalogue {
    ($(#[doc = $meaning:literal] $code:ident,)*) => {
        /// The kind of a [`Fault`](crate::Fault).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "kebab-case")]
        pub enum Code {
            $(#[doc = $meaning] $code,)*
        }

        impl Code {
            pub const ALL: &[Self] = &[$(Self::$code,)*];

            /// The code in CamelCase, as Kubernetes writes a reason.
            pub fn reason(self) -> &'static str {
                match self {
                    $(Self::$code => stringify!($code),)*
                }
            }

            /// What the code stands for, in one sentence.
            pub fn meaning(self) -> &'static str {
                match self {
                    $(Self::$code => $meaning.trim_ascii(),)*
                }
            }
        }
    };
}

catalogue! {
    // The host
    /// berth needs root.
    NotRoot,
    /// The state folder cannot be read or written.
    StateUnusable,
    /// The kernel lacks a feature that berth needs.
    KernelFeatureMissing,
    /// berth cannot create or use its cgroups.
    CgroupUnusable,
    /// The state folder's filesystem cannot back an overlay.
    OverlayUnsupportedOnDataDir,

    // Images
    /// The image reference is malformed.
    InvalidImageName,
    /// The registry or the store has no such image.
    ImageNotFound,
    /// The registry refused the credentials, or wants some.
    RegistryDenied,
    /// The registry cannot be reached, or keeps failing.
    RegistryUnreachable,
    /// The registry's certificate is not trusted.
    RegistryUntrusted,
    /// A registry setting or a Docker config cannot be read.
    RegistryConfigInvalid,
    /// A layer, manifest or archive is damaged, or does not match its digest.
    ImageCorrupt,
    /// An image is past a stated limit.
    ImageTooLarge,
    /// The image is for another CPU.
    WrongArchitectureImage,

    // The pod network
    /// The Node has no pod range.
    NodeHasNoPodCidr,
    /// Every address of the pod range is in use.
    AddressRangeFull,
    /// A range overlaps a route that the host already has.
    AddressRangeCollides,
    /// The host's own firewall drops the pods' traffic.
    HostFirewallRejectsPodTraffic,
    /// The kernel refused a change to links, routes or rules.
    NetworkSetupFailed,

    // Pods and containers
    /// The pod uses a field that berth cannot honour.
    UnsupportedPodField,
    /// An object of that name already exists, or no longer does.
    ObjectConflict,
    /// The node daemon cannot be started or reached.
    NodeUnreachable,
    /// A file in the node's folder of static pods cannot be used.
    StaticPodInvalid,
    /// A ConfigMap or Secret that the pod needs, or a key of it, is missing.
    ConfigMissing,
    /// A volume cannot be prepared.
    VolumeSetupFailed,
    /// The pod's namespaces or files cannot be prepared.
    SandboxSetupFailed,
    /// The container has no command, or its command is not in the image.
    CommandNotFound,
    /// The command exists, but its ELF interpreter or `#!` program does not.
    MissingLoader,
    /// The container's user is unknown to the image, or is root against `runAsNonRoot`.
    UserUnusable,
    /// `runAsNonRoot` is set, but the image names its user instead of numbering it.
    NonNumericUserWithRunAsNonRoot,
    /// A memory limit is too small to run anything, usually `m` written for `Mi`.
    MemoryLimitInMillibytes,
    /// The container's process cannot be set up or started.
    LaunchFailed,
    /// A seccomp or AppArmor profile is missing, or cannot be enforced.
    SecurityProfileUnusable,
    /// The pod's RuntimeClass, or the program that it selects, is missing.
    RuntimeMissing,
    /// The keeper cannot be started or reached.
    KeeperUnreachable,

    // Clusters
    /// The API server cannot be reached.
    ApiUnreachable,
    /// The node's identity lacks a right that it needs.
    ApiForbidden,
    /// The control plane's programs cannot be found, downloaded or verified.
    ControlPlaneMissing,
    /// A part of a local cluster did not start.
    ClusterStartFailed,
    /// The controller cannot use its certificates or its port.
    ControllerStartFailed,
    /// A cluster of that name already exists.
    ClusterExists,
    /// No cluster or node has that name.
    ClusterNotFound,
}

impl Code {
    /// The code as users write it, such as `missing-loader`.
    pub fn name(self) -> String {
        let mut name = String::new();
        for letter in self.reason().chars() {
            if letter.is_ascii_uppercase() && !name.is_empty() {
                name.push('-');
            }
            name.push(letter.to_ascii_lowercase());
        }
        name
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_manual_lists_every_code() {
        let row = |code: &Code| format!("| `{}` | {} |\n", code.name(), code.meaning());
        let table: String = Code::ALL.iter().map(row).collect();
        let page = include_str!("../../../docs/faults.md");
        assert!(
            page.ends_with(&format!("|---|---|\n{table}")),
            "docs/faults.md must end in:\n{table}"
        );
    }
}
