//! A layer is unpacked or refused, and never reaches outside the store.

#![no_main]

use berth_image::Store;
use ring::digest::{SHA256, digest};

libfuzzer_sys::fuzz_target!(|layer: &[u8]| {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::open(&folder.path().join("store")).unwrap();
    _ = store.import(&archive_of(layer)[..], None);
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 1);
});

/// What `docker save` would write, with the digest that lets `layer` in.
fn archive_of(layer: &[u8]) -> Vec<u8> {
    let id: String = digest(&SHA256, layer).as_ref().iter().map(|b| format!("{b:02x}")).collect();
    let architecture = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
    let root = format!(r#"{{"type": "layers", "diff_ids": ["sha256:{id}"]}}"#);
    let config =
        format!(r#"{{"os": "linux", "architecture": "{architecture}", "rootfs": {root}}}"#);
    let manifest = br#"[{"Config": "config", "RepoTags": ["localhost/f:1"], "Layers": ["layer"]}]"#;

    let mut archive = tar::Builder::new(Vec::new());
    for (name, content) in
        [("manifest.json", &manifest[..]), ("config", config.as_bytes()), ("layer", layer)]
    {
        let mut header = tar::Header::new_gnu();
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, name, content).unwrap();
    }
    archive.into_inner().unwrap()
}
