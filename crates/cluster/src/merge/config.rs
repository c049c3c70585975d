//! A kubeconfig as plain data, so that an edit keeps the fields that berth does not know.

use berth_manifest::{Error, FieldPath};
use serde_json::{Map, Value, json};

const LISTS: [&str; 3] = ["clusters", "contexts", "users"];
const CURRENT: &str = "current-context";

#[derive(Debug, Default)]
pub struct Config {
    fields: Map<String, Value>,
    /// The lines that are comments. They are written back at the top.
    comments: Vec<String>,
}

impl Config {
    pub fn parse(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        let text = String::from_utf8_lossy(bytes);
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let is_comment = |line: &&str| line.starts_with('#') && !line.contains(['\0', '\r']);
        let comments = lines.filter(is_comment).map(String::from).collect();
        let Some(document) = berth_manifest::parse_settings(name, bytes)? else {
            return Ok(Self { comments, ..Self::default() });
        };
        for list in LISTS {
            if !matches!(document.value[list], Value::Null | Value::Array(_)) {
                return Err(document.error(FieldPath::from([list]), "expected a list"));
            }
        }
        if document.value.get("kind").is_some_and(|kind| kind != "Config") {
            return Err(document.error(FieldPath::from(["kind"]), "expected Config"));
        }
        Ok(Self { fields: document.value.as_object().cloned().unwrap_or_default(), comments })
    }

    pub fn current_context(&self) -> Option<&str> {
        self.fields.get(CURRENT)?.as_str().filter(|name| !name.is_empty())
    }

    pub fn server(&self, cluster: &str) -> Option<&str> {
        self.entry("clusters", cluster)?["cluster"]["server"].as_str()
    }

    /// Takes the entries called `name` from `other`, and switches to that context.
    pub fn add(&mut self, other: &Self, name: &str) {
        self.copy_entries(other, name);
        self.fields.entry("apiVersion").or_insert(json!("v1"));
        self.fields.entry("kind").or_insert(json!("Config"));
        self.fields.insert(CURRENT.into(), name.into());
    }

    /// Undoes [`add`](Self::add) on a config that was once `before`.
    pub fn withdraw(&mut self, name: &str, before: &Self, previous: Option<&str>) {
        self.copy_entries(before, name);
        if self.current_context() == Some(name) {
            let remains = |context: &&str| {
                self.entry("contexts", context).is_some()
                    // It may be in another of the files that KUBECONFIG lists.
                    || before.current_context() == Some(context)
                        && before.entry("contexts", context).is_none()
            };
            let current = previous.filter(remains).unwrap_or_default();
            self.fields.insert(CURRENT.into(), current.into());
        }
    }

    /// Whether the two differ only in layout, and in fields that say nothing.
    pub fn says_the_same_as(&self, other: &Self) -> bool {
        let substance = |config: &Self| {
            let empty =
                [Value::Null, json!(""), json!([]), json!({}), json!("v1"), json!("Config")];
            let mut fields = config.fields.clone();
            fields.retain(|_, value| !empty.contains(value));
            fields
        };
        substance(self) == substance(other)
            && self.comments.iter().all(|line| other.comments.contains(line))
    }

    pub fn text(&self) -> String {
        let reads_back = |yaml: &String| {
            Self::parse("", yaml.as_bytes()).is_ok_and(|read| read.fields == self.fields)
        };
        // Scripts expect each key on one line with its value, as kubectl writes them.
        let unfolded = serde_saphyr::ser_options! { prefer_block_scalars: false };
        let yaml = serde_saphyr::to_string_with_options(&self.fields, unfolded);
        // JSON is YAML too, and no dialect takes one of its strings for anything else.
        let body =
            (yaml.ok().filter(reads_back)).unwrap_or_else(|| format!("{:#}\n", json!(self.fields)));
        self.comments.iter().map(|line| format!("{line}\n")).chain([body]).collect()
    }

    fn entry(&self, list: &str, name: &str) -> Option<&Value> {
        self.fields.get(list)?.as_array()?.iter().find(|entry| entry["name"] == name)
    }

    /// Makes the entries called `name` what they are in `source`, or absent if they are there.
    fn copy_entries(&mut self, source: &Self, name: &str) {
        for list in LISTS {
            let old = self.fields.get(list).and_then(Value::as_array);
            let mut entries = old.cloned().unwrap_or_default();
            let place = entries.iter().position(|entry| entry["name"] == name);
            entries.retain(|entry| entry["name"] != name);
            if let Some(entry) = source.entry(list, name) {
                entries.insert(place.unwrap_or(entries.len()), entry.clone());
            }
            self.fields.insert(list.into(), entries.into());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THEIRS: &str = "\u{feff}# work\r
current-context: work\r
contexts: [{name: work, context: {cluster: work}}, {name: berth-dev, context: {user: old}}]\r
users: [{name: work, user: {password: '0123', exec: {args: ['no', 'on', '1_0']}}}]\r
x-tool: {a: 1}\r
";
    const OURS: &str = "contexts: [{name: berth-dev}]
clusters: [{name: berth-dev, cluster: {server: here}}]";

    fn config(text: &str) -> Config {
        Config::parse("config", text.as_bytes()).unwrap()
    }

    #[test]
    fn a_merge_keeps_what_is_there_and_can_be_undone() {
        let (before, mut merged) = (config(THEIRS), config(THEIRS));
        merged.add(&config(OURS), "berth-dev");
        let mut merged = config(&merged.text());
        assert_eq!(merged.current_context(), Some("berth-dev"));
        assert_eq!(merged.server("berth-dev"), Some("here"));
        assert_eq!(merged.comments, ["# work"]);
        for field in ["users", "x-tool"] {
            assert_eq!(merged.fields[field], before.fields[field]);
        }
        assert!(!merged.says_the_same_as(&before));
        merged.withdraw("berth-dev", &before, Some("work"));
        assert!(merged.says_the_same_as(&before), "{}", merged.text());
    }

    #[test]
    fn undoing_leaves_a_context_that_the_user_chose_and_never_names_a_lost_one() {
        let before = config(THEIRS);
        for (now, expected) in
            [("current-context: home", Some("home")), ("current-context: a", None)]
        {
            let mut now = config(now);
            now.withdraw("a", &before, Some("work"));
            assert_eq!(now.current_context(), expected);
        }
    }

    #[test]
    fn what_is_no_kubeconfig_is_refused() {
        for text in ["clusters: [", "- a", "users: 3", "kind: Pod", "a: 1\n---\nb: 2"] {
            assert!(Config::parse("config", text.as_bytes()).is_err(), "{text}");
        }
    }
}
