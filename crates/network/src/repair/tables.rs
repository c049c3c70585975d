//! Hears when another program changes one of the tag's nftables tables.
//!
//! The kernel sends a notice for each object of a transaction, and then one for the new generation,
//! which names the program. A large transaction overflows any socket, and ours must not then look
//! like damage. So generations also come on a socket of their own, which filters out all else.

use std::collections::{BTreeSet, HashMap};
use std::os::fd::AsFd;

use berth_fault::Fault;
use nlink::netlink::attr::{AttrIter, get};
use nlink::netlink::nftables::NFNLGRP_NFTABLES;
use nlink::netlink::{MessageIter, NetlinkSocket, Protocol};
use nlink::{Connection, Nftables};
use tokio::sync::watch;

use super::Signs;
use crate::fabric::Fabric;
use crate::netlink::Attempt;
use crate::tag::Tag;
use crate::worker;

/// `NFT_MSG_NEWGEN` of `NFNL_SUBSYS_NFTABLES`.
const NEW_GENERATION: u16 = 10 << 8 | 15;
const GENERATION_ID: u16 = 1;
const GENERATION_PROGRAM: u16 = 3;
/// The same for a table, chain, rule, set, element, object and flowtable.
const TABLE_NAME: u16 = 1;

pub(super) struct TableListener {
    generations: NetlinkSocket,
    objects: NetlinkSocket,
    queries: Connection<Nftables>,
    tag: Tag,
    /// Our tables that each netlink port has changed, in a transaction whose end is not yet heard.
    touched: HashMap<u32, BTreeSet<String>>,
    /// Notices may have been lost up to this generation.
    lost_until: Option<u32>,
}

impl TableListener {
    pub fn open(fabric: &Fabric) -> Result<Self, Fault> {
        let what = || "listen for changes to nftables";
        let namespace = fabric.namespace.as_fd();
        let subscribe = |wants_generations| {
            let socket = NetlinkSocket::new_in_namespace(Protocol::Netfilter, namespace)?;
            socket.attach_filter(&filter(wants_generations))?;
            socket.add_membership(NFNLGRP_NFTABLES).map(|()| socket)
        };
        Ok(Self {
            objects: subscribe(false).to(what)?,
            generations: subscribe(true).to(what)?,
            queries: Connection::new_in(namespace).to(what)?,
            tag: fabric.tag,
            touched: HashMap::new(),
            lost_until: None,
        })
    }

    /// Objects wait in their socket until their generation comes, so it is one wake-up for each
    /// transaction, and no more reading than that socket's buffer holds.
    pub async fn listen(mut self, signs: &watch::Sender<Signs>) {
        loop {
            let heard = match self.generations.recv_msg().await {
                Ok(datagram) => self.hear(&datagram, signs).await,
                Err(error) => Err(error),
            };
            match heard {
                Ok(()) => {}
                Err(error) if error.is_no_buffer_space() => {
                    signs.send_modify(|signs| (signs.due, signs.blind) = (true, true));
                }
                Err(error) => return tracing::error!("cannot listen to nftables: {error}"),
            }
        }
    }

    async fn hear(&mut self, datagram: &[u8], signs: &watch::Sender<Signs>) -> nlink::Result<()> {
        self.read_objects().await?;
        for (header, body) in MessageIter::new(datagram).flatten() {
            let tables = self.touched.remove(&header.nlmsg_pid).unwrap_or_default();
            let id = attribute(body, GENERATION_ID).and_then(|id| get::u32_be(id).ok());
            let blind = self.lost_until >= id && self.lost_until.is_some();
            let program =
                attribute(body, GENERATION_PROGRAM).and_then(|name| get::string(name).ok());
            // Any berth counts as ourselves: another one touches these tables only to remove them.
            if program != Some(worker::THREAD_NAME) && (blind || !tables.is_empty()) {
                signs.send_modify(|signs| {
                    (signs.due, signs.blind) = (true, signs.blind || blind);
                    signs.tables.extend(tables);
                    signs.culprits.extend(program.map(String::from));
                });
            }
        }
        Ok(())
    }

    async fn read_objects(&mut self) -> nlink::Result<()> {
        let mut has_overflowed = false;
        loop {
            match self.objects.try_recv_msg() {
                Ok(Some(datagram)) => self.note(&datagram),
                Ok(None) => break,
                Err(error) if error.is_no_buffer_space() => has_overflowed = true,
                Err(error) => return Err(error),
            }
        }
        // The kernel delivers again once the socket is empty.
        if has_overflowed {
            self.lost_until = Some(self.queries.generation().await?);
        }
        Ok(())
    }

    fn note(&mut self, datagram: &[u8]) {
        for (header, body) in MessageIter::new(datagram).flatten() {
            let table = attribute(body, TABLE_NAME).and_then(|name| get::string(name).ok());
            if let Some(table) = table.filter(|table| self.tag.owns_table(table)) {
                self.touched.entry(header.nlmsg_pid).or_default().insert(table.into());
            }
        }
    }
}

fn attribute(body: &[u8], wanted: u16) -> Option<&[u8]> {
    const FAMILY_HEADER: usize = 4;
    AttrIter::new(body.get(FAMILY_HEADER..)?)
        .find(|&(kind, _)| kind == wanted)
        .map(|(_, data)| data)
}

/// A classic BPF program that keeps only the notices of generations, or only the others.
fn filter(wants_generations: bool) -> Vec<u8> {
    const LOAD_HALFWORD: u16 = 0x28;
    const JUMP_IF_EQUAL: u16 = 0x15;
    const RETURN: u16 = 0x06;
    const TYPE_OFFSET: u32 = 4;
    let instruction = |code: u16, jumps: [u8; 2], operand: u32| {
        [&code.to_ne_bytes()[..], &jumps, &operand.to_ne_bytes()].concat()
    };
    let jumps = if wants_generations { [0, 1] } else { [1, 0] };
    [
        instruction(LOAD_HALFWORD, [0, 0], TYPE_OFFSET),
        // BPF loads in network order, and netlink writes in the host's.
        instruction(JUMP_IF_EQUAL, jumps, NEW_GENERATION.to_be().into()),
        instruction(RETURN, [0, 0], u32::MAX),
        instruction(RETURN, [0, 0], 0),
    ]
    .concat()
}
