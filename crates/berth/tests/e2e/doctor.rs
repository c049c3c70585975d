//! `berth doctor`: its output and its exit status. Logs and programs are tested here.

mod host;
mod pods;
mod stock;

use std::process::{Command, Stdio};

use berth_rig::{eventually, scratch, sealed};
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

/// The findings of a run with `-o json`, each on one line, and its warnings.
#[track_caller]
fn findings(command: &mut Command) -> (Vec<String>, String) {
    let (status, printed, warnings) = parts(command.args(["-o", "json"]).output().unwrap());
    let report: Value = serde_json::from_str(&printed).unwrap_or_else(|_| panic!("{warnings}"));
    let line = |finding: &Value| {
        let evidence = finding["evidence"].as_array().unwrap().iter();
        let parts = ["code", "certainty", "summary", "fix"].map(|key| &finding[key]);
        Vec::from_iter(parts.into_iter().chain(evidence).map(|it| it.as_str().unwrap())).join(" | ")
    };
    let lines: Vec<_> = report["findings"].as_array().unwrap().iter().map(line).collect();
    assert_eq!(status, i32::from(!lines.is_empty()), "{printed}{warnings}");
    (lines, warnings)
}

/// Waits until there is one finding for each of `expected`, which has its code and then words that
/// it must hold, and no other. Returns the warnings.
#[track_caller]
fn expect(command: impl Fn() -> Command, expected: &[&[&str]]) -> String {
    eventually(&format!("{expected:?}"), || {
        let (found, warnings) = findings(&mut command());
        let is_there = |words: &&[&str]| {
            let has_all = |line: &String| words.iter().all(|word| line.contains(word));
            found.iter().any(|line| line.starts_with(words[0]) && has_all(line))
        };
        match found.len() == expected.len() && expected.iter().all(is_there) {
            true => Ok(warnings),
            false => Err(format!("\n{}\n{warnings}", found.join("\n"))),
        }
    })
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
