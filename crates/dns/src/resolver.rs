//! From a query's bytes to its response's.

use std::net::IpAddr;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::forward::{Ask, Forwarder};
use crate::quota::Quota;
use crate::wire::{Edns, INTERNET, LARGEST_DATAGRAM, Message, Question, code, flag, kind};
use crate::zone::{Found, Zone};

/// How long a question waits for the zone to be complete.
const ZONE_WAIT: Duration = Duration::from_secs(2);

const MOST_WAITING: usize = 512;

const MOST_ALIASES: usize = 8;

/// What a client without EDNS can take in a datagram.
const PLAIN_DATAGRAM: u16 = 512;

#[derive(Clone, Copy)]
pub(crate) enum Transport {
    Udp,
    Tcp,
}

pub struct Resolver<'a> {
    zone: Option<watch::Receiver<Zone>>,
    forwarder: &'a Forwarder,
    waiting: Quota,
}

impl<'a> Resolver<'a> {
    /// With no zone, it forwards every name.
    pub fn new(zone: Option<watch::Receiver<Zone>>, forwarder: &'a Forwarder) -> Self {
        Self { zone, forwarder, waiting: Quota::new(MOST_WAITING) }
    }

    /// `None` for what is not a query. To answer a response could set two servers off for ever.
    pub(crate) async fn respond(
        &self,
        client: IpAddr,
        transport: Transport,
        bytes: &[u8],
    ) -> Option<Vec<u8>> {
        let query = Message::read(bytes).or_else(|| Message::read_header(bytes));
        let Message { id, flags, question, edns, .. } =
            query.filter(|query| !query.has(flag::RESPONSE))?;
        let dnssec_ok = edns.is_some_and(|edns| edns.dnssec_ok);
        let mut answer = match &question {
            _ if flags & flag::OPCODE != 0 => Message::with_code(code::NOTIMP),
            None => Message::with_code(code::FORMERR),
            _ if edns.is_some_and(|edns| edns.version > 0) => Message::with_code(code::BADVERS),
            Some(Question { kind: kind::AXFR | kind::IXFR, .. }) => {
                Message::with_code(code::REFUSED)
            }
            Some(question) if question.class != INTERNET => Message::with_code(code::REFUSED),
            Some(question) => {
                let question = Question { name: question.name.to_lowercase(), ..*question };
                let checking_disabled = flags & flag::CHECKING_DISABLED != 0;
                self.resolve(client, Ask { question, dnssec_ok, checking_disabled }).await
            }
        };
        shuffle(&mut answer);

        if !dnssec_ok && flags & flag::AUTHENTIC == 0 {
            answer.flags &= !flag::AUTHENTIC;
        }
        let echoed = flags & (flag::OPCODE | flag::RECURSION_DESIRED | flag::CHECKING_DISABLED);
        let flags = answer.flags | echoed | flag::RESPONSE | flag::RECURSION_AVAILABLE;
        let limit = match transport {
            Transport::Udp => {
                let asked = edns.map_or(0, |edns| edns.largest_datagram);
                asked.clamp(PLAIN_DATAGRAM, LARGEST_DATAGRAM)
            }
            Transport::Tcp => u16::MAX,
        };
        let edns = edns.map(|_| Edns::ours(dnssec_ok));
        Some(Message { id, flags, question, edns, ..answer }.write(limit))
    }

    async fn resolve(&self, client: IpAddr, mut ask: Ask) -> Message {
        let mut aliases = Vec::new();
        let mut answer = loop {
            match self.find(client, &ask.question).await {
                Found::Answer(answer) => break answer,
                Found::Elsewhere => break self.forwarder.resolve(client, ask).await,
                Found::Alias(alias, target) if aliases.len() < MOST_ALIASES => {
                    aliases.push(alias);
                    ask.question.name = target;
                }
                Found::Alias(..) | Found::TooEarly => return Message::with_code(code::SERVFAIL),
            }
        };
        if !aliases.is_empty() {
            answer.flags = flag::AUTHORITATIVE;
            answer.answers.splice(..0, aliases);
            // As from CoreDNS: the alias is true, even if nobody can say where it leads.
            if answer.code == code::SERVFAIL {
                answer.code = code::NOERROR;
            }
        }
        answer
    }

    async fn find(&self, client: IpAddr, question: &Question) -> Found {
        let Some(zone) = &self.zone else { return Found::Elsewhere };
        let find = || zone.borrow().find(&question.name, question.kind);
        let found = find();
        if matches!(found, Found::TooEarly)
            && let Some(_share) = self.waiting.take(client)
        {
            _ = timeout(ZONE_WAIT, zone.clone().wait_for(|zone| zone.is_complete)).await;
            return find();
        }
        found
    }
}

/// Most clients take the first record. Aliases keep their order, which glibc depends on.
fn shuffle(answer: &mut Message) {
    let sets = answer.answers.chunk_by_mut(|a, b| a.kind == b.kind && a.name == b.name);
    sets.filter(|set| matches!(set[0].kind, kind::A | kind::AAAA | kind::SRV | kind::MX))
        .for_each(fastrand::shuffle);
}
