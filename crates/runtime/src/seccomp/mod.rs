//! Compiles an OCI seccomp profile to classic BPF.
//!
//! The kernel's time to load a filter grows with its length, and every launch pays it. So
//! neighbouring system calls that are treated alike become one range, found by binary search.

mod default;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction as Action, LinuxSeccompArg, LinuxSeccompFilterFlag as Flag,
    LinuxSeccompOperator as Operator,
};

pub use self::default::default_profile;

/// The kernel's name for our own calling convention.
#[cfg(target_arch = "x86_64")]
const ARCHITECTURE: u32 = 0xc000_003e;
#[cfg(target_arch = "aarch64")]
const ARCHITECTURE: u32 = 0xc000_00b7;

/// Calls of the x32 convention pass for x86-64's, but are numbered from here.
const X32: u32 = 0x4000_0000;

const NO_SUCH_CALL: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS.cast_unsigned();
const LONGEST_PROGRAM: usize = 4096;

const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_ABOVE: u16 = 0x25;
const IF_AT_LEAST: u16 = 0x35;
const RETURN: u16 = 0x06;

// Offsets in the kernel's `seccomp_data`.
const NUMBER_AT: u32 = 0;
const ARCHITECTURE_AT: u32 = 4;
const ARGUMENTS_AT: u32 = 16;

/// Why a profile cannot be enforced.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unusable {
    #[error("it uses SCMP_ACT_NOTIFY, and berth passes calls to no listener")]
    Notify,
    #[error("it tests argument {0}, and a system call has only those from 0 to 5")]
    Argument(usize),
    #[error("its errnoRet {0} does not fit in 16 bits")]
    Errno(u32),
    #[error("it is longer than the kernel allows")]
    TooLong,
}

/// A compiled profile.
#[derive(Debug)]
pub struct Filter {
    program: Vec<Instruction>,
    flags: libc::c_ulong,
}

/// The kernel's `sock_filter`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub(crate) struct Instruction {
    code: u16,
    /// How many instructions to skip if a test holds, and if it does not.
    then: u8,
    otherwise: u8,
    value: u32,
}

/// What a call gets if all of `conditions` hold.
#[derive(Clone)]
struct Rule<'a> {
    conditions: &'a [LinuxSeccompArg],
    verdict: u32,
}

/// The first call of a range, and the code that decides on each call up to the next range.
type Range = (u32, Vec<Instruction>);

impl Filter {
    pub fn compile(profile: &LinuxSeccomp) -> Result<Self, Unusable> {
        let mut program = vec![
            plain(LOAD, ARCHITECTURE_AT),
            branch(IF_EQUAL, ARCHITECTURE, 1, 0),
            plain(RETURN, libc::SECCOMP_RET_KILL_PROCESS),
            plain(LOAD, NUMBER_AT),
        ];
        program.extend(search(&ranges(profile)?));
        if program.len() > LONGEST_PROGRAM {
            return Err(Unusable::TooLong);
        }
        let flags = profile.flags().iter().flatten().fold(0, |flags, flag| match flag {
            Flag::SeccompFilterFlagLog => flags | libc::SECCOMP_FILTER_FLAG_LOG,
            Flag::SeccompFilterFlagSpecAllow => flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
            // There is no other thread, and no listener.
            Flag::SeccompFilterFlagTsync | Flag::SeccompFilterFlagWaitKillableRecv => flags,
        });
        Ok(Self { program, flags })
    }

    /// Confines the calling thread, which needs CAP_SYS_ADMIN or no_new_privs.
    pub fn install(&self) -> std::io::Result<()> {
        crate::sys::install_seccomp(&self.program, self.flags)
    }
}

fn plain(code: u16, value: u32) -> Instruction {
    branch(code, value, 0, 0)
}

fn branch(code: u16, value: u32, then: u8, otherwise: u8) -> Instruction {
    Instruction { code, then, otherwise, value }
}

/// `None` for a call that this CPU does not have: profiles list every CPU's.
fn number(name: &str) -> Option<u32> {
    let name = if cfg!(target_arch = "aarch64") && name == "newfstatat" { "fstatat" } else { name };
    name.parse::<syscalls::Sysno>().ok()?.id().try_into().ok()
}

fn verdict(action: Action, errno: Option<u32>) -> Result<u32, Unusable> {
    match (action, errno) {
        (Action::ScmpActNotify, _) => Err(Unusable::Notify),
        (_, Some(errno)) if errno > libc::SECCOMP_RET_DATA => Err(Unusable::Errno(errno)),
        _ => Ok(action.as_u32(errno)),
    }
}

/// Lower is stricter, in the order that the kernel gives to stacked filters.
fn leniency(verdict: u32) -> i32 {
    (verdict & libc::SECCOMP_RET_ACTION_FULL).cast_signed()
}

