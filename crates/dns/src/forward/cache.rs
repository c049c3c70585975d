//! Upstream's answers, for as long as they may be repeated.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Ask;
use crate::wire::{Message, Record, code, kind};

/// As kubeadm sets it.
const LONGEST_TTL: u32 = 30;

/// Long enough for a C library's immediate retries.
const FAILURE_TTL: u32 = 2;

/// Bytes in each of the two generations.
const GENERATION: usize = 1 << 20;

/// When the young generation is full it becomes the old one, and what was old is forgotten.
#[derive(Default)]
pub struct Cache {
    young: HashMap<Ask, Entry>,
    old: HashMap<Ask, Entry>,
    young_bytes: usize,
}

struct Entry {
    answer: Box<Message>,
    stored: Instant,
    life: Duration,
}

impl Cache {
    pub fn get(&self, ask: &Ask, now: Instant) -> Option<Message> {
        let entry = self.young.get(ask).or_else(|| self.old.get(ask))?;
        let age = Some(now - entry.stored).filter(|&age| age < entry.life)?;
        let age = u32::try_from(age.as_secs()).ok()?;
        let mut answer = Message::clone(&entry.answer);
        answer.records_mut().for_each(|record| record.ttl = record.ttl.saturating_sub(age));
        Some(answer)
    }

    /// Lowers the answer's TTLs to what later clients will be told.
    pub fn put(&mut self, ask: &Ask, answer: &mut Message, now: Instant) {
        answer.records_mut().for_each(|record| record.ttl = record.ttl.min(LONGEST_TTL));
        for record in answer.authorities.iter_mut().filter(|record| record.kind == kind::SOA) {
            let for_denials = record.data.last_chunk().copied().map_or(0, u32::from_be_bytes);
            record.ttl = record.ttl.min(for_denials);
        }
        let (life, bytes) = (life(answer), size(ask, answer));
        if life == 0 || bytes > GENERATION / 16 {
            return;
        }
        if self.young_bytes + bytes > GENERATION {
            (self.old, self.young_bytes) = (std::mem::take(&mut self.young), 0);
        }
        let life = Duration::from_secs(life.into());
        let entry = Entry { answer: answer.clone().into(), stored: now, life };
        let replaced = self.young.insert(ask.clone(), entry);
        self.young_bytes += bytes;
        self.young_bytes -= replaced.map_or(0, |replaced| size(ask, &replaced.answer));
    }
}

fn life(answer: &Message) -> u32 {
    let is_denial = answer.code == code::NXDOMAIN || answer.answers.is_empty();
    match answer.code {
        code::SERVFAIL => FAILURE_TTL,
        // Only an SOA says how long a denial holds (RFC 2308).
        _ if is_denial && !answer.authorities.iter().any(|record| record.kind == kind::SOA) => 0,
        _ => answer.records().map(|record| record.ttl).min().unwrap_or_default(),
    }
}

fn size(ask: &Ask, answer: &Message) -> usize {
    let record =
        |record: &Record| size_of::<Record>() + record.name.as_bytes().len() + record.data.len();
    let fixed = size_of::<(Ask, Entry, Message)>() + ask.question.name.as_bytes().len();
    fixed + answer.records().map(record).sum::<usize>()
}
