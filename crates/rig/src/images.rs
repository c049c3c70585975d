//! Test images, made by umoci so that berth is not its own witness.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::{cached, require, run};

/// The name in [`busybox_archive`].
pub const BUSYBOX: &str = "localhost/busybox:test";

/// The name in [`nginx_archive`].
pub const NGINX: &str = "localhost/nginx:test";

/// The name in [`postgres_archive`].
pub const POSTGRES: &str = "localhost/postgres:test";

/// Makes an OCI archive of Debian's static busybox in `folder`. It runs `/bin/sh`, and knows the
/// users root and nobody.
pub fn busybox_archive(folder: &Path) -> PathBuf {
    let work = tempfile::tempdir_in(folder).expect("a work folder");
    let root = work.path().join("root");
    for (name, mode) in [("", 0o755), ("bin", 0o755), ("etc", 0o755), ("tmp", 0o1777)] {
        fs::create_dir(root.join(name)).expect("a folder");
        fs::set_permissions(root.join(name), PermissionsExt::from_mode(mode)).expect("its mode");
    }
    let applets = run(require("busybox", "busybox-static").arg("--list"));
    let busybox = fs::read("/bin/busybox").expect("/bin/busybox: install busybox-static");
    let is_dynamic = busybox[..4096].windows(8).any(|bytes| bytes == b"ld-linux");
    assert!(!is_dynamic, "/bin/busybox needs libraries: install the package busybox-static");
    let passwd = "root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/false\n";
    for (name, content, mode) in [
        ("bin/busybox", &busybox[..], 0o755),
        ("etc/passwd", passwd.as_bytes(), 0o644),
        ("etc/group", b"root:x:0:\nnobody:x:65534:\n", 0o644),
    ] {
        fs::write(root.join(name), content).expect("a file");
        fs::set_permissions(root.join(name), PermissionsExt::from_mode(mode)).expect("its mode");
    }
    for applet in applets.lines().filter(|&applet| applet != "busybox") {
        symlink("busybox", root.join("bin").join(applet)).expect("an applet's link");
    }

    let layer = work.path().join("layer.tar");
    run(Command::new("tar")
        .args(["--sort=name", "--mtime=@0", "--owner=0", "--group=0", "-cf"])
        .args([&layer, Path::new("-C"), &root, Path::new(".")]));
    let layout = Layout::new(&work.path().join("layout"), BUSYBOX);
    layout.add_layer(&layer);
    layout.configure(&["--config.env", "PATH=/bin", "--config.cmd", "/bin/sh"]);
    let archive = folder.join("busybox.tar");
    layout.save(&archive);
    archive
}

/// An OCI archive of a real Debian root in two layers, which runs nginx on port 80.
pub fn nginx_archive() -> PathBuf {
    built("nginx")
}

/// The same root with PostgreSQL, which runs as the user postgres and has no database yet.
pub fn postgres_archive() -> PathBuf {
    built("postgres")
}

fn built(subject: &str) -> PathBuf {
    cached(&format!("{subject}.tar"), &format!("build-test-images {subject}"))
}

/// One image in an OCI layout folder.
pub struct Layout {
    pub folder: PathBuf,
    /// `FOLDER:NAME`, as umoci and skopeo's `oci:` transport take it.
    pub image: String,
}

impl Layout {
    /// Makes `folder`, with an image that has no layers yet.
    pub fn new(folder: &Path, name: &str) -> Self {
        let image = format!("{}:{name}", folder.display());
        run(umoci().args(["init", "--layout"]).arg(folder));
        run(umoci().args(["new", "--image", &image]));
        Self { folder: folder.into(), image }
    }

    /// Puts a plain tar on top.
    pub fn add_layer(&self, tar: &Path) {
        run(umoci().args(["raw", "add-layer", "--image", &self.image]).arg(tar));
    }

    /// Passes `flags` to `umoci config`.
    pub fn configure(&self, flags: &[&str]) {
        run(umoci().args(["config", "--image", &self.image]).args(flags));
    }

    /// Writes it as an OCI archive.
    pub fn save(&self, archive: &Path) {
        run(Command::new("tar").arg("-C").arg(&self.folder).arg("-cf").arg(archive).arg("."));
    }
}

fn umoci() -> Command {
    require("umoci", "umoci")
}
