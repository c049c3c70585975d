//! A manifest is accepted or explained.

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let documents = berth_manifest::parse("fuzz", input);
    if let Err(errors) =
        documents.and_then(|documents| berth_manifest::objects(&documents, "default"))
    {
        assert!(!errors.to_string().is_empty());
    }
});
