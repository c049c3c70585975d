//! An image's `STOPSIGNAL`, by name or number.

/// From 1 on, as x86-64 and arm64 number them.
const NAMES: &str = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM STKFLT \
    CHLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO PWR SYS";

const TERM: i32 = 15;

/// As glibc has them, which keeps the kernel's first two for itself.
const REAL_TIME: [(&str, i32); 2] = [("RTMIN", 34), ("RTMAX", 64)];

/// SIGTERM's, if there is no such signal.
pub fn number(signal: Option<&str>) -> i32 {
    let name = signal.unwrap_or_default().to_uppercase();
    let name = name.trim_start_matches("SIG");
    let named =
        NAMES.split(' ').zip(1..).find(|&(known, _)| known == name).map(|(_, number)| number);
    let real_time = REAL_TIME.iter().find_map(|&(base, number)| match name.strip_prefix(base)? {
        "" => Some(number),
        offset => number.checked_add(offset.parse().ok()?),
    });
    named
        .or(real_time)
        .or(name.parse().ok())
        .filter(|number| (1..=64).contains(number))
        .unwrap_or(TERM)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_names_numbers_and_real_time_offsets() {
        let written = ["SIGQUIT", "winch", "37", "SIGRTMIN+3", "RTMAX-1", "SIGNONE", "99"];
        assert_eq!(written.map(|signal| number(Some(signal))), [3, 28, 37, 37, 63, 15, 15]);
        assert_eq!(number(None), 15);
    }
}
