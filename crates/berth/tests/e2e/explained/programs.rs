//! Programs that cannot run, made by gcc and put in a real image.

use std::path::{Path, PathBuf};

use berth_rig::images::Layout;
use berth_rig::{require, run, scratch, sh};
use serde_json::{Value, json};

use super::{Site, on_host};

const IMAGE: &str = "localhost/programs:test";

/// `foreign FILE` makes a program claim to be for RISC-V.
pub const FOREIGN: &str =
    r"foreign() { printf '\363\0' | dd of=$1 bs=1 seek=18 conv=notrunc status=none; }";

/// The root has this machine's C library. The programs are built against others.
const BUILD: &str = r#"
echo 'int main(void) { return 0; }' >main.c
echo 'int part(void) { return 0; }' >part.c
printf '#include <unistd.h>\nint part(void); int main(void) { return part() + pause(); }' >calls.c
mkdir -p root/bin root/app root/opt newer
cp /bin/busybox root/bin/; for name in sh env sleep; do ln -s busybox root/bin/$name; done

gcc main.c -o root/app/plain
cp --parents $(ldd root/app/plain | grep -o '/[^ ]*') root
gcc main.c -o root/app/musl -Wl,--dynamic-linker=/lib/ld-musl-test.so.1
cp root/app/plain root/app/foreign; foreign root/app/foreign

gcc -shared -fPIC part.c -o libpart.so
gcc calls.c -o root/app/lacking -L. -lpart -Wl,-rpath,/opt

echo 'GLIBC_2.101 { global: part; };' >map
gcc -shared -fPIC part.c -o newer/libc.so.6 -Wl,--version-script=map,-soname,libc.so.6 -nostdlib
echo 'int part(void); void _start(void) { part(); }' >start.c
gcc -nostdlib start.c newer/libc.so.6 -o root/app/modern

cd root/app
printf '#!/bin/bash\n' >bash; printf '#!/bin/sh\r\n' >dos; printf '#!/bin/env python3\n' >python
printf '#!/bin/sh\necho starting\nexec /app/$1\n' >entrypoint
chmod +x bash dos python entrypoint
"#;

/// Imports the folder `root` as an image, after `flags` for `umoci config`.
pub fn import(site: &Site, root: &Path, name: &str, flags: &[&str]) {
    run(site.host.berth(&["image", "import"]).arg(archive(root, name, flags)));
}

pub fn archive(root: &Path, name: &str, flags: &[&str]) -> PathBuf {
    let folder = scratch();
    sh(&format!("tar -C {} -cf {}/layer.tar .", root.display(), folder.display()));
    let layout = Layout::new(&folder.join("layout"), name);
    layout.add_layer(&folder.join("layer.tar"));
    layout.configure(&[&["--config.env", "PATH=/bin:/app"], flags].concat());
    layout.save(&folder.join("image.tar"));
    folder.join("image.tar")
}

fn running(name: &str, command: &[&str], mut patch: Value) -> Value {
    patch["container"]["image"] = IMAGE.into();
    patch["container"]["command"] = json!(command);
    on_host(name, patch)
}

