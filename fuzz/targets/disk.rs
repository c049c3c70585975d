//! Any file is judged without a panic, and a qcow2 file that passes names no other file.

#![no_main]

use berth_vm::disk::{self, Format};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    disk::is_disk(bytes);
    let boots = disk::inspect(file.path()).is_ok();
    let Ok(base) = disk::inspect_data(file.path()) else { return assert!(!boots) };
    if base.format == Format::Qcow2 {
        let byte = |at| bytes.get(at).copied().unwrap_or(0);
        assert!((8..16).all(|at| byte(at) == 0), "it has a backing file");
        assert!(byte(7) == 2 || byte(79) & 4 == 0, "it has a data file");
    }
});
