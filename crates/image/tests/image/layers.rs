//! What a stack of layers looks like through overlayfs.

use std::fs::{self, File};
use std::path::Path;

use berth_fault::Code;
use berth_rig::images::{NGINX, nginx_archive};
use berth_rig::{require, run, scratch, sealed};
use tar::EntryType;

use crate::fixtures::*;

/// CAP_DAC_OVERRIDE and CAP_FOWNER, whose bits spell a newline.
const CAPABILITY: &[u8] = b"\x01\0\0\x02\n\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// Everything about every file, one fact a line.
fn describe(root: &Path) -> String {
    require("getfattr", "attr");
    let script = r"
        find . -mindepth 1 ! -type d -printf '%p %y %m %U:%G %s %T@ %l\n' | sort
        find . -mindepth 1 -type d -printf '%p/ %m %U:%G\n' | sort
        find . \( -type b -o -type c \) -exec stat -c '%n %t:%T' {} + | sort
        find . -type f -exec md5sum {} + | sort
        find . -mindepth 1 | sort | xargs -rd '\n' getfattr -h -d -m - -e hex";
    inside(root, script)
}

#[track_caller]
fn assert_same_as_umoci(root: &Path, image: &str) {
    let bundle = scratch().join("bundle");
    run(require("umoci", "umoci").args(["unpack", "--image", image]).arg(&bundle));
    let (ours, theirs) = (describe(root), describe(&bundle.join("rootfs")));
    let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
    assert_eq!(difference, None, "berth on the left, umoci on the right");
    assert_eq!(ours.lines().count(), theirs.lines().count());
}

/// Imports `layers`, checks the result against umoci, and returns what `script` prints in it.
#[track_caller]
fn check(layers: impl IntoIterator<Item = Layer>, script: &str) -> String {
    let layout = layout(layers);
    let root = mount(&Node::new().import(&save(&layout)).unwrap());
    assert_same_as_umoci(&root, &layout.image);
    inside(&root, script)
}

const LIST: &str = "find . -mindepth 1 -printf '%P\n' | sort | xargs";

#[test]
fn a_debian_root_with_nginx_matches_umoci_and_runs() {
    sealed(|| {
        let image = Node::new().import(&nginx_archive()).unwrap();
        assert_eq!(image.layers.len(), 2);
        assert_eq!(image.config.stop_signal().as_deref(), Some("SIGQUIT"));
        let (root, layout) = (mount(&image), scratch());
        inside(&layout, &format!("tar -xf {}", nginx_archive().display()));
        assert_same_as_umoci(&root, &format!("{}:{NGINX}", layout.display()));
        assert!(image.layers[0].join("usr/share/man").exists());
        assert!(!root.join("usr/share/man").exists());
        assert!(inside(&root, "chroot . /usr/sbin/nginx -v 2>&1").starts_with("nginx version"));
    });
}

#[test]
fn every_kind_of_file_keeps_its_attributes() {
    sealed(|| {
        let long = "long/".repeat(40) + "name";
        let owned = |mode| {
            move |header: &mut tar::Header| {
                header.set_uid(1000);
                header.set_gid(2000);
                header.set_mode(mode);
                header.set_device_major(7).and(header.set_device_minor(3)).unwrap();
            }
        };
        let layer = Layer::new()
            .entry("shared", EntryType::Directory, b"", owned(0o2775))
            .file("shared/roots", "")
            .folder("sealed", 0o500)
            .file("sealed/inside", "x")
            .entry("setuid", EntryType::Regular, b"x", owned(0o6755))
            .entry("char", EntryType::Char, b"", owned(0o666))
            .entry("block", EntryType::Block, b"", owned(0o660))
            .entry("fifo", EntryType::Fifo, b"", owned(0o622))
            .pax(&[("uid", b"3000000"), ("mtime", b"1700000000.25")])
            .symlink("link", "/nowhere")
            .pax(&[("SCHILY.xattr.security.capability", CAPABILITY), ("path", long.as_bytes())])
            .entry("short", EntryType::Regular, b"x", owned(0o755))
            .pax(&[("SCHILY.xattr.user.note", b"two\nlines")])
            .file("noted", "")
            .hard_link("twin", "setuid");
        require("getcap", "libcap2-bin");
        let script =
            format!("getcap {long} | cut -d' ' -f2; stat -c '%h %a' twin; stat -c %Y shared");
        assert_eq!(check([layer], &script), "cap_dac_override,cap_fowner=ep\n2 6755\n1000000000\n");
    });
}

