//! The routing table: from a request's host and path to a backend.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::HashMap;

use k8s_openapi::api::networking::v1::{IngressBackend, IngressSpec};
use percent_encoding::percent_decode_str;

use crate::hosts::{self, ANY};

#[derive(Debug)]
pub struct Routes<B> {
    sites: HashMap<String, Site<B>>,
    /// The first default backend of all.
    last_resort: Option<B>,
}

#[derive(Debug)]
struct Site<B> {
    /// Best first.
    rules: Vec<Rule<B>>,
    default: Option<B>,
}

#[derive(Debug)]
struct Rule<B> {
    /// Decoded. That of a prefix has no slash at its end.
    path: Vec<u8>,
    is_exact: bool,
    backend: B,
}

/// A request's path, decoded.
pub struct Path<'a>(Cow<'a, [u8]>);

impl<'a> Path<'a> {
    /// `None` if it has a `.` or `..`, by which a backend could be led out of the path that a rule
    /// exposes. Browsers resolve those before they ask.
    pub fn parse(raw: &'a str) -> Option<Self> {
        let path: Cow<[u8]> = percent_decode_str(raw).into();
        // Some backends also part a path at a backslash, or drop what follows a semicolon.
        let mut parts = path.split(|&byte| matches!(byte, b'/' | b'\\'));
        let strays = parts.any(|part| matches!(part, b"." | b".." | [b'.', b'.', b';', ..]));
        (!strays).then_some(Self(path))
    }
}

impl<B> Default for Routes<B> {
    fn default() -> Self {
        Self { sites: HashMap::new(), last_resort: None }
    }
}

impl<B: Clone> Routes<B> {
    /// Where Ingresses have the same rule, the one that was added first wins.
    pub fn add(&mut self, ingress: &IngressSpec, mut resolve: impl FnMut(&IngressBackend) -> B) {
        let default = ingress.default_backend.as_ref().map(&mut resolve);
        self.last_resort = self.last_resort.take().or(default.clone());
        let rules = ingress.rules.as_deref().unwrap_or_default();
        if rules.is_empty() {
            self.site(ANY, &default);
        }
        for rule in rules {
            let site = self.site(rule.host.as_deref().unwrap_or(ANY), &default);
            for written in rule.http.iter().flat_map(|http| &http.paths) {
                let is_exact = written.path_type == "Exact";
                let path = written.path.as_deref().unwrap_or_default();
                let path = if is_exact { path } else { path.trim_end_matches('/') };
                let path = percent_decode_str(path).collect();
                let new = Rule { path, is_exact, backend: resolve(&written.backend) };
                let place = site.rules.partition_point(|rule| rule.rank() <= new.rank());
                site.rules.insert(place, new);
            }
        }
    }

    pub fn find(&self, host: &str, path: &Path) -> Option<&B> {
        let sites = hosts::matching(&self.sites, host);
        let mut rules = sites.iter().flatten().flat_map(|site| &site.rules);
        let matched = rules.find(|rule| rule.matches(&path.0)).map(|rule| &rule.backend);
        let default = || sites.iter().flatten().find_map(|site| site.default.as_ref());
        matched.or_else(default).or(self.last_resort.as_ref())
    }

    fn site(&mut self, host: &str, default: &Option<B>) -> &mut Site<B> {
        let site = self.sites.entry(host.into());
        let site = site.or_insert_with(|| Site { rules: Vec::new(), default: None });
        site.default = site.default.take().or(default.clone());
        site
    }
}

impl<B> Rule<B> {
    fn rank(&self) -> Reverse<(usize, bool)> {
        Reverse((self.path.len(), self.is_exact))
    }

