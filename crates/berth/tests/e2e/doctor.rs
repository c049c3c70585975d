//! `berth doctor` on logs and programs: its output and its exit status.

use std::process::{Command, Stdio};

use berth_rig::{scratch, sealed};
use serde_json::{Value, json};

use crate::host::{feed, parts};

const BERTH: &str = env!("CARGO_BIN_EXE_berth");

fn doctor(args: &[&str]) -> Command {
    let mut command = Command::new(BERTH);
    command.arg("doctor").args(args).stdin(Stdio::null());
    command
}

fn outcome(args: &[&str]) -> (i32, String, String) {
    parts(doctor(args).output().unwrap())
}

#[test]
fn reads_a_log_from_a_file_or_a_pipe() {
    sealed(|| {
        let log = "token=hunter2 failed to find plugin \"ptp\" in path [/opt/cni/bin]\n";
        let file = scratch().join("log");
        std::fs::write(&file, log).unwrap();
        let (status, printed, _) = outcome(&["--file", file.to_str().unwrap(), "-o", "json"]);
        let mut report: Value = serde_json::from_str(&printed).unwrap();
        assert!(report["findings"][0]["fix"].take().as_str().unwrap().contains("bin_dir"));
        let finding = json!({
            "code": "cni-plugin-not-in-bin-dir",
            "certainty": "confirmed",
            "summary": "the runtime cannot find the plugin ptp in /opt/cni/bin",
            "evidence": [log.trim().replace("hunter2", "[redacted]")],
            "fix": null,
        });
        assert_eq!((status, report), (1, json!({"findings": [finding]})));

        let (status, printed, _) = parts(feed(&mut doctor(&[]), "level=fatal msg=\"who knows\"\n"));
        assert!(status == 1 && printed.starts_with("unknown: "), "{printed}");
        assert!(printed.contains("who knows"), "{printed}");
        let (status, printed, _) = parts(feed(&mut doctor(&["--file", "-"]), "all is well\n"));
        assert_eq!((status, printed.as_str()), (0, "No fault found.\n"));
        assert!(outcome(&["--file", "-"]).2.contains("the input is empty"));

        for wrong in [&["--file", "/absent"][..], &["--file", "/"], &["--root", "/"], &[]] {
            let (status, printed, complaint) = outcome(wrong);
            assert!(status == 2 && printed.is_empty() && !complaint.is_empty(), "{wrong:?}");
        }
    });
}

#[test]
fn reads_a_program() {
    sealed(|| {
        assert_eq!(outcome(&["--binary", BERTH]).0, 0);
        assert_eq!(outcome(&["--binary", "/absent"]).0, 2);
        let root = scratch();
        std::fs::copy("/bin/sh", root.join("sh")).unwrap();
        let (status, printed, _) = outcome(&["--binary", "/sh", "--root", root.to_str().unwrap()]);
        assert!(
            status == 1 && printed.starts_with("missing-loader (confirmed): /sh "),
            "{printed}"
        );
    });
}
