//! Reads the `filter` table of iptables-legacy, which nftables cannot see.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::{AddressFamily, SocketType, ipproto};

use super::packet::{End, Hook, Packet, padded};
use super::xtables::{self, text, u16_at, u32_at};
use super::{Action, Chain, Kind, Table};
use crate::Namespace;

const TABLE: &str = "filter";

const GET_INFO: i32 = 64;
const GET_ENTRIES: i32 = 65;

// struct ipt_getinfo
const HOOK_ENTRIES: usize = 36;
const UNDERFLOWS: usize = 56;
const TABLE_SIZE: usize = 80;
const INFO_SIZE: usize = 84;
// struct ipt_get_entries
const ENTRIES_SIZE: usize = 32;
const ENTRIES: usize = 36_usize.next_multiple_of(align_of::<u64>());
// struct ipt_entry
const PROTOCOL: usize = 80;
const FLAGS: usize = 82;
const INVERSIONS: usize = 83;
const TARGET_OFFSET: usize = 88;
const NEXT_OFFSET: usize = 90;
const MATCHES: usize = 112;
// struct xt_entry_match and struct xt_entry_target
const EXTENSION_DATA: usize = 32;

const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const RETURN: i32 = -5;

pub(super) fn read(namespace: &Namespace) -> Option<Table> {
    let (info, entries) = namespace.run(fetch).ok()??;
    parse(&info, entries.get(ENTRIES..)?)
}

fn fetch() -> Option<(Vec<u8>, Vec<u8>)> {
    // Asking for a table that is not in use would make the kernel create it.
    let names = std::fs::read_to_string("/proc/thread-self/net/ip_tables_names").ok()?;
    names.lines().find(|&name| name == TABLE)?;
    let socket =
        rustix::net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW)).ok()?;
    let request = |size| {
        let mut request = TABLE.as_bytes().to_vec();
        request.resize(size, 0);
        request
    };
    let info = get_option(&socket, GET_INFO, request(INFO_SIZE))?;
    let size = u32_at(&info, TABLE_SIZE)?;
    let mut entries = request(ENTRIES + size as usize);
    entries[ENTRIES_SIZE..][..4].copy_from_slice(&size.to_ne_bytes());
    Some((info, get_option(&socket, GET_ENTRIES, entries)?))
}

#[allow(unsafe_code)]
fn get_option(socket: &OwnedFd, option: i32, mut buffer: Vec<u8>) -> Option<Vec<u8>> {
    let mut length = libc::socklen_t::try_from(buffer.len()).ok()?;
    let (socket, data) = (socket.as_raw_fd(), buffer.as_mut_ptr().cast());
    // SAFETY: the kernel reads and writes at most `length` bytes, which `buffer` has.
    let status =
        unsafe { libc::getsockopt(socket, libc::IPPROTO_IP, option, data, &raw mut length) };
    (status == 0).then_some(buffer)
}

fn parse(info: &[u8], blob: &[u8]) -> Option<Table> {
    let offset = |array, hook: usize| u32_at(info, array + 4 * hook).map(|offset| offset as usize);
    let mut entries = BTreeMap::new();
    let mut next = 0;
    while let Some(size) = u16_at(blob, next + NEXT_OFFSET).filter(|&size| size > 0) {
        entries.insert(next, blob.get(next..next + usize::from(size))?);
        next += usize::from(size);
    }
    // Where each chain starts. A user's chain follows an ERROR entry that holds its name.
    let mut starts = BTreeMap::new();
    for (hook, name) in [(1, "INPUT"), (2, "FORWARD"), (3, "OUTPUT")] {
        starts.insert(offset(HOOK_ENTRIES, hook)?, name.to_owned());
    }
    for (start, entry) in &entries {
        if let ("ERROR", name) = target(entry).as_ref().map(|(kind, data)| (&**kind, data))? {
            starts.insert(start + entry.len(), text(name));
        }
    }
    let mut chains = BTreeMap::<String, Chain>::new();
    for (&start, entry) in &entries {
        let (_, name) = starts.range(..=start).next_back()?;
        let (chain, action) = (chains.entry(name.clone()).or_default(), action(entry, &starts));
        let is_policy = |&hook: &Hook| offset(UNDERFLOWS, hook as usize) == Some(start);
        if let Some(hook) = [Hook::Input, Hook::Forward].into_iter().find(is_policy) {
            (chain.hook, chain.drops_by_default) =
                (Some(hook), matches!(action, Some(Action::Drop)));
            continue;
        }
        let entry = entry.to_vec();
        chain.rules.push(Box::new(move |packet| {
            action.clone().filter(|_| holds(&entry, packet) == Some(true))
        }));
    }
    Some(Table { name: TABLE.into(), kind: Kind::Legacy, chains })
}

/// The name and the data of a match or a target.
fn extension(bytes: &[u8]) -> Option<(String, &[u8])> {
    let data = bytes.get(EXTENSION_DATA..u16_at(bytes, 0)?.into())?;
    Some((text(&bytes[2..EXTENSION_DATA - 1]), data))
}

fn target(entry: &[u8]) -> Option<(String, &[u8])> {
    extension(entry.get(u16_at(entry, TARGET_OFFSET)?.into()..)?)
}

fn action(entry: &[u8], starts: &BTreeMap<usize, String>) -> Option<Action> {
    const GOTO: u8 = 2;
    let (name, data) = target(entry)?;
    if !name.is_empty() {
        return xtables::target(&name);
    }
    Some(match u32_at(data, 0)?.cast_signed() {
        DROP => Action::Drop,
        ACCEPT => Action::Accept,
        RETURN => Action::Return,
        offset => {
            let chain = starts.get(&usize::try_from(offset).ok()?)?.clone();
            if entry[FLAGS] & GOTO == 0 { Action::Jump(chain) } else { Action::Goto(chain) }
        }
    })
}

fn holds(entry: &[u8], packet: &Packet) -> Option<bool> {
    const ONLY_FRAGMENTS: u8 = 1;
    let mut extensions = entry.get(MATCHES..u16_at(entry, TARGET_OFFSET)?.into())?;
    let masked = |ours: &[u8], value: usize, mask: usize| {
        (0..ours.len()).all(|at| (ours[at] ^ entry[value + at]) & entry[mask + at] == 0)
    };
    let link = |end: &End, value, mask| masked(&padded(&end.link), value, mask);
    // The fields of struct ipt_ip, each with the bit that inverts it.
    let tests = [
        (0x01, link(&packet.from, 16, 48)),
        (0x02, link(&packet.to, 32, 64)),
        (0x08, masked(&packet.from.address.octets(), 0, 8)),
        (0x10, masked(&packet.to.address.octets(), 4, 12)),
        (0x20, entry[FLAGS] & ONLY_FRAGMENTS == 0),
        (0x40, [0, packet.protocol.into()].contains(&u16_at(entry, PROTOCOL)?)),
    ];
    let mut all = tests.iter().all(|&(bit, holds)| holds != (entry[INVERSIONS] & bit != 0));
    while let Some((name, info)) = extension(extensions) {
        all &= xtables::matches(&name, info, packet)?;
        extensions = &extensions[EXTENSION_DATA + info.len()..];
    }
    Some(all)
}
