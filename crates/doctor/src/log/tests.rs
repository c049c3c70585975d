use std::io::{self, Read};

use berth_fault::Code;

use super::examine;
use crate::catalogue::CATALOGUE;
use crate::{Certainty, Report};

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/cases");
const NOISE: &str =
    "I0408 05:30:12.104218     803 reconciler.go:224] \"Volume attached\" v=\"a\"\n";

struct Case {
    label: String,
    text: String,
}

impl Case {
    fn kind(&self) -> &str {
        self.label.split([' ', ':']).next().unwrap()
    }
}

fn cases() -> Vec<Case> {
    let read = |name: &str| std::fs::read_to_string(format!("{CASES}/{name}")).unwrap();
    let names = std::fs::read_dir(CASES).unwrap().map(|entry| entry.unwrap().file_name());
    let files = names.filter_map(|name| {
        let name = name.to_str()?;
        Some(Case { label: name.split_once("--")?.0.into(), text: read(name) })
    });
    let written = read("written.txt");
    let written = written.split("=== ").filter_map(|case| case.split_once('\n'));
    files
        .chain(written.map(|(label, text)| Case { label: label.into(), text: text.into() }))
        .collect()
}

fn report(input: impl Read) -> Report {
    Report::new(examine(input).unwrap())
}

fn first_code(report: &Report) -> String {
    report.findings().first().map_or("healthy".into(), |finding| finding.code.name())
}

