//! Comparing what a cluster reports with what a case expects.
//!
//! A map expects only the paths that it names, a list expects every item, null expects absence, and
//! text that begins with `~` is a regular expression. Anything else must be equal.

use anyhow::{Context, Result, ensure};
use regex::bytes::RegexBuilder;
use serde_json::{Value, json};

pub fn check(expected: &Value, actual: &Value) -> Result<()> {
    let is_match = match (expected, actual) {
        (Value::Object(paths), Value::Object(_) | Value::Array(_)) => {
            return paths.iter().try_for_each(|(path, expected)| {
                check(expected, find(actual, path)).with_context(|| path.clone())
            });
        }
        (Value::Array(expected), Value::Array(actual)) if expected.len() == actual.len() => {
            return expected.iter().zip(actual).try_for_each(|pair| check(pair.0, pair.1));
        }
        (_, Value::Null) => expected.is_null(),
        (Value::String(expression), _) if expression.starts_with('~') => {
            let mut expression = RegexBuilder::new(expression[1..].trim());
            let expression = expression.unicode(false).dot_matches_new_line(true).build()?;
            expression.is_match(text(actual).as_bytes())
        }
        _ => expected == actual,
    };
    ensure!(is_match, "expected {expected}, found {actual}");
    Ok(())
}

/// Compares a program's output, whose last line break does not count.
pub fn check_output(expected: &Value, output: &str) -> Result<()> {
    check(&text(expected).trim_end().into(), &output.trim_end().into())
}

pub fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), String::from)
}

/// Follows a path with dots. It may leave out `status`, and the list that a container or a
/// condition is in: `phase`, `main.restartCount`, `Ready.status`.
pub fn find<'a>(value: &'a Value, path: &str) -> &'a Value {
    const LISTS: [&str; 4] =
        ["containerStatuses", "initContainerStatuses", "ephemeralContainerStatuses", "conditions"];
    if let Some(whole) = value.get(path) {
        return whole;
    }
    let (first, rest) = path.split_once('.').map_or((path, None), |(a, b)| (a, Some(b)));
    let status = &value["status"];
    let mut places = [value, status].into_iter().chain(LISTS.map(|list| &status[list]));
    let found = places.find_map(|place| child(place, first)).unwrap_or(&Value::Null);
    rest.map_or(found, |rest| find(found, rest))
}

/// A list's item goes by its index, its name or its type.
fn child<'a>(value: &'a Value, key: &str) -> Option<&'a Value> {
    match (value, key.parse::<usize>()) {
        (Value::Array(items), Ok(index)) => items.get(index),
        (Value::Array(items), _) => {
            items.iter().find(|item| item["name"] == key || item["type"] == key)
        }
        _ => value.get(key),
    }
}

#[test]
fn a_pattern_refuses_what_it_does_not_describe() {
    let pod = json!({"status": {
        "phase": "Running",
        "conditions": [{"type": "Ready", "status": "True"}],
        "containerStatuses": [{"name": "main", "restartCount": 12}],
    }});
    for (pattern, is_match) in [
        (json!({"phase": "Running", "Ready.status": "True", "reason": null}), true),
        (json!({"main": {"restartCount": "~^1\\d$"}, "conditions": [{}]}), true),
        (json!({"phase": "Run"}), false),
        (json!({"phase": null}), false),
        (json!({"reason": "~.*"}), false),
        (json!({"other": {}}), false),
        (json!({"conditions": []}), false),
        (json!({"main.restartCount": "~^2"}), false),
    ] {
        assert_eq!(check(&pattern, &pod).is_ok(), is_match, "{pattern}");
    }
}
