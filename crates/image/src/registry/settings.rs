//! `registries.yaml`: mirrors, credentials and TLS settings, in the format that k3s uses.

use std::collections::BTreeMap;
use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use berth_fault::{Code, Fault};
use regex::Regex;
use reqwest::Url;
use serde::Deserialize;

use super::keychain::{Credential, Login};
use crate::Reference;
use crate::disk::{Origin, Translation, Translations};
use crate::reference::{DOCKER_HUB, canonical_host, split_port};

/// How to reach each registry. The default is HTTPS, straight to it.
#[derive(Clone, Debug)]
pub struct Registries {
    mirrors: BTreeMap<String, Mirror>,
    configs: BTreeMap<String, (Option<Credential>, Tls)>,
    translations: Translations,
    stall_timeout: Duration,
}

#[derive(Clone, Debug)]
struct Mirror {
    endpoints: Vec<Url>,
    rewrites: Vec<(Regex, String)>,
}

/// One place to ask for one repository.
#[derive(Clone, Debug)]
pub struct Endpoint {
    /// The root of the API, which usually ends in `/v2`; or a disk's whole URL.
    pub url: Url,
    /// The host and port, spelt as in an image name.
    pub host: String,
    pub repository: String,
    pub credential: Option<Credential>,
    pub tls: Tls,
    /// The operator wrote its host and port, so no tenant rule applies to them.
    pub is_named: bool,
    /// No endpoint comes after this one, so it is worth waiting for.
    pub is_last: bool,
    pub stall_timeout: Duration,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tls {
    pub ca_file: Option<PathBuf>,
    pub cert_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub insecure_skip_verify: bool,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Written {
    mirrors: Option<BTreeMap<String, Option<WrittenMirror>>>,
    configs: Option<BTreeMap<String, Option<WrittenConfig>>>,
    translations: Option<Vec<Translation>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenMirror {
    endpoint: Vec<String>,
    rewrite: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenConfig {
    auth: Option<WrittenAuth>,
    tls: Option<Tls>,
}

/// A [`Login`] that allows no unknown key.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WrittenAuth {
    username: Option<String>,
    password: Option<String>,
    auth: Option<String>,
    identity_token: Option<String>,
    token: Option<String>,
}

impl Default for Registries {
    fn default() -> Self {
        let (mirrors, configs, translations) = Default::default();
        Self { mirrors, configs, translations, stall_timeout: Duration::from_secs(30) }
    }
}

impl Registries {
    /// Reads a `registries.yaml`. With no such file, the defaults apply.
    pub fn load(path: &Path) -> Result<Self, Fault> {
        let parsed = match std::fs::read_to_string(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self::default()),
            Err(error) => Err(error.to_string()),
            Ok(text) => Self::parse(&text, path.parent().unwrap_or(path)),
        };
        parsed.map_err(|why| {
            Fault::new(Code::RegistryConfigInvalid, format!("cannot read {}", path.display()))
                .evidence(why)
                .fix("correct the file; it has the format of k3s's registries.yaml")
        })
    }

    /// Sets how long a connection may be silent before the request is tried again.
    #[must_use]
    pub fn with_stall_timeout(self, stall_timeout: Duration) -> Self {
        Self { stall_timeout, ..self }
    }

    /// Relative paths in `text` start at `folder`.
    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        // A snippet of the file could show a password.
        let written: Option<Written> =
            serde_saphyr::from_str(text).map_err(|error| error.without_snippet().to_string())?;
        let written = written.unwrap_or_default();
        let translations = Translations::parse(written.translations.unwrap_or_default())
            .map_err(|why| format!("translations: {why}"))?;
        let mut registries = Self { translations, ..Self::default() };
        for (host, mirror) in written.mirrors.unwrap_or_default() {
            let mirror = Mirror::parse(mirror.unwrap_or_default())
                .map_err(|why| format!("mirrors.{host}: {why}"))?;
            registries.mirrors.insert(canonical_host(&host), mirror);
        }
        for (host, config) in written.configs.unwrap_or_default() {
            let WrittenConfig { auth, tls } = config.unwrap_or_default();
            let WrittenAuth { username, password, auth, identity_token, token } =
                auth.unwrap_or_default();
            let login = Login {
                username,
                password,
                auth,
                identitytoken: identity_token,
                registrytoken: token,
            };
            let credential = login.credential().map_err(|why| format!("configs.{host}: {why}"))?;
            let mut tls = tls.unwrap_or_default();
            if tls.cert_file.is_some() != tls.key_file.is_some() {
                return Err(format!("configs.{host}: cert_file and key_file go together"));
            }
            for file in
                [&mut tls.ca_file, &mut tls.cert_file, &mut tls.key_file].into_iter().flatten()
            {
                *file = folder.join(&file);
            }
            registries.configs.insert(canonical_host(&host), (credential, tls));
        }
        Ok(registries)
    }

    /// The mirrors to try for `reference`, in order, and the endpoint to try last.
    pub(crate) fn endpoints(
        &self,
        reference: &Reference,
    ) -> Result<(Vec<Endpoint>, Endpoint), Fault> {
        let registry = reference.registry();
        let mut endpoints = Vec::new();
        if let Some(mirror) = for_host(&self.mirrors, registry) {
            let repository = mirror.rewrite(reference.repository());
            endpoints.extend(mirror.endpoints.iter().map(|url| self.named(url, &repository)));
        }
        // Listing a registry as its own mirror is how it is told to use plain HTTP.
        let listed = endpoints.iter().any(|endpoint| endpoint.host == registry);
        let last = match endpoints.pop_if(|_| listed) {
            Some(last) => last,
            None => {
                let host = if registry == DOCKER_HUB { "registry-1.docker.io" } else { registry };
                let url = api_url(host).map_err(|why| Fault::new(Code::InvalidImageName, why))?;
                self.endpoint(&url, reference.repository())
            }
        };
        Ok((endpoints, Endpoint { is_last: true, ..last }))
    }

    /// Where the disk that `reference` names is, unless it names an image in a registry.
    pub(crate) fn disk_origin(&self, reference: &Reference) -> Result<Option<Origin>, Fault> {
        self.translations.origin(reference).map_err(|why| {
            Fault::new(Code::InvalidImageName, format!("{reference} leads to no URL"))
                .evidence(why)
                .fix("correct it, or add it under `translations` in registries.yaml")
        })
    }

    /// The same as [`Self::endpoints`] for a disk, whose path stands for the repository.
    pub(crate) fn disk_endpoints(&self, origin: &Origin) -> (Vec<Endpoint>, Endpoint) {
        let url = &origin.url;
        let origin = Endpoint { is_named: origin.is_named, ..self.endpoint(url, "") };
        let mut endpoints = Vec::new();
        if let Some(mirror) = for_host(&self.mirrors, &origin.host) {
            let path = mirror.rewrite(url.path().trim_start_matches('/'));
            for mut root in mirror.endpoints.iter().cloned() {
                let folder = Some(root.path()).filter(|&path| path != "/v2").unwrap_or_default();
                root.set_path(&format!("{folder}/{path}"));
                endpoints.push(self.named(&root, ""));
            }
        }
        let listed = endpoints.iter().any(|endpoint| endpoint.host == origin.host);
        let last = endpoints.pop_if(|_| listed).unwrap_or(origin);
        (endpoints, Endpoint { is_last: true, ..last })
    }

    fn named(&self, url: &Url, repository: &str) -> Endpoint {
        Endpoint { is_named: true, ..self.endpoint(url, repository) }
    }

    fn endpoint(&self, url: &Url, repository: &str) -> Endpoint {
        let host = canonical_host(url.authority());
        let (credential, tls) = for_host(&self.configs, &host).cloned().unwrap_or_default();
        let (url, repository, stall_timeout) = (url.clone(), repository.into(), self.stall_timeout);
        let (is_named, is_last) = (false, false);
        Endpoint { url, host, repository, credential, tls, is_named, is_last, stall_timeout }
    }
}

impl Mirror {
    fn parse(written: WrittenMirror) -> Result<Self, String> {
        let rewrite = |(pattern, replacement): (String, String)| match Regex::new(&pattern) {
            Ok(pattern) => Ok((pattern, replacement)),
            Err(_) => Err(format!("{pattern:?} is not a regular expression")),
        };
        Ok(Self {
            endpoints: written
                .endpoint
                .iter()
                .map(|text| api_url(text))
                .collect::<Result<_, _>>()?,
            rewrites: written.rewrite.into_iter().map(rewrite).collect::<Result<_, _>>()?,
        })
    }

