//! Takes secrets and control characters out of whatever is printed. In doubt, it takes too much.

use std::ops::Range;
use std::sync::LazyLock;

use regex::bytes::Regex;

/// Stands for each byte of a secret, so that the rest of the text keeps its place.
pub const MASK: u8 = 0;

const NAME: &str = concat!(
    r"(?:(?:pass(?:word|wd|phrase)|secret|token|credential|(?:api|access|private|account).?key",
    r"|key.data|dockerc(?:onfigjson|fg)|signature)[\w.-]*",
    r"|(?:\b|_)(?:auth|pass|pwd|psk|sig)|[_.?&-]key)",
);
const VALUE: &str = r#"(\\*"[^"]*"?[^\s,}]*|'[^']*'?|[^\s"']+)"#;

/// In each, the group is the secret.
static SECRETS: LazyLock<Vec<Regex>> = LazyLock::new(|| {
    [
        // The second form is a variable in a container's spec: {Name:DB_PASSWORD,Value:...}.
        &format!(r#"{NAME}[\\"']*(?:,?\s*[\\"']*value[\\"']*)?\s*(?:=>|[:=])\s*{VALUE}"#),
        &format!(r"--[\w-]*{NAME}\s+{VALUE}"),
        r"\b(?:password|passwd|token)\s+(?:is\s+)?(\S*[\d!@#$%]\S*)",
        r"(?:\s-u|--user|--creds)[\s=]+(\S+:\S+)",
        r"\blogin\b.{0,80}?\s-p\s*(\S+)",
        r#"(?:\b|_)authorization[\\"']*\s*[:=][\s\[\\"']*((?:[a-z0-9-]+\s+)?[^\s"']+)"#,
        r#"cookie[\\"']*\s*[:=][\s\[\\"']*([^"']+)"#,
        r"\b(?:bearer|basic)\s+([\w.~+/=-]{8,})",
        r#"://([^\s/"']+|[^\s/:"']*:[^\s"'\d][^\s"']*)@"#,
        r"\w:(\S+)@(?:tcp|unix)\(",
        r"(?s)-----BEGIN[a-z\s]*PRIVATE\s*KEY[a-z\s]*-----(.*?)(?:-----END|$)",
        // JWTs, bootstrap tokens, k3s tokens, and the keys of some well-known services.
        r"(?-i)(eyJ[\w=-]{8,}(?:\.[\w=-]*)*)",
        r"(?-i)\b([a-z0-9]{6}\.[a-z0-9]{16})(?:[^\w.-]|$)",
        r"(?-i)(K10[0-9a-f]{16,}\S*)",
        r"(?-i)((?:AKIA|ASIA)[A-Z0-9]{16})",
        r"(?-i)\b((?:gh[pousr]_|github_pat_|glpat-|dckr_pat_|xox[a-z]-|sk[-_]|ya29\.)[\w.-]{12,})",
    ]
    .map(|pattern: &str| compile(pattern))
    .into()
});
static LONG_RUN: LazyLock<Regex> = LazyLock::new(|| compile(r"[\w+/-]{32,}=*"));
static COLOUR: LazyLock<Regex> = LazyLock::new(|| compile(r"\x1b\[[0-9;?]*[a-z]"));

/// Errors put these after a colon, as in "write token: no space left on device".
const PROSE: [&str; 14] = [
    "no",
    "not",
    "failed",
    "unexpected",
    "invalid",
    "open",
    "permission",
    "error",
    "unable",
    "cannot",
    "expired",
    "server",
    "read-only",
    "unauthorized",
];

fn compile(pattern: &str) -> Regex {
    Regex::new(&format!("(?i-u){pattern}")).expect("the tests compile every pattern")
}

/// `text` on one line, with `[redacted]` for each secret.
pub fn redact(text: &str) -> String {
    let plain = COLOUR.replace_all(text.as_bytes(), b"");
    let plain: Vec<u8> = plain.iter().copied().filter(|&byte| byte != MASK).collect();
    show(&mask(&plain))
}

/// The last line of `text` that has anything on it. A secret may begin on an earlier one.
pub fn last_line(text: &str) -> Option<String> {
    let masked = mask(&COLOUR.replace_all(text.as_bytes(), b""));
    masked.rsplit(|&byte| byte == b'\n').map(show).find(|line| !line.is_empty())
}

/// Whether a variable of this name would hold a secret.
pub fn names_a_secret(name: &str) -> bool {
    !secrets(format!("{name}=0").as_bytes()).is_empty()
}

/// Overwrites each secret with [`MASK`]. A line break may stand for a space, or be in the middle
/// of a word, so both readings are tried.
pub fn mask(text: &[u8]) -> Vec<u8> {
    let mut masked = text.to_vec();
    for secret in secrets(text) {
        masked[secret].fill(MASK);
    }
    let places: Vec<usize> = (0..text.len()).filter(|&at| text[at] != b'\n').collect();
    if places.len() < text.len() {
        let joined: Vec<u8> = places.iter().map(|&at| text[at]).collect();
        for at in secrets(&joined).into_iter().flatten() {
            masked[places[at]] = MASK;
        }
    }
    masked
}

fn secrets(text: &[u8]) -> Vec<Range<usize>> {
    let is_prose = |word: &regex::bytes::Match<'_>| {
        let word_end = word.as_bytes().strip_suffix(b":").unwrap_or(word.as_bytes());
        text[..word.start()].trim_ascii_end().ends_with(b":")
            && PROSE.iter().any(|prose| prose.as_bytes().eq_ignore_ascii_case(word_end))
    };
    let named = SECRETS.iter().flat_map(|secret| secret.captures_iter(text));
    let named = named.filter_map(|found| found.get(1)).filter(|value| !is_prose(value));
    let random = LONG_RUN.find_iter(text).filter(|run| looks_random(run.as_bytes()));
    named.chain(random).map(|secret| secret.range()).collect()
}

