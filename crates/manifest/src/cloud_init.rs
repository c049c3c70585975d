//! The annotations by which a VM's pod speaks to cloud-init. All but one are Virtlet's.

pub const SSH_KEYS: &str = "VirtletSSHKeys";
pub const SSH_KEY_SOURCE: &str = "VirtletSSHKeySource";
/// A Secret of public keys, which need not exist.
pub const KEY_PAIR: &str = "berth/vm-key-pair";
pub const USER_DATA: &str = "VirtletCloudInitUserData";
pub const SCRIPT: &str = "VirtletCloudInitUserDataScript";
pub const USER_DATA_SOURCE: &str = "VirtletCloudInitUserDataSource";
pub const SOURCE_KEY: &str = "VirtletCloudInitUserDataSourceKey";
pub const SOURCE_ENCODING: &str = "VirtletCloudInitUserDataSourceEncoding";
pub const OVERWRITE: &str = "VirtletCloudInitUserDataOverwrite";
pub const META_DATA: &str = "VirtletCloudInitMetaData";
pub const IMAGE_TYPE: &str = "VirtletCloudInitImageType";

pub const ALL: [&str; 11] = [
    SSH_KEYS,
    SSH_KEY_SOURCE,
    KEY_PAIR,
    USER_DATA,
    SCRIPT,
    USER_DATA_SOURCE,
    SOURCE_KEY,
    SOURCE_ENCODING,
    OVERWRITE,
    META_DATA,
    IMAGE_TYPE,
];

/// Each annotation that names a [`Source`], and a name for a volume of it. A node may read only
/// the objects that a pod's spec names, so the pod needs that volume, though nothing mounts it.
pub const SOURCES: [(&str, &str); 3] = [
    (SSH_KEY_SOURCE, "berth-ssh-keys"),
    (USER_DATA_SOURCE, "berth-user-data"),
    (KEY_PAIR, "berth-key-pair"),
];

/// A Secret or a ConfigMap in the pod's namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Source<'a> {
    pub is_secret: bool,
    pub name: &'a str,
    pub key: Option<&'a str>,
}

impl<'a> Source<'a> {
    /// Reads the `value` of one of [`SOURCES`].
    pub fn parse(annotation: &str, value: &'a str) -> Result<Self, String> {
        let value = value.trim();
        let parts: Vec<_> = value.split('/').collect();
        let source = match parts[..] {
            [name] if annotation == KEY_PAIR => Some(Self { is_secret: true, name, key: None }),
            [kind, name] | [kind, name, _] if annotation != KEY_PAIR => {
                let is_secret = kind.eq_ignore_ascii_case("secret");
                let source = Self { is_secret, name, key: parts.get(2).copied() };
                (is_secret || kind.eq_ignore_ascii_case("configmap")).then_some(source)
            }
            _ => None,
        };
        source.filter(|source| !source.name.is_empty()).ok_or_else(|| {
            let form = match annotation {
                KEY_PAIR => "a Secret's name",
                _ => "secret/NAME or configmap/NAME",
            };
            format!("{annotation} is {}, and not {form}", crate::quoted(value))
        })
    }

    /// The unmounted volume that lets a node read it.
    pub fn volume(&self, name: &str) -> serde_json::Value {
        let (kind, field) =
            if self.is_secret { ("secret", "secretName") } else { ("configMap", "name") };
        serde_json::json!({"name": name, kind: {field: self.name, "optional": true}})
    }
}
