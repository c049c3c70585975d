//! An image for another CPU, without an emulator and then with one.
//!
//! The emulator is registered in a binfmt_misc that belongs to the pod's own user namespace, so the
//! machine's is never touched. It is `echo`, which shows what the kernel asked it to run.

use std::process::Command;

use berth_rig::registry::Registry;
use berth_rig::{eventually, scratch, sh};
use serde_json::json;

use super::{Daemon, Site, idle, programs};
use crate::host::parts;

/// The magic and mask that qemu-user-static registers for RISC-V.
const REGISTER: &str = r#"
test "$(readlink /proc/self/ns/user)" != "$1"
mount -t binfmt_misc binfmt_misc /mnt || { echo "this test needs Linux 6.7 or later"; exit 1; }
printf %s ':riscv64:M::\x7fELF\x02\x01\x01\x00\x00\x00\x00\x00\x00\x00\x00\x00\x02\x00\xf3\x00'\
':\xff\xff\xff\xff\xff\xff\xff\x00\xff\xff\xff\xff\xff\xff\xff\xff\xfe\xff\xff\xff'":$0:F" >/mnt/register
exec sleep 600
"#;

pub fn runs_an_image_for_another_cpu(site: &Site) {
    let (root, registry) = (scratch(), Registry::start());
    let folder = root.display();
    sh(&format!("cd {folder}; {}; cp /bin/busybox app; foreign app", programs::FOREIGN));
    let archive = programs::archive(&root, "foreign", &["--architecture", "riscv64"]);
    let (status, _, refusal) =
        parts(site.host.berth(&["image", "import"]).arg(&archive).output().unwrap());
    assert!(status == 1 && refusal.contains("offers linux/riscv64"), "{refusal}");

    let container =
        json!({"image": registry.push(&archive, "foreign:1"), "command": ["/app", "word"]});
    site.apply(&[idle("foreign", json!({"hostUsers": false, "container": container}))]);
    let own = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let words = format!("this machine is linux/{own}; the image offers linux/riscv64");
    site.describes("pod/foreign", &["ImagePull", &words, "Fix: "]);

    let uid = site.kube.get("pod/foreign")["metadata"]["uid"].take();
    let users = format!("node/memory/system_{}/namespaces/user", uid.as_str().unwrap());
    sh("cp /bin/busybox /run/echo");
    let mut holder = Command::new("nsenter");
    holder.arg(format!("--user={}", site.host.state.join(users).display()));
    holder.args(["unshare", "--mount", "sh", "-euc", REGISTER, "/run/echo"]);
    let holder =
        Daemon(holder.arg(std::fs::read_link("/proc/self/ns/user").unwrap()).spawn().unwrap());
    let mount = format!("/proc/{}/root/mnt", holder.0.id());
    eventually("the emulator", || {
        std::fs::read(format!("{mount}/riscv64")).map_err(|e| e.to_string())
    });
    // That mount cannot leave its namespace, so the node reads its files through links.
    sh(&format!(
        "mount -t tmpfs tmpfs /proc/sys/fs/binfmt_misc
        ln -s {mount}/riscv64 {mount}/status /proc/sys/fs/binfmt_misc/"
    ));

    site.kube.await_field("pod/foreign", "/status/phase", "Succeeded");
    assert_eq!(site.kube.run("logs foreign"), "/app word\n");
}
