//! Fills a summary or a fix with the details that patterns caught.

use std::collections::BTreeMap;

pub type Details = BTreeMap<String, String>;

/// `{name}` is a detail and `{name|text}` one with a default. `[[...]]` is left out unless every
/// detail in it is known. Braces around anything but a lower-case name stay as they are.
pub fn fill(template: &str, details: &Details) -> String {
    let mut parts = template.split("[[");
    let mut text = substitute(parts.next().unwrap_or_default(), details).0;
    for part in parts {
        let (optional, rest) = part.split_once("]]").unwrap_or((part, ""));
        if let (optional, true) = substitute(optional, details) {
            text.push_str(&optional);
        }
        text.push_str(&substitute(rest, details).0);
    }
    text
}

/// Also says whether every detail had a value. One that has none shows as its name in capitals.
fn substitute(template: &str, details: &Details) -> (String, bool) {
    let mut parts = template.split('{');
    let (mut text, mut complete) = (parts.next().unwrap_or_default().to_owned(), true);
    for part in parts {
        let (hole, rest) = part.split_once('}').unwrap_or(("{", part));
        let (name, default) = hole.split_once('|').map_or((hole, None), |(a, b)| (a, Some(b)));
        if !name.bytes().all(|byte| byte.is_ascii_lowercase()) {
            text.extend(["{", part]);
            continue;
        }
        let value = details.get(name).map(String::as_str).or(default);
        complete &= value.is_some();
        text.extend([value.unwrap_or(&name.to_uppercase()), rest]);
    }
    (text, complete)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fills_what_is_known() {
        let details = Details::from([("pod".into(), "{web}".into())]);
        let template = "{pod}[[ of {pod}]][[ on {node}]], {node|a node}, {node}, {.spec}";
        assert_eq!(fill(template, &details), "{web} of {web}, a node, NODE, {.spec}");
    }
}
