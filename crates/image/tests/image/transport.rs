//! The way to a registry: TLS, proxies, mirrors and bad connections.

use std::fs;
use std::net::{Ipv4Addr, TcpStream};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;

use berth_fault::Code;
use berth_image::Progress;
use berth_rig::registry::{Options, Registry, free_address};
use berth_rig::web::certificates;
use berth_rig::{HOST_ADDRESS, eventually, require, run, scratch, sealed};
use serde_json::json;

use crate::fixtures::*;
use crate::server::{Request, serve};

fn tls_options(certificates: &Path) -> Options {
    let file = |name| certificates.join(name).display().to_string();
    let environment = vec![
        ("REGISTRY_HTTP_TLS_CERTIFICATE", file("leaf.cert")),
        ("REGISTRY_HTTP_TLS_KEY", file("leaf.key")),
    ];
    Options { address: Some(HOST_ADDRESS), environment, ..Options::default() }
}

fn with_tls(settings: &str) -> Node {
    Node::new().with_registries(&format!("configs: {{'*': {{tls: {{{settings}}}}}}}"))
}

#[test]
fn a_private_ca_is_trusted_only_once_it_is_named() {
    sealed(|| {
        let certificates = certificates();
        let registry = Registry::start_with(tls_options(&certificates));
        let (at, image) = (certificates.display(), registry.push(&archive_of("x"), "app:1"));
        let certs_d = format!("/etc/docker/certs.d/{}", registry.host());
        assert_fault(Node::new().pull(&image), Code::RegistryUntrusted, &certs_d);
        for (file, words) in [("absent", "cannot read"), ("ca.key", "no PEM certificate")] {
            let node = with_tls(&format!("ca_file: {at}/{file}"));
            assert_fault(node.pull(&image), Code::RegistryConfigInvalid, words);
        }
        assert_eq!(content(&with_tls(&format!("ca_file: {at}/ca.crt")).pull(&image).unwrap()), "x");
        assert_eq!(content(&with_tls("insecure_skip_verify: true").pull(&image).unwrap()), "x");

        // An empty /etc has no system trust store either.
        inside(&certificates, &format!("mount -t tmpfs tmpfs /etc; mkdir -p {certs_d}"));
        assert_fault(Node::new().pull(&image), Code::RegistryUntrusted, &certs_d);
        inside(&certificates, &format!("cp ca.crt {certs_d}"));
        assert_eq!(content(&Node::new().pull(&image).unwrap()), "x");
    });
}

/// A registry that wants a client certificate, and its one image.
pub fn mutual_tls_registry(certificates: &Path) -> (Registry, String) {
    let (at, mut options) = (certificates.display(), tls_options(certificates));
    options.environment.push(("REGISTRY_HTTP_TLS_CLIENTCAS", format!("[{at}/ca.crt]")));
    let registry = Registry::start_with(options);
    inside(certificates, "rm ca.key");
    let source = format!("oci-archive:{}", archive_of("x").display());
    let image = registry.copy(&source, "app:1", &[&format!("--dest-cert-dir={at}")]);
    (registry, image)
}

#[test]
fn a_client_certificate_is_shown() {
    sealed(|| {
        let certificates = certificates();
        let (at, (registry, image)) = (certificates.display(), mutual_tls_registry(&certificates));
        let trusting = format!("ca_file: {at}/ca.crt");
        assert_fault(with_tls(&trusting).pull(&image), Code::RegistryUnreachable, &registry.host());
        let node =
            with_tls(&format!("{trusting}, cert_file: {at}/leaf.cert, key_file: {at}/leaf.key"));
        assert_eq!(content(&node.pull(&image).unwrap()), "x");
    });
}

#[test]
fn plain_http_beyond_loopback_must_be_asked_for() {
    sealed(|| {
        let registry =
            Registry::start_with(Options { address: Some(HOST_ADDRESS), ..Options::default() });
        let (host, image) = (registry.host(), registry.push(&archive_of("x"), "app:1"));
        assert_fault(
            Node::new().pull(&image),
            Code::RegistryUnreachable,
            &format!("list http://{host}"),
        );
        let yaml = format!("mirrors: {{'{host}': {{endpoint: ['http://{host}']}}}}");
        assert_eq!(content(&Node::new().with_registries(&yaml).pull(&image).unwrap()), "x");
    });
}

