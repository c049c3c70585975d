//! The forwarder and the server, on real sockets, with upstream servers of the tests' own.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use berth_rig::sealed;
use futures::future::join_all;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;

use super::*;
use crate::Resolver;
use crate::server::{read_frame, write_frame};
use crate::wire::{INTERNET, Record, kind};
use crate::zone::tests::{query, show, zone};

const CLIENT: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);

fn on_a_sealed_host(test: impl Future<Output = ()>) {
    let runtime = || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    sealed(|| runtime().block_on(test));
}

fn ask(text: &str) -> Ask {
    Ask { question: query(text).question.unwrap(), dnssec_ok: false, checking_disabled: false }
}

fn address(last: u8) -> SocketAddr {
    ([127, 0, 0, last], 53).into()
}

fn record(kind: u16, ttl: u32, data: &[u8]) -> Record {
    Record { name: "a.test".parse().unwrap(), kind, class: INTERNET, ttl, data: data.into() }
}

/// With the addresses 192.0.2.1 to 192.0.2.`count`.
fn reply(query: &Message, count: u8) -> Message {
    let answers = (1..=count).map(|last| record(kind::A, 300, &[192, 0, 2, last])).collect();
    Message { flags: flag::RESPONSE, answers, ..query.clone() }
}

fn failure(query: &Message, code: u16) -> Message {
    Message { code, ..reply(query, 0) }
}

/// Sends all that `replies` gives over UDP, and the first of it over TCP. Returns a count of the
/// queries that it has had, in which a repeated datagram counts once.
async fn upstream(last: u8, replies: fn(&Message) -> Vec<Message>) -> impl Fn() -> usize {
    let udp = UdpSocket::bind(address(last)).await.unwrap();
    let tcp = TcpListener::bind(address(last)).await.unwrap();
    let asked = Arc::new(Mutex::new(std::collections::HashSet::new()));
    let log = asked.clone();
    tokio::spawn(async move {
        let mut bytes = [0; 512];
        while let Ok((length, client)) = udp.recv_from(&mut bytes).await {
            let query = Message::read(&bytes[..length]).unwrap();
            log.lock().unwrap().insert((query.id, client, query.question.clone()));
            for reply in replies(&query) {
                udp.send_to(&reply.write(512), client).await.unwrap();
            }
        }
    });
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = tcp.accept().await {
            let query = Message::read(&read_frame(&mut stream, 512).await.unwrap()).unwrap();
            write_frame(&mut stream, &replies(&query)[0].write(u16::MAX)).await.unwrap();
        }
    });
    move || asked.lock().unwrap().len()
}

fn forwarder(lasts: &'static [u8]) -> Forwarder {
    Forwarder::new(|| lasts.iter().copied().map(address).collect())
}

#[test]
fn a_question_is_asked_once_however_many_ask_it() {
    on_a_sealed_host(async {
        let asked = upstream(1, |query| vec![reply(query, 1)]).await;
        let forwarder = forwarder(&[1]);
        for _ in 0..2 {
            let answers = join_all((0..50).map(|_| forwarder.resolve(CLIENT, ask("A a.test"))));
            assert!(answers.await.iter().all(|answer| show(answer) == "192.0.2.1"));
        }
        assert_eq!(asked(), 1);
        forwarder.resolve(CLIENT, Ask { dnssec_ok: true, ..ask("A a.test") }).await;
        assert_eq!(asked(), 2);

        let mut stalled = Box::pin(forwarder.resolve(CLIENT, ask("A b.test")));
        assert!((&mut stalled).now_or_never().is_none());
        assert_eq!(show(&forwarder.resolve(CLIENT, ask("A b.test")).await), "192.0.2.1");
        assert_eq!(asked(), 3);
    });
}

#[test]
fn servers_that_are_down_silent_or_unwilling_are_passed_over() {
    on_a_sealed_host(async {
        let _silent = upstream(2, |_| Vec::new()).await;
        let _unwilling = upstream(3, |query| vec![failure(query, code::REFUSED)]).await;
        let _good = upstream(4, |query| vec![reply(query, 1)]).await;
        let all = forwarder(&[1, 2, 3, 4]);
        assert_eq!(show(&all.resolve(CLIENT, ask("A a.test")).await), "192.0.2.1");
        assert_eq!(all.upstream.borrow().favourite.get(), Some(address(4)));
        for servers in [&[][..], &[1, 3], &[2]] {
            assert_eq!(
                show(&forwarder(servers).resolve(CLIENT, ask("A a.test")).await),
                "SERVFAIL"
            );
        }
        let closed = exchange(address(1), &ask("A a.test")).await.unwrap_err();
        assert_eq!(closed.kind(), std::io::ErrorKind::ConnectionRefused);
    });
}

