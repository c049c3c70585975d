//! Where disks come from, and Arktos's example, which names one by its URL.

use std::fs;
use std::path::Path;

use berth_rig::guest::{READY, SMALL};
use berth_rig::registry::Registry;
use berth_rig::web::Https;
use berth_rig::{images, require, run, scratch, sealed};
use serde_json::{Value, json};

use super::{await_text, new_key, ssh, vm};
use crate::host::{Host, feed, parts, succeeded};

const EXAMPLE: &str = include_str!("../../../../manifest/tests/manifest/data/arktos.yaml");

fn qemu_img(folder: &Path, words: &str) {
    run(require("qemu-img", "qemu-utils").args(words.split(' ')).current_dir(folder));
}

/// A VM that is made but never runs, which costs no boot.
fn paused(name: &str, image: &str) -> Value {
    let mut vm = vm(name, json!({"berth/vm-power": "Paused"}), json!({}));
    vm["spec"]["containers"][0]["image"] = image.into();
    vm
}

#[track_caller]
fn await_fault(host: &Host, name: &str, image: &str, words: &str) {
    host.apply(paused(name, image));
    await_text(words, || host.berth(&["get", "pod", name, "-o", "json"]).output().unwrap());
}

#[test]
fn disks_come_from_urls_registries_and_files() {
    sealed(|| {
        let (host, folder) = (Host::new(), scratch());
        let disk = fs::read(SMALL.disk()).unwrap();
        fs::write(folder.join("guest.qcow2"), &disk).unwrap();
        fs::write(folder.join("short.qcow2"), &disk[..1 << 20]).unwrap();
        qemu_img(&folder, "create -f qcow2 -b guest.qcow2 -F qcow2 backed.qcow2");
        let server = Https::serve(&folder);
        fs::write(host.state.join("registries.yaml"), &server.trust).unwrap();
        let url = |file: &str| format!("{}/{file}", server.address);

        await_fault(&host, "short", &url("short.qcow2"), "corrupt or cut short");
        await_fault(&host, "backed", &url("backed.qcow2"), "names a backing file of its own");
        await_fault(&host, "container", images::BUSYBOX, "the image holds no disk");
        let registry = Registry::start();
        let not_https = format!("{}/guest.img", registry.host());
        await_fault(&host, "lost", &not_https, &format!("cannot download https://{not_https}"));

        host.apply(paused("pulled", &registry.push(&SMALL.archive(), "guest:1")));
        host.await_running("pulled");
        imports_a_file(&host, &folder);
        runs_the_arktos_example(&host, &url("guest.qcow2"));
    });
}

fn imports_a_file(host: &Host, folder: &Path) {
    let import = |file| host.berth(&["image", "import"]).arg(folder.join(file)).output().unwrap();
    let (status, _, errors) = parts(import("backed.qcow2"));
    assert!(status == 2 && errors.contains("qemu-img convert"), "{errors}");
    qemu_img(folder, "convert guest.qcow2 Guest.raw");
    assert!(succeeded(import("Guest.raw")).starts_with("Imported localhost/guest:latest"));
    host.apply(paused("imported", "localhost/guest"));
    host.await_running("imported");
    assert!(run(&mut host.berth(&["image", "list"])).contains("localhost/guest:latest"));
    run(&mut host.berth(&["image", "remove", "localhost/guest"]));
    assert!(!run(&mut host.berth(&["image", "list"])).contains("localhost/guest:latest"));
}

fn runs_the_arktos_example(host: &Host, image: &str) {
    let key = new_key();
    let public = fs::read_to_string(key.with_extension("pub")).unwrap();
    let example = EXAMPLE
        .replace("images.example/cirros/0.5.1/cirros-0.5.1-x86_64-disk.img", image)
        .replace("ssh-ed25519 AAAA... user@example", public.trim());
    let berth = |words: &str| host.berth(&Vec::from_iter(words.split(' ')));

    let (status, _, warnings) = parts(feed(&mut berth("run --detach -f -"), &example));
    assert!(status == 0 && warnings.contains("keyPairName: no Secret \"example\""), "{warnings}");
    let plain = succeeded(feed(&mut berth("convert -f -"), &example));
    assert_eq!(host.apply(plain), "pod/vm1 unchanged\n");

    await_text(READY, || berth("logs -n kube-system vm1").output().unwrap());
    let pod: Value =
        serde_json::from_str(&run(&mut berth("get pod -n kube-system vm1 -o json"))).unwrap();
    assert_eq!(
        run(require("ssh", "openssh-client").args(ssh(&key, "root", &pod)).arg("hostname")),
        "vm1\n"
    );
    assert_eq!(host.delete(example), "pod/vm1 deleted\n");
}
