//! Names, tenants, leases, collection and recovery.

use std::fs;
use std::io::Write;
use std::process::Stdio;

use berth_fault::Code;
use berth_image::Store;
use berth_rig::registry::Registry;
use berth_rig::{eventually, sealed};

use crate::fixtures::*;

#[test]
fn a_pull_is_one_tenants_and_the_newest_name_wins() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let image = registry.push(&archive_of("pulled"), "app:1");
        let seen =
            |tenant| Node::at(&node.folder).find(tenant, &image).map(|image| content(&image));
        let import = || {
            let archive = fs::File::open(archive_of("imported")).unwrap();
            node.store.import(archive, Some(&name(&image))).unwrap();
        };
        let by_digest = node.pull(&image).unwrap().repo_digest.unwrap();
        assert_eq!((seen("system"), seen("other")), (Some("pulled".into()), None));
        assert_eq!(node.find("other", &by_digest), None);
        import();
        assert_eq!([seen("system").unwrap(), seen("other").unwrap()], ["imported", "imported"]);
        node.pull(&image).unwrap();
        assert_eq!([seen("system").unwrap(), seen("other").unwrap()], ["pulled", "imported"]);

        let tenants: Vec<_> =
            node.store.list().unwrap().into_iter().map(|line| line.tenant).collect();
        assert_eq!(tenants, [None, Some("system".into())]);
        node.store.remove(&name(&image)).unwrap();
        node.assert_empty();
    });
}

#[test]
fn a_digest_lasts_as_long_as_its_tags() {
    sealed(|| {
        let (node, archive) = (Node::new(), fs::read(archive_of("x")).unwrap());
        let import = |tag| node.store.import(&archive[..], Some(&name(tag))).unwrap().remove(0).1;
        let [digest, _, _] =
            ["app:1", "app:2", "app:3"].map(|tag| import(tag).repo_digest.unwrap());
        node.store.remove(&name("app:1")).unwrap();
        assert!(node.find("t", &digest).is_some() && node.find("t", "app:2").is_some());
        node.store.remove(&name(&digest)).unwrap();
        node.assert_empty();
        assert_fault(node.store.remove(&name("app:2")), Code::ImageNotFound, "berth image list");
    });
}

#[test]
fn layers_stay_while_a_name_or_a_lease_needs_them() {
    sealed(|| {
        let node = Node::new();
        let import = |tag: &str| {
            let layers = [Layer::new().folder("tmp", 0o1777), Layer::new().file("tmp/tag", tag)];
            let archive = fs::File::open(save(&layout(layers))).unwrap();
            node.store.import(archive, Some(&name(tag))).unwrap().remove(0).1
        };
        let (one, two) = (import("one"), import("two"));
        assert_eq!(one.layers[0], two.layers[0]);
        for holder in ["pod-a", "pod-b", "other"] {
            node.store.lease(holder, &one).unwrap();
        }
        node.store.remove(&name("one")).unwrap();
        node.store.release_prefix("pod-").unwrap();
        node.store.collect().unwrap();
        assert_eq!(node.count("leases"), 1);
        assert_eq!(inside(&mount(&one), "stat -c %a tmp; cat tmp/tag"), "1777\none");

        node.store.release("other").and_then(|()| node.store.release("other")).unwrap();
        node.store.collect().unwrap();
        assert_eq!(node.count("layers"), two.layers.len());
        assert_fault(node.store.lease("late", &one), Code::ImageNotFound, "removed");
        assert!(node.store.lease("../escape", &two).is_err());
    });
}

