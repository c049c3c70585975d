//! An image reference reads back as itself.

#![no_main]

use berth_image::Reference;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(reference) = text.parse::<Reference>() {
        assert_eq!(reference.to_string().parse().ok(), Some(reference));
    }
});