#[test]
fn whiteouts_hide_only_lower_layers() {
    sealed(|| {
        let mut lower = Layer::new().file("gone", "").file("kept", "").file("grows", "");
        for folder in ["tree", "opaque", "late", "again", "shrinks"] {
            lower = lower.folder(folder, 0o755).file(&format!("{folder}/old"), "");
        }
        let upper = Layer::new()
            .file(".wh.gone", "")
            .file(".wh.tree", "")
            .file(".wh.never", "")
            .folder("opaque", 0o755)
            .file("opaque/.wh..wh..opq", "")
            .file("opaque/.wh.old", "")
            .file("opaque/new", "")
            .folder("late", 0o755)
            .file("late/new", "")
            .file("late/.wh..wh..opq", "")
            .file(".wh.again", "")
            .folder("again", 0o700)
            .file("again/new", "")
            .file("own", "")
            .file(".wh.own", "")
            .file("shrinks", "")
            .folder("grows", 0o755);
        let listed = "again again/new grows kept late late/new opaque opaque/new own shrinks\n";
        assert_eq!(check([lower, upper], LIST), listed);
    });
}

#[test]
fn an_opaque_root_hides_every_lower_layer() {
    sealed(|| {
        let upper = Layer::new().file(".wh..wh..opq", "").file("new", "");
        assert_eq!(check([Layer::new().file("old", ""), upper], LIST), "new\n");
    });
}

#[test]
fn a_later_entry_replaces_an_earlier_one() {
    sealed(|| {
        let lower = Layer::new().folder("b", 0o755).file("b/old", "");
        let upper = Layer::new()
            .file("a/deep/file", "")
            .file("a", "first")
            .file("a", "second")
            .symlink("b", "a")
            .folder("b", 0o750);
        assert_eq!(check([lower, upper], &format!("cat a; {LIST}")), "seconda b\n");
    });
}

#[test]
fn a_shared_layer_fits_each_image_it_is_in() {
    sealed(|| {
        let node = Node::new();
        for (text, mode) in [("one", 0o1777), ("two", 0o710)] {
            let base = Layer::new().folder("tmp", mode).folder("bin", 0o755).file("bin/tool", text);
            let shared = Layer::new()
                .file("tmp/new/file", "")
                .folder("opt", 0o750)
                .hard_link("opt/link", "bin/tool")
                .hard_link("chained", "opt/link");
            let layout = layout([base, shared]);
            let root = mount(&node.import(&save(&layout)).unwrap());
            assert_same_as_umoci(&root, &layout.image);
            let script = "stat -c %a tmp; test bin/tool -ef chained; cat opt/link";
            assert_eq!(inside(&root, script), format!("{mode:o}\n{text}"));
        }
    });
}

#[test]
fn a_hard_link_needs_a_target_that_is_still_there() {
    sealed(|| {
        for hiding in ["d/.wh.file", "d/.wh..wh..opq", ".wh.d"] {
            let layers = [
                Layer::new().file("d/file", ""),
                Layer::new().file(hiding, ""),
                Layer::new().hard_link("link", "d/file"),
            ];
            assert_fault(Node::new().import(&save(&layout(layers))), Code::ImageCorrupt, "d/file");
        }
    });
}

#[test]
fn repeated_layers_and_no_layers_both_mount() {
    sealed(|| {
        let repeated = || Layer::new().file("file", "first");
        let between = Layer::new().file("file", "second").file("other", "");
        assert_eq!(check([repeated(), between, repeated()], "cat file other"), "first");
        assert_eq!(check([], LIST), "\n");
    });
}

#[test]
fn a_builders_leftovers_are_dropped() {
    sealed(|| {
        let upper = Layer::new()
            .pax(&[
                ("SCHILY.xattr.trusted.overlay.opaque", b"y"),
                ("SCHILY.xattr.user.overlay.opaque", b"y"),
                ("SCHILY.xattr.security.selinux", b"system_u:object_r:container_file_t:s0"),
                ("SCHILY.xattr.com.apple.provenance", b"1"),
                ("SCHILY.xattr.user.kept", b"1"),
            ])
            .folder("d", 0o755)
            .file(".wh..wh.plnk/1", "");
        let layout = layout([Layer::new().file("d/old", ""), upper]);
        let image = Node::new().import(&save(&layout)).unwrap();
        assert_eq!(inside(&image.layers[1], "getfattr -m - d | xargs"), "# file: d user.kept\n");
        assert_eq!(inside(&mount(&image), LIST), "d d/old\n");
    });
}