/// Each case of a known fault must give its code after `change`, and so must the others if `all`.
fn check_changed(name: &str, all: bool, change: impl Fn(&str) -> Vec<u8>) {
    let mut wrong = Vec::new();
    for case in cases().iter().filter(|case| all || !["healthy", "unknown"].contains(&case.kind()))
    {
        let report = report(&change(&case.text)[..]);
        if first_code(&report) != case.kind() {
            wrong.push(format!("--- {name}: {}\n{report}", case.label));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.concat());
}

#[test]
fn each_paste_gives_its_finding() {
    let mut wrong = Vec::new();
    for case in cases() {
        let report = report(case.text.as_bytes());
        let (head, words) = case.label.split_once(": ").unwrap_or((&case.label, ""));
        let fits = report.findings().first().is_none_or(|finding| {
            let said = format!("{} {}", finding.summary, finding.fix);
            let suspected = finding.certainty == Certainty::Suspected;
            !head.ends_with(if suspected { " confirmed" } else { " suspected" })
                && (suspected == said.contains("to be sure, run") || finding.code == Code::Unknown)
                && words.split(", ").all(|word| said.contains(word))
                && !finding.evidence.is_empty()
        });
        if first_code(&report) != case.kind() || !fits {
            wrong.push(format!("--- {}\n{report}", case.label));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.concat());
}

#[test]
fn every_kind_has_a_paste() {
    let cases = cases();
    // berth's own kinds take their advice from the message.
    for kind in CATALOGUE.kinds.iter().filter(|kind| !kind.fix.starts_with("{fix")) {
        assert!(cases.iter().any(|case| case.kind() == kind.code.name()), "{:?}", kind.code);
    }
}

fn fold(text: &str, width: usize, margin: &str) -> Vec<u8> {
    let pieces = text.lines().flat_map(|line| line.as_bytes().chunks(width));
    pieces.flat_map(|piece| [margin.as_bytes(), piece, b"\n"].concat()).collect()
}

#[test]
fn lines_may_be_cut_anywhere() {
    for (width, margin) in [(40, ""), (61, "    "), (72, "> "), (80, ""), (133, "│ ")] {
        check_changed(&format!("width {width}"), true, |text| fold(text, width, margin));
    }
}

#[test]
fn lines_may_be_wrapped_at_spaces() {
    for width in [50, 79, 100] {
        check_changed(&format!("width {width}"), true, |text| {
            let (mut wrapped, mut column) = (String::new(), 0);
            for word in text.split_inclusive([' ', '\n']) {
                if column + word.len() > width {
                    wrapped = format!("{}\n", wrapped.trim_end());
                    column = 0;
                }
                wrapped.push_str(word);
                column = if word.ends_with('\n') { 0 } else { column + word.len() };
            }
            wrapped.into()
        });
    }
}

#[test]
fn text_may_be_escaped_again_and_again() {
    let quote = |text: &str| {
        serde_json::to_string(text).unwrap().replace('<', "\\u003c").replace('>', "\\u003e")
    };
    let as_log = |line: &str| format!("{{\"log\":{},\"stream\":\"stderr\"}}\n", quote(line));
    check_changed("whole", false, |text| as_log(&quote(&quote(text))).into());
    check_changed("whole, wrapped", false, |text| fold(&quote(&quote(text)), 97, "  "));
}

#[test]
fn text_may_be_coloured() {
    check_changed("colours", true, |text| {
        text.replace(' ', "\x1b[0m \x1b[1;31m").replace('\n', "\x1b[K\r\n").into()
    });
}

#[test]
fn text_may_be_saved_in_any_way() {
    for mark in ["", "\u{feff}"] {
        let saved = |text: &str| format!("{mark}{}", text.replace('\n', "\r\n"));
        check_changed("UTF-8", true, |text| saved(text).into());
        for order in [u16::to_le_bytes, u16::to_be_bytes] {
            check_changed("UTF-16", true, |text| {
                saved(text).encode_utf16().flat_map(order).collect()
            });
        }
    }
    check_changed("invalid", true, |text| [b"\xc3\x28\xff\0\n", text.as_bytes(), b"\xe2"].concat());
}

#[test]
fn a_paste_may_be_buried_in_noise() {
    let noise = NOISE.repeat(30);
    check_changed("noise", true, |text| [&noise, text, &noise].concat().into());
}

#[test]
fn the_order_of_entries_holds_across_chunks() {
    let failure = "E0101 10:00:01.000000 1 kubelet.go:2] \"Container runtime network not ready\" \
        message=\"cni plugin not initialized\"\n";
    let repair = "I0101 10:00:09.000000 1 kubelet_node_status.go:3] \
        \"Fast updating node status as it just became ready\"\n";
    let chunks = |count: usize| NOISE.repeat(count * super::CHUNK / NOISE.len());
    for (before, between) in [(0, 1), (1, 1), (0, 2), (1, 3)] {
        let is_healthy = |first: &str, second: &str| {
            let log = [&chunks(before), first, &chunks(between), second].concat();
            report(log.as_bytes()).findings().is_empty()
        };
        assert!(is_healthy(failure, repair) && !is_healthy(repair, failure), "{before} {between}");
    }
}

#[test]
fn a_message_is_found_anywhere_in_a_huge_line() {
    let message = &b"error loading seccomp filter: errno 524"[..];
    for before in [8180, 15_350, 65_520, 200_000] {
        let line = io::repeat(b'x').take(before).chain(message).chain(io::repeat(b'y').take(9000));
        let report = report(line);
        assert_eq!(first_code(&report), "bpf-jit-memory-exhausted");
        assert!(report.to_string().len() < 2000, "{report}");
    }
}

#[test]
fn repeats_are_folded_and_every_fault_is_reported() {
    let error = "open /run/flannel/subnet.env: no such file or directory";
    let line = |pod| format!("E0101 10:00:00.0 1 a.go:1] {error} pod=\"a/web-{pod}\"\n");
    let log = (0..500).map(line).collect::<String>() + "$ logs\nFailed to check br_netfilter\n";
    let report = report(log.as_bytes());
    let [cause, symptom] = report.findings() else { panic!("{report}") };
    assert_eq!((cause.code, symptom.code), (Code::BrNetfilterNotLoaded, Code::LeftoverCniConfig));
    assert_eq!(symptom.evidence[1..], ["500 entries of the log are like this"]);
}

#[test]
fn a_known_fault_does_not_hide_an_unknown_one() {
    let codes = |errors: &[&str]| {
        let event = |error| format!("Warning  FailedCreatePodSandBox  failed (add): {error}\n");
        let log: String = errors.iter().map(event).collect();
        let report = report(format!("Normal  AddedInterface\n{log}").as_bytes());
        report.findings().iter().map(|finding| finding.code).collect::<Vec<_>>()
    };
    assert_eq!(codes(&["port not found"]), [Code::CniRepeatedAdd]);
    assert_eq!(codes(&["too cold", "port not found"]), [Code::CniRepeatedAdd, Code::Unknown]);
}

#[test]
fn no_secret_is_quoted_however_the_line_is_cut() {
    let text = r#"http://bob:hunter2@a.test \"password\":\"hunter2\", layer not known pwd=hunter2"#;
    for width in 20..text.len() {
        let report = report(&fold(text, width, "> ")[..]);
        assert_eq!(first_code(&report), "image-store-corrupt-after-power-loss");
        let shown = report.to_string();
        assert!(!shown.contains("hun") && !shown.contains("er2"), "{shown}");
    }
}

#[test]
fn a_fix_that_ends_in_a_command_keeps_its_backtick() {
    let paste = "Failed to pull image \"app\": not found. Fix: load it with `berth image import`\n";
    assert_eq!(report(paste.as_bytes()).findings()[0].fix, "load it with `berth image import`");
}

#[test]
fn an_archive_is_refused() {
    let error = examine(&b"\x1f\x8b\x08\0"[..]).unwrap_err();
    assert!(error.to_string().contains("compressed"), "{error}");
}
