//! Runs compiled programs on an interpreter, against a direct reading of their profiles.

use oci_spec::runtime::Capability;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::*;

const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
const NOT_PERMITTED: u32 = libc::SECCOMP_RET_ERRNO | 1;

fn interpret(filter: &Filter, architecture: u32, call: u32, arguments: [u64; 6]) -> u32 {
    let mut words = vec![call, architecture, 0, 0];
    words.extend(arguments.map(halves).into_iter().flat_map(|(high, low)| [low, high]));
    let (mut next, mut loaded) = (0, 0);
    loop {
        let Instruction { code, then, otherwise, value } = filter.program[next];
        let skip = |holds| usize::from(if holds { then } else { otherwise });
        next += 1;
        match code {
            LOAD => loaded = words[value as usize / 4],
            AND => loaded &= value,
            JUMP => next += value as usize,
            IF_EQUAL => next += skip(loaded == value),
            IF_ABOVE => next += skip(loaded > value),
            IF_AT_LEAST => next += skip(loaded >= value),
            RETURN => return value,
            _ => panic!("unknown instruction {code:#x}"),
        }
    }
}

fn model(profile: &LinuxSeccomp, call: u32, arguments: [u64; 6]) -> u32 {
    let holds = |condition: &LinuxSeccompArg| {
        let (argument, value) = (arguments[condition.index()], condition.value());
        match condition.op() {
            Operator::ScmpCmpEq => argument == value,
            Operator::ScmpCmpNe => argument != value,
            Operator::ScmpCmpLt => argument < value,
            Operator::ScmpCmpLe => argument <= value,
            Operator::ScmpCmpGt => argument > value,
            Operator::ScmpCmpGe => argument >= value,
            Operator::ScmpCmpMaskedEq => (argument ^ condition.value_two().unwrap()) & value == 0,
        }
    };
    let default = profile.default_action().as_u32(None);
    let (mut verdicts, mut newest) = (Vec::new(), None);
    for entry in profile.syscalls().iter().flatten() {
        let calls: Vec<u32> = entry.names().iter().filter_map(|name| number(name)).collect();
        newest = newest.max(calls.iter().copied().max());
        let conditions = entry.args().as_deref().unwrap();
        let tested =
            std::collections::HashSet::<_>::from_iter(conditions.iter().map(|c| c.index()));
        let matches = match tested.len() == conditions.len() {
            true => conditions.iter().all(holds),
            false => conditions.iter().any(holds),
        };
        let verdict = entry.action().as_u32(None);
        verdicts
            .extend((matches && calls.contains(&call) && verdict != default).then_some(verdict));
    }
    let denies = !matches!(profile.default_action(), Action::ScmpActAllow | Action::ScmpActLog);
    if denies && newest.is_some_and(|newest| call > newest) {
        return NO_SUCH_CALL;
    }
    verdicts.into_iter().min_by_key(|verdict| verdict.cast_signed()).unwrap_or(default)
}

/// Few, so that they collide, and on both sides of each half's edge.
fn values() -> impl Strategy<Value = u64> {
    select(vec![0, 1, 2, 0xffff_ffff, 1 << 32, (1 << 32) + 1, (2 << 32) + 1, u64::MAX])
}

fn profiles() -> impl Strategy<Value = LinuxSeccomp> {
    let action = || {
        select(vec!["ALLOW", "ERRNO", "KILL_PROCESS", "LOG", "TRAP"])
            .prop_map(|name| format!("SCMP_ACT_{name}"))
    };
    let operator = select(vec!["EQ", "NE", "LT", "LE", "GT", "GE", "MASKED_EQ"]);
    let condition = (0..6, operator, values(), values()).prop_map(|(index, op, value, two)| {
        json!({"index": index, "op": format!("SCMP_CMP_{op}"), "value": value, "valueTwo": two})
    });
    let name = select(Vec::from_iter(syscalls::Sysno::iter().take(30).map(|call| call.name())));
    let entry =
        (prop::collection::vec(name, 1..4), action(), prop::collection::vec(condition, 0..4))
            .prop_map(
                |(names, action, args)| json!({"names": names, "action": action, "args": args}),
            );
    (action(), prop::collection::vec(entry, 0..40)).prop_map(|(default, entries)| {
        parse(json!({"defaultAction": default, "syscalls": entries}))
    })
}