#[test]
fn the_proxy_is_used_except_for_no_proxy_and_loopback() {
    sealed(|| {
        if let Ok(image) = std::env::var("PULL") {
            return assert_eq!(
                content(&with_tls("insecure_skip_verify: true").pull(&image).unwrap()),
                "x"
            );
        }
        let (remote, local) =
            (Registry::start_with(tls_options(&certificates())), Registry::start());
        let [far, near] =
            [&remote, &local].map(|registry| registry.push(&archive_of("x"), "app:1"));
        let (folder, address) = (scratch(), free_address(Ipv4Addr::LOCALHOST));
        let settings = format!(
            "Listen 127.0.0.1\nPort {}\nLogFile \"log\"\nLogLevel Connect\n",
            address.port()
        );
        fs::write(folder.join("conf"), settings).unwrap();
        let mut proxy = require("tinyproxy", "tinyproxy")
            .args(["-d", "-c", "conf"])
            .current_dir(&folder)
            .spawn()
            .unwrap();
        eventually("the proxy", || TcpStream::connect(address).map_err(|error| error.to_string()));
        let pull = |image: &str, no_proxy: &str| {
            let proxies =
                ["HTTPS_PROXY", "HTTP_PROXY"].map(|name| (name, format!("http://{address}")));
            run(this_test().env("PULL", image).envs(proxies).env("NO_PROXY", no_proxy));
            fs::read_to_string(folder.join("log")).unwrap()
        };
        assert!(!pull(&near, "").contains(&local.host()));
        assert!(!pull(&far, "example.test,198.51.100.0/24").contains(&remote.host()));
        assert!(pull(&far, "example.test").contains(&format!("CONNECT {}", remote.host())));
        proxy.kill().and_then(|()| proxy.wait()).unwrap();
    });
}

#[test]
fn mirrors_are_tried_in_order_before_the_registry() {
    sealed(|| {
        let (origin, mirror) = (Registry::with_login("me", "secret"), Registry::start());
        let [both, only] =
            ["both:1", "only:1"].map(|name| origin.push(&archive_of("origin"), name));
        mirror.push(&archive_of("mirror"), "cache/both:1");
        let seen = Arc::new(Mutex::new(Vec::new()));
        let log = seen.clone();
        let curious = serve(move |request| {
            log.lock()
                .unwrap()
                .push((request.line.clone(), request.headers.get("authorization").cloned()));
            request.respond("401 Unauthorized\r\nWWW-Authenticate: Basic realm=\"curious\"", "");
        });
        let (host, dead) = (origin.host(), free_address(Ipv4Addr::LOCALHOST));
        let yaml = format!(
            "mirrors:\n  {host}:\n    endpoint: ['{dead}', 'http://{curious}/v2/hub', 'http://{}']\n    \
             rewrite: {{'^(.*)$': 'cache/$1'}}",
            mirror.host()
        );
        let node =
            Node::new().with_registries(&yaml).with_login(&host, json!({"auth": "bWU6c2VjcmV0"}));

        let image = node.pull(&both).unwrap();
        assert_eq!(content(&image), "mirror");
        assert!(image.repo_digest.unwrap().starts_with(&format!("{host}/both@")));
        let asked = format!("GET /v2/hub/cache/both/manifests/1?ns={}", host.replace(':', "%3A"));
        assert_eq!(*seen.lock().unwrap(), [(asked, None)]);
        assert_eq!(content(&node.pull(&only).unwrap()), "origin");
        assert_fault(
            node.pull(&format!("{host}/none")),
            Code::ImageNotFound,
            &format!("mirror {dead}"),
        );
    });
}

