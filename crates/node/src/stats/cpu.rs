//! Turns readings of CPU time into rates, with no timer: each question is also a reading.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::summary::CpuStats;

/// How long the first question about something waits for its second reading. It spans a few
/// periods of a CPU limit.
pub const FIRST_WINDOW: Duration = Duration::from_millis(300);

/// However often someone asks, a rate comes to cover at least this long, as the kubelet's does.
const WINDOW: Duration = Duration::from_secs(10);

/// A reading older than this says too little about the present.
const STALE: Duration = Duration::from_secs(90);

#[derive(Default)]
pub struct Rates {
    windows: HashMap<String, Window>,
    met_a_stranger: bool,
}

#[derive(Clone, Copy)]
struct Reading {
    used: Duration,
    at: Instant,
}

struct Window {
    start: Reading,
    /// Becomes the start once it is old enough.
    next: Reading,
}

impl Rates {
    pub fn read(&mut self, id: &str, used: Duration) -> CpuStats {
        CpuStats {
            time: Timestamp::now(),
            usage_nano_cores: self.nano_cores(id, Reading { used, at: Instant::now() }),
            usage_core_nano_seconds: used.as_nanos().try_into().unwrap_or(u64::MAX),
        }
    }

    /// Forgets what no one has asked about lately. True if every reading since the last call had
    /// an earlier one.
    pub fn end_survey(&mut self) -> bool {
        self.windows.retain(|_, window| window.next.at.elapsed() < STALE);
        !std::mem::take(&mut self.met_a_stranger)
    }

    fn nano_cores(&mut self, id: &str, now: Reading) -> u64 {
        let Some(window) = self.windows.get_mut(id).filter(|old| now.at - old.next.at < STALE)
        else {
            self.windows.insert(id.into(), Window { start: now, next: now });
            self.met_a_stranger = true;
            return 0;
        };
        if now.at - window.next.at >= WINDOW {
            window.start = std::mem::replace(&mut window.next, now);
        }
        let (used, span) = (now.used.saturating_sub(window.start.used), now.at - window.start.at);
        (used.as_nanos() * 1_000_000_000 / span.as_nanos().max(1)).try_into().unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_covers_a_recent_window_however_often_it_is_asked_for() {
        let (mut rates, origin) = (Rates::default(), Instant::now());
        let mut millicores = |second, used| {
            let (at, used) = (origin + Duration::from_secs(second), Duration::from_secs(used));
            (rates.nano_cores("web", Reading { used, at }) / 1_000_000, rates.end_survey())
        };
        assert_eq!(millicores(0, 100), (0, false));
        assert_eq!(millicores(1, 101), (1000, true));
        assert_eq!(millicores(10, 110), (1000, true));
        // It has fallen idle.
        assert_eq!(millicores(16, 110), (625, true));
        assert_eq!(millicores(20, 110), (0, true));
        assert_eq!(millicores(500, 300), (0, false));
        assert_eq!(millicores(502, 301), (500, true));
    }
}
