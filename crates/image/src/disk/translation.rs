//! Which image names stand for a disk at a URL: Virtlet's rule, and its aliases.

use regex::Regex;
use reqwest::Url;
use serde::Deserialize;

use crate::reference::DOCKER_HUB;
use crate::{Digest, Reference};

/// Virtlet's mark for a disk, in the place of a registry.
const VIRTLET: &str = "virtlet.cloud";

/// Whether a name is a URL without its scheme, by that mark or by the file that it ends in.
pub fn is_disk_name(registry: &str, repository: &str) -> bool {
    let file = [".gz", ".zst", ".xz"].iter().find_map(|end| repository.strip_suffix(end));
    let is_file = |end| file.unwrap_or(repository).ends_with(end);
    registry == VIRTLET
        || (![DOCKER_HUB, "localhost"].contains(&registry)
            && [".img", ".qcow2", ".raw"].into_iter().any(is_file))
}

/// Where a disk is, and the digest that it must have.
#[derive(Debug)]
pub struct Origin {
    pub url: Url,
    pub digest: Option<Digest>,
    /// An alias spells out its host and port, so that no name can choose them.
    pub is_named: bool,
}

/// An entry of `translations` in `registries.yaml`, as Virtlet writes it.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Translation {
    name: Option<String>,
    regexp: Option<String>,
    url: String,
    digest: Option<Digest>,
}

/// Each with its pattern, if it has one. Those without come first.
#[derive(Clone, Debug, Default)]
pub struct Translations(Vec<(Option<Regex>, Translation)>);

impl Translations {
    pub fn parse(written: Vec<Translation>) -> Result<Self, String> {
        let compile = |entry: Translation| {
            let pattern = match (&entry.name, &entry.regexp) {
                (Some(_), None) => web_url(&entry.url).map(|_| None)?,
                (None, Some(pattern)) => Some(
                    Regex::new(&format!("^(?:{pattern})$"))
                        .map_err(|_| format!("{pattern:?} is not a regular expression"))?,
                ),
                _ => return Err("each needs either a name or a regexp".to_owned()),
            };
            Ok((pattern, entry))
        };
        let mut entries = written.into_iter().map(compile).collect::<Result<Vec<_>, _>>()?;
        entries.sort_by_key(|(pattern, _)| pattern.is_some());
        Ok(Self(entries))
    }

    /// `None` for the name of an image in a registry. A tag means nothing to a URL.
    pub fn origin(&self, reference: &Reference) -> Result<Option<Origin>, String> {
        let (registry, repository) = (reference.registry(), reference.repository());
        let name = match registry {
            VIRTLET => repository.into(),
            DOCKER_HUB => repository.strip_prefix("library/").unwrap_or(repository).into(),
            _ => reference.name(),
        };
        let alias = self.0.iter().find_map(|(pattern, entry)| match pattern {
            Some(pattern) if pattern.is_match(&name) => {
                Some((pattern.replace(&name, &entry.url).into_owned(), entry))
            }
            _ => (entry.name.as_ref() == Some(&name)).then(|| (entry.url.clone(), entry)),
        });
        let (url, entry) = match alias {
            Some((url, entry)) => (url, Some(entry)),
            None if !is_disk_name(registry, repository) => return Ok(None),
            None if !name.contains('/') => {
                return Err(format!(
                    "{name:?} is not a host with a path, and no alias has that name"
                ));
            }
            None => (format!("https://{name}"), None),
        };
        let url = web_url(&url)?;
        let written = entry.and_then(|entry| Url::parse(&entry.url).ok());
        let is_named = written.is_some_and(|written| written.origin() == url.origin());
        let digest = reference.digest().or(entry.and_then(|entry| entry.digest));
        Ok(Some(Origin { url, digest, is_named }))
    }
}

/// The text is not quoted, since it may hold a token.
fn web_url(text: &str) -> Result<Url, String> {
    match Url::parse(text) {
        Ok(url) if !url.username().is_empty() => {
            Err("a URL holds a user or password, which belong under `configs`".into())
        }
        Ok(url) if ["http", "https"].contains(&url.scheme()) => Ok(url),
        _ => Err("a URL is not an HTTP or HTTPS address".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn translations(yaml: &str) -> Result<Translations, String> {
        Translations::parse(serde_saphyr::from_str(yaml).unwrap())
    }

    #[test]
    fn a_name_leads_to_a_url_or_to_a_registry() {
        let aliases = r"
- {regexp: 'cirros/(\d\.\d)', url: 'https://a.test/$1/Cirros-$1.img?x'}
- {name: cirros/0.1, url: 'http://b.test/first'}
- {name: debian, url: 'https://c.test/12'}
";
        let aliases = translations(aliases).unwrap();
        for (name, url) in [
            ("virtlet.cloud/d.test/disk:tag", "https://d.test/disk"),
            ("virtlet.cloud/d.test:8443/a/Disk", "https://d.test:8443/a/Disk"),
            (
                "d.test/0.5.1/cirros-0.5.1-x86_64-disk.img",
                "https://d.test/0.5.1/cirros-0.5.1-x86_64-disk.img",
            ),
            ("https://d.test:8443/Fedora-41.raw.zst", "https://d.test:8443/Fedora-41.raw.zst"),
            ("virtlet.cloud/cirros/0.6", "https://a.test/0.6/Cirros-0.6.img?x"),
            ("cirros/0.1:v1", "http://b.test/first"),
            ("debian", "https://c.test/12"),
            ("cirros/0.6.1", ""),
            ("d.test/containerdisks/debian:12", ""),
            ("localhost/disk.img", ""),
            ("team/disk.img", ""),
        ] {
            let origin = aliases.origin(&name.parse().unwrap()).unwrap();
            assert_eq!(origin.map(|origin| origin.url.to_string()).unwrap_or_default(), url);
        }
        let unknown = aliases.origin(&"virtlet.cloud/fedora".parse().unwrap());
        assert!(unknown.unwrap_err().contains("no alias"));
    }

    #[test]
    fn a_bad_alias_is_named_and_no_secret_is() {
        for (yaml, named) in [
            ("[{url: 'https://a.test'}]", "a name or a regexp"),
            ("[{regexp: '(', url: 'https://a.test'}]", "regular expression"),
            ("[{name: a, url: 'file:///hunter2'}]", "HTTP or HTTPS"),
            ("[{name: a, url: 'https://me:hunter2@a.test'}]", "`configs`"),
        ] {
            let why = translations(yaml).unwrap_err();
            assert!(why.contains(named) && !why.contains("hunter2"), "{why}");
        }
    }
}
