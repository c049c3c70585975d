//! Image names, completed by Docker's rules.
//!
//! The grammar is checked by hand because `oci-spec` compiles a regular expression of many
//! megabytes for it, which the first pod would wait for and the daemon would keep.

use std::fmt;
use std::str::FromStr;

use berth_fault::{Code, Fault};
use serde::{Deserialize, Serialize};

use crate::disk::is_disk_name;
use crate::{BUILTIN, Digest};

pub(crate) const DOCKER_HUB: &str = "docker.io";

/// A full image name: `registry/repository`, then a tag, a digest or both.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Reference {
    registry: String,
    repository: String,
    tag: Option<String>,
    digest: Option<Digest>,
}

impl Reference {
    /// The host, with its port if it has one.
    pub fn registry(&self) -> &str {
        &self.registry
    }

    pub fn repository(&self) -> &str {
        &self.repository
    }

    /// `latest` if the name had neither a tag nor a digest.
    pub fn tag(&self) -> Option<&str> {
        self.tag.as_deref()
    }

    pub fn digest(&self) -> Option<Digest> {
        self.digest
    }

    /// `registry/repository`.
    pub fn name(&self) -> String {
        format!("{}/{}", self.registry, self.repository)
    }

    /// Whether this names the built-in image, with any tag.
    pub fn is_builtin(&self) -> bool {
        BUILTIN.split_once('/') == Some((&self.registry, &self.repository))
    }

    /// `registry/repository@digest`.
    pub(crate) fn at(&self, digest: Digest) -> Self {
        Self { tag: None, digest: Some(digest), ..self.clone() }
    }

    /// The name without a tag that a digest overrides.
    pub(crate) fn effective(&self) -> Self {
        self.digest.map_or_else(|| self.clone(), |digest| self.at(digest))
    }

    fn parse(text: &str) -> Result<Self, String> {
        if let Some(Ok(disk)) =
            text.strip_prefix("https://").filter(|rest| !rest.contains("://")).map(Self::parse)
            && is_disk_name(&disk.registry, &disk.repository)
        {
            return Ok(disk);
        }
        if text.contains("://") {
            return Err("it starts with a URL scheme".into());
        }
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (rest, Some(digest.parse().map_err(|f: Fault| f.summary)?)),
            None => (text, None),
        };
        let (name, tag) = match rest.rsplit_once(':') {
            Some((name, tag)) if !tag.contains('/') => (name, Some(tag)),
            _ => (rest, digest.is_none().then_some("latest")),
        };
        let (registry, repository) = match name.split_once('/') {
            Some((host, path)) if host.contains(['.', ':']) || host == "localhost" => (host, path),
            _ => (DOCKER_HUB, name),
        };
        if !is_host(registry) {
            return Err(format!("{registry:?} is not a host with an optional port"));
        }
        let is_url = is_disk_name(&canonical_host(registry), repository);
        let is_allowed = if is_url { is_url_segment } else { is_path_component };
        if let Some(part) = repository.split('/').find(|part| !is_allowed(part)) {
            return Err(format!("{part:?} is not lowercase letters and digits joined by . _ or -"));
        }
        if let Some(tag) = tag.filter(|tag| !is_tag(tag)) {
            return Err(format!("the tag {tag:?} is not 1 to 128 letters, digits, _ . or -"));
        }
        let registry = canonical_host(registry);
        let official = registry == DOCKER_HUB && !repository.contains('/');
        let repository = if official { format!("library/{repository}") } else { repository.into() };
        if repository.len() > 255 {
            return Err("the repository is longer than 255 characters".into());
        }
        Ok(Self { registry, repository, tag: tag.map(String::from), digest })
    }
}

/// One spelling for each registry. Docker Hub has three.
pub(crate) fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        other => other.into(),
    }
}

/// Splits `host:port`, minding the colons of `[::1]`.
pub(crate) fn split_port(host: &str) -> (&str, Option<&str>) {
    match host.rsplit_once(':') {
        Some((name, port)) if !port.ends_with(']') => (name, Some(port)),
        _ => (host, None),
    }
}

fn is_host(host: &str) -> bool {
    let (name, port) = split_port(host);
    let is_label = |label: &str| {
        !label.is_empty()
            && label.trim_matches('-') == label
            && label.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
    };
    let named = match name.strip_prefix('[').and_then(|name| name.strip_suffix(']')) {
        Some(address) => address.parse::<std::net::Ipv6Addr>().is_ok(),
        None => name.len() <= 253 && name.split('.').all(is_label),
    };
    named && port.is_none_or(|port| !port.starts_with('+') && port.parse::<u16>().is_ok())
}

fn is_path_component(part: &str) -> bool {
    let is_word = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_separator = |s: &str| matches!(s, "." | "_" | "__") || s.chars().all(|c| c == '-');
    part.starts_with(is_word) && part.ends_with(is_word) && part.split(is_word).all(is_separator)
}

/// A disk's name is a URL, where capitals are common, and a port may follow Virtlet's prefix.
fn is_url_segment(part: &str) -> bool {
    !matches!(part, "" | "." | "..")
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-+~:".contains(c))
}

fn is_tag(tag: &str) -> bool {
    (1..=128).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

impl FromStr for Reference {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        Self::parse(text).map_err(|why| {
            Fault::new(Code::InvalidImageName, format!("{text:?} is not an image name"))
                .evidence(why)
                .fix("write it as [HOST[:PORT]/]REPOSITORY[:TAG][@sha256:DIGEST]")
        })
    }
}

impl TryFrom<String> for Reference {
    type Error = Fault;

    fn try_from(text: String) -> Result<Self, Fault> {
        text.parse()
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.registry, self.repository)?;
        if let Some(tag) = &self.tag {
            write!(f, ":{tag}")?;
        }
        self.digest.map_or(Ok(()), |digest| write!(f, "@{digest}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed() {
        let digest = Digest::of(b"");
        for (short, full) in [
            ("nginx", "docker.io/library/nginx:latest"),
            ("index.docker.io/nginx:1.27", "docker.io/library/nginx:1.27"),
            ("team/a__b--c.d", "docker.io/team/a__b--c.d:latest"),
            ("example.test:5000", "docker.io/library/example.test:5000"),
            ("localhost/app", "localhost/app:latest"),
            ("Example.test:5000/a/b:V1", "example.test:5000/a/b:V1"),
            ("[::1]:5000/app", "[::1]:5000/app:latest"),
            (&format!("app@{digest}"), &format!("docker.io/library/app@{digest}")),
            (&format!("app:1@{digest}"), &format!("docker.io/library/app:1@{digest}")),
        ] {
            let reference: Reference = short.parse().unwrap();
            assert_eq!(reference.to_string(), full);
            assert_eq!(full.parse(), Ok(reference));
        }
    }

    #[test]
    fn a_bad_name_says_which_part_is_bad() {
        for (name, part) in [
            ("", "\"\" is not lowercase"),
            ("Nginx", "\"Nginx\" is not lowercase"),
            ("a/../b", "\"..\" is not lowercase"),
            ("nginx ", "\"nginx \" is not lowercase"),
            (&"a".repeat(250), "longer than 255"),
            ("nginx:", "the tag \"\""),
            ("nginx:${TAG}", "the tag \"${TAG}\""),
            ("nginx@sha256:abc", "64 lowercase hex digits"),
            ("https://example.test/app", "URL scheme"),
            ("example.test:99999/app", "optional port"),
        ] {
            let fault = name.parse::<Reference>().unwrap_err();
            assert_eq!(fault.code, Code::InvalidImageName);
            assert!(fault.evidence[0].contains(part), "{fault}");
        }
    }
}
