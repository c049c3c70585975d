//! The parts of an error message that deal with what the user typed.

/// The candidate that `typed` most likely stands for, if any is close.
pub(crate) fn nearest<'a>(
    typed: &str,
    candidates: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    const LONGEST_TYPO: usize = 64;
    if typed.len() > LONGEST_TYPO || !typed.is_ascii() {
        return None;
    }
    let typed = typed.to_lowercase().replace(['_', '-'], "");
    let distance = |candidate: &str| {
        let candidate = candidate.to_lowercase();
        let edits = strsim::osa_distance(&typed, &candidate);
        let (short, long) = (typed.len().min(candidate.len()), typed.len().max(candidate.len()));
        // `environment` for `env`, or `liveness` for `livenessProbe`.
        let shares_stem = short >= 3 && edits == long - short && {
            typed.starts_with(&candidate) || candidate.starts_with(&typed)
        };
        (edits <= (long / 3).max(1) || shares_stem).then_some(edits)
    };
    let scored = candidates.into_iter().filter_map(|word| Some((distance(word)?, word)));
    scored.min_by_key(|&(edits, _)| edits).map(|(_, word)| word)
}

/// `; did you mean "x"?`, or nothing if no candidate is close.
pub fn did_you_mean<'a>(typed: &str, candidates: impl IntoIterator<Item = &'a str>) -> String {
    nearest(typed, candidates).map(|word| format!("; did you mean {word:?}?")).unwrap_or_default()
}

/// The user's text in quotes, made safe to print on one line.
pub fn quoted(text: &str) -> String {
    const SHOWN: usize = 80;
    match text.char_indices().nth(SHOWN) {
        Some((end, _)) => format!("{:?}...", &text[..end]),
        None => format!("{text:?}"),
    }
}