    fn rewrite(&self, repository: &str) -> String {
        match self.rewrites.iter().find(|(pattern, _)| pattern.is_match(repository)) {
            Some((pattern, replacement)) => pattern.replace_all(repository, replacement).into(),
            None => repository.into(),
        }
    }
}

impl Endpoint {
    pub fn is_loopback(&self) -> bool {
        let name = split_port(&self.host).0.trim_matches(['[', ']']);
        name == "localhost"
            || name.ends_with(".localhost")
            || name.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    }
}

fn for_host<'a, T>(settings: &'a BTreeMap<String, T>, host: &str) -> Option<&'a T> {
    settings.get(host).or_else(|| settings.get("*"))
}

/// Completes an endpoint with `https://` and `/v2`.
fn api_url(text: &str) -> Result<Url, String> {
    if text.contains('@') {
        return Err("an endpoint holds a user or password, which belong under `configs`".into());
    }
    let full = if text.contains("://") { text.into() } else { format!("https://{text}") };
    let mut url = Url::parse(&full)
        .ok()
        .filter(|url| ["http", "https"].contains(&url.scheme()))
        .ok_or_else(|| format!("{text:?} is not an HTTP or HTTPS address"))?;
    let path = url.path().trim_end_matches('/').to_owned();
    url.set_path(if path.is_empty() { "/v2" } else { &path });
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn places(yaml: &str, image: &str) -> Vec<String> {
        let registries = Registries::parse(yaml, Path::new("/")).unwrap();
        let (mirrors, last) = registries.endpoints(&image.parse().unwrap()).unwrap();
        mirrors.iter().chain([&last]).map(|at| format!("{}/{}", at.url, at.repository)).collect()
    }

    #[test]
    fn mirrors_come_before_the_registry() {
        let yaml = r#"
mirrors:
  docker.io:
    endpoint: [one.test, "http://two.test:5000/v2/hub/"]
    rewrite: {"^library/(.*)": "cache/$1"}
  plain.test:
    endpoint: ["http://plain.test"]
  direct.test:
  "*":
    endpoint: [all.test]
"#;
        let hub = "https://registry-1.docker.io/v2/library/app";
        assert_eq!(
            places(yaml, "app"),
            ["https://one.test/v2/cache/app", "http://two.test:5000/v2/hub/cache/app", hub]
        );
        assert_eq!(places(yaml, "plain.test/app"), ["http://plain.test/v2/app"]);
        assert_eq!(places(yaml, "direct.test/app"), ["https://direct.test/v2/app"]);
        assert_eq!(
            places(yaml, "x.test/app"),
            ["https://all.test/v2/app", "https://x.test/v2/app"]
        );
        assert_eq!(places("# nothing yet\n", "app"), [hub]);
    }

    #[test]
    fn a_mistake_is_named_and_no_secret_is() {
        for (yaml, named) in [
            ("mirrors: {a.test: {endpoints: []}}", "`endpoints`"),
            ("configs: {a.test: {auth: {password: hunter2, user: me}}}", "`user`"),
            ("configs: {a.test: {auth: hunter2}}", "line 1"),
            ("configs: {a.test: {auth: {auth: hunter2}}}", "base64"),
            ("configs: {a.test: {tls: {cert_file: a}}}", "go together"),
            ("mirrors: {a.test: {endpoint: ['ftp://b.test']}}", "ftp://b.test"),
            ("mirrors: {a.test: {endpoint: ['https://me:hunter2@b.test']}}", "`configs`"),
            ("mirrors: {a.test: {rewrite: {'(': b}}}", "regular expression"),
        ] {
            let why = Registries::parse(yaml, Path::new("/")).unwrap_err();
            assert!(why.contains(named) && !why.contains("hunter2"), "{why}");
        }
    }
}
