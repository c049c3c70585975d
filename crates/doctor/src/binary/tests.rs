//! Real programs, made by gcc in a root of their own. Where they can be, our verdicts are compared
//! with the kernel's and the loader's.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use berth_fault::program::{self, Machine, Role, Setting};
use berth_rig::{require, scratch, sealed, sh};

use super::examine;

/// A root with this machine's loader and C library.
struct Root(PathBuf);

impl Root {
    fn new() -> Self {
        require("gcc", "gcc");
        let root = Self(scratch());
        root.sh(r#"
            echo 'int main(void) { return 0; }' >main.c
            echo 'int inner(void) { return 0; }' >inner.c
            echo 'int inner(void); int outer(void) { return inner(); }' >outer.c
            echo 'int inner(void); int main(void) { return inner(); }' >calls-inner.c
            echo 'int outer(void); int main(void) { return outer(); }' >calls-outer.c
            gcc main.c -o plain
            cp --parents $(ldd plain | grep -o '/[^ ]*') .
            mkdir -p etc opt/lib usr/bin proc"#);
        root
    }

    fn sh(&self, script: &str) {
        sh(&format!("cd {}; {script}", self.0.display()));
    }

    fn verdict(&self, path: &str) -> String {
        match examine(Path::new(path), Some(&self.0)).unwrap() {
            Some(it) => format!("{}: {} {:?} {}", it.code.name(), it.summary, it.evidence, it.fix),
            None => "runs".into(),
        }
    }

    #[track_caller]
    fn says(&self, path: &str, words: &[&str]) {
        let verdict = self.verdict(path);
        assert!(words.iter().all(|word| verdict.contains(word)), "{path}: {verdict}");
    }

    /// Also runs the program. The loader finds `$ORIGIN` through /proc.
    #[track_caller]
    fn check(&self, path: &str, words: &[&str]) {
        self.says(path, words);
        let mut command = Command::new("unshare");
        command
            .arg("--mount-proc")
            .arg("--root")
            .arg(&self.0)
            .arg(path)
            .env_remove("LD_LIBRARY_PATH");
        let output = command.output().unwrap();
        assert_eq!(output.status.success(), words == RUNS, "{path}: {output:?}");
    }

    /// Makes `file` claim to be for RISC-V.
    fn make_foreign(&self, file: &str) {
        self.sh(&format!(r"printf '\363\0' | dd of={file} bs=1 seek=18 conv=notrunc status=none"));
    }
}

const RUNS: &[&str] = &["runs"];

#[test]
fn loaders_and_formats() {
    sealed(|| {
        let root = Root::new();
        root.check("/plain", RUNS);
        root.sh(r"
            gcc main.c -o musl -Wl,--dynamic-linker=/lib/ld-musl-test.so.1
            mkdir -p opt/cni/bin; cp musl opt/cni/bin/bridge; cp plain foreign
            head -c 2000 plain >short; install -m644 plain shy; gcc -c main.c -o object
            : >empty; printf 'MZ\220\0' >windows; printf '\317\372\355\376' >mac
            echo '<html>' >page; chmod +x short object empty windows mac page
            ln -s /bin/sh outside; ln -s ../../../../plain up; ln -s loop loop; mkfifo pipe
            mkdir noexec; mount -t tmpfs -o noexec tmpfs noexec; cp plain noexec");
        root.make_foreign("foreign");
        root.check("/musl", &["missing-loader", "/lib/ld-musl-test.so.1", "with musl"]);
        root.check("/opt/cni/bin/bridge", &["cni-binary-missing-loader"]);
        root.check("/foreign", &["wrong-architecture-image", "riscv64", std::env::consts::ARCH]);
        root.check("/short", &["program-malformed", "truncated"]);
        root.check("/shy", &["program-not-executable", "0644"]);
        root.check("/object", &["program-malformed", "no entry point"]);
        root.check("/empty", &["program-malformed", "empty"]);
        root.check("/windows", &["Windows"]);
        root.check("/mac", &["macOS"]);
        root.check("/page", &["program-malformed", "#!"]);
        root.check("/outside", &["broken link", "/outside links to /bin/sh"]);
        root.check("/up", RUNS);
        root.check("/loop", &["broken link"]);
        root.check("/pipe", &["not a regular file"]);
        root.check("/etc", &["not a regular file"]);
        root.check("/noexec/plain", &["noexec mount"]);
        root.sh("umount noexec");
        assert!(examine(Path::new("/absent"), Some(&root.0)).is_err());
    });
}

#[test]
fn scripts() {
    sealed(|| {
        let root = Root::new();
        root.sh(r"
            cp plain usr/bin/env; cp plain usr/bin/there
            printf '#! /plain -x\n' >good; printf '#!/good\n' >nested; printf '#!/itself\n' >itself
            printf '#!/bin/bash\n' >bash; printf '#!/plain\r\n' >dos
            printf '\357\273\277#!/plain\n' >bom
            printf '#!/usr/bin/env -S A=b there -x\n' >found
            printf '#!/usr/bin/env python3\n' >lost
            chmod +x good nested itself bash dos bom found lost");
        root.check("/good", RUNS);
        root.check("/nested", RUNS);
        root.check("/itself", &["program-malformed"]);
        root.check("/bash", &["missing-loader", "/bin/bash"]);
        root.check("/dos", &["missing-loader", "carriage return"]);
        root.check("/bom", &["missing-loader", "BOM"]);
        root.says("/found", RUNS);
        root.says("/lost", &["missing-loader", "python3", "PATH="]);
    });
}

#[test]
fn libraries() {
    sealed(|| {
        let root = Root::new();
        root.sh(r"
            gcc -shared -fPIC inner.c -o opt/lib/libinner.so -Wl,-soname,libinner.so
            gcc -shared -fPIC outer.c -o opt/lib/libouter.so -Lopt/lib -linner
            link() { gcc calls-outer.c -Lopt/lib -louter -Wl,-rpath-link,opt/lib $@; }
            link -o bare
            link -o opt/rpath -Wl,--disable-new-dtags,-rpath,'$ORIGIN/lib'
            link -o runpath -Wl,--enable-new-dtags,-rpath,/opt/lib
            ln -s /opt/rpath usr/bin/linked
            gcc calls-inner.c -o choosy -Lopt/lib -linner -Wl,-rpath,/other:/opt/lib
            mkdir other; cp opt/lib/libinner.so other");
        root.make_foreign("other/libinner.so");
        root.check("/bare", &["missing-library", "/bare needs libouter.so"]);
        root.check("/opt/rpath", RUNS);
        root.check("/usr/bin/linked", RUNS);
        root.check("/runpath", &["missing-library", "/opt/lib/libouter.so needs libinner.so"]);
        root.check("/choosy", RUNS);

        let machine = Machine::this();
        let library_path = Some("/nowhere:/opt/lib");
        let setting = Setting {
            machine: &machine,
            root: &root.0,
            role: Role::Other,
            path: None,
            library_path,
        };
        assert_eq!(program::check(Path::new("/bare"), setting).unwrap(), None);

        root.sh("mkdir etc/ld.so.conf.d; echo /opt/lib >etc/ld.so.conf.d/opt.conf
            echo 'include /etc/ld.so.conf.d/*.conf' >etc/ld.so.conf");
        root.check("/bare", &["missing-library", "run ldconfig"]);
        for format in ["new", "compat"] {
            root.sh(&format!("/sbin/ldconfig -r . -c {format}"));
            root.check("/bare", RUNS);
        }
        root.sh("rm opt/lib/libinner.so");
        root.check("/choosy", &["missing-library", "/other/libinner.so is built for riscv64"]);
        root.sh("echo junk >opt/lib/libinner.so");
        root.check("/choosy", &["missing-library", "damaged"]);
    });
}

#[test]
fn a_c_library_that_is_too_old() {
    sealed(|| {
        let root = Root::new();
        root.sh(r"
            library() {
                echo $1 '{ global: inner; };' >map
                gcc -shared -fPIC inner.c -o opt/lib/libc-part.so -Wl,--version-script=map
            }
            library GLIBC_2.101
            gcc calls-inner.c -o new -Lopt/lib -lc-part -Wl,-rpath,/opt/lib
            library 'GLIBC_2.9{};GLIBC_2.17'");
        root.check("/new", &["libc-too-old", "needs GLIBC_2.101", "up to GLIBC_2.17"]);
    });
}

/// The loader here is a stand-in, so only the search is tested.
#[test]
fn musl_has_its_own_search() {
    sealed(|| {
        let root = Root::new();
        root.sh("
            gcc -shared -fPIC inner.c -o opt/lib/libinner.so
            gcc calls-inner.c -o app -Lopt/lib -linner -Wl,--dynamic-linker=/lib/ld-musl-test.so.1
            find . -name libc.so.6 -delete; mkdir -p lib
            cp opt/lib/libinner.so lib/ld-musl-test.so.1");
        root.says("/app", &["needs libinner.so, which", "/usr/local/lib"]);
        root.sh("echo /opt/lib >etc/ld-musl-test.path");
        root.says("/app", RUNS);
    });
}

#[test]
fn another_cpu_is_fine_if_the_kernel_runs_it() {
    sealed(|| {
        let root = Root::new();
        root.sh("gcc -nostdlib -static -Wl,-e,main main.c -o foreign");
        root.sh("mkdir -p sys/fs/binfmt_misc sys/abi");
        root.make_foreign("foreign");
        let runs = |path: &str| {
            let machine = &Machine::new("x86_64", &root.0.join("sys"));
            let setting = Setting {
                machine,
                root: &root.0,
                role: Role::Other,
                path: None,
                library_path: None,
            };
            program::check(Path::new(path), setting).unwrap().is_none()
        };
        let register = |status: &str, state: &str, flags: &str| {
            let entry = format!(
                "{state}\ninterpreter /qemu\nflags: {flags}\n\
                 offset 16\nmagic 0300f300\nmask feffffff\n"
            );
            fs::write(root.0.join("sys/fs/binfmt_misc/status"), format!("{status}\n")).unwrap();
            fs::write(root.0.join("sys/fs/binfmt_misc/qemu"), entry).unwrap();
            runs("/foreign")
        };
        assert!(register("enabled", "enabled", "POF"));
        assert!(!register("enabled", "disabled", "POF") && !register("disabled", "enabled", "POF"));
        assert!(!register("enabled", "enabled", "P"));
        root.sh("cp plain qemu");
        assert!(register("enabled", "enabled", "P"));

        // The header of a static i386 program.
        let old = b"\x7fELF\x01\x01\x01\0\0\0\0\0\0\0\0\0\x02\0\x03\0\x01\0\0\0\x54";
        fs::write(root.0.join("foreign"), [&old[..], &[0; 64]].concat()).unwrap();
        assert!(!runs("/foreign"));
        root.sh("touch sys/abi/vsyscall32");
        assert!(runs("/foreign"));
    });
}

#[test]
fn damage_anywhere_gives_a_verdict() {
    sealed(|| {
        let root = Root::new();
        let whole = fs::read(root.0.join("plain")).unwrap();
        let mut faults = 0;
        for at in (0..2048).step_by(4) {
            let mut damaged = whole.clone();
            damaged[at..at + 4].fill(0xff);
            fs::write(root.0.join("plain"), damaged).unwrap();
            faults += usize::from(root.verdict("/plain") != "runs");
        }
        assert!(faults > 10, "only {faults} kinds of damage were noticed");
    });
}
