//! iptables' extensions, which both of its backends hand to the kernel as C structures.

use super::Action;
use super::packet::{Hook, Packet, SOME_PORT, State};

pub(super) fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

pub(super) fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// The text before the first NUL.
pub(super) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

/// Whether the match called `name` holds, if we can tell.
pub(super) fn matches(name: &str, info: &[u8], packet: &Packet) -> Option<bool> {
    let states = match packet.state {
        State::Established => 1 << 1,
        State::New => 1 << 3,
        State::Translated => 1 << 3 | 1 << 7,
        State::Untracked => 1 << 8,
    };
    match name {
        "comment" => Some(true),
        // struct xt_conntrack_mtinfo3
        "conntrack" => {
            const STATE: u16 = 1;
            const ALIAS: u16 = 1 << 13;
            let (tests, inverted) = (u16_at(info, 146)?, u16_at(info, 148)?);
            let holds = (u16_at(info, 150)? & states != 0) != (inverted & STATE != 0);
            (tests & !ALIAS == STATE).then_some(holds)
        }
        // struct xt_udp, and struct xt_tcp, which has flags to test before its own inversions
        "tcp" | "udp" => {
            let within =
                |at, port| Some((u16_at(info, at)?..=u16_at(info, at + 2)?).contains(&port));
            let is_plain = info.get(8..)?.iter().all(|&byte| byte == 0);
            is_plain.then_some(within(0, SOME_PORT)? && within(4, packet.port)?)
        }
        // struct xt_addrtype_info_v1
        "addrtype" => {
            let is_plain = u16_at(info, 0)? == 0 && u32_at(info, 4)? == 0;
            is_plain.then_some(u16_at(info, 2)? & 1 << destination_type(packet) != 0)
        }
        _ => None,
    }
}

pub(super) fn destination_type(packet: &Packet) -> u8 {
    match packet.hook {
        Hook::Input => libc::RTN_LOCAL,
        Hook::Forward => libc::RTN_UNICAST,
    }
}

/// Any other target, such as `LOG`, lets the packet go on.
pub(super) fn target(name: &str) -> Option<Action> {
    (name == "REJECT").then_some(Action::Reject)
}
