//! Credentials from Docker configs, matched to an image as the kubelet matches them.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::path::Path;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use berth_fault::{Code, Fault};
use serde::Deserialize;

use super::helper::Helpers;
use crate::reference::{canonical_host, split_port};

/// Credentials for any number of registries. Its `Debug` form shows no secret.
#[derive(Clone, Debug, Default)]
pub struct Keychain {
    entries: Vec<(Pattern, Credential)>,
    helpers: Vec<Helpers>,
}

#[derive(Clone, PartialEq, Eq)]
pub enum Credential {
    Password {
        user: String,
        password: String,
    },
    /// Traded for an access token at the registry's token service.
    RefreshToken(String),
    /// Shown to the registry as it is.
    AccessToken(String),
}

/// What a keychain has for one repository.
#[derive(Default)]
pub struct Found {
    /// In the order to try them.
    pub credentials: Vec<Credential>,
    /// Helpers that failed. They matter only if the pull is refused.
    pub problems: Vec<String>,
}

/// One registry's entry in a Docker config.
#[derive(Default, Deserialize)]
pub struct Login {
    #[serde(alias = "Username")]
    pub username: Option<String>,
    #[serde(alias = "Password")]
    pub password: Option<String>,
    pub auth: Option<String>,
    pub identitytoken: Option<String>,
    pub registrytoken: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct DockerConfig {
    auths: Option<BTreeMap<String, Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

impl Keychain {
    /// Reads a Secret's `.dockerconfigjson` or `.dockercfg`. Credential helpers in it are ignored:
    /// whoever writes a Secret must not choose a program for the node to run.
    pub fn from_docker_config(bytes: &[u8]) -> Result<Self, Fault> {
        DockerConfig::parse(bytes).and_then(Self::from_logins).map_err(|why| {
            Fault::new(Code::RegistryConfigInvalid, "the Docker config cannot be read")
                .evidence(why)
                .fix("make it again with `kubectl create secret docker-registry`")
        })
    }

    /// Reads a `config.json` with its credential helpers. With no such file, the keychain is empty.
    pub fn from_file(path: &Path) -> Result<Self, Fault> {
        let read = || {
            let bytes = match std::fs::read(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
                other => other.map_err(|error| error.to_string())?,
            };
            if bytes.trim_ascii().is_empty() {
                return Ok(Self::default());
            }
            let mut config = DockerConfig::parse(&bytes)?;
            let helpers = Helpers::new(path, config.creds_store.take(), config.cred_helpers.take());
            Ok(Self { helpers: vec![helpers], ..Self::from_logins(config)? })
        };
        read().map_err(|why: String| {
            Fault::new(Code::RegistryConfigInvalid, format!("cannot read {}", path.display()))
                .evidence(why)
                .fix("correct the file, or remove it and run `docker login` again")
        })
    }

    /// Adds credentials to try after these.
    pub fn extend(&mut self, other: Self) {
        self.entries.extend(other.entries);
        self.helpers.extend(other.helpers);
    }

    pub(crate) async fn find(&self, host: &str, repository: &str) -> Found {
        let mut found =
            Found { credentials: self.matching(host, repository), problems: Vec::new() };
        for helpers in &self.helpers {
            match helpers.ask(host).await {
                Ok(credential) => found.credentials.extend(credential),
                Err(problem) => found.problems.push(problem),
            }
        }
        found
    }

    fn matching(&self, host: &str, repository: &str) -> Vec<Credential> {
        let mut credentials = Vec::new();
        for (pattern, credential) in &self.entries {
            if pattern.matches(host, repository) && !credentials.contains(credential) {
                credentials.push(credential.clone());
            }
        }
        credentials
    }

    fn from_logins(config: DockerConfig) -> Result<Self, String> {
        let mut entries = Vec::new();
        for (key, login) in config.auths.unwrap_or_default() {
            let credential = login.credential().map_err(|why| format!("{key}: {why}"))?;
            entries.extend(credential.map(|credential| (Pattern::parse(&key), credential)));
        }
        // Backwards, a longer path comes before its prefix and a name before a glob.
        entries.sort_by(|(a, _), (b, _)| b.cmp(a));
        Ok(Self { entries, helpers: Vec::new() })
    }
}

impl DockerConfig {
    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let bytes = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        // serde's own message would quote the value, which may be a secret.
        let config: Self = serde_json::from_slice(bytes).map_err(|error| {
            let what = if error.is_data() { "a value of the wrong type" } else { "invalid JSON" };
            format!("{what} at line {}, column {}", error.line(), error.column())
        })?;
        // The legacy format is what the newer one keeps under `auths`.
        let auths = config.auths.or_else(|| serde_json::from_slice(bytes).ok());
        Ok(Self { auths, ..config })
    }
}

impl Login {
    pub fn credential(self) -> Result<Option<Credential>, String> {
        let given = |field: Option<String>| field.filter(|text| !text.is_empty());
        if let Some(token) = given(self.registrytoken) {
            return Ok(Some(Credential::AccessToken(token)));
        }
        if let Some(token) = given(self.identitytoken) {
            return Ok(Some(Credential::RefreshToken(token)));
        }
        let (user, password) = match given(self.auth) {
            Some(auth) => decode_auth(&auth).ok_or("`auth` is not base64 of USER:PASSWORD")?,
            None => (self.username.unwrap_or_default(), self.password.unwrap_or_default()),
        };
        let is_blank = user.is_empty() && password.is_empty();
        Ok((!is_blank).then_some(Credential::Password { user, password }))
    }
}

fn decode_auth(auth: &str) -> Option<(String, String)> {
    // Made by hand, it often has the line breaks of `base64` or the newline of `echo`.
    let auth = auth.replace(['\r', '\n', '='], "");
    let text = String::from_utf8(STANDARD_NO_PAD.decode(auth).ok()?).ok()?;
    let (user, password) = text.split_once(':')?;
    Some((user.into(), password.trim_end_matches(['\r', '\n']).into()))
}

impl fmt::Debug for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Password { user, .. } => write!(f, "the password of {user:?}"),
            Self::RefreshToken(_) | Self::AccessToken(_) => f.write_str("a token"),
        }
    }
}

