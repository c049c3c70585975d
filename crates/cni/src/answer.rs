//! What a plugin printed. It should be one JSON document, and the real error is often a second.

use serde_json::{Deserializer, Value};

const LONGEST_QUOTE: usize = 600;

/// Bounds the work on output that is mostly braces.
const MOST_ATTEMPTS: usize = 200;

#[derive(Debug, Default)]
pub struct Answer {
    /// The last document that is no error.
    pub result: Option<Value>,
    /// The last that is one.
    pub error: Option<Complaint>,
    /// The text around the documents.
    pub noise: String,
}

#[derive(Debug)]
pub struct Complaint {
    pub code: u64,
    pub text: String,
}

impl Answer {
    pub fn parse(mut output: &str) -> Self {
        let mut answer = Self::default();
        for _ in 0..MOST_ATTEMPTS {
            let Some(start) = output.find('{') else { break };
            let mut documents = Deserializer::from_str(&output[start..]).into_iter::<Value>();
            let Some(Ok(document)) = documents.next() else {
                // The objects inside a broken document are not documents.
                let end = output[start..].find("\n{").map_or(output.len(), |at| start + at + 1);
                answer.noise += &output[..end];
                output = &output[end..];
                continue;
            };
            let (before, after) = (&output[..start], &output[start + documents.byte_offset()..]);
            answer.noise += before;
            output = after;
            match Complaint::of(&document) {
                Some(complaint) => answer.error = Some(complaint),
                // A line of a log.
                None if document.get("level").is_some() => {}
                None => answer.result = Some(document),
            }
        }
        answer.noise += output;
        answer
    }
}

impl Complaint {
    fn of(document: &Value) -> Option<Self> {
        let code = document.get("code")?.as_u64().unwrap_or_default();
        let parts = ["msg", "details"].map(|key| document[key].as_str().unwrap_or_default());
        let parts: Vec<_> = parts.into_iter().filter(|part| !part.is_empty()).collect();
        let text = if parts.is_empty() { format!("error {code}") } else { parts.join("; ") };
        Some(Self { code, text })
    }
}

/// `text` on one line, without its middle if it is long: causes come first, or last.
pub fn quote(text: &str) -> String {
    let words: Vec<_> =
        text.split(|each: char| each.is_whitespace() || each.is_control()).collect();
    let line = words.into_iter().filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if line.len() <= LONGEST_QUOTE {
        return line;
    }
    let head = line.floor_char_boundary(LONGEST_QUOTE / 2);
    let tail = line.ceil_char_boundary(line.len() - LONGEST_QUOTE / 2);
    format!("{} ... {}", &line[..head], &line[tail..])
}

/// The part of a log that tells how it ended: Go's panic, or else the last line.
pub fn last_words(log: &str) -> Option<String> {
    let lines = || log.lines().filter(|line| !line.trim().is_empty());
    let panic = lines().find(|line| line.starts_with("panic: ") || line.starts_with("fatal error"));
    panic.or_else(|| lines().next_back()).map(quote)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_document_is_found_among_other_text() {
        for (output, result, error, noise) in [
            (r#"{"ips": []}"#, true, "", ""),
            (r#"{"ips": []}{"code": 999, "msg": "a", "details": "b"}"#, true, "a; b", ""),
            ("starting {now}\n{\"code\": 7}\nbye", false, "error 7", "starting {now} bye"),
            ("{\"level\": \"info\", \"msg\": \"hi\"}\n", false, "", ""),
            (r#"{"ips": [{"address": "a"}"#, false, "", r#"{"ips": [{"address": "a"}"#),
        ] {
            let answer = Answer::parse(output);
            let text = answer.error.map(|error| error.text).unwrap_or_default();
            let found = (answer.result.is_some(), &*text, &*quote(&answer.noise));
            assert_eq!(found, (result, error, noise));
        }
    }

    #[test]
    fn a_quote_is_one_short_line() {
        assert_eq!(quote(&format!("a\n{}\u{1b}z", "é".repeat(9000))).chars().count(), 307);
        assert_eq!(last_words("x\npanic: nil map\n\tmain.go:1\n").unwrap(), "panic: nil map");
    }
}