    fn matches(&self, path: &[u8]) -> bool {
        match path.strip_prefix(self.path.as_slice()) {
            Some([]) => true,
            Some([b'/', ..]) => !self.is_exact,
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    /// An Ingress is a list of rules, each `HOST/PATH BACKEND [TYPE]` or `default BACKEND`.
    fn spec(lines: &[&str]) -> IngressSpec {
        let (mut rules, mut default) = (Vec::new(), Value::Null);
        for line in lines {
            let words: Vec<_> = line.split(' ').collect();
            let backend = json!({"service": {"name": words[1]}});
            let Some(at) = words[0].find('/') else {
                default = backend;
                continue;
            };
            let (host, path) = words[0].split_at(at);
            let type_ = words.get(2).unwrap_or(&"Prefix");
            let paths = json!([{"path": path, "pathType": type_, "backend": backend}]);
            rules.push(json!({"host": host, "http": {"paths": paths}}));
        }
        from_value(json!({"rules": rules, "defaultBackend": default})).unwrap()
    }

    /// Each case is `HOST/PATH BACKEND`, where `-` is no backend.
    #[track_caller]
    fn check(ingresses: &[&[&str]], cases: &[&str]) {
        let mut routes = Routes::default();
        for lines in ingresses {
            routes.add(&spec(lines), |backend| backend.service.clone().unwrap().name);
        }
        for case in cases {
            let (url, expected) = case.split_once(' ').unwrap();
            let (host, path) = url.split_at(url.find('/').unwrap());
            let found = routes.find(host, &Path::parse(path).unwrap());
            assert_eq!(found.map_or("-", String::as_str), expected, "{url}");
        }
    }

    #[test]
    fn a_prefix_matches_whole_elements() {
        for rule in ["/a/b x", "/a/b/ x", "/a/b x ImplementationSpecific"] {
            check(&[&[rule]], &["/a/b x", "/a/b/ x", "/a/b/c x", "/a/bc -", "/a -", "/A/b -"]);
        }
        check(&[&["/ x"]], &["/ x", "/any/thing x"]);
    }

    #[test]
    fn an_exact_path_minds_its_last_slash() {
        check(&[&["/a x Exact", "/b/ y Exact"]], &["/a x", "/a/ -", "/b/ y", "/b -", "/b/c -"]);
    }

    #[test]
    fn the_longest_path_wins_then_exact_then_the_first_ingress() {
        check(
            &[&["/ root", "/a/ prefix"], &["/a late", "/a exact Exact", "/a/b deep"]],
            &["/c root", "/a exact", "/a/ prefix", "/a/c prefix", "/a/b/c deep"],
        );
    }

    #[test]
    fn a_host_comes_before_a_wildcard_of_one_label_and_that_before_no_host() {
        check(
            &[&["/api any", "*.shop.test/api wild", "www.shop.test/api/v2 www"]],
            &[
                "www.shop.test/api/v2 www",
                "WWW.Shop.Test.:8080/api/v2 www",
                "www.shop.test/api/v1 wild",
                "a.shop.test/api/v2 wild",
                "a.b.shop.test/api any",
                "shop.test/api any",
                ".shop.test/api any",
                "[::1]:80/api any",
                "www.shop.test/ -",
            ],
        );
    }

    #[test]
    fn a_default_backend_gets_what_no_rule_matches_and_its_own_hosts_first() {
        let hosted: &[&str] = &["a.test/x x", "default a"];
        check(&[hosted], &["a.test/x x", "a.test/y a", "b.test/x a"]);
        check(
            &[hosted, &["default all"], &["default late", "/z z"]],
            &["a.test/y a", "b.test/y all", "a.test/z z"],
        );
    }

    #[test]
    fn encoding_neither_hides_a_path_nor_leads_out_of_one() {
        check(&[&["/ root", "/admin x", "/é y"]], &["/%61dmin x", "/%C3%A9/a y", "/a..b/.c root"]);
        for path in ["/a/../b", "/a/%2e%2E/b", "/a/..%2fb", "/a/.", "/..", "/a/..;x/b", "/a/..%5cb"]
        {
            assert!(Path::parse(path).is_none(), "{path}");
        }
    }
}