fn ranges(profile: &LinuxSeccomp) -> Result<Vec<Range>, Unusable> {
    let default = verdict(profile.default_action(), profile.default_errno_ret())?;
    let mut calls: BTreeMap<u32, Vec<Rule<'_>>> = BTreeMap::new();
    for entry in profile.syscalls().iter().flatten() {
        let verdict = verdict(entry.action(), entry.errno_ret())?;
        let all = entry.args().as_deref().unwrap_or_default();
        if let Some(wild) = all.iter().find(|condition| condition.index() > 5) {
            return Err(Unusable::Argument(wild.index()));
        }
        // As under runc: an entry that tests one argument twice lists alternatives, and one that
        // repeats the default says nothing.
        let repeats = |one: &LinuxSeccompArg| {
            all.iter().filter(|other| other.index() == one.index()).count() > 1
        };
        let alternatives =
            if all.iter().any(repeats) { all.chunks(1).collect() } else { vec![all] };
        for call in entry.names().iter().filter_map(|name| number(name)) {
            let rules = alternatives.iter().map(|&conditions| Rule { conditions, verdict });
            calls.entry(call).or_default().extend(rules.filter(|_| verdict != default));
        }
    }

    // A C library falls back from a call that is newer than the profile only on ENOSYS.
    let denies = leniency(default) < leniency(libc::SECCOMP_RET_TRACE);
    let newer = if denies && !calls.is_empty() { NO_SUCH_CALL } else { default };
    let just = |verdict| vec![plain(RETURN, verdict)];
    let mut starts = BTreeMap::from([(0, just(default)), (X32, just(NO_SUCH_CALL))]);
    let newest = calls.keys().last().copied();
    for (call, rules) in calls {
        starts.insert(call, decide(rules, default));
        starts.insert(call + 1, just(if Some(call) == newest { newer } else { default }));
    }
    let mut ranges = Vec::from_iter(starts);
    ranges.dedup_by(|next, previous| next.1 == previous.1);
    Ok(ranges)
}

/// Finds the range of the loaded call number, and runs its code.
fn search(ranges: &[Range]) -> Vec<Instruction> {
    if let [(_, code)] = ranges {
        return code.clone();
    }
    let (lower, upper) = ranges.split_at(ranges.len() / 2);
    let (middle, lower, upper) = (upper[0].0, search(lower), search(upper));
    let fork = match u8::try_from(lower.len()) {
        Ok(length) => vec![branch(IF_AT_LEAST, middle, length, 0)],
        Err(_) => {
            let length = lower.len().try_into().unwrap_or(u32::MAX);
            vec![branch(IF_AT_LEAST, middle, 0, 1), plain(JUMP, length)]
        }
    };
    [fork, lower, upper].concat()
}

/// The code for one call. Of the rules that match, the strictest decides.
fn decide(mut rules: Vec<Rule<'_>>, default: u32) -> Vec<Instruction> {
    rules.sort_by_key(|rule| leniency(rule.verdict));
    let mut code = Vec::new();
    for Rule { conditions, verdict } in rules {
        // Built backwards, so that each test knows how far it must jump to leave the rule.
        let block = conditions.iter().fold(vec![plain(RETURN, verdict)], |rest, condition| {
            let length = rest.len().try_into().expect("a rule has at most six conditions");
            [test(condition, length), rest].concat()
        });
        code.extend(block);
        if conditions.is_empty() {
            return code;
        }
    }
    code.push(plain(RETURN, default));
    code
}

/// Falls through if `condition` holds, and otherwise skips `rest` further instructions.
/// BPF has 32-bit words, so it compares the high half first.
fn test(condition: &LinuxSeccompArg, rest: u8) -> Vec<Instruction> {
    let at = ARGUMENTS_AT + 8 * u32::try_from(condition.index()).expect("it is at most 5");
    let (load_high, load_low) = (plain(LOAD, at + 4), plain(LOAD, at));
    let (high, low) = halves(condition.value());
    // Where a comparison goes if it is true, and if it is false.
    let (yes, no) = match condition.op() {
        Operator::ScmpCmpNe | Operator::ScmpCmpLt | Operator::ScmpCmpLe => (rest, 0),
        _ => (0, rest),
    };
    let equal_high = branch(IF_EQUAL, high, 0, no + 2);
    let ordered = |last| {
        let above = branch(IF_ABOVE, high, yes + 3, 0);
        vec![load_high, above, equal_high, load_low, branch(last, low, yes, no)]
    };
    match condition.op() {
        Operator::ScmpCmpEq | Operator::ScmpCmpNe => {
            vec![load_high, equal_high, load_low, branch(IF_EQUAL, low, yes, no)]
        }
        Operator::ScmpCmpGt | Operator::ScmpCmpLe => ordered(IF_ABOVE),
        Operator::ScmpCmpGe | Operator::ScmpCmpLt => ordered(IF_AT_LEAST),
        Operator::ScmpCmpMaskedEq => {
            let wanted = halves(condition.value_two().unwrap_or(0) & condition.value());
            vec![
                load_high,
                plain(AND, high),
                branch(IF_EQUAL, wanted.0, 0, no + 3),
                load_low,
                plain(AND, low),
                branch(IF_EQUAL, wanted.1, yes, no),
            ]
        }
    }
}

fn halves(value: u64) -> (u32, u32) {
    let [a, b, c, d, e, f, g, h] = value.to_be_bytes();
    (u32::from_be_bytes([a, b, c, d]), u32::from_be_bytes([e, f, g, h]))
}
