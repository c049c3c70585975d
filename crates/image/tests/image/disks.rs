//! Disks from URLs and from files.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use berth_fault::{Code, Fault};
use berth_image::{Digest, Image, Progress};
use berth_rig::web::Https;
use berth_rig::{scratch, sealed};

use crate::fixtures::*;
use crate::server::serve;

/// Here a disk is whatever starts with that word.
fn check(path: &Path) -> Result<(), Fault> {
    let is_disk = fs::read(path).unwrap().starts_with(b"disk");
    is_disk.then_some(()).ok_or(Fault::new(Code::VmDiskUnusable, "no disk").fix("bring one"))
}

fn node(registries: &str) -> Node {
    let mut node = Node::new().with_registries(registries);
    node.options.disks = Some(check);
    node
}

fn file(image: &Image) -> PathBuf {
    image.layers[0].join("disk/disk")
}

fn text(image: Result<Image, Fault>) -> String {
    fs::read_to_string(file(&image.unwrap())).unwrap()
}

#[test]
fn a_disk_comes_over_https_and_is_verified() {
    sealed(|| {
        let (folder, disk) = (scratch(), format!("disk {}", noise(300_000)));
        fs::write(folder.join("Disk.img"), &disk).unwrap();
        let server = Https::serve(&folder);
        let (url, digest) = (format!("{}/Disk.img", server.address), Digest::of(disk.as_bytes()));
        assert_fault(node("").pull(&url), Code::VmDiskUnreachable, "is not trusted");

        let (wrong, trust) = (Digest::of(b""), &server.trust);
        let alias = format!("{{name: stale, url: 'https://{url}', digest: '{wrong}'}}");
        let node = node(&format!("{trust}translations: [{alias}]"));
        for name in [&format!("{url}@{wrong}"), "virtlet.cloud/stale"] {
            assert_fault(node.pull(name), Code::VmDiskUnusable, &format!("got {digest}"));
        }
        // This server says that a file is missing in the body of a 200.
        let missing = format!("{}/missing.img", server.address);
        assert_fault(node.pull(&missing), Code::VmDiskUnusable, &format!("from https://{missing}"));
        node.assert_empty();

        for name in [format!("https://{url}"), format!("virtlet.cloud/{url}:tag")] {
            assert!(text(node.pull(&name)) == disk);
        }
        assert_eq!(node.count("layers"), 1);
        assert!(node.find("other", &url).is_none());
        drop(server);
        assert!(text(node.pull(&format!("{url}@{digest}"))) == disk);
    });
}

#[test]
fn mirrors_come_first_and_each_failure_is_told() {
    sealed(|| {
        let mirror = serve(|request| {
            let login = request.headers.get("authorization").cloned().unwrap_or_default();
            match (&*request.line, &*login) {
                ("GET /cache/new/a.qcow2", "Basic bWU6c2VjcmV0") => {
                    request.respond("200 OK", "disk")
                }
                _ => request.respond("404 Not Found", ""),
            }
        });
        let origin = serve(|request| request.respond("403 Forbidden", ""));
        let node = node(&format!(
            "mirrors: {{'{origin}': {{endpoint: ['http://{mirror}/cache'], rewrite: {{^old: new}}}}}}\n\
            configs: {{'{mirror}': {{auth: {{username: me, password: secret}}}}}}\n\
            translations: [{{regexp: 'os/(.)', url: 'http://{origin}/old/$1.qcow2?token=hunter2'}}]"
        ));
        assert_eq!(text(node.pull("os/a")), "disk");
        let words =
            format!("http://{origin}/old/b.qcow2. Evidence: 403 Forbidden; mirror {mirror}");
        assert_fault(node.pull("os/b"), Code::VmDiskUnreachable, &words);
    });
}

#[test]
fn a_download_resumes_and_is_repeated_only_for_a_changed_file() {
    sealed(|| {
        // The tag of the file, and the tag that it has once a download has broken.
        let tags = Arc::new(Mutex::new([1, 1]));
        let served = tags.clone();
        let host = serve(move |request| {
            let mut tags = served.lock().unwrap();
            let (tag, header) = (format!("\"{}\"", tags[0]), |name| request.headers.get(name));
            if header("if-none-match") == Some(&tag) {
                request.respond("304 Not Modified", "");
            } else if header("if-range") == Some(&tag) && header("range").unwrap() == "bytes=5-" {
                request.respond("206 Partial Content", &tag);
            } else {
                tags[0] = tags[1];
                let head = format!("HTTP/1.1 200 OK\r\nETag: {tag}\r\nContent-Length: 8");
                request.send(format!("{head}\r\n\r\ndisk ").as_bytes());
            }
        });
        let node = node(&format!("translations: [{{name: os, url: 'http://{host}/os'}}]"));
        for _ in 0..2 {
            assert_eq!(text(node.pull("os")), "disk \"1\"");
        }
        assert_eq!(node.steps(|step| matches!(step, Progress::Stored { .. })), 1);
        *tags.lock().unwrap() = [2, 3];
        assert_fault(node.pull("os"), Code::VmDiskUnreachable, "the file has changed");
        assert_eq!(node.count("layers"), 1);
        assert_eq!(text(node.pull("os")), "disk \"3\"");
    });
}

#[test]
fn an_imported_disk_is_sparse_and_lasts_as_long_as_its_lease() {
    sealed(|| {
        let (folder, node, name) = (scratch(), Node::new(), name("localhost/os"));
        inside(
            &folder,
            "echo disk >a; truncate -s 8M a; gzip -k a; zstd -q a; head -c 99 a.gz >cut",
        );
        let import = |file| {
            let (head, file) = berth_image::peek(File::open(folder.join(file)).unwrap()).unwrap();
            node.store.import_disk(file, &name, check).inspect(|_| assert_eq!(&head[..4], b"disk"))
        };
        assert_fault(import("cut"), Code::VmDiskUnusable, "cannot be unpacked");
        node.assert_empty();
        for source in ["a", "a.gz", "a.zst"] {
            let image = import(source).unwrap();
            let stored = file(&image).metadata().unwrap();
            assert!(stored.len() == 8 << 20 && stored.blocks() * 512 < 1 << 20, "{stored:?}");
            node.store.lease("vm", &image).unwrap();
            node.store.remove(&name).unwrap();
            assert!(file(&image).exists());
            node.store.release("vm").unwrap();
            node.store.collect().unwrap();
            node.assert_empty();
        }
    });
}
