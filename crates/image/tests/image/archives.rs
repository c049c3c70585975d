//! Importing archives.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use berth_fault::Code;
use berth_image::Digest;
use berth_rig::images::{BUSYBOX, busybox_archive};
use berth_rig::{require, scratch, sealed};
use serde_json::json;

use crate::fixtures::*;

/// An archive as Docker wrote it before version 25, with each image's tags and its one layer.
fn docker_archive(images: &[(&[&str], &[u8])]) -> Vec<u8> {
    let (mut archive, mut manifest) = (Layer::new(), Vec::new());
    for (index, (tags, layer)) in images.iter().enumerate() {
        let diff_id = Digest::of(layer);
        let config = json!({"config": {"Env": null}, "rootfs": {"diff_ids": [diff_id, diff_id]}})
            .to_string();
        let config_file = format!("{}.json", Digest::of(config.as_bytes()).hex());
        let layers = [format!("{index}-link/layer.tar"), format!("{index}/layer.tar")];
        archive = (archive.file(&config_file, config).file(&layers[1], layer))
            .symlink(&layers[0], &format!("../{}", layers[1]));
        manifest.push(json!({"Config": config_file, "RepoTags": tags, "Layers": layers}));
    }
    archive.file("manifest.json", json!(manifest).to_string()).bytes()
}

fn layer(content: &str) -> Vec<u8> {
    Layer::new().file("content", content).bytes()
}

#[test]
fn both_formats_import_from_a_pipe_however_compressed() {
    sealed(|| {
        let folder = scratch();
        let oci = busybox_archive(&folder);
        let docker = folder.join("docker.tar");
        let destination = format!("docker-archive:{}:{BUSYBOX}", docker.display());
        skopeo(&["copy", &format!("oci-archive:{}", oci.display()), &destination]);
        require("zstd", "zstd");
        for (archive, filter) in
            [(&oci, "cat"), (&oci, "zstd"), (&docker, "cat"), (&docker, "gzip")]
        {
            let source = File::open(archive).unwrap();
            let mut pipe =
                Command::new(filter).stdin(source).stdout(Stdio::piped()).spawn().unwrap();
            let node = Node::new();
            let imported = node.store.import(pipe.stdout.take().unwrap(), None).unwrap();
            assert!(pipe.wait().unwrap().success());
            let image = node.find("anyone", BUSYBOX).unwrap();
            assert_eq!(imported, [(name(BUSYBOX), image.clone())]);
            assert_eq!(image.config.cmd().as_deref(), Some(&["/bin/sh".to_owned()][..]));
            assert_eq!(inside(&mount(&image), "chroot . /bin/id -u nobody"), "65534\n");
            assert_eq!(node.count("work"), 0);
        }
    });
}

#[test]
fn an_old_docker_save_gives_every_tag_of_every_image() {
    sealed(|| {
        let node = Node::new();
        let archive = docker_archive(&[(&["a:1", "a:2"], &layer("a")), (&["b"], &layer("b"))]);
        assert_eq!(node.store.import(&archive[..], None).unwrap().len(), 3);
        assert_eq!(
            ["a:1", "a:2", "b"].map(|tag| content(&node.find("t", tag).unwrap())),
            ["a", "a", "b"]
        );
        assert_fault(
            node.store.import(&archive[..], Some(&name("c"))),
            Code::InvalidImageName,
            "several",
        );
    });
}

#[test]
fn a_new_docker_save_is_named_by_its_tags_and_found_by_digest() {
    sealed(|| {
        let layout = layout([Layer::new().file("content", "new")]);
        let raw = skopeo(&["inspect", "--raw", &format!("oci:{}", layout.image)]);
        let manifest: serde_json::Value = serde_json::from_str(&raw).unwrap();
        let blob = |of: &serde_json::Value| {
            format!("blobs/{}", of["digest"].as_str().unwrap().replace(':', "/"))
        };
        let docker = json!([{
            "Config": blob(&manifest["config"]), "RepoTags": ["new:1"], "Layers": [blob(&manifest["layers"][0])],
        }]);
        fs::write(layout.folder.join("manifest.json"), docker.to_string()).unwrap();

        let node = Node::new();
        let by_digest = format!("docker.io/library/new@{}", Digest::of(raw.as_bytes()));
        assert_eq!(node.import(&save(&layout)).unwrap().repo_digest.as_ref(), Some(&by_digest));
        assert_eq!(content(&node.find("t", &by_digest).unwrap()), "new");
    });
}

#[test]
fn an_archive_with_no_name_asks_for_one() {
    sealed(|| {
        let tagged = scratch().join("tagged.tar");
        let source = format!("oci:{}", layout([Layer::new().file("content", "x")]).image);
        skopeo(&["copy", &source, &format!("oci-archive:{}:latest", tagged.display())]);
        for archive in [fs::read(tagged).unwrap(), docker_archive(&[(&[], &layer("x"))])] {
            let node = Node::new();
            let import = |name| node.store.import(&archive[..], name);
            let pinned = name(&format!("app@{}", Digest::of(b"")));
            let (builtin, app) = (name(berth_image::BUILTIN), name(APP));
            assert_fault(import(None), Code::InvalidImageName, "--name");
            assert_fault(import(Some(&builtin)), Code::InvalidImageName, "built-in");
            assert_fault(import(Some(&pinned)), Code::InvalidImageName, "digest");
            node.assert_empty();
            import(Some(&app)).unwrap();
            assert_eq!(content(&node.find("t", APP).unwrap()), "x");
        }
    });
}

#[test]
fn a_damaged_archive_leaves_the_store_as_it_was() {
    sealed(|| {
        let whole = layer(&"needle".repeat(1000));
        let good = docker_archive(&[(&["app"], &whole)]);
        let altered = |from: &str, to: &str| {
            let at = good.windows(from.len()).position(|bytes| bytes == from.as_bytes()).unwrap();
            [&good[..at], to.as_bytes(), &good[at + to.len()..]].concat()
        };
        let node = Node::new();
        for (archive, words) in [
            (altered("needle", "noodle"), "does not match its digest"),
            (altered("\"Env\"", "\"Cmd\""), "does not match its digest"),
            (good[..4000].to_vec(), "cut short"),
            (docker_archive(&[(&["app"], &whole[..2000])]), "cut short"),
            (docker_archive(&[(&["app"], noise(2048).as_bytes())]), "cannot be unpacked"),
            (docker_archive(&[]), "no image"),
            (whole.clone(), "docker export"),
            (b"\x1b[2J\n".repeat(200), "it is not a tar"),
            (Vec::new(), "not an image archive"),
        ] {
            assert_fault(node.store.import(&archive[..], None), Code::ImageCorrupt, words);
            node.assert_empty();
        }
    });
}

#[test]
fn an_archive_for_another_cpu_is_refused() {
    sealed(|| {
        let layout = layout([]);
        layout.configure(&["--architecture", "s390x"]);
        assert_fault(
            Node::new().import(&save(&layout)),
            Code::WrongArchitectureImage,
            "linux/s390x",
        );
    });
}

#[test]
fn a_full_disk_is_not_blamed_on_the_image() {
    sealed(|| {
        let disk = scratch();
        inside(&disk, "mount -t tmpfs -o size=1m tmpfs $PWD");
        let node = Node::at(&disk.join("images"));
        assert_fault(node.import(&archive_of(vec![0; 4 << 20])), Code::StateUnusable, "free space");
        node.assert_empty();
    });
}
