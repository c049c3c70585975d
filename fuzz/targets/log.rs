//! Whatever a log file holds, its tail is the end of its whole text.

#![no_main]

use berth_runtime::log::{Reader, Selection};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("0.log");
    std::fs::write(&log, input).unwrap();
    let read = |tail| {
        let mut reader = Reader::open(&log, Selection { tail, since: None }).unwrap();
        let mut text = Vec::new();
        while reader.read(|entry| text.extend_from_slice(entry.text)).unwrap() {}
        text
    };
    let whole = read(None);
    assert!([0, 1, 3].into_iter().all(|lines| whole.ends_with(&read(Some(lines)))));
});
