//! Which devices a container may use: files to write under v1, an eBPF program under v2.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};

use super::{Cgroup, at, write};

impl Cgroup {
    /// Applies OCI device rules, of which the last to match decides. Call it once for a cgroup.
    pub(crate) fn restrict_devices(&self, rules: &[LinuxDeviceCgroup]) -> io::Result<()> {
        // A new cgroup already allows all that its parent does.
        if rules.iter().all(LinuxDeviceCgroup::allow) {
            return Ok(());
        }
        let folder = self.folder("devices");
        let folder = folder.ok_or_else(|| io::Error::other("this host has no devices cgroup"))?;
        match self {
            Self::V1(_) => rules.iter().try_for_each(|rule| {
                let file = if rule.allow() { "devices.allow" } else { "devices.deny" };
                write(&folder.join(file), &v1_rule(rule))
            }),
            Self::V2(_) => File::open(folder)
                .and_then(|cgroup| {
                    crate::sys::attach_device_filter(cgroup.as_fd(), &program(rules))
                })
                .map_err(|error| at(folder, error)),
        }
    }
}

fn access(rule: &LinuxDeviceCgroup) -> &str {
    rule.access().as_deref().unwrap_or("rwm")
}

fn v1_rule(rule: &LinuxDeviceCgroup) -> String {
    let number = |number: Option<i64>| number.map_or("*".into(), |number| number.to_string());
    let kind = rule.typ().unwrap_or(LinuxDeviceType::A);
    format!("{} {}:{} {}", kind.as_str(), number(rule.major()), number(rule.minor()), access(rule))
}

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const COPY: u8 = 0xbf;
const SET: u8 = 0xb7;
const JUMP_IF_EQUAL: u8 = 0x15;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

const RESULT: u8 = 0;
const CONTEXT: u8 = 1;
const KIND: u8 = 2;
const ACCESS: u8 = 3;
const MAJOR: u8 = 4;
const MINOR: u8 = 5;
const SCRATCH: u8 = 6;

fn instruction(code: u8, destination: u8, source: u8, offset: i16, immediate: i32) -> [u8; 8] {
    let ([o0, o1], [i0, i1, i2, i3]) = (offset.to_le_bytes(), immediate.to_le_bytes());
    [code, source << 4 | destination, o0, o1, i0, i1, i2, i3]
}

/// The kernel passes three words: access << 16 | kind, major, minor. Returning 1 allows.
fn program(rules: &[LinuxDeviceCgroup]) -> Vec<[u8; 8]> {
    let mut program = vec![
        instruction(LOAD_WORD, KIND, CONTEXT, 0, 0),
        instruction(COPY, ACCESS, KIND, 0, 0),
        instruction(AND, KIND, 0, 0, 0xffff),
        instruction(SHIFT_RIGHT, ACCESS, 0, 0, 16),
        instruction(LOAD_WORD, MAJOR, CONTEXT, 4, 0),
        instruction(LOAD_WORD, MINOR, CONTEXT, 8, 0),
    ];
    let verdict =
        |allow: bool| [instruction(SET, RESULT, 0, 0, allow.into()), instruction(EXIT, 0, 0, 0, 0)];
    for rule in rules.iter().rev() {
        // Built backwards, so that each test knows how far it must jump to leave the rule.
        let mut block = Vec::from(verdict(rule.allow()));
        let mut unless = |code: u8, register: u8, value: i32| {
            let rest = i16::try_from(block.len()).expect("a rule has few instructions");
            block.insert(0, instruction(code, register, 0, rest, value));
        };
        let kind = match rule.typ() {
            Some(LinuxDeviceType::B) => Some(1),
            Some(LinuxDeviceType::C) => Some(2),
            _ => None,
        };
        for (register, value) in [(KIND, kind), (MAJOR, rule.major()), (MINOR, rule.minor())] {
            if let Some(value) = value {
                unless(JUMP_UNLESS_EQUAL, register, i32::try_from(value).unwrap_or(-1));
            }
        }
        let named: i32 = [('m', 1), ('r', 2), ('w', 4)]
            .iter()
            .filter_map(|&(letter, bit)| access(rule).contains(letter).then_some(bit))
            .sum();
        if named != 7 {
            // To allow, the rule must name all that is asked for; to deny, any of it.
            let (jump, mask) =
                if rule.allow() { (JUMP_UNLESS_EQUAL, 7 & !named) } else { (JUMP_IF_EQUAL, named) };
            unless(jump, SCRATCH, 0);
            block.insert(0, instruction(AND, SCRATCH, 0, 0, mask));
            block.insert(0, instruction(COPY, SCRATCH, ACCESS, 0, 0));
        }
        let matches_all = block.len() == 2;
        program.extend(block);
        if matches_all {
            // The verifier refuses instructions that cannot be reached.
            return program;
        }
    }
    program.extend(verdict(true));
    program
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    /// Hybrid hosts have a v2 hierarchy too, so this runs the real verifier on any host.
    #[test]
    fn the_v2_program_allows_only_what_is_listed() {
        berth_rig::sealed(|| {
            let at = berth_rig::scratch();
            berth_rig::sh(&format!("mount -t cgroup2 cgroup2 {}", at.display()));
            let cgroup = Cgroup::V2(at.join("devices"));
            cgroup.create().unwrap();
            let rules = serde_json::json!([
                {"allow": false, "access": "rwm"},
                {"allow": true, "type": "c", "major": 1, "minor": 3, "access": "rwm"},
                {"allow": true, "type": "c", "major": 1, "minor": 5, "access": "r"},
            ]);
            cgroup.restrict_devices(&serde_json::from_value::<Vec<_>>(rules).unwrap()).unwrap();
            let allowed = |redirect: &str| {
                let mut command = Command::new("sh");
                cgroup.hold(&mut command).unwrap();
                command.args(["-c", &format!("true {redirect}")]).output().unwrap().status.success()
            };
            let tried = [">/dev/null", "</dev/zero", ">/dev/zero", "</dev/full"];
            assert_eq!(tried.map(allowed), [true, true, false, false]);
        });
    }
}
