//! Pulling from a healthy registry.

use std::fs;

use berth_fault::Code;
use berth_image::{Digest, Progress};
use berth_rig::images::nginx_archive;
use berth_rig::registry::Registry;
use berth_rig::sealed;
use serde_json::{Value, json};

use crate::fixtures::*;

#[test]
fn nginx_is_pulled_by_tag_and_by_digest() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let tagged = registry.push(&nginx_archive(), "web/nginx:1");
        let pinned = format!("{}/web/nginx@{}", registry.host(), manifest(&tagged).0);
        let image = node.pull(&tagged).unwrap();
        assert_eq!(image.repo_digest.as_ref(), Some(&pinned));
        assert!(image.size > 100 << 20);
        assert!(
            inside(&mount(&image), "chroot . /usr/sbin/nginx -v 2>&1").starts_with("nginx version")
        );
        assert_eq!(node.find("system", &pinned).as_ref(), Some(&image));
        assert_eq!(node.find("system", &pinned.replace('@', ":ignored@")).as_ref(), Some(&image));
        assert_eq!(node.pull(&pinned).unwrap(), image);
        assert_eq!(node.steps(|step| matches!(step, Progress::Stored { .. })), 2);
        assert_eq!(node.steps(|step| matches!(step, Progress::Present { .. })), 2);
    });
}

#[test]
fn every_compression_and_format_gives_the_same_layer() {
    sealed(|| {
        let source = format!("oci:{}", layout([Layer::new().file("content", "same")]).image);
        let plain = format!("dir:{}", berth_rig::scratch().display());
        skopeo(&["copy", "--dest-decompress", &source, &plain]);
        let shared = Node::new();
        for (source, flag, media_type) in [
            (&source, "--format=oci", "tar+gzip"),
            (&source, "--format=v2s2", "docker.image.rootfs.diff.tar.gzip"),
            (&source, "--dest-compress-format=zstd", "tar+zstd"),
            (&plain, "--preserve-digests", "layer.v1.tar"),
        ] {
            // A registry each, or skopeo would reuse the blob that is there.
            let registry = Registry::start();
            let image = registry.copy(source, "app:1", &[flag]);
            let served = manifest(&image).1["layers"][0]["mediaType"].to_string();
            assert!(served.ends_with(&format!("{media_type}\"")), "{served}");
            assert_eq!(content(&Node::new().pull(&image).unwrap()), "same");
            shared.pull(&image).unwrap();
        }
        assert_eq!(shared.steps(|step| matches!(step, Progress::Stored { .. })), 1);
    });
}

/// A layout with an index of one image for each of `cpus`, whose content is the CPU's name.
fn index(cpus: &[&str]) -> berth_rig::images::Layout {
    let all = layout([]);
    let entry = |cpu: &&str| {
        let one = layout([Layer::new().file("content", cpu)]);
        one.configure(&["--architecture", cpu]);
        inside(&one.folder, &format!("cp -r blobs {}", all.folder.display()));
        let index: Value =
            serde_json::from_slice(&fs::read(one.folder.join("index.json")).unwrap()).unwrap();
        let mut entry = index["manifests"][0].clone();
        entry["platform"] = json!({"os": "linux", "architecture": cpu});
        entry
    };
    let kind = "application/vnd.oci.image.index.v1+json";
    let entries: Vec<_> = cpus.iter().map(entry).collect();
    let index = json!({"schemaVersion": 2, "mediaType": kind, "manifests": entries}).to_string();
    let digest = Digest::of(index.as_bytes());
    fs::write(all.folder.join("blobs/sha256").join(digest.hex()), &index).unwrap();
    let top = json!({"schemaVersion": 2, "manifests": [{
        "mediaType": kind, "digest": digest, "size": index.len(),
        "annotations": {"org.opencontainers.image.ref.name": APP},
    }]});
    fs::write(all.folder.join("index.json"), top.to_string()).unwrap();
    all
}

