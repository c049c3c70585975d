//! Address blocks with holes, as the disjoint ranges that the kernel insists on.

use std::fmt;
use std::net::Ipv4Addr;

use ipnet::Ipv4Net;

/// First and last addresses, in order. No two ranges overlap or touch.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blocks(Vec<(Ipv4Addr, Ipv4Addr)>);

impl Blocks {
    /// The union of `blocks`, each less its own exceptions. One block may fill another's hole.
    pub fn new(blocks: impl IntoIterator<Item = (Ipv4Net, Vec<Ipv4Net>)>) -> Self {
        let mut pieces: Vec<_> =
            blocks.into_iter().flat_map(|(block, except)| subtract(block, &except)).collect();
        pieces.sort_unstable();
        pieces.dedup_by(|(first, last), (_, kept_last)| {
            let joins = first.to_bits().saturating_sub(1) <= kept_last.to_bits();
            if joins {
                *kept_last = (*kept_last).max(*last);
            }
            joins
        });
        Self(pieces)
    }

    pub fn contains(&self, address: Ipv4Addr) -> bool {
        self.0.iter().any(|&(first, last)| (first..=last).contains(&address))
    }

    pub fn ranges(&self) -> &[(Ipv4Addr, Ipv4Addr)] {
        &self.0
    }
}

impl From<Ipv4Addr> for Blocks {
    fn from(address: Ipv4Addr) -> Self {
        Self(vec![(address, address)])
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges: Vec<_> = self.0.iter().map(|(first, last)| format!("{first}-{last}")).collect();
        f.write_str(&ranges.join(","))
    }
}

fn subtract(block: Ipv4Net, except: &[Ipv4Net]) -> Vec<(Ipv4Addr, Ipv4Addr)> {
    let mut holes: Vec<_> = except.iter().map(|hole| (hole.network(), hole.broadcast())).collect();
    holes.sort_unstable();
    let (mut next, end) = (block.network(), block.broadcast());
    let mut pieces = Vec::new();
    for (first, last) in holes.into_iter().filter(|&(first, _)| first <= end) {
        if first > next {
            pieces.push((next, (first.to_bits() - 1).into()));
        }
        if last >= end {
            return pieces;
        }
        next = next.max((last.to_bits() + 1).into());
    }
    pieces.push((next, end));
    pieces
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each block is followed by its exceptions.
    #[track_caller]
    fn check(blocks: &[&str], expected: &str) {
        let blocks = Blocks::new(blocks.iter().map(|block| {
            let mut nets = block.split(' ').map(|net| net.parse().unwrap());
            (nets.next().unwrap(), nets.collect())
        }));
        assert_eq!(format!("{blocks:?}"), expected);
    }

    #[test]
    fn exceptions_make_holes() {
        check(&["1.0.0.9/24"], "1.0.0.0-1.0.0.255");
        check(&["1.0.0.0/24 1.0.0.0/24"], "");
        check(&["1.0.0.0/24 1.0.0.0/8"], "");
        check(&["1.0.0.0/24 0.0.0.0/8 2.0.0.0/8"], "1.0.0.0-1.0.0.255");
        check(&["1.0.0.0/24 1.0.0.9/32 1.0.0.8/29"], "1.0.0.0-1.0.0.7,1.0.0.16-1.0.0.255");
        check(&["0.0.0.0/0 0.0.0.0/32 255.255.255.255/32"], "0.0.0.1-255.255.255.254");
    }

    #[test]
    fn blocks_that_overlap_or_touch_are_joined() {
        check(&["1.0.1.0/24", "1.0.0.0/24", "1.0.0.7/32"], "1.0.0.0-1.0.1.255");
        check(&["0.0.0.0/0 1.0.0.0/8", "1.0.0.0/8"], "0.0.0.0-255.255.255.255");
        check(&["1.0.0.0/24 1.0.0.0/25", "1.0.0.0/32"], "1.0.0.0-1.0.0.0,1.0.0.128-1.0.0.255");
    }
}
