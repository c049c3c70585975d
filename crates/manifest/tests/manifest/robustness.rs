//! No input makes the reader panic. Whatever it is given, it explains or it settles.

use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::load;

const SAMPLES: &[&str] = &[
    include_str!("data/pod.yaml"),
    include_str!("data/budget.yaml"),
    include_str!("data/deployment.yaml"),
    include_str!("data/deployment.json"),
    include_str!("data/configmap.yaml"),
    include_str!("data/secret.yaml"),
    include_str!("data/service.yaml"),
    include_str!("data/headless.yaml"),
    include_str!("data/slice.yaml"),
    include_str!("data/policy.yaml"),
    include_str!("data/namespace.yaml"),
];

const PIECES: &str =
    "( |\t|\n|\n---\n|: |- |\\? |&a |\\*a|<<: |!!int |[\\[\\]{},\"'|>#%!\\\\]|é|0|a){0,12}";

/// Each error names the file, and what is accepted reads back unchanged.
fn check(input: &[u8]) {
    match load(input) {
        Err(errors) => {
            let is_located = |line: &str| line.starts_with("m:") || line.starts_with("and ");
            assert!(!errors.is_empty() && errors.lines().all(is_located), "{errors}");
        }
        Ok(objects) => {
            for object in objects {
                assert_eq!(load(json!(object).to_string()), Ok(vec![object]));
            }
        }
    }
}

/// The JSON pointer of everything in `value`.
fn pointers(value: &Value) -> Vec<String> {
    let children: Vec<_> = match value {
        Value::Array(items) => (0..).map(|index| index.to_string()).zip(items).collect(),
        Value::Object(fields) => {
            fields.iter().map(|(key, v)| (key.replace('/', "~1"), v)).collect()
        }
        _ => Vec::new(),
    };
    let below = children.into_iter().flat_map(|(step, child)| {
        pointers(child).into_iter().map(move |rest| format!("/{step}{rest}"))
    });
    below.chain([String::new()]).collect()
}

#[test]
fn any_field_may_hold_any_value() {
    let odd = [json!(null), json!(""), json!("é"), json!(i32::MAX), json!([null]), json!({})];
    for sample in SAMPLES {
        let object = &berth_manifest::parse("m", sample.as_bytes()).unwrap()[0].value;
        for pointer in pointers(object) {
            for value in &odd {
                let mut object = object.clone();
                *object.pointer_mut(&pointer).unwrap() = value.clone();
                check(object.to_string().as_bytes());
            }
        }
    }
}

proptest! {
    #[test]
    fn any_bytes(bytes: Vec<u8>) {
        check(&bytes);
    }

    #[test]
    fn any_punctuation(text in PIECES) {
        check(text.as_bytes());
    }

    #[test]
    fn any_edit(sample in select(SAMPLES), at: Index, cut in 0..20_usize, text in PIECES) {
        let mut bytes = sample.as_bytes().to_vec();
        let at = at.index(bytes.len());
        bytes.splice(at..bytes.len().min(at + cut), text.bytes());
        check(&bytes);
    }

    #[test]
    fn any_quantity(text in "[-+]?[0-9]{0,45}\\.?[0-9]{0,45}([numkMGTPE]|[KMGTPE]i|e-?[0-9]{1,12})?") {
        let pod = SAMPLES[0].replace("2048Ki", &format!("'{text}'"));
        check(pod.as_bytes());
    }
}