fn parse(profile: Value) -> LinuxSeccomp {
    serde_json::from_value(profile).unwrap()
}

proptest! {
    #[test]
    fn a_program_decides_as_its_profile_reads(
        profile in profiles(),
        arguments in prop::array::uniform6(values()),
    ) {
        let filter = Filter::compile(&profile).unwrap();
        for call in 0..32 {
            let verdict = interpret(&filter, ARCHITECTURE, call, arguments);
            prop_assert_eq!(verdict, model(&profile, call, arguments), "call {}", call);
        }
    }
}

#[test]
fn other_calling_conventions_are_refused() {
    let filter = Filter::compile(&parse(json!({"defaultAction": "SCMP_ACT_ALLOW"}))).unwrap();
    assert_eq!(interpret(&filter, ARCHITECTURE, 1, [0; 6]), ALLOW);
    assert_eq!(interpret(&filter, ARCHITECTURE, X32 + 1, [0; 6]), NO_SUCH_CALL);
    assert_eq!(interpret(&filter, 0x4000_0003, 1, [0; 6]), libc::SECCOMP_RET_KILL_PROCESS);
}

#[test]
fn the_default_is_short_and_follows_capabilities() {
    let check = |capabilities: &[Capability], call: &str, first: i32| {
        let filter = Filter::compile(&default_profile(capabilities)).unwrap();
        assert!(filter.program.len() < 200, "{} instructions", filter.program.len());
        let arguments = [first.cast_unsigned().into(), 0, 0, 0, 0, 0];
        interpret(&filter, ARCHITECTURE, number(call).unwrap(), arguments)
    };
    assert_eq!(check(&[], "newfstatat", 0), ALLOW);
    assert_eq!(check(&[], "clone", libc::SIGCHLD), ALLOW);
    assert_eq!(check(&[], "clone", libc::CLONE_NEWUSER), NOT_PERMITTED);
    assert_eq!(check(&[], "clone3", 0), NO_SUCH_CALL);
    assert_eq!(check(&[], "socket", libc::AF_INET), ALLOW);
    assert_eq!(check(&[], "socket", libc::AF_VSOCK), NOT_PERMITTED);
    assert_eq!(check(&[], "socket", libc::AF_ALG), NOT_PERMITTED);
    assert_eq!(check(&[], "socket", libc::AF_XDP), ALLOW);
    assert_eq!(check(&[], "mount", 0), NOT_PERMITTED);
    assert_eq!(check(&[Capability::SysAdmin], "mount", 0), ALLOW);
    assert_eq!(check(&[Capability::SysAdmin], "keyctl", 0), NOT_PERMITTED);
}

#[test]
fn what_cannot_be_enforced_is_refused() {
    let check = |entry: Value| {
        Filter::compile(&parse(json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [entry]})))
            .unwrap_err()
    };
    let entry = |args| json!({"names": ["read"], "action": "SCMP_ACT_ERRNO", "args": args});
    let condition = |index| json!({"index": index, "op": "SCMP_CMP_EQ", "value": 0});
    assert_eq!(check(entry(vec![condition(6)])), Unusable::Argument(6));
    assert_eq!(check(entry(vec![condition(0); 1000])), Unusable::TooLong);
    assert_eq!(check(json!({"names": ["read"], "action": "SCMP_ACT_NOTIFY"})), Unusable::Notify);
    let errno = json!({"names": ["read"], "action": "SCMP_ACT_ERRNO", "errnoRet": 0x7ffa_0000});
    assert_eq!(check(errno), Unusable::Errno(0x7ffa_0000));
}
