//! One question to one upstream server.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use tokio::net::{TcpStream, UdpSocket};
use tokio::time::timeout;

use super::Ask;
use crate::server::{read_frame, write_frame};
use crate::wire::{Edns, Message, code, flag};

const RESEND: Duration = Duration::from_secs(1);

/// More than we ask for, since some servers take no notice.
const DATAGRAM: usize = 4096;

/// Waits for ever if the server is silent.
pub async fn exchange(server: SocketAddr, ask: &Ask) -> io::Result<Message> {
    let checking = if ask.checking_disabled { flag::CHECKING_DISABLED } else { 0 };
    let mut query = Message {
        id: u16::from_ne_bytes(berth_state::random()),
        flags: flag::RECURSION_DESIRED | flag::AUTHENTIC | checking,
        question: Some(ask.question.clone()),
        edns: Some(Edns::ours(ask.dnssec_ok)),
        ..Message::default()
    };
    let mut reply = over_udp(server, &query).await?;
    if reply.code == code::FORMERR {
        // The server is older than EDNS.
        query.edns = None;
        reply = over_udp(server, &query).await?;
    }
    if reply.has(flag::TRUNCATED) {
        reply = over_tcp(server, &query).await?;
    }
    match reply.code {
        code::NOERROR | code::NXDOMAIN => Ok(reply),
        code => Err(io::Error::other(format!("it answered with the code {code}"))),
    }
}

/// Each exchange has its own socket, so a forger must guess the kernel's port as well as the id.
async fn over_udp(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let any: IpAddr =
        if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).await?;
    socket.connect(server).await?;
    loop {
        socket.send(&query.write(u16::MAX)).await?;
        if let Ok(reply) = timeout(RESEND, receive(&socket, query)).await {
            return reply;
        }
    }
}

async fn receive(socket: &UdpSocket, query: &Message) -> io::Result<Message> {
    let mut buffer = vec![0; DATAGRAM];
    loop {
        let length = socket.recv(&mut buffer).await?;
        let bytes = &buffer[..length];
        match Message::read_question(bytes).filter(|reply| answers(reply, query)) {
            Some(reply) if reply.has(flag::TRUNCATED) => return Ok(reply),
            Some(_) => return Message::read(bytes).ok_or_else(malformed),
            None => {}
        }
    }
}

async fn over_tcp(server: SocketAddr, query: &Message) -> io::Result<Message> {
    let mut stream = TcpStream::connect(server).await?;
    write_frame(&mut stream, &query.write(u16::MAX)).await?;
    let reply = Message::read(&read_frame(&mut stream, u16::MAX).await?);
    reply.filter(|reply| answers(reply, query)).ok_or_else(malformed)
}

fn answers(reply: &Message, query: &Message) -> bool {
    let same_question = match (&reply.question, &query.question) {
        (Some(theirs), Some(ours)) => {
            (&theirs.name.to_lowercase(), theirs.kind, theirs.class)
                == (&ours.name, ours.kind, ours.class)
        }
        // A server that cannot read or will not serve a question need not repeat it.
        _ => ![code::NOERROR, code::NXDOMAIN].contains(&reply.code),
    };
    reply.id == query.id && reply.has(flag::RESPONSE) && same_question
}

fn malformed() -> io::Error {
    io::Error::other("its answer is malformed")
}
