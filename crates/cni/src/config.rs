//! A network's config file. It can hold tokens, so no fault quotes more of it than a name.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Version;
use crate::folders::files_in;

const LARGEST_FILE: u64 = 1 << 20;

/// Any other `ipam.type` may be a mode of the plugin itself, as Azure's `azure-cns` is.
const IPAM_PROGRAMS: [&str; 5] = ["calico-ipam", "dhcp", "host-local", "static", "whereabouts"];

/// A network: a name, and a chain of plugins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Config {
    pub path: PathBuf,
    pub name: String,
    /// The one to speak: the latest of `versions`, unless a plugin lacks that.
    pub version: Version,
    /// All that the file offers and berth knows, the oldest first.
    pub versions: Vec<Version>,
    pub disable_check: bool,
    pub disable_gc: bool,
    /// Never empty.
    pub plugins: Vec<Plugin>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Plugin {
    /// Its `type`, which is the name of its program.
    pub kind: String,
    /// Its whole object in the file.
    pub body: Map<String, Value>,
}

impl Config {
    /// Reads a list of plugins, or the older form that has one plugin at the top.
    pub fn read(path: &Path) -> Result<Self, Fault> {
        let mut top = read_object(path)?;
        let invalid = |why: String| invalid(path, why);
        let name = plain_name(&top, "name").map_err(invalid)?;
        let versions = versions(&top).map_err(invalid)?;
        // The specification's own library takes the word in quotes too.
        let switch = |key| top.get(key).is_some_and(|value| value == true || value == "true");
        let (disable_check, disable_gc) = (switch("disableCheck"), switch("disableGC"));
        let is_inlined = switch("loadOnlyInlinedPlugins");

        let objects = match top.remove("plugins") {
            Some(Value::Array(objects)) => objects,
            Some(_) => return Err(invalid("\"plugins\" is not a list".into())),
            None if top.contains_key("type") => vec![top.into()],
            None => Vec::new(),
        };
        let inlined = objects.into_iter().enumerate().map(|(index, object)| match object {
            Value::Object(body) => {
                Plugin::new(body).map_err(|why| invalid(format!("plugins[{index}]: {why}")))
            }
            _ => Err(invalid(format!("plugins[{index}] is not an object"))),
        });
        let mut plugins = inlined.collect::<Result<Vec<_>, _>>()?;
        if !is_inlined {
            for path in files_in(&path.with_file_name(&name), &["conf"]).unwrap_or_default() {
                let plugin = Plugin::new(read_object(&path)?);
                plugins.push(plugin.map_err(|why| self::invalid(&path, why))?);
            }
        }
        if plugins.is_empty() {
            return Err(invalid("it has neither \"plugins\" nor a \"type\"".into()));
        }
        let version = versions[versions.len() - 1];
        Ok(Self { path: path.into(), name, version, versions, disable_check, disable_gc, plugins })
    }

    /// The programs that an ADD is sure to run: each plugin, and those that it hands work to.
    pub fn programs(&self) -> Vec<&str> {
        let mut programs = Vec::new();
        for name in self.plugins.iter().flat_map(Plugin::programs) {
            programs.extend((!programs.contains(&name)).then_some(name));
        }
        programs
    }

    /// Its plugins' names, for a message.
    pub fn chain(&self) -> String {
        self.plugins.iter().map(|plugin| plugin.kind.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// Whether its plugins may be sent GC.
    pub fn has_collection(&self) -> bool {
        self.version >= Version::LATEST && !self.disable_gc
    }

    /// Whether any plugin asks for `capability`, such as `portMappings`.
    pub fn has_capability(&self, capability: &str) -> bool {
        self.plugins.iter().any(|plugin| plugin.has_capability(capability))
    }
}

impl Plugin {
    fn new(body: Map<String, Value>) -> Result<Self, String> {
        Ok(Self { kind: plain_name(&body, "type")?, body })
    }

    pub fn has_capability(&self, capability: &str) -> bool {
        self.body.get("capabilities").is_some_and(|all| all[capability] == true)
    }

    pub(crate) fn programs(&self) -> impl Iterator<Item = &str> {
        let kind_of = |key| self.body.get(key).and_then(|part| part["type"].as_str());
        let (mut delegate, mut ipam) = (None, kind_of("ipam"));
        if self.kind == "flannel" {
            (delegate, ipam) =
                (kind_of("delegate").or(Some("bridge")), ipam.or(Some("host-local")));
        }
        let ipam = ipam.filter(|kind| IPAM_PROGRAMS.contains(kind));
        [Some(self.kind.as_str()), delegate, ipam].into_iter().flatten()
    }
}

/// Whether `name` can be part of a path, and mean only itself.
pub(crate) fn is_plain(name: &str) -> bool {
    name.len() <= 255
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

fn plain_name(object: &Map<String, Value>, key: &str) -> Result<String, String> {
    match object.get(key).and_then(Value::as_str) {
        Some(name) if is_plain(name) => Ok(name.into()),
        Some(_) => Err(format!("{key:?} must be letters and digits, with _ . - between them")),
        None => Err(format!("it has no {key:?}")),
    }
}

fn versions(top: &Map<String, Value>) -> Result<Vec<Version>, String> {
    let listed = top.get("cniVersions").and_then(Value::as_array).into_iter().flatten();
    let named = top.get("cniVersion").filter(|version| *version != "").into_iter().chain(listed);
    let parse = |version: &Value| version.as_str().ok_or("a version must be in quotes")?.parse();
    let mut versions = named.map(parse).collect::<Result<Vec<Version>, String>>()?;
    versions.sort_unstable();
    versions.dedup();
    match versions.first() {
        None => Ok(vec![Version::FIRST]),
        Some(oldest) if *oldest > Version::LATEST => {
            Err(format!("it is for CNI {oldest}, and berth speaks up to {}", Version::LATEST))
        }
        Some(_) => Ok(versions.into_iter().filter(|each| *each <= Version::LATEST).collect()),
    }
}

fn read_object(path: &Path) -> Result<Map<String, Value>, Fault> {
    let mut bytes = Vec::new();
    (File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes)))
        .map_err(|error| invalid(path, error.to_string()))?;
    if bytes.len() as u64 > LARGEST_FILE {
        return Err(invalid(path, "it is larger than 1 MiB".into()));
    }
    // This obeys a byte order mark, UTF-16's included.
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    match serde_json::from_str(&text) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(_) => Err(invalid(path, "it is not a JSON object".into())),
        Err(_) if text.trim().is_empty() => Err(invalid(path, "it is empty".into())),
        Err(error) => Err(invalid(path, format!("it is not JSON: {error}"))),
    }
}

