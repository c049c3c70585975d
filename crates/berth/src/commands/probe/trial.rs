//! What `berth check` has a pod try, and how the pod says what happened. It draws no conclusions.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::Duration;

use futures::future::join_all;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;

use super::echo::Flow;
pub use super::echo::log_line;
use super::{fetch, in_time, insist};

#[derive(clap::Args)]
pub struct Args {
    /// Keep trying each for this many milliseconds
    #[arg(long)]
    patience: u64,
    /// Each as JSON
    trials: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Trial {
    /// A TCP connection opens.
    Connect(SocketAddrV4),
    /// The same, or it is refused, which also shows that the packets get there.
    Reach(SocketAddrV4),
    /// The pod named `server` answers over HTTP.
    Fetch {
        target: SocketAddrV4,
        server: String,
    },
    /// A datagram comes back. A `full` one is as large as this pod's MTU.
    Echo {
        target: SocketAddrV4,
        label: String,
        full: bool,
    },
    /// A datagram does not come back. It is tried after all the others.
    Silence(SocketAddrV4),
    Resolve {
        name: String,
        address: Ipv4Addr,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    Passed,
    /// An answer came, but not the right one.
    Wrong,
    /// No answer came, or only a refusal.
    Lost,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub ending: Ending,
    /// What was tried and, unless it passed, what came of it.
    pub account: String,
}

/// Prints one line: a JSON list with the outcome of each trial, in their order.
pub async fn run(args: Args) -> anyhow::Result<()> {
    let trials = args.trials.iter().map(|text| serde_json::from_str(text));
    let trials: Vec<Trial> = trials.collect::<Result<_, _>>()?;
    let patience = Duration::from_millis(args.patience);
    // Silence proves nothing until the network has had its chance to come up.
    let mut outcomes = Vec::new();
    for is_last in [false, true] {
        let round = (trials.iter().enumerate())
            .filter(|(_, trial)| matches!(trial, Trial::Silence(_)) == is_last)
            .map(async |(index, trial)| (index, trial.make(patience).await));
        outcomes.extend(join_all(round).await);
    }
    outcomes.sort_by_key(|(index, _)| *index);
    let outcomes: Vec<Outcome> = outcomes.into_iter().map(|(_, outcome)| outcome).collect();
    println!("{}", serde_json::to_string(&outcomes)?);
    Ok(())
}

impl Trial {
    async fn make(&self, patience: Duration) -> Outcome {
        let (tried, result) = match self {
            Self::Connect(target) => {
                let connected = insist(patience, || in_time(TcpStream::connect(target))).await;
                (format!("TCP to {target}"), connected.map(drop))
            }
            Self::Reach(target) => {
                let reach = async || match in_time(TcpStream::connect(target)).await {
                    Err(error) if error.kind() != ErrorKind::ConnectionRefused => Err(error),
                    _ => Ok(()),
                };
                (format!("TCP to {target}"), insist(patience, &reach).await)
            }
            Self::Fetch { target, server } => {
                let greeted = insist(patience, || in_time(greet(*target, server))).await;
                (format!("HTTP to {target}"), greeted)
            }
            Self::Echo { target, label, full: false } => {
                (format!("UDP to {target}"), insist(patience, || echo(*target, label, 0)).await)
            }
            Self::Echo { target, label, full: true } => echo_full(*target, label, patience).await,
            Self::Silence(target) => {
                let silent = async || match echo(*target, "", 0).await {
                    Ok(()) => Err(wrong("it was answered".into())),
                    Err(_) => Ok(()),
                };
                (format!("UDP to {target}"), insist(patience, &silent).await)
            }
            Self::Resolve { name, address } => {
                let resolved = insist(patience, || in_time(resolve(name, *address))).await;
                (format!("looking up {name} at {}", nameservers()), resolved)
            }
        };
        let Err(error) = result else { return Outcome { ending: Ending::Passed, account: tried } };
        let ending = match error.kind() {
            ErrorKind::InvalidData => Ending::Wrong,
            _ => Ending::Lost,
        };
        Outcome { ending, account: format!("{tried}: {error}") }
    }
}

fn wrong(what: String) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

async fn greet(target: SocketAddrV4, server: &str) -> io::Result<()> {
    match fetch(&target.to_string()).await? {
        body if body.starts_with(&format!("Hello from {server} ")) => Ok(()),
        body => Err(wrong(format!("{server} did not answer, but another: {:.60}", body.trim()))),
    }
}

/// Each on a new flow, which no earlier one's conntrack entry can help or hinder.
async fn echo(target: SocketAddrV4, label: &str, size: usize) -> io::Result<()> {
    in_time(Flow::to(target).await?.exchange(label, size)).await
}

async fn echo_full(
    target: SocketAddrV4,
    label: &str,
    patience: Duration,
) -> (String, io::Result<()>) {
    let (mtu, flow) = match Flow::to(target).await.and_then(|flow| Ok((flow.mtu()?, flow))) {
        Ok(opened) => opened,
        Err(error) => return (format!("UDP to {target}"), Err(error)),
    };
    let mut result = insist(patience, || echo(target, label, mtu)).await;
    if let Err(error) = &result
        && let Some(size) = flow.largest(mtu).await
    {
        let text = format!("{error}, and the largest packet that comes back has {size} bytes");
        result = Err(io::Error::new(error.kind(), text));
    }
    (format!("a packet of {mtu} bytes to {target}"), result)
}

/// Through the C library and its search path, as an application would.
async fn resolve(name: &str, expected: Ipv4Addr) -> io::Result<()> {
    match tokio::net::lookup_host((name, 0)).await {
        Ok(found) => match found.map(|address| address.ip()).collect::<Vec<_>>() {
            found if found == [expected] => Ok(()),
            found => Err(wrong(format!("the answer is {found:?}, not {expected}"))),
        },
        // The standard library keeps only the words of `getaddrinfo`'s error.
        Err(error) if error.to_string().contains("Temporary failure") => Err(error),
        Err(error) => Err(wrong(error.to_string())),
    }
}

fn nameservers() -> String {
    let text = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let servers = text.lines().filter_map(|line| line.strip_prefix("nameserver"));
    servers.map(str::trim).collect::<Vec<_>>().join(" and ")
}
