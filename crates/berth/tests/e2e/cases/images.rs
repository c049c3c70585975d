//! The images that the cases name.

use std::path::{Path, PathBuf};
use std::process::Command;

use berth_rig::images::{BUSYBOX, Layout, busybox_archive};
use berth_rig::run;

use crate::download::cache;

/// An archive of busybox, and of the images `localhost/cases:*` that are made from it.
pub fn archive(folder: &Path) -> PathBuf {
    let layout = folder.join("layout");
    std::fs::create_dir(&layout).unwrap();
    run(Command::new("tar").arg("-xf").arg(busybox_archive(folder)).arg("-C").arg(&layout));
    let image = |name: &str| Layout {
        image: format!("{}:{name}", layout.display()),
        folder: layout.clone(),
    };
    let derive = |tag: &str, settings: &[&str]| {
        let name = format!("localhost/cases:{tag}");
        let settings = settings.iter().map(|setting| format!("--config.{setting}"));
        let flags: Vec<_> = settings.chain([format!("--tag={name}")]).collect();
        image(BUSYBOX).configure(&flags.iter().map(String::as_str).collect::<Vec<_>>());
        image(&name)
    };
    derive("echo", &["entrypoint=echo", "entrypoint=entrypoint", "cmd=cmd"]);
    derive("settings", &["user=nobody", "workingdir=/tmp", "env=FROM=image", "stopsignal=SIGUSR1"]);

    // etcd is a real server of HTTPS and of gRPC's health service.
    let mut download = Command::new(env!("CARGO_BIN_EXE_berth"));
    let programs = run(download.args(["cluster", "download"]).env("BERTH_CACHE_DIR", cache()));
    let layer = folder.join("etcd.tar");
    run(Command::new("tar").arg("-cf").arg(&layer).args(["-C", programs.trim(), "etcd"]));
    derive("etcd", &["entrypoint=/etcd", "workingdir=/tmp"]).add_layer(&layer);

    let archive = folder.join("cases.tar");
    image(BUSYBOX).save(&archive);
    archive
}
