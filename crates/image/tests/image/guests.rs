//! Where a guest's pull may connect, and with whose credentials.

use std::fs;
use std::io::ErrorKind;
use std::net::{IpAddr, TcpListener};
use std::sync::Arc;

use berth_fault::{Code, Fault};
use berth_image::{Image, Keychain, Progress};
use berth_rig::registry::Registry;
use berth_rig::web::certificates;
use berth_rig::{run, scratch, sealed};
use serde_json::json;

use crate::auth::redirecting_registry;
use crate::fixtures::*;
use crate::server::serve;
use crate::transport::mutual_tls_registry;

/// A listener at [`BARRED`], which nothing should reach.
struct Trap {
    listener: TcpListener,
    port: u16,
}

impl Trap {
    fn new() -> Self {
        let listener = TcpListener::bind((BARRED, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { port: listener.local_addr().unwrap().port(), listener }
    }

    #[track_caller]
    fn assert_untouched(&self) {
        assert_eq!(self.listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }

    #[track_caller]
    fn assert_barred(&self, node: &Node, image: &str) {
        let words = format!("the tenant rule test bars {BARRED}");
        assert_fault(node.pull_as("a", image), Code::RegistryDenied, &words);
        assert_eq!(node.steps(|step| matches!(step, Progress::Retrying { .. })), 0);
        self.assert_untouched();
    }
}

/// Gives the sealed host its names.
fn name_hosts() {
    let hosts = format!(
        "127.0.0.1 localhost open.test mixed.test\n{BARRED} barred.test mixed.test\n\
        ::ffff:{BARRED} mapped.test\n"
    );
    let folder = scratch();
    fs::write(folder.join("hosts"), hosts).unwrap();
    inside(&folder, "mount --bind hosts /etc/hosts");
}

fn redirect_to(url: String) -> String {
    serve(move |request| request.respond(&format!("307 Moved\r\nLocation: {url}"), ""))
}

/// A guest that may dial no loopback address, so none of the tests' servers.
fn confined(registries: &str) -> Node {
    let mut node = Node::guest().with_registries(registries);
    node.options.guest = Some(Arc::new(|to: IpAddr| to.is_loopback().then_some("loopback")));
    node
}

#[track_caller]
fn assert_confined(outcome: Result<Image, Fault>) {
    assert_fault(outcome, Code::RegistryDenied, "the tenant rule loopback");
}

#[test]
fn no_spelling_of_a_barred_address_is_dialled() {
    sealed(|| {
        name_hosts();
        let (trap, node) = (Trap::new(), Node::guest());
        let literals = ["127.0.0.2", "127.2", "2130706434", "0x7f.0.0.2", "0177.0.0.02"];
        let mapped = ["[::ffff:127.0.0.2]", "[::ffff:7f00:2]"];
        let names = ["barred.test", "mixed.test", "mapped.test"];
        for host in literals.iter().chain(&mapped).chain(&names) {
            for path in ["app", "disk.img"] {
                trap.assert_barred(&node, &format!("{host}:{}/{path}", trap.port));
            }
        }
        let open = serve(|request| request.respond("404 Not Found", ""));
        let unspecified = open.replace("127.0.0.1", "0.0.0.0");
        assert_confined(confined("").pull_as("a", &format!("{unspecified}/app")));
    });
}

#[test]
fn no_redirect_or_realm_leads_to_a_barred_address() {
    sealed(|| {
        name_hosts();
        let trap = Trap::new();
        let challenge = |realm: &str| {
            let status = format!("401 Unauthorized\r\nWWW-Authenticate: Bearer realm=\"{realm}\"");
            // A password is refused first, and that must not hide the rule.
            serve(move |request| match request.headers.get("authorization") {
                Some(_) => request.respond("403 Forbidden", ""),
                None => request.respond(&status, ""),
            })
        };
        for host in ["127.0.0.2", "0x7f000002", "[::ffff:127.0.0.2]", "barred.test"] {
            let url = format!("http://{host}:{}/", trap.port);
            let near = redirect_to(url.clone());
            let far = format!("http://{near}/");
            for front in [near, redirect_to(far.clone()), challenge(&url), challenge(&far)] {
                let node = Node::guest().with_login(&front, json!({"registrytoken": "stale"}));
                trap.assert_barred(&node, &format!("{front}/app"));
            }
            let alias = format!("translations: [{{name: os, url: '{far}'}}]");
            trap.assert_barred(&Node::guest().with_registries(&alias), "os");
        }
        let endless = format!("{}/app", redirect_to("/again".into()));
        assert_fault(Node::guest().pull_as("a", &endless), Code::RegistryUnreachable, "too many");
    });
}

#[test]
fn a_layer_is_not_fetched_from_a_barred_address() {
    sealed(|| {
        let (trap, tar) = (Trap::new(), Layer::new().file("content", "x").bytes());
        let url = format!("http://{BARRED}:{}/layer", trap.port);
        let diff_id = berth_image::Digest::of(&tar);
        let layer = json!({"digest": diff_id, "size": tar.len(), "urls": [url]});
        let foreign = forged(layer.clone(), diff_id, |request| request.respond("404 None", ""));
        assert_fault(Node::guest().pull_as("a", &foreign), Code::ImageNotFound, "404");
        let moved = format!("302 Found\r\nLocation: {url}");
        let moved = forged(layer, diff_id, move |request| request.respond(&moved, ""));
        trap.assert_barred(&Node::guest(), &moved);
    });
}

#[test]
fn an_allowed_redirect_is_followed_without_the_password() {
    sealed(|| {
        name_hosts();
        let (_registry, front) = redirecting_registry("open.test");
        let node = Node::guest().with_login(&front, json!({"auth": "bWU6c2VjcmV0"}));
        assert_eq!(content(&node.pull_as("a", &format!("{front}/app:1")).unwrap()), "x");
    });
}

#[test]
fn only_the_host_and_port_that_the_operator_named_are_exempt() {
    sealed(|| {
        let (registry, disks) = (Registry::start(), serve(|it| it.respond("200 OK", "disk")));
        let image = registry.push(&archive_of("x"), "app:1");
        let by_name = |host: &str| host.replace("127.0.0.1", "localhost");
        let mirrored =
            |host: &str| confined(&format!("mirrors: {{a.test: {{endpoint: ['http://{host}']}}}}"));
        for host in [registry.host(), by_name(&registry.host())] {
            assert_eq!(content(&mirrored(&host).pull_as("a", "a.test/app:1").unwrap()), "x");
        }
        assert_confined(mirrored(&registry.host()).pull_as("a", &image));
        mirrored(&disks).pull_as("a", "a.test/disk.img").unwrap();

        let moved = by_name(&redirect_to(format!("http://{}/", by_name(&disks))));
        let node = confined(&format!(
            "translations: [{{regexp: 'os/(.)', url: 'http://{disks}/$1'}}, \
            {{regexp: 'port/(.*)', url: 'http://127.0.0.1:$1/'}}, \
            {{regexp: 'host/(.*)', url: 'http://$1/'}}, {{name: moved, url: 'http://{moved}/'}}]"
        ));
        node.pull_as("a", "os/a").unwrap();
        let port = disks.rsplit_once(':').unwrap().1;
        for name in [format!("port/{port}"), format!("host/{disks}"), "moved".into()] {
            assert_confined(node.pull_as("a", &format!("virtlet.cloud/{name}")));
        }
    });
}

#[test]
fn the_proxy_is_exempt_and_is_no_way_around() {
    sealed(|| {
        if std::env::var_os("HTTP_PROXY").is_none() {
            name_hosts();
            let proxy = serve(|request| request.respond("200 OK", "disk"));
            let proxy = proxy.replace("127.0.0.1", "http://localhost");
            return drop(run(this_test().env("HTTP_PROXY", proxy).env("NO_PROXY", "localhost")));
        }
        let (trap, beside) = (Trap::new(), serve(|request| request.respond("200 OK", "disk")));
        let node = confined("translations: [{regexp: 'at/(.*)', url: 'http://$1/'}]");
        let pull = |host: &str| node.pull_as("a", &format!("virtlet.cloud/at/{host}/disk"));
        pull("outside.test").unwrap();
        assert_confined(pull(&format!("barred.test:{}", trap.port)));
        assert_confined(pull(&beside.replace("127.0.0.1", "localhost")));
        trap.assert_untouched();
    });
}

#[test]
fn a_guest_has_only_its_own_logins() {
    sealed(|| {
        let registry = Registry::with_login("me", "secret");
        let (host, image) = (registry.host(), registry.push(&archive_of("x"), "app:1"));
        let origin = serve(|request| request.respond("404 Not Found", ""));
        let disks = serve(|request| match request.headers.get("authorization") {
            Some(_) => request.respond("200 OK", "disk"),
            None => request.respond("401 Unauthorized", ""),
        });
        let mut node = Node::guest().with_registries(&format!(
            "configs: {{'*': {{auth: {{username: me, password: secret}}}}}}\n\
            mirrors: {{'{origin}': {{endpoint: ['http://{host}']}}}}\n\
            translations: [{{name: os, url: 'http://{disks}/os'}}]"
        ));
        let mirrored = format!("{origin}/app:1");
        assert_fault(node.pull_as("a", &image), Code::RegistryDenied, "wants credentials");
        assert_fault(node.pull_as("a", &mirrored), Code::ImageNotFound, "wants credentials");
        assert_fault(node.pull_as("a", "os"), Code::VmDiskUnreachable, "401");

        let guest = node.options.guest.take();
        for name in [&image, &mirrored, "os"] {
            node.pull(name).unwrap();
        }
        node.options.guest = guest;
        let node = node.with_login(&host, json!({"auth": "bWU6c2VjcmV0"}));
        assert_eq!(content(&node.pull_as("a", &mirrored).unwrap()), "x");
    });
}

#[test]
fn a_guest_shows_no_client_certificate() {
    sealed(|| {
        let certificates = certificates();
        let (at, (registry, image)) = (certificates.display(), mutual_tls_registry(&certificates));
        let check = |yaml: &str| {
            let refused = Node::guest().with_registries(yaml).pull_as("a", &image);
            assert_fault(refused, Code::RegistryUnreachable, &registry.host());
            Node::new().with_registries(yaml).pull(&image).unwrap();
        };
        let tls =
            format!("ca_file: {at}/ca.crt, cert_file: {at}/leaf.cert, key_file: {at}/leaf.key");
        check(&format!("configs: {{'*': {{tls: {{{tls}}}}}}}"));
        let certs_d = format!("/etc/docker/certs.d/{}", registry.host());
        let script = format!("mount -t tmpfs tmpfs /etc; mkdir -p {certs_d}; cp * {certs_d}");
        inside(&certificates, &script);
        check("");
    });
}

#[test]
fn a_pull_secret_keeps_nothing_that_names_a_program_or_a_file() {
    let config = json!({"credsStore": "lure", "credHelpers": {"a.test": "lure"},
        "auths": {"a.test": {"auth": "bWU6c2VjcmV0", "cert_file": "/lure", "credsStore": "lure"}}});
    let keychain = Keychain::from_docker_config(config.to_string().as_bytes()).unwrap();
    let kept = format!("{keychain:?}");
    assert!(kept.contains("helpers: []") && !kept.contains("lure"), "{kept}");
}
