//! What a case is, and reading the cases from their files.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};

/// The pod that a case describes, and that a step is about unless it names another object.
const THE_POD: &str = "pod/test";

pub struct Case {
    /// `AREA/NAME`.
    pub name: String,
    /// It fills or taints the node, so no other case may run meanwhile.
    pub alone: bool,
    /// Why some steps are for one kind of node only.
    pub differs: Option<String>,
    /// Why the stock node cannot run it.
    pub berth_only: Option<String>,
    /// Each is a [`Step`] once its variables are filled in.
    steps: Vec<(Option<NodeKind>, Value)>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NodeKind {
    Berth,
    Stock,
}

/// Objects are named as `KIND/NAME`. Expected values are [patterns](super::pattern).
#[derive(Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum Step {
    Create {
        create: BTreeMap<String, Value>,
    },
    Patch {
        patch: Value,
        #[serde(default = "the_pod")]
        of: String,
        subresource: Option<String>,
    },
    Delete {
        delete: String,
        grace: Option<u32>,
    },
    Gone {
        gone: String,
    },
    Await {
        r#await: Value,
        #[serde(default = "the_pod")]
        of: String,
        /// Variables to set, each from a path into the object that matched.
        #[serde(default)]
        keep: BTreeMap<String, String>,
    },
    Event {
        event: Value,
    },
    Prints {
        prints: Value,
        #[serde(default = "the_pod")]
        of: String,
    },
    Logs {
        logs: Value,
        #[serde(default = "the_pod")]
        of: String,
        #[serde(default = "the_container")]
        container: String,
    },
    Exec {
        exec: String,
        #[serde(default = "the_container")]
        container: String,
        output: Option<Value>,
    },
    Shell {
        shell: String,
        output: Option<Value>,
        #[serde(default)]
        status: i32,
    },
}

fn the_pod() -> String {
    THE_POD.into()
}

fn the_container() -> String {
    "main".into()
}

/// A case as its file has it.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Written {
    name: String,
    #[serde(default)]
    alone: bool,
    differs: Option<String>,
    berth_only: Option<String>,
    given: Option<Value>,
    metadata: Option<Value>,
    spec: Option<Value>,
    volumes: Option<Value>,
    main: Option<Value>,
    prints: Option<Value>,
    r#await: Option<Value>,
    #[serde(default)]
    steps: Vec<Map<String, Value>>,
}

/// Read when the test runs, so that an edit needs no build.
pub fn load() -> Result<Vec<Case>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cases");
    let mut files: Vec<_> = folder.read_dir()?.flatten().map(|entry| entry.path()).collect();
    files.retain(|file| file.extension().is_some_and(|extension| extension == "yaml"));
    files.sort();
    let mut cases = Vec::new();
    for file in files {
        let area = file.file_stem().unwrap_or_default().display();
        let written: Vec<Written> = serde_saphyr::from_str(&std::fs::read_to_string(&file)?)
            .with_context(|| file.display().to_string())?;
        for written in written {
            let name = format!("{area}/{}", written.name);
            cases.push(Case::new(name.clone(), written).context(name)?);
        }
    }
    Ok(cases)
}

impl Case {
    fn new(name: String, written: Written) -> Result<Self> {
        let Written { alone, differs, berth_only, metadata, spec, volumes, main, .. } = written;
        let pod = main.map(|main| {
            json!({THE_POD: {"metadata": metadata, "spec": spec, "volumes": volumes, "main": main}})
        });
        let implied = [
            ("create", written.given),
            ("create", pod),
            ("prints", written.prints),
            ("await", written.r#await),
        ];
        let mut steps: Vec<_> = (implied.into_iter())
            .filter_map(|(verb, value)| Some((None, json!({verb: value?}))))
            .collect();
        for mut step in written.steps {
            let only = step.remove("only").map(NodeKind::deserialize).transpose()?;
            ensure!(only.is_none() || differs.is_some(), "`only` needs a reason, in `differs`");
            steps.push((only, step.into()));
        }

        let mut asserts = false;
        for (_, step) in &steps {
            let step = Step::deserialize(step).with_context(|| format!("not a step: {step}"))?;
            asserts |=
                !matches!(step, Step::Create { .. } | Step::Patch { .. } | Step::Delete { .. });
        }
        ensure!(asserts, "it expects nothing");
        Ok(Self { name, alone, differs, berth_only, steps })
    }

    pub fn steps_for(&self, node: NodeKind) -> impl Iterator<Item = &Value> {
        let steps = self.steps.iter();
        steps.filter(move |(only, _)| only.is_none_or(|only| only == node)).map(|(_, step)| step)
    }
}
