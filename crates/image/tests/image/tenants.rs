//! What one tenant can get of another's through the store, and a tenant's removal.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use berth_fault::Code;
use berth_image::{Digest, Image, Progress};
use berth_rig::registry::Registry;
use berth_rig::sealed;
use serde_json::json;

use crate::fixtures::*;
use crate::server::serve;

/// An image that claims the layer `diff_id` and serves `blob` for it.
fn claim(diff_id: Digest, blob: &str) -> String {
    let layer = json!({"digest": Digest::of(blob.as_bytes()), "size": blob.len()});
    let blob = blob.to_owned();
    forged(layer, diff_id, move |request| request.respond("200 OK", &blob))
}

fn keys(image: &Image) -> Vec<Digest> {
    let hex = image.layers.iter().map(|root| root.parent().unwrap().file_name().unwrap());
    hex.map(|hex| format!("sha256:{}", hex.display()).parse().unwrap()).collect()
}

#[test]
fn a_digest_is_no_key_to_another_tenants_layer_graft_or_disk() {
    sealed(|| {
        let (registry, disks) = (Registry::start(), serve(|it| it.respond("200 OK", "disk")));
        let alias = format!("translations: [{{name: os, url: 'http://{disks}/os'}}]");
        let node = Node::guest().with_registries(&alias);
        let layers = [Layer::new().file("secret", "x"), Layer::new().hard_link("link", "secret")];
        let image = node.pull_as("a", &registry.push(&save(&layout(layers)), "app:1")).unwrap();
        let (layers, disk) = (keys(&image), keys(&node.pull_as("a", "os").unwrap())[0]);
        assert_eq!(layers.len(), 3);

        let empty = "\0".repeat(1024);
        for key in [layers[0], layers[2], disk] {
            assert_fault(node.pull_as("b", &claim(key, &empty)), Code::ImageCorrupt, "content of");
        }
        // The key of a disk or a graft is the digest of a text that anyone can write.
        let chain = |below: Digest, layer: Digest| format!("{below} {layer}");
        let lowest = Digest::of(chain(Digest::of(b""), layers[0]).as_bytes());
        let texts = [format!("disk {}", Digest::of(b"disk")), chain(lowest, layers[1])];
        for (key, text) in [disk, layers[2]].into_iter().zip(texts) {
            assert_eq!(Digest::of(text.as_bytes()), key);
            assert_fault(node.pull_as("b", &claim(key, &text)), Code::ImageCorrupt, "unpacked");
        }
        assert!(node.find("b", &image.repo_digest.unwrap()).is_none());
        assert!(node.store.list().unwrap().iter().all(|it| it.tenant.as_deref() == Some("a")));
    });
}

#[test]
fn a_guest_downloads_what_only_others_have_and_it_is_stored_once() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::guest());
        let downloads = || node.steps(|step| matches!(step, Progress::Stored { .. }));
        let image = registry.push(&archive_of("x"), "app:1");
        for (tenant, expected) in [("a", 1), ("a", 1), ("b", 2), ("b", 2)] {
            assert_eq!(content(&node.pull_as(tenant, &image).unwrap()), "x");
            assert_eq!((downloads(), node.count("layers"), node.count("work")), (expected, 1, 0));
        }
        let imported = archive_of("y");
        node.import(&imported).unwrap();
        assert_eq!(content(&node.pull_as("a", &registry.push(&imported, "app:2")).unwrap()), "y");
        assert_eq!(downloads(), 2);
    });
}

#[test]
fn a_disk_named_by_its_digest_is_downloaded_by_each_guest() {
    sealed(|| {
        let is_served = Arc::new(AtomicBool::new(true));
        let switch = is_served.clone();
        let host = serve(move |request| match is_served.load(Ordering::Relaxed) {
            true => request.respond("200 OK\r\nETag: \"1\"", "disk"),
            false => request.respond("304 Not Modified", ""),
        });
        let alias = format!("translations: [{{name: os, url: 'http://{host}/os'}}]");
        let node = Node::guest().with_registries(&alias);
        let pinned = format!("os@{}", Digest::of(b"disk"));
        assert_eq!(node.pull_as("a", &pinned).unwrap(), node.pull_as("b", &pinned).unwrap());
        assert_eq!(node.count("layers"), 1);
        switch.store(false, Ordering::Relaxed);
        assert_fault(node.pull_as("c", &pinned), Code::VmDiskUnusable, "does not match");
    });
}

#[test]
fn a_forgotten_tenant_leaves_only_what_others_use() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::guest());
        let [shared, own, running] =
            ["shared", "own", "running"].map(|name| registry.push(&archive_of(name), name));
        node.import(&archive_of("imported")).unwrap();
        for (tenant, image) in [("a", &shared), ("a", &own), ("ab", &shared)] {
            node.pull_as(tenant, image).unwrap();
        }
        node.store.lease("pod", &node.pull_as("a", &running).unwrap()).unwrap();
        node.store.forget_tenant("a").unwrap();
        assert!([&shared, &own, &running].iter().all(|image| node.find("a", image).is_none()));
        assert_eq!((node.store.list().unwrap().len(), node.count("layers")), (2, 3));

        node.store.release("pod").unwrap();
        node.store.forget_tenant("a").unwrap();
        assert_eq!(node.count("layers"), 2);
        assert_eq!(content(&node.find("ab", &shared).unwrap()), "shared");
        assert_eq!(content(&node.find("a", APP).unwrap()), "imported");
    });
}
