//! A manifest is accepted or explained.

#![no_main]

use berth_manifest::{arktos, objects, parse};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let plain = parse("fuzz", input).and_then(arktos::convert);
    if let Err(errors) = plain.and_then(|plain| objects(&plain.documents, "default")) {
        assert!(!errors.to_string().is_empty());
    }
});
