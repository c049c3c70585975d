//! Keeps the list of the API servers that a relay should use.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Duration;

use futures::future::join_all;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::Hosts;
use crate::api::{Api, Caller};

const PERIOD: Duration = Duration::from_secs(2);
const LIMIT: Duration = Duration::from_secs(3);

/// One slow answer is no reason to cut a server's connections.
const STRIKES: u8 = 2;

/// Those of `known` that are ready, in the same order, or all of them while none is.
pub fn healthy(caller: Caller, known: watch::Receiver<Vec<SocketAddr>>) -> Hosts {
    let (list, hosts) = watch::channel(known.borrow().clone());
    tokio::spawn(async move {
        let mut watched = HashMap::<SocketAddr, (Api, u8)>::new();
        while !list.is_closed() {
            let all = known.borrow().clone();
            watched.retain(|server, _| all.contains(server));
            // With one server there is no choice to make.
            for &server in all.iter().filter(|_| all.len() > 1) {
                if !watched.contains_key(&server) {
                    watched.extend(caller.api(server).map(|api| (server, (api, 0))));
                }
            }
            join_all(watched.values_mut().map(|(api, strikes)| async {
                let is_ready = timeout(LIMIT, api.seems_ready()).await.unwrap_or(false);
                *strikes = if is_ready { 0 } else { strikes.saturating_add(1) };
            }))
            .await;
            let strikes =
                |server: &SocketAddr| watched.get(server).map_or(0, |(_, strikes)| *strikes);
            let usable = usable(all, strikes);
            if *list.borrow() != usable {
                tracing::info!("the API servers in use are now {usable:?}");
                list.send_replace(usable);
            }
            sleep(PERIOD).await;
        }
    });
    Hosts::Servers(hosts)
}

fn usable(all: Vec<SocketAddr>, strikes: impl Fn(&SocketAddr) -> u8) -> Vec<SocketAddr> {
    let ready: Vec<_> = all.iter().copied().filter(|server| strikes(server) < STRIKES).collect();
    if ready.is_empty() { all } else { ready }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_is_left_out_after_two_failures_unless_all_are() {
        let check = |strikes: [u8; 3]| {
            let all = (0..3).map(|port| SocketAddr::from(([10, 0, 0, 1], port))).collect();
            let kept = usable(all, |server| strikes[usize::from(server.port())]);
            kept.iter().map(SocketAddr::port).collect::<Vec<_>>()
        };
        assert_eq!(check([1, 0, 2]), [0, 1]);
        assert_eq!(check([9, 2, 2]), [0, 1, 2]);
    }
}
