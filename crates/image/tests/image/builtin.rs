//! The image made from an executable.

use std::fs;
use std::path::Path;

use berth_image::BUILTIN;
use berth_rig::{scratch, sealed};

use crate::fixtures::*;

#[test]
fn the_running_executable_starts_inside_its_image() {
    sealed(|| {
        let node = Node::new();
        let build = || node.store.builtin(Path::new("/proc/self/exe")).unwrap();
        let [image, other] = std::thread::scope(|scope| {
            [scope.spawn(build), scope.spawn(build)].map(|thread| thread.join().unwrap())
        });
        assert_eq!(image, other);
        assert_eq!(node.find("anyone", BUILTIN).as_ref(), Some(&image));
        assert_eq!(image.config.entrypoint().as_ref().unwrap(), &["/berth", "probe"]);
        let seen =
            inside(&mount(&image), "stat -c %a tmp; chroot --userspec 65534:65534 . /berth --list");
        assert!(seen.starts_with("1777\n") && seen.contains("starts_inside_its_image"), "{seen}");
    });
}

#[test]
fn only_a_new_executable_makes_a_new_image() {
    sealed(|| {
        let (node, executable) = (Node::new(), scratch().join("berth"));
        let added = || node.store.list().unwrap()[0].added;
        fs::copy("/bin/busybox", &executable).unwrap();
        let (first, when) = (node.store.builtin(&executable).unwrap(), added());
        assert_eq!(inside(&first.layers[0], "ls | xargs"), "berth etc tmp\n");
        assert_eq!((node.store.builtin(&executable).unwrap(), added()), (first.clone(), when));

        fs::copy("/bin/echo", &executable).unwrap();
        let second = node.store.builtin(&executable).unwrap();
        assert_eq!(inside(&mount(&second), "chroot . /berth hello"), "hello\n");
        assert!(!first.layers[0].exists());
    });
}