fn invalid(path: &Path, why: String) -> Fault {
    Fault::new(Code::CniConfigInvalid, format!("the CNI config {} is unusable", path.display()))
        .evidence(why)
        .fix("correct that file, or remove it")
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    /// The name, version and programs, or what is wrong.
    fn check(file: impl AsRef<[u8]>) -> String {
        let folder = tempfile::tempdir().unwrap();
        fs::create_dir(folder.path().join("more")).unwrap();
        fs::write(folder.path().join("more/1.conf"), r#"{"type": "tuning"}"#).unwrap();
        fs::write(folder.path().join("10.conflist"), file).unwrap();
        match Config::read(&folder.path().join("10.conflist")) {
            Ok(read) => format!("{} {} {}", read.name, read.version, read.programs().join(" ")),
            Err(fault) => fault.evidence.join("; "),
        }
    }

    #[test]
    fn every_form_gives_a_chain() {
        for (file, expected) in [
            (r#"{"name": "a", "type": "ptp", "ipam": {"type": "dhcp"}}"#, "a 0.1.0 ptp dhcp"),
            (r#"{"name": "a", "type": "vnet", "ipam": {"type": "azure-cns"}}"#, "a 0.1.0 vnet"),
            (
                r#"{"name": "a", "cniVersion": "0.3.1", "plugins": [{"type": "flannel"}]}"#,
                "a 0.3.1 flannel bridge host-local",
            ),
            (
                r#"{"name": "a", "cniVersion": "0.4.0", "cniVersions": ["2.0.0", "1.1.0"], "type": "x"}"#,
                "a 1.1.0 x",
            ),
            (r#"{"name": "more", "plugins": [{"type": "x"}]}"#, "more 0.1.0 x tuning"),
            (r#"{"name": "more", "loadOnlyInlinedPlugins": true, "type": "x"}"#, "more 0.1.0 x"),
        ] {
            assert_eq!(check(file), expected);
        }
    }

    #[test]
    fn a_file_is_read_however_it_was_saved() {
        let windows = "\u{feff}{\"name\": \"a\",\r\n\"type\": \"x\"}\r\n";
        let utf16: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!([check(windows), check(utf16)], ["a 0.1.0 x"; 2]);
    }

    #[test]
    fn each_mistake_is_named() {
        for (file, expected) in [
            (" \n", "it is empty"),
            ("{\"name\": \"a\",\n}", "it is not JSON: trailing comma at line 2 column 1"),
            ("[]", "it is not a JSON object"),
            (r#"{"type": "x"}"#, r#"it has no "name""#),
            (r#"{"name": "a", "plugins": []}"#, r#"it has neither "plugins" nor a "type""#),
            (
                r#"{"name": "a", "plugins": [{"type": "../../bin/sh"}]}"#,
                r#"plugins[0]: "type" must be letters and digits, with _ . - between them"#,
            ),
            (r#"{"name": "a", "cniVersion": 1.0}"#, "a version must be in quotes"),
            (r#"{"name": "a", "cniVersion": "1"}"#, r#""1" is not a version, such as "1.0.0""#),
            (
                r#"{"name": "a", "cniVersion": "2.0.0"}"#,
                "it is for CNI 2.0.0, and berth speaks up to 1.1.0",
            ),
            (&" ".repeat(2 << 20), "it is larger than 1 MiB"),
        ] {
            assert_eq!(check(file), expected);
        }
    }
}
