//! Passwords, tokens and credential helpers.

use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE_NO_PAD};
use berth_fault::Code;
use berth_image::Keychain;
use berth_rig::registry::{Options, Registry};
use berth_rig::{require, run, scratch, sealed};
use serde_json::{Value, json};

use crate::fixtures::*;
use crate::server::serve;

fn login(password: &str) -> Value {
    json!({"username": "me", "password": password})
}

#[test]
fn each_matching_password_is_tried() {
    sealed(|| {
        let registry = Registry::with_login("me", "right");
        let (host, image) = (registry.host(), registry.push(&archive_of("x"), "team/app:1"));
        let elsewhere = Node::new().with_login(&format!("{host}/other"), login("right"));
        assert_fault(elsewhere.pull(&image), Code::RegistryDenied, "imagePullSecrets");

        let node = Node::new().with_login(&format!("https://{host}/v2/"), login("hunter2"));
        let fault = assert_fault(node.pull(&image), Code::RegistryDenied, "the password of \"me\"");
        assert!(!fault.to_string().contains("hunter2"));
        let node = node.with_login(&format!("{host}/team"), login("right"));
        assert_eq!(content(&node.pull(&image).unwrap()), "x");
        assert_fault(node.pull(&format!("{image}typo")), Code::ImageNotFound, "typo");

        // Layers in the store are no reason to skip the registry's check.
        assert_fault(
            Node::at(&node.folder).pull(&image),
            Code::RegistryDenied,
            "wants credentials",
        );
        let yaml = format!("configs: {{'{host}': {{auth: {{username: me, password: right}}}}}}");
        assert_eq!(content(&Node::new().with_registries(&yaml).pull(&image).unwrap()), "x");
    });
}

/// Signs the tokens that docker-registry checks.
#[derive(Clone)]
struct Issuer(PathBuf);

impl Issuer {
    fn new() -> Self {
        let folder = scratch();
        require("openssl", "openssl");
        inside(
            &folder,
            "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=issuer -keyout key -out cert",
        );
        Self(folder)
    }

    fn token(&self, repositories: &[&str]) -> String {
        let pem = fs::read_to_string(self.0.join("cert")).unwrap();
        let certificate: String = pem.lines().filter(|line| !line.starts_with('-')).collect();
        let grant = |name| json!({"type": "repository", "name": name, "actions": ["pull", "push"]});
        let access: Vec<_> = repositories.iter().map(grant).collect();
        let header = json!({"alg": "RS256", "x5c": [certificate]});
        let claims = json!({"iss": "issuer", "aud": "registry", "exp": u32::MAX, "access": access});
        let signed =
            [header, claims].map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
        let script =
            format!("printf %s {signed} | openssl dgst -sha256 -sign key | basenc --base64url -w0");
        format!("{signed}.{}", inside(&self.0, &script).trim_end_matches('='))
    }
}

#[test]
fn a_token_service_grants_by_password_by_refresh_token_or_to_anyone() {
    sealed(|| {
        let issuer = Issuer::new();
        let (full, public) = (issuer.token(&["public", "private"]), issuer.token(&["public"]));
        let (ready_made, asked) = (full.clone(), Arc::new(Mutex::new(String::new())));
        let last_asked = asked.clone();
        let service = serve(move |request| {
            *asked.lock().unwrap() = request.line.clone();
            let right = format!("Basic {}", STANDARD.encode("me:right"));
            let grant = match request.headers.get("authorization") {
                _ if request.body.contains("refresh_token=fresh") => json!({"access_token": full}),
                Some(given) if *given == right => json!({"token": full}),
                None if request.body.is_empty() => json!({"token": public}),
                _ => return request.respond("401 Unauthorized", ""),
            };
            request.respond("200 OK", &grant.to_string());
        });
        let environment = vec![
            ("REGISTRY_AUTH_TOKEN_REALM", format!("http://{service}/token")),
            ("REGISTRY_AUTH_TOKEN_SERVICE", "registry".into()),
            ("REGISTRY_AUTH_TOKEN_ISSUER", "issuer".into()),
            ("REGISTRY_AUTH_TOKEN_ROOTCERTBUNDLE", issuer.0.join("cert").display().to_string()),
        ];
        let registry = Registry::start_with(Options { environment, ..Options::default() });
        let push = |name| {
            let source = format!("oci-archive:{}", archive_of(name).display());
            registry.copy(&source, name, &["--dest-creds=me:right"])
        };
        let (public, private) = (push("public"), push("private"));
        let with = |login| Node::new().with_login(&registry.host(), login);

        assert_eq!(content(&Node::new().pull(&public).unwrap()), "public");
        assert_eq!(
            *last_asked.lock().unwrap(),
            "GET /token?service=registry&scope=repository%3Apublic%3Apull"
        );
        assert_fault(Node::new().pull(&private), Code::RegistryDenied, "wants credentials");
        for login in [
            login("right"),
            json!({"identitytoken": "fresh"}),
            json!({"registrytoken": ready_made}),
        ] {
            assert_eq!(content(&with(login).pull(&private).unwrap()), "private");
        }
        assert_fault(with(login("stale")).pull(&private), Code::RegistryDenied, "refused");
        assert_eq!(content(&with(login("stale")).pull(&public).unwrap()), "public");
    });
}