#[test]
fn what_a_power_cut_leaves_blocks_nothing() {
    sealed(|| {
        let (node, archive) = (Node::new(), archive_of("x"));
        let image = node.import(&archive).unwrap();
        node.store.lease("old", &image).unwrap();
        inside(&node.folder, r#"sed -i 's/"boot":"/&earlier/' leases/old; touch leases/empty"#);
        inside(&node.folder, "truncate -s 0 names/*");
        assert_eq!(node.find("t", APP), None);
        assert_eq!(node.import(&archive).unwrap(), image);
        node.store.remove(&name(APP)).unwrap();
        node.assert_empty();
        assert_eq!(node.count("leases"), 0);
    });
}

#[test]
fn a_record_that_a_killed_process_had_begun_is_swept() {
    sealed(|| {
        let node = Node::new();
        let image = node.import(&archive_of("x")).unwrap();
        node.store.lease("pod", &image).unwrap();
        for folder in ["leases", "names"] {
            let whole = node.count(folder);
            inside(&node.folder, &format!("touch {folder}/.e0db5af35e425af0.tmp"));
            Store::open(&node.folder).unwrap();
            assert_eq!(node.count(folder), whole);
        }
    });
}

#[test]
fn a_dead_import_is_swept_and_a_live_one_is_not() {
    sealed(|| {
        if let Some(folder) = std::env::var_os("IMPORT_INTO") {
            return drop(Store::open(folder.as_ref()).unwrap().import(std::io::stdin(), None));
        }
        let node = Node::new();
        let mut child =
            this_test().env("IMPORT_INTO", &node.folder).stdin(Stdio::piped()).spawn().unwrap();
        let archive = Layer::new().file("blob", noise(4096)).bytes();
        child.stdin.as_ref().unwrap().write_all(&archive[..2048]).unwrap();
        let files = || inside(&node.folder, "find work -type f | wc -l");
        eventually("a half-written file", || {
            Some(()).filter(|()| files() == "1\n").ok_or_else(files)
        });

        Store::open(&node.folder).unwrap().collect().unwrap();
        assert_eq!(files(), "1\n");
        child.kill().and_then(|()| child.wait()).unwrap();
        Store::open(&node.folder).unwrap();
        node.assert_empty();
        assert_eq!(inside(&node.folder, "stat -c %a ."), "700\n");
    });
}

#[test]
fn imports_race_each_other_and_collection() {
    sealed(|| {
        let layers = [Layer::new().file("file", "x"), Layer::new().hard_link("link", "file")];
        let (node, archive) = (Node::new(), fs::read(save(&layout(layers))).unwrap());
        std::thread::scope(|scope| {
            for tag in ["a", "b", "c", "d"] {
                let (node, archive) = (&node, &archive);
                scope.spawn(move || {
                    let (store, tag) = (Store::open(&node.folder).unwrap(), name(tag));
                    for _ in 0..10 {
                        let image = store.import(&archive[..], Some(&tag)).unwrap().remove(0).1;
                        assert_eq!(store.find("t", &tag).unwrap().as_ref(), Some(&image));
                        assert_eq!(fs::read(image.layers[2].join("link")).unwrap(), b"x");
                        store.remove(&tag).unwrap();
                    }
                });
            }
        });
        node.store.collect().unwrap();
        node.assert_empty();
    });
}

#[test]
fn room_is_made_from_unused_pulls_by_their_last_use() {
    sealed(|| {
        let (registry, node) = (Registry::start(), Node::new());
        let pull = |content, tag| node.pull(&registry.push(&archive_of(content), tag)).unwrap();
        node.import(&archive_of("imported")).unwrap();
        node.store.lease("runs", &pull("held", "held:1")).unwrap();
        node.store.lease("ran", &pull("lately used", "used:1")).unwrap();
        let moved = pull("old", "app:1").repo_digest.unwrap();
        pull("new", "app:1");
        // A file's time may lag the clock by a tick, which this push outlasts.
        registry.push(&archive_of("unused"), "unused:1");
        node.store.release("ran").unwrap();

        let reclaim = |layers| node.store.reclaim(|| node.count("layers") <= layers).unwrap();
        let pulled = |tag| name(&format!("{}/{tag}", registry.host()));
        assert_eq!(reclaim(5), []);
        assert_eq!(reclaim(4), [name(&moved)]);
        assert_eq!(reclaim(0), [pulled("app:1"), pulled("used:1")]);
        assert_eq!((node.count("layers"), node.store.list().unwrap().len()), (2, 2));
    });
}
