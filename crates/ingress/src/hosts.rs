//! What the rules and the certificates of an Ingress mean by a host.

use std::collections::HashMap;

/// The key for what applies to every host.
pub const ANY: &str = "";

/// The entries for `host`, best first: its own, its wildcard's, and that of [`ANY`].
pub fn matching<'a, T>(entries: &'a HashMap<String, T>, host: &str) -> [Option<&'a T>; 3] {
    let host = host.split(':').next().unwrap_or_default();
    let host = host.trim_end_matches('.').to_ascii_lowercase();
    // A wildcard stands for exactly one label.
    let parent = host.split_once('.').filter(|(label, _)| !label.is_empty());
    let wildcard = parent.and_then(|(_, parent)| entries.get(&format!("*.{parent}")));
    [entries.get(&host), wildcard, entries.get(ANY)]
}
