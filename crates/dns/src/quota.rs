//! A limit on something that clients share, of which no one client can take all.

use std::cell::RefCell;
use std::collections::HashMap;
use std::net::IpAddr;

pub struct Quota {
    limit: usize,
    held: RefCell<HashMap<IpAddr, usize>>,
}

pub struct Share<'a>(&'a Quota, IpAddr);

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self { limit, held: RefCell::default() }
    }

    /// `None` once the client holds as much as is still free.
    pub fn take(&self, client: IpAddr) -> Option<Share<'_>> {
        let mut held = self.held.borrow_mut();
        let free = self.limit - held.values().sum::<usize>();
        if held.get(&client).copied().unwrap_or_default() >= free {
            return None;
        }
        *held.entry(client).or_default() += 1;
        Some(Share(self, client))
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut held = self.0.held.borrow_mut();
        if let Some(count) = held.remove(&self.1).filter(|&count| count > 1) {
            held.insert(self.1, count - 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greedy_client_leaves_room_for_the_next() {
        let quota = Quota::new(8);
        let grab = |client| -> Vec<_> {
            std::iter::from_fn(|| quota.take([10, 0, 0, client].into())).collect()
        };
        let held = [1, 2, 3, 4, 5].map(grab);
        assert_eq!(held.each_ref().map(Vec::len), [4, 2, 1, 1, 0]);
        drop(held);
        assert!(quota.held.borrow().is_empty());
    }
}