/// Base64 mixes the cases evenly, as paths, names and hexadecimal ids do not.
fn looks_random(run: &[u8]) -> bool {
    let common = |class: fn(&u8) -> bool| run.iter().copied().filter(class).count() * 4 > run.len();
    common(u8::is_ascii_uppercase)
        && common(u8::is_ascii_lowercase)
        && run.iter().any(u8::is_ascii_digit)
}

/// Masked text as one printable line.
pub fn show(masked: &[u8]) -> String {
    let mut line = String::new();
    for letter in String::from_utf8_lossy(masked).chars() {
        match letter {
            '\0' if line.ends_with("[redacted]") => {}
            '\0' => line.push_str("[redacted]"),
            _ if letter.is_whitespace() && (line.is_empty() || line.ends_with(' ')) => {}
            _ if letter.is_whitespace() => line.push(' '),
            // These reorder or hide what a terminal shows.
            '\u{200b}'..='\u{200f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {}
            _ if letter.is_control() || letter == '\u{feff}' => {}
            _ => line.push(letter),
        }
    }
    line.trim_end().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hides_secrets_wherever_the_line_is_wrapped() {
        for text in [
            "password=hunter2 user=bob",
            "DB_PASSWORD: hunter2",
            r#"{"client_secret": "a hunter2 b"}"#,
            r#"msg="{\"token\":\"hunter2\"}""#,
            "EnvVar{Name:API_TOKEN,Value:hunter2,ValueFrom:nil}",
            r#"{"name":"DB_PASS","value":"hunter2"}"#,
            "k3s agent --token hunter2",
            "curl -u bob:hunter2 localhost",
            "docker login -u bob -p hunter2",
            "Authorization: Bearer hunter2",
            r#""Proxy-Authorization":["Basic hunter2"]"#,
            "Cookie: a=b; session=hunter2",
            "proxy http://bob:hunter2@proxy.test:3128",
            "https://bob:a/b@hunter2@proxy.test",
            "root:hunter2@tcp(db:3306)/shop",
            "GET /blob?X-Amz-Signature=hunter2&x=1",
            "mount -o username=bob,pass=hunter2",
            "refused eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJ4In0.hunter2",
            "join with abcdef.0123hunter24567a now",
            "-----BEGIN EC PRIVATE KEY----- hunter2 -----END EC PRIVATE KEY-----",
            "wJalrXUtnFEMI/K7MDENG/hunter2/bPxRfiCYEXAMPLEKEY",
            "pass\x1b[1mword=hunter2",
        ] {
            assert!(!redact(text).contains("hunter2"), "{}", redact(text));
            for at in (0..text.len()).filter(|_| !text.contains('\x1b')) {
                let shown = show(&mask(format!("{}\n{}", &text[..at], &text[at..]).as_bytes()));
                assert!(!shown.contains("hun") && !shown.contains("ter2"), "{shown}");
            }
        }
    }

    #[test]
    fn keeps_what_explains_a_fault() {
        for text in [
            "write /var/lib/kubelet/pods/e8e58e78/token: no space left on device",
            "pull https://registry.test:5000/v2/app@sha256:0123456789abcdef0123456789abcdef0123",
            "unauthorized: authentication required",
            r#"secret "db" not found, signal=kill key=kube-system/kube-proxy"#,
            "password=[redacted] as before",
        ] {
            assert_eq!(redact(text), text);
        }
    }

    #[test]
    fn a_terminal_gets_no_commands() {
        assert_eq!(redact("\x1b[31ma\x1b[0m\x07\r\n\tb\u{202e}\u{9b}c\0"), "a bc");
    }
}
