//! Whatever is pasted, the doctor's report is the same in chunks of any size, and safe to print.

#![no_main]

use std::io::Read;

use berth_doctor::{Report, log};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Ok(findings) = log::examine(input) else { return };
    let (first, second) = input.split_at(input.len() / 2);
    assert_eq!(log::examine(first.chain(second)).unwrap(), findings);
    let report = Report::new(findings).to_string();
    assert!(!report.contains(|letter: char| letter.is_control() && letter != '\n'));
});