/// The key of an entry: a host whose labels may hold `*` and `?`, and the start of a repository.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pattern {
    pub host: String,
    prefix: String,
}

impl Pattern {
    pub fn parse(key: &str) -> Self {
        let key = key.split_once("://").map_or(key, |(_, rest)| rest);
        let (host, path) = key.split_once('/').unwrap_or((key, ""));
        let prefix = match path.split_once('/').unwrap_or((path, "")) {
            ("v1" | "v2", rest) => rest,
            _ => path,
        };
        Self { host: canonical_host(host), prefix: prefix.into() }
    }

    fn matches(&self, host: &str, repository: &str) -> bool {
        let ((globs, our_port), (labels, port)) = (split_port(&self.host), split_port(host));
        let (globs, labels) = (globs.split('.'), labels.split('.'));
        our_port == port
            && repository.starts_with(&self.prefix)
            && globs.clone().count() == labels.clone().count()
            && globs
                .zip(labels)
                .all(|(glob, label)| glob_matches(glob.as_bytes(), label.as_bytes()))
    }
}

fn glob_matches(glob: &[u8], text: &[u8]) -> bool {
    // For each length, whether the glob so far matches that much of the text. Unlike
    // backtracking, no pattern can make this slow.
    let mut matched: Vec<_> = (0..=text.len()).map(|length| length == 0).collect();
    for &wanted in glob {
        if wanted == b'*' {
            (1..=text.len()).for_each(|length| matched[length] |= matched[length - 1]);
        } else {
            for (index, &byte) in text.iter().enumerate().rev() {
                matched[index + 1] = matched[index] && (wanted == b'?' || wanted == byte);
            }
            matched[0] = false;
        }
    }
    matched[text.len()]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn password(user: &str, password: &str) -> Credential {
        Credential::Password { user: user.into(), password: password.into() }
    }

    #[test]
    fn keys_match_as_the_kubelet_matches_them() {
        for (key, image, expected) in [
            ("https://index.docker.io/v1/", "docker.io/library/app", true),
            ("docker.io", "docker.io/team/app", true),
            ("http://a.test:5000/v2/", "a.test:5000/app", true),
            ("a.test", "a.test:5000/app", false),
            ("a.test", "a.test.evil.test/app", false),
            ("*.a.test", "eu.a.test/app", true),
            ("*.a.test", "a.test/app", false),
            ("*.a.test", "x.eu.a.test/app", false),
            ("e?-*-x.a.test", "eu-west-1-x.a.test/app", true),
            ("e?-*-x.a.test", "eu-west-1.a.test/app", false),
            ("a.test/team", "a.test/team/app", true),
            ("a.test/team", "a.test/other/app", false),
        ] {
            let (host, repository) = image.split_once('/').unwrap();
            assert_eq!(Pattern::parse(key).matches(host, repository), expected, "{key} {image}");
        }
    }

    #[test]
    fn both_formats_give_the_most_specific_credential_first() {
        let logins = r#"{"*.test": {"username": "glob", "password": "1"}, "b.test": {},
            "a.test": {"auth": "aG9zdDp4OnkK"}, "a.test/team": {"identitytoken": "t"}}"#;
        let token = Credential::RefreshToken("t".into());
        let expected = [token, password("host", "x:y"), password("glob", "1")];
        for config in [logins, &format!(r#"{{"auths": {logins}, "detachKeys": "ctrl-x"}}"#)] {
            let keychain = Keychain::from_docker_config(config.as_bytes()).unwrap();
            assert_eq!(keychain.matching("a.test", "team/app"), expected);
            assert!(!format!("{keychain:?}").contains("x:y"));
        }
    }

    #[test]
    fn a_broken_config_is_not_quoted() {
        for config in [r#"{"auths": {"a": "hunter2"}}"#, r#"{"auths": {"a": {"auth": "hunter2"}}}"#]
        {
            let fault = Keychain::from_docker_config(config.as_bytes()).unwrap_err();
            assert_eq!(fault.code, Code::RegistryConfigInvalid);
            assert!(!fault.to_string().contains("hunter2"), "{fault}");
        }
    }
}