pub fn that_cannot_run(site: &Site) {
    require("gcc", "gcc");
    let folder = scratch();
    sh(&format!("cd {}; {FOREIGN}; {BUILD}", folder.display()));
    import(site, &folder.join("root"), IMAGE, &[]);

    let loader = ["/app/musl exists", "interpreter /lib/ld-musl-test.so.1 does not", "with musl"];
    let cpu = ["/app/foreign is built for riscv64", std::env::consts::ARCH];
    let library = ["/app/lacking needs libpart.so", "Evidence: ", "exited with 127"];
    let glibc = ["/app/modern needs GLIBC_2.101", "libc.so.6 goes only up to GLIBC_2."];
    let cases: [(&str, &[&str], &str, &[&str]); 12] = [
        ("loader", &["/app/musl"], "StartError", &loader),
        ("cpu", &["foreign"], "StartError", &cpu),
        ("bash", &["/app/bash"], "StartError", &["interpreter /bin/bash does not", "#!/bin/bash"]),
        (
            "dos",
            &["/app/dos"],
            "StartError",
            &["/app/dos ends in a carriage return", r"#!/bin/sh\r"],
        ),
        ("library", &["lacking"], "Error", &library),
        ("glibc", &["/app/modern"], "Error", &glibc),
        ("python", &["/app/python"], "Error", &["interpreter python3 does not", "PATH=/bin:/app"]),
        ("wrapped-loader", &["entrypoint", "musl"], "Error", &loader),
        ("wrapped-cpu", &["entrypoint", "foreign"], "Error", &cpu),
        ("wrapped-library", &["entrypoint", "lacking"], "Error", &library),
        ("wrapped-glibc", &["entrypoint", "modern"], "Error", &glibc),
        ("wrapped-dos", &["entrypoint", "dos"], "Error", &["/app/dos ends in a carriage return"]),
    ];
    // Each fails by its own choice, though its words or its image could suggest otherwise.
    let innocent = [
        ("plain", "exit 1", 1),
        ("optional", "lacking; musl; exit 1", 1),
        ("typo", "lackign", 127),
        (
            "liar",
            "echo '/app/plain: error while loading shared libraries: libx.so' >&2; exit 127",
            127,
        ),
    ];
    let script = |text: &str| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "script"}, "data": {"run": text}});
    let mounted = json!({
        "restartPolicy": "Always",
        "volumes": [{"name": "script", "configMap": {"name": "script", "defaultMode": 0o755}}],
        "container": {"volumeMounts": [{"name": "script", "mountPath": "/script"}]},
    });
    let mut objects = vec![
        script("#!/bin/env sh\r\nsleep 600\r\n"),
        running("mounted", &["/script/run"], mounted),
        running("looping", &["lacking"], json!({"restartPolicy": "Always"})),
    ];
    for runtime in ["runc", "crun"] {
        objects.push(class(runtime));
        objects.push(running(runtime, &["/app/musl"], json!({"runtimeClassName": runtime})));
    }
    objects.extend(cases.map(|(name, command, ..)| running(name, command, json!({}))));
    objects
        .extend(innocent.map(|(name, script, _)| running(name, &["sh", "-c", script], json!({}))));
    site.apply(&objects);

    for (name, _, reason, words) in cases {
        site.explains(name, reason, words);
    }
    for runtime in ["runc", "crun"] {
        site.explains(runtime, "Error", &loader);
    }
    for (name, _, code) in innocent {
        let ended = "/status/containerStatuses/0/state/terminated";
        let pod = site.kube.await_field(&format!("pod/{name}"), &format!("{ended}/exitCode"), code);
        assert_eq!(pod.pointer(&format!("{ended}/message")), None, "{name}");
    }

    site.explains("mounted", "CrashLoopBackOff", &["/script/run ends in a carriage return"]);
    site.apply(&[script("#!/bin/env sh\nsleep 600\n")]);
    site.await_running("mounted");

    site.explains("looping", "CrashLoopBackOff", &library);
    std::fs::copy(folder.join("libpart.so"), folder.join("root/opt/libpart.so")).unwrap();
    import(site, &folder.join("root"), IMAGE, &[]);
    site.await_running("looping");
}

pub fn class(handler: &str) -> Value {
    json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": handler}, "handler": handler})
}

/// The fault is the node's, so even a pod that never restarts gets its run after the repair.
pub fn a_helper_for_another_cpu(site: &Site) {
    let crun = sh("readlink -f $(command -v crun)");
    let (crun, copy) = (crun.trim(), scratch().join("crun"));
    let copy = copy.display();
    sh(&format!("{FOREIGN}; cp {crun} {copy}; foreign {copy}; mount --bind {copy} {crun}"));
    site.apply(&[on_host("helped", json!({"runtimeClassName": "crun"}))]);
    let words = ["the node's own crun cannot run", "built for riscv64", std::env::consts::ARCH];
    site.explains("helped", "HelperUnusable", &words);
    sh(&format!("umount --lazy {crun}"));
    assert_eq!(site.await_running("helped")["status"]["containerStatuses"][0]["restartCount"], 0);
}