#[test]
fn gnu_long_names_and_sparse_files_unpack() {
    sealed(|| {
        let (folder, layout, long) = (scratch(), layout([]), "n".repeat(200));
        inside(
            &folder,
            &format!("mkdir r; truncate -s 1M r/{long}; echo end >>r/{long}; ln -s {long} r/l"),
        );
        inside(&folder, "tar --format=gnu --sparse -C r -cf layer.tar .");
        layout.add_layer(&folder.join("layer.tar"));
        let root = mount(&Node::new().import(&save(&layout)).unwrap());
        assert_eq!(fs::read(root.join("l")).unwrap(), fs::read(folder.join("r/l")).unwrap());
    });
}

#[test]
fn a_layer_from_umoci_insert_unpacks_without_its_padding() {
    sealed(|| {
        let (file, layout) = (scratch().join("file"), layout([]));
        fs::write(&file, "odd length").unwrap();
        run(require("umoci", "umoci")
            .args(["insert", "--image", &layout.image])
            .arg(file)
            .arg("/content"));
        assert_eq!(content(&Node::new().import(&save(&layout)).unwrap()), "odd length");
    });
}

#[test]
fn no_entry_reaches_outside_its_root() {
    sealed(|| {
        let (node, outside) = (Node::new(), scratch());
        fs::write(outside.join("victim"), "untouched").unwrap();
        let before = inside(&outside, "stat -c '%n %a %h %z' . *; cat victim");
        let at = outside.to_str().unwrap();
        let (victim, climb) = (format!("{at}/victim"), format!("{}{at}", "../".repeat(12)));
        let import = |layer| node.import(&save(&layout([layer])));

        for (layer, words) in [
            (Layer::new().file("../escaped", ""), "outside the root"),
            (Layer::new().hard_link("link", "../../victim"), "outside the root"),
            (Layer::new().hard_link("link", &victim), "no layer has"),
            (Layer::new().symlink("out", at).hard_link("link", "out/victim"), "no layer has"),
            (Layer::new().symlink("a", "b").symlink("b", "a").file("a/file", ""), "symbolic links"),
            (Layer::new().file("d/.wh...", ""), "whiteout"),
            (Layer::new().symlink(".", at), "entry \".\""),
            (Layer::new().folder("d", 0o755).hard_link("link", "d"), "to a folder"),
        ] {
            assert_fault(import(layer), Code::ImageCorrupt, words);
        }
        // These land where a container would see them.
        for layer in [
            Layer::new().file(&victim, "inside"),
            Layer::new().symlink("out", at).file("out/victim", "inside"),
            Layer::new().symlink("out", &climb).file("out/victim", "inside"),
            Layer::new().symlink("out", at).file("out/.wh.victim", "").file(&victim, "inside"),
        ] {
            let root = &import(layer).unwrap().layers[0];
            assert_eq!(fs::read_to_string(root.join(&victim[1..])).unwrap(), "inside");
        }
        // These put something in a link's place, or a link in the place of what is finished last.
        for layer in [
            Layer::new().symlink("out", &victim).file("out", "inside"),
            Layer::new().symlink("out", at).folder("out", 0o777),
            Layer::new().folder("out", 0o777).file("out/.wh.victim", "").symlink("out", at),
        ] {
            import(layer).unwrap();
        }
        assert_eq!(inside(&outside, "stat -c '%n %a %h %z' . *; cat victim"), before);
    });
}

#[test]
fn a_huge_header_is_refused() {
    sealed(|| {
        let layer = Layer::new().pax(&[("comment", &vec![b'x'; 2 << 20])]).file("file", "");
        let node = Node::new();
        let archive = File::open(save(&layout([layer]))).unwrap();
        assert_fault(node.store.import(archive, None), Code::ImageTooLarge, "header");
        node.assert_empty();
    });
}