#[test]
fn an_index_gives_this_cpus_image_or_says_what_it_has() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let ours = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
        let (wide, narrow) = (index(&["s390x", "arm64", "amd64"]), index(&["s390x", "riscv64"]));
        let image = registry.copy(&format!("oci:{}", wide.image), "wide:1", &["--all"]);
        let pulled = node.pull(&image).unwrap();
        assert_eq!(content(&pulled), ours);
        assert!(pulled.repo_digest.unwrap().ends_with(&manifest(&image).0.to_string()));
        assert_eq!(content(&node.import(&save(&wide)).unwrap()), ours);

        let image = registry.copy(&format!("oci:{}", narrow.image), "narrow:1", &["--all"]);
        let words =
            format!("this machine is linux/{ours}; the image offers linux/s390x, linux/riscv64");
        assert_fault(node.pull(&image), Code::WrongArchitectureImage, &words);
    });
}

#[test]
fn a_missing_tag_is_not_retried() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        assert_fault(
            node.pull(&format!("{}/app:typo", registry.host())),
            Code::ImageNotFound,
            "manifest unknown",
        );
        assert_fault(node.pull("localhost/app"), Code::RegistryUnreachable, "berth image import");
        assert_eq!(node.steps(|_| true), 0);
    });
}

#[test]
fn damaged_blobs_are_refused_and_leave_nothing() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let image = registry.push(&archive_of(noise(1 << 20)), "app:1");
        let (digest, manifest) = manifest(&image);
        let pinned = format!("{image}@{digest}");
        let file = |of: &Value| registry.blob_file(of["digest"].as_str().unwrap());
        let (layer, config) = (file(&manifest["layers"][0]), file(&manifest["config"]));
        type Damage = fn(&mut Vec<u8>);
        let cases: [(_, Damage, _); 5] = [
            (&layer, |bytes| bytes[100_000] ^= 1, "layer"),
            // The time in gzip's header: the content is the same, and only the blob's digest is not.
            (&layer, |bytes| bytes[4] ^= 1, "does not match its digest"),
            (&layer, |bytes| bytes.truncate(100_000), "wrong size"),
            (&config, |bytes| bytes.push(b' '), "configuration does not match"),
            (
                &registry.blob_file(&digest.to_string()),
                |bytes| bytes.push(b' '),
                "manifest does not match",
            ),
        ];
        for (file, damage, words) in cases {
            let whole = fs::read(file).unwrap();
            let mut damaged = whole.clone();
            damage(&mut damaged);
            fs::write(file, damaged).unwrap();
            assert_fault(node.pull(&pinned), Code::ImageCorrupt, words);
            node.assert_empty();
            fs::write(file, whole).unwrap();
        }
        assert_eq!(content(&node.pull(&pinned).unwrap()), noise(1 << 20));
    });
}

#[test]
fn replicas_that_pull_together_download_once() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let image = name(&registry.push(&archive_of(noise(1 << 20)), "app:1"));
        let pulls = (0..8).map(|_| node.store.pull("system", &image, &node.options));
        let images =
            block_on(futures_util::future::try_join_all(pulls.collect::<Vec<_>>())).unwrap();
        assert!(images.iter().all(|image| *image == images[0]));
        assert_eq!(node.steps(|step| matches!(step, Progress::Downloading { done: 0, .. })), 1);
        assert_eq!(node.count("work"), 0);
    });
}

#[test]
fn a_moved_tag_is_followed_and_the_old_image_keeps_its_digest() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let pull = |text| node.pull(&registry.push(&archive_of(text), "app:1")).unwrap();
        let (old, new) = (pull("old"), pull("new"));
        assert_eq!(node.find("system", &format!("{}/app:1", registry.host())), Some(new));
        assert_eq!(
            content(&node.find("system", old.repo_digest.as_ref().unwrap()).unwrap()),
            "old"
        );
        assert_eq!(node.store.list().unwrap().len(), 2);
    });
}