#[test]
fn an_exchange_outlasts_strays_old_servers_and_truncation() {
    on_a_sealed_host(async {
        let _strays = upstream(1, |asked| {
            let other = Message { question: query("A b.test").question, ..reply(asked, 2) };
            let stale = Message { id: !asked.id, ..reply(asked, 2) };
            vec![other, stale, asked.clone(), reply(asked, 1)]
        })
        .await;
        let _old = upstream(2, |query| match query.edns {
            Some(_) => vec![Message { question: None, ..failure(query, code::FORMERR) }],
            None => vec![reply(query, 2)],
        })
        .await;
        let _wordy = upstream(3, |query| vec![reply(query, 200)]).await;
        for (last, count) in [(1, 1), (2, 2), (3, 200)] {
            let answer = exchange(address(last), &ask("A a.test")).await.unwrap();
            assert_eq!(answer.answers.len(), count);
        }
    });
}

#[test]
fn the_cache_keeps_an_answer_no_longer_than_it_may() {
    let a = |ttl| vec![record(kind::A, ttl, &[0; 4])];
    let soa = |minimum: u32| vec![record(kind::SOA, 20, &minimum.to_be_bytes())];
    for (code, answers, authorities, life) in [
        (code::NOERROR, a(300), vec![], 30),
        (code::NOERROR, [a(9), a(7)].concat(), vec![], 7),
        (code::NOERROR, a(0), vec![], 0),
        (code::NOERROR, vec![], soa(900), 20),
        (code::NXDOMAIN, vec![], soa(5), 5),
        (code::NXDOMAIN, a(9), vec![], 0),
        (code::SERVFAIL, vec![], vec![], 2),
    ] {
        let (mut cache, ask, start) = (Cache::default(), ask("A a.test"), Instant::now());
        cache.put(&ask, &mut Message { code, answers, authorities, ..<_>::default() }, start);
        let at = |age| cache.get(&ask, start + Duration::from_secs(age));
        let kept: Vec<_> = (0..60).filter_map(at).collect();
        assert_eq!(kept.len(), life);
        let last_ttl = kept.last().and_then(|last| last.records().map(|it| it.ttl).min());
        assert!(last_ttl.is_none_or(|ttl| ttl == 1), "{last_ttl:?}");
    }
}

#[test]
fn the_cache_forgets_the_oldest_when_it_is_full() {
    let (mut cache, now) = (Cache::default(), Instant::now());
    let asks: Vec<_> = (0..1000).map(|index| ask(&format!("TXT {index}.test"))).collect();
    let mut answer = Message { answers: vec![record(kind::TXT, 9, &[0; 8192])], ..<_>::default() };
    asks.iter().for_each(|ask| cache.put(ask, &mut answer, now));
    let kept = asks.iter().skip_while(|ask| cache.get(ask, now).is_none()).count();
    assert!((120..=256).contains(&kept), "{kept}");
}

#[test]
fn the_clusters_names_are_served_past_rubbish_and_a_silent_upstream() {
    on_a_sealed_host(async {
        let _silent = upstream(2, |_| Vec::new()).await;
        let (zone, forwarder) = (watch::Sender::new(zone()), forwarder(&[2]));
        let resolver = Resolver::new(Some(zone.subscribe()), &forwarder);
        let udp = UdpSocket::bind(address(1)).await.unwrap();
        let server = crate::serve(&resolver, udp, TcpListener::bind(address(1)).await.unwrap());
        let (slow, own) = (query("A a.test").write(512), query("A web.shop.svc.~").write(512));
        let client = async {
            let (udp, mut bytes) = (UdpSocket::bind("127.0.0.1:0").await.unwrap(), [0; 512]);
            for datagram in [&[][..], &[0xff; 5000], &own] {
                udp.send_to(datagram, address(1)).await.unwrap();
            }
            let length = udp.recv(&mut bytes).await.unwrap();
            assert_eq!(show(&Message::read(&bytes[..length]).unwrap()), "10.96.0.5");

            let mut boastful = TcpStream::connect(address(1)).await.unwrap();
            boastful.write_all(&[0xff, 0xff]).await.unwrap();
            assert!(read_frame(&mut boastful, 512).await.is_err());

            let mut tcp = TcpStream::connect(address(1)).await.unwrap();
            write_frame(&mut tcp, &slow).await.unwrap();
            write_frame(&mut tcp, &own).await.unwrap();
            tcp.shutdown().await.unwrap();
            let mut responses = Vec::new();
            while let Ok(frame) = read_frame(&mut tcp, 512).await {
                responses.push(show(&Message::read(&frame).unwrap()));
            }
            assert_eq!(responses, ["10.96.0.5", "SERVFAIL"]);
        };
        tokio::select! {
            never = server => match never {},
            () = client => {}
        }
    });
}