/// Serves an image of [`noise`] through `relay`, which gets each request for its layer with the
/// registry's host, and returns the image's name.
fn relayed(registry: &Registry, relay: impl Fn(Request, &str) + Send + Sync + 'static) -> String {
    let image = registry.push(&archive_of(noise(1 << 20)), "app:1");
    let layer = manifest(&image).1["layers"][0]["digest"].as_str().unwrap().to_owned();
    let upstream = registry.host();
    let front = serve(move |request| match request.line.contains(&layer) {
        true => relay(request, &upstream),
        false => request.send(&request.ask(&upstream)),
    });
    format!("{front}/app:1")
}

#[test]
fn a_layer_survives_errors_cuts_stalls_and_an_ignored_range() {
    sealed(|| {
        let (registry, ranges) = (Registry::start(), Arc::new(Mutex::new(Vec::new())));
        let (log, attempts) = (ranges.clone(), AtomicUsize::new(0));
        let image = relayed(&registry, move |mut request, upstream| {
            log.lock().unwrap().push(request.headers.contains_key("range"));
            match attempts.fetch_add(1, Ordering::Relaxed) {
                0 => request.respond("503 Service Unavailable", ""),
                1 => request.respond("429 Too Many Requests\r\nRetry-After: 1", ""),
                2 => {
                    request.send(&request.ask(upstream)[..50_000]);
                    request.stall();
                }
                3 => {
                    request.headers.remove("range");
                    request.send(&request.ask(upstream)[..120_000]);
                }
                // More cuts than there are retries, but each gets further.
                _ => {
                    let response = request.ask(upstream);
                    request.send(&response[..response.len().min(80_000)]);
                }
            }
        });
        let mut node = Node::new();
        node.options.registries =
            node.options.registries.with_stall_timeout(Duration::from_secs(3));
        assert_eq!(content(&node.pull(&image).unwrap()), noise(1 << 20));
        let ranges = ranges.lock().unwrap();
        assert!(ranges.len() > 8 && ranges[3..].iter().all(|&range| range), "{ranges:?}");
    });
}

#[test]
fn a_registry_that_keeps_failing_is_given_up_on() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let image = relayed(&registry, |request, _| request.respond("502 Bad Gateway", ""));
        assert_fault(node.pull(&image), Code::RegistryUnreachable, "502 Bad Gateway");
        assert_eq!(node.steps(|step| matches!(step, Progress::Retrying { .. })), 4);
        node.assert_empty();

        let limited = serve(|request| request.respond("429 Too Many\r\nRetry-After: 3600", ""));
        assert_fault(node.pull(&format!("{limited}/app")), Code::RegistryUnreachable, "limiting");
        let endless = serve(|request| request.respond("200 OK", &" ".repeat(17 << 20)));
        assert_fault(node.pull(&format!("{endless}/app")), Code::ImageTooLarge, "a document");
    });
}

#[test]
fn a_dropped_pull_cleans_up_after_itself() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let image = name(&relayed(&registry, |request, upstream| {
            request.send(&request.ask(upstream)[..300_000]);
            request.stall();
        }));
        let under_way = async {
            while node.steps(|step| matches!(step, Progress::Downloading { done: 200_000.., .. }))
                == 0
            {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        // The runtime waits for its blocking threads as it ends.
        block_on(async {
            tokio::select! {
                outcome = node.store.pull("system", &image, &node.options) => panic!("{outcome:?}"),
                () = under_way => assert_eq!(node.count("work"), 1),
            }
        });
        node.assert_empty();
    });
}

#[test]
fn layers_download_at_the_same_time() {
    sealed(|| {
        let registry = Registry::start();
        let layers = ["a", "b", "c"].map(|name| Layer::new().file(name, ""));
        let image = registry.push(&save(&layout(layers)), "app:1");
        let (layers, upstream) = (manifest(&image).1["layers"].to_string(), registry.host());
        let all_asked = Barrier::new(3);
        let front = serve(move |request| {
            if request.line.split_once("/blobs/").is_some_and(|(_, digest)| layers.contains(digest))
            {
                all_asked.wait();
            }
            request.send(&request.ask(&upstream));
        });
        let node = Node::new();
        assert_eq!(
            inside(&mount(&node.pull(&format!("{front}/app:1")).unwrap()), "ls"),
            "a\nb\nc\n"
        );
        assert_eq!(node.steps(|step| matches!(step, Progress::Retrying { .. })), 0);
    });
}
