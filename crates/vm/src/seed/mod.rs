//! cloud-init seeds: a small disk from which a guest learns its name, its keys and what to run.

mod iso;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use berth_fault::{Code, Fault};
use serde_json::{Map, Value, json};

use crate::disk;

/// The layout of a seed, named for cloud-init's data source.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    NoCloud,
    ConfigDrive,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Seed {
    pub kind: Kind,
    /// A guest applies its seed once for each of these.
    pub instance_id: String,
    pub hostname: String,
    /// Lines of `authorized_keys`.
    pub ssh_keys: Vec<String>,
    pub user_data: Vec<u8>,
    /// A `#cloud-config` of berth's own, which the user data overrides.
    pub vendor_data: Option<String>,
    /// More meta-data, by NoCloud's names. It overrides the fields above.
    pub meta_data: Map<String, Value>,
}

impl Seed {
    /// Writes a raw image, for a CD-ROM or a read-only disk.
    pub fn write(&self, path: &Path) -> Result<(), Fault> {
        let label = match self.kind {
            Kind::NoCloud => "cidata",
            Kind::ConfigDrive => "config-2",
        };
        files(path, label, &self.files())
    }

    fn files(&self) -> BTreeMap<String, Vec<u8>> {
        // CirrOS reads only JSON, which cloud-init takes for the YAML that it is.
        let meta_data = Value::from(self.meta_data()).to_string().into_bytes();
        let (user_data, vendor_data) = (self.user_data.clone(), self.vendor_data.clone());
        let files = match self.kind {
            Kind::NoCloud => [
                ("meta-data", Some(meta_data)),
                // cloud-init passes over a seed that lacks this file.
                ("user-data", Some(user_data)),
                ("vendor-data", vendor_data.map(String::into_bytes)),
            ],
            Kind::ConfigDrive => [
                ("openstack/latest/meta_data.json", Some(meta_data)),
                ("openstack/latest/user_data", Some(user_data).filter(|data| !data.is_empty())),
                (
                    "openstack/latest/vendor_data.json",
                    vendor_data.map(|data| json!({"cloud-init": data}).to_string().into_bytes()),
                ),
            ],
        };
        files.into_iter().filter_map(|(name, content)| Some((name.into(), content?))).collect()
    }

    fn meta_data(&self) -> Map<String, Value> {
        let mut data = Map::new();
        data.insert("instance-id".into(), self.instance_id.clone().into());
        data.insert("local-hostname".into(), self.hostname.clone().into());
        // CirrOS joins the keys with nothing between them.
        let keys = self.ssh_keys.iter().map(|key| Value::from(format!("{key}\n")));
        match self.kind {
            _ if self.ssh_keys.is_empty() => None,
            Kind::NoCloud => data.insert("public-keys".into(), keys.collect()),
            Kind::ConfigDrive => {
                let named = keys.enumerate().map(|(index, key)| (format!("key-{index}"), key));
                data.insert("public_keys".into(), named.collect())
            }
        };
        data.extend(self.meta_data.clone());
        if self.kind == Kind::ConfigDrive {
            for (ours, theirs) in [("instance-id", "uuid"), ("local-hostname", "hostname")] {
                let value = data.remove(ours).unwrap_or_default();
                data.entry(theirs).or_insert(value);
            }
        }
        data
    }
}

/// Writes a read-only filesystem that holds `files`, whose names may lead through folders.
pub fn files(path: &Path, label: &str, files: &BTreeMap<String, Vec<u8>>) -> Result<(), Fault> {
    let image = iso::build(label, files).map_err(|why| {
        Fault::new(Code::VmSettingInvalid, format!("cannot make the disk {label:?}"))
            .evidence(why)
            .fix("rename or leave out that file")
    })?;
    disk::create(path, |file| file.write_all(&image))
}

#[cfg(test)]
mod tests {
    use berth_rig::{require, run};

    use super::*;

    /// The label and the files of an image, as util-linux and libarchive read them.
    fn read_back(write: impl Fn(&Path) -> Result<(), Fault>) -> (String, BTreeMap<String, String>) {
        let folder = tempfile::tempdir().unwrap();
        let image = folder.path().join("image");
        write(&image).unwrap();
        let label =
            run(require("blkid", "util-linux").args(["-p", "-sLABEL", "-ovalue"]).arg(&image));
        let bsdtar = |flags: &str, name: Option<&str>| {
            run(require("bsdtar", "libarchive-tools").arg(flags).arg(&image).args(name))
        };
        let names = bsdtar("-tvf", None);
        let names = names.lines().filter(|line| line.starts_with("-r--r--r--"));
        let names = names.filter_map(|line| line.split(' ').next_back());
        (label.trim().into(), names.map(|name| (name.into(), bsdtar("-xOf", Some(name)))).collect())
    }

    fn seed(kind: Kind) -> Seed {
        Seed {
            kind,
            instance_id: "vm.default".into(),
            hostname: "vm".into(),
            ssh_keys: vec!["ssh-ed25519 A \"a\"".into(), "ssh-rsa B".into()],
            user_data: b"#!/bin/sh\n".into(),
            vendor_data: None,
            meta_data: Map::from_iter([("instance-id".into(), "other".into())]),
        }
    }

    fn json_in(text: &str) -> Value {
        serde_json::from_str(text).unwrap()
    }

    #[test]
    fn nocloud_has_json_whose_keys_end_their_lines() {
        let (label, files) = read_back(|path| seed(Kind::NoCloud).write(path));
        assert_eq!((&*label, &*files["user-data"]), ("cidata", "#!/bin/sh\n"));
        let keys = ["ssh-ed25519 A \"a\"\n", "ssh-rsa B\n"];
        assert_eq!(
            json_in(&files["meta-data"]),
            json!({"instance-id": "other", "local-hostname": "vm", "public-keys": keys})
        );
        assert_eq!(read_back(|path| Seed::default().write(path)).1["user-data"], "");
    }

    #[test]
    fn a_config_drive_has_openstacks_names() {
        let (label, files) = read_back(|path| seed(Kind::ConfigDrive).write(path));
        assert_eq!((&*label, &*files["openstack/latest/user_data"]), ("config-2", "#!/bin/sh\n"));
        let keys = json!({"key-0": "ssh-ed25519 A \"a\"\n", "key-1": "ssh-rsa B\n"});
        assert_eq!(
            json_in(&files["openstack/latest/meta_data.json"]),
            json!({"uuid": "other", "hostname": "vm", "public_keys": keys})
        );
    }

    #[test]
    fn files_keep_their_names_and_contents() {
        let odd = ["A", "a", ".hidden", "a.b.c", "x/y/z", "x/z", &"n".repeat(iso::LONGEST_NAME)];
        let many = (0..30).map(|index| format!("many/{index:0100}"));
        let texts: BTreeMap<_, _> = (odd.map(String::from).into_iter().chain(many))
            .map(|name| (name.clone(), name.repeat(20)))
            .collect();
        let bytes = texts.iter().map(|(name, text)| (name.clone(), text.clone().into())).collect();
        assert_eq!(read_back(|path| files(path, "data", &bytes)), ("data".into(), texts));

        for names in [&["a", "a/b"][..], &["../a"], &["a//b"], &[&"n".repeat(200)]] {
            let bad = names.iter().map(|&name| (name.into(), Vec::new())).collect();
            assert!(iso::build("data", &bad).is_err(), "{names:?}");
        }
    }
}