#[test]
fn a_token_that_expires_in_a_pull_is_renewed() {
    sealed(|| {
        let registry = Registry::start();
        registry.push(&archive_of("x"), "app:1");
        let (upstream, valid) = (registry.host(), Mutex::new(0));
        // Each token is good for one request.
        let front = serve(move |request| {
            let mut valid = valid.lock().unwrap();
            if request.line.starts_with("GET /token") {
                request.respond("200 OK", &json!({"token": valid.to_string()}).to_string());
            } else if request.headers.get("authorization") == Some(&format!("Bearer {valid}")) {
                *valid += 1;
                request.send(&request.ask(&upstream));
            } else {
                request
                    .respond("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"/token\"", "");
            }
        });
        assert_eq!(content(&Node::new().pull(&format!("{front}/app:1")).unwrap()), "x");
    });
}

/// A registry with `app:1`, and the address of a front that wants a password and then redirects to
/// `storage_host`, which refuses any.
pub fn redirecting_registry(storage_host: &str) -> (Registry, String) {
    let registry = Registry::start();
    registry.push(&archive_of("x"), "app:1");
    let upstream = registry.host();
    let storage = serve(move |request| match request.headers.get("authorization") {
        Some(_) => request.respond("400 Bad Request", ""),
        None => request.send(&request.ask(&upstream)),
    });
    let storage = storage.replace("127.0.0.1", storage_host);
    let front = serve(move |request| {
        let status = match request.headers.get("authorization") {
            Some(_) => format!("307 Moved\r\nLocation: http://{storage}{}", &request.line[4..]),
            None => "401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"front\"".into(),
        };
        request.respond(&status, "");
    });
    (registry, front)
}

#[test]
fn a_password_does_not_follow_a_redirect() {
    sealed(|| {
        let (_registry, front) = redirecting_registry("127.0.0.1");
        let node = Node::new().with_login(&front, login("secret"));
        assert_eq!(content(&node.pull(&format!("{front}/app:1")).unwrap()), "x");
    });
}

#[test]
fn a_helper_is_run_for_a_file_and_never_for_a_secret() {
    sealed(|| {
        let Some(folder) = std::env::var_os("HELPERS").map(PathBuf::from) else {
            let folder = scratch();
            let path = format!("{}:{}", folder.display(), std::env::var("PATH").unwrap());
            return drop(run(this_test().env("HELPERS", folder).env("PATH", path)));
        };
        let registry = Registry::with_login("me", "65534");
        let (host, image) = (registry.host(), registry.push(&archive_of("x"), "app:1"));
        // Its password is the id of the user that runs it, who must be the file's owner.
        let helper = format!(
            r#"#!/bin/sh
            [ "$1 $(cat)" = "get {host}" ] && echo "{{\"Username\": \"me\", \"Secret\": \"$(id -u)\"}}""#
        );
        fs::write(folder.join("docker-credential-test"), helper).unwrap();
        inside(&folder, "touch config.json; chown 65534:65534 config.json; chmod 755 . docker-*");
        let pull = |keychain: Result<Keychain, _>| {
            let mut node = Node::new();
            node.options.keychain = keychain.unwrap();
            node.pull(&image)
        };
        let from_file = |config: &Value| {
            fs::write(folder.join("config.json"), config.to_string()).unwrap();
            Keychain::from_file(&folder.join("config.json"))
        };
        for config in [
            json!({"credsStore": "test"}),
            json!({"credsStore": "no", "credHelpers": {&host: "test"}}),
        ] {
            assert_eq!(content(&pull(from_file(&config)).unwrap()), "x");
            let secret = Keychain::from_docker_config(config.to_string().as_bytes());
            assert_fault(pull(secret), Code::RegistryDenied, "wants credentials");
        }
        let missing = from_file(&json!({"credsStore": "missing"}));
        assert_fault(pull(missing), Code::RegistryDenied, "cannot run docker-credential-missing");
        assert_fault(
            pull(Keychain::from_file(&folder.join("absent"))),
            Code::RegistryDenied,
            "wants",
        );
    });
}
