//! Names that are not the cluster's: asked of the upstream servers, and remembered.

mod cache;
mod exchange;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use futures::future::{LocalBoxFuture, Shared, WeakShared};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{sleep, timeout};

use self::cache::Cache;
use self::exchange::exchange;
use crate::quota::Quota;
use crate::wire::{Message, Question, code, flag};

/// Less than the five seconds that C libraries wait, so that they hear of a failure.
const PATIENCE: Duration = Duration::from_secs(3);

/// How long a server has before the next is asked as well.
const HEAD_START: Duration = Duration::from_millis(400);

/// How long the list of servers is believed.
const LIST_LIFE: Duration = Duration::from_secs(1);

const MOST_WAITING: usize = 512;

/// All that upstream's answer depends on. The name is in lower case.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Ask {
    pub question: Question,
    pub dnssec_ok: bool,
    pub checking_disabled: bool,
}

/// Whoever waits for it drives it, so a client that has stalled holds up nobody else.
type Flight = LocalBoxFuture<'static, Message>;

pub struct Forwarder {
    list_servers: Box<dyn Fn() -> Vec<SocketAddr>>,
    listed: Cell<Option<Instant>>,
    upstream: RefCell<Rc<Upstream>>,
    waiting: Quota,
}

/// One list of servers, and all that has been learnt from them.
#[derive(Default)]
struct Upstream {
    servers: Vec<SocketAddr>,
    /// The server that answered last, which is asked first.
    favourite: Cell<Option<SocketAddr>>,
    cache: RefCell<Cache>,
    /// Those who ask the same share one exchange. That also ends a loop through another forwarder:
    /// the question comes back, waits for itself, and fails.
    in_flight: RefCell<HashMap<Ask, WeakShared<Flight>>>,
}

impl Forwarder {
    /// `list_servers` is called when there is a name to forward, at most once a second.
    pub fn new(list_servers: impl Fn() -> Vec<SocketAddr> + 'static) -> Self {
        Self {
            list_servers: Box::new(list_servers),
            listed: Cell::default(),
            upstream: RefCell::default(),
            waiting: Quota::new(MOST_WAITING),
        }
    }

    pub(crate) async fn resolve(&self, client: IpAddr, ask: Ask) -> Message {
        let now = Instant::now();
        let upstream = self.upstream(now);
        let cached = upstream.cache.borrow().get(&ask, now);
        if let Some(answer) = cached {
            return answer;
        }
        match self.waiting.take(client) {
            Some(_share) => upstream.join_flight(ask).await,
            None => Message::with_code(code::SERVFAIL),
        }
    }

    fn upstream(&self, now: Instant) -> Rc<Upstream> {
        let mut upstream = self.upstream.borrow_mut();
        if self.listed.get().is_none_or(|listed| now - listed >= LIST_LIFE) {
            self.listed.set(Some(now));
            let servers = (self.list_servers)();
            // Other servers, as a VPN brings, may know other names.
            if servers != upstream.servers {
                *upstream = Rc::new(Upstream { servers, ..Upstream::default() });
            }
        }
        upstream.clone()
    }
}

impl Upstream {
    fn join_flight(self: &Rc<Self>, ask: Ask) -> Shared<Flight> {
        let mut in_flight = self.in_flight.borrow_mut();
        in_flight.get(&ask).and_then(WeakShared::upgrade).unwrap_or_else(|| {
            let flight = self.clone().fetch(ask.clone()).boxed_local().shared();
            // Those that every client has given up on.
            in_flight.retain(|_, flight| flight.upgrade().is_some());
            in_flight.extend(flight.downgrade().map(|flight| (ask, flight)));
            flight
        })
    }

    async fn fetch(self: Rc<Self>, ask: Ask) -> Message {
        let mut answer = match timeout(PATIENCE, self.ask_in_turn(&ask)).await {
            Ok(Some(reply)) => {
                Message { flags: reply.flags & flag::AUTHENTIC, question: None, ..reply }
            }
            _ => Message::with_code(code::SERVFAIL),
        };
        self.in_flight.borrow_mut().remove(&ask);
        self.cache.borrow_mut().put(&ask, &mut answer, Instant::now());
        answer
    }

    async fn ask_in_turn(&self, ask: &Ask) -> Option<Message> {
        let mut servers = self.servers.clone();
        servers.sort_by_key(|&server| Some(server) != self.favourite.get());
        let (mut untried, mut attempts) = (servers.into_iter(), FuturesUnordered::new());
        let attempt = async |server| (server, exchange(server, ask).await);
        loop {
            attempts.extend(untried.next().map(&attempt));
            tokio::select! {
                ended = attempts.next() => match ended? {
                    (server, Ok(reply)) => {
                        self.favourite.set(Some(server));
                        return Some(reply);
                    }
                    (server, Err(error)) => {
                        tracing::debug!("cannot ask {server} for {}: {error}", ask.question.name);
                    }
                },
                () = sleep(HEAD_START), if untried.len() > 0 => {}
            }
        }
    }
}
