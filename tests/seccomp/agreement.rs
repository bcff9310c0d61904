//! Our filter and seccompiler's give the same verdicts. The reference reads a profile's JSON by
//! itself and uses seccompiler's system call tables, so it shares no code with what it checks.

use std::{collections::HashMap, sync::LazyLock};

use launch::seccomp::{
    Filter, SHIPPED,
    profile::{self, SHIPPED_TEXTS},
    syscall::{Arch, Syscall},
};
use libc::{SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP};
use nix::errno::Errno;
use seccompiler::{BpfProgram, TargetArch};
use serde_json::{Value, json};

use super::{ARCHES, interpreter::Call};

/// Added after Linux 6.12, where seccompiler's tables end, and numbered from 463 everywhere.
const NEWER_THAN_SECCOMPILER: [&str; 7] = [
    "setxattrat",
    "getxattrat",
    "listxattrat",
    "removexattrat",
    "open_tree_attr",
    "file_getattr",
    "file_setattr",
];

/// A filter that traps whatever the rules don't match, unless seccompiler refuses them.
fn seccompiler_filter(arch: Arch, action: &Value, rules: &[Value]) -> Option<BpfProgram> {
    let target = match arch {
        Arch::X86_64 => TargetArch::x86_64,
        Arch::Aarch64 => TargetArch::aarch64,
    };
    let json =
        json!({"only": {"mismatch_action": "trap", "match_action": action, "filter": rules}});
    seccompiler::compile_from_json(json.to_string().as_bytes(), target)
        .ok()?
        .remove("only")
}

/// The number that seccompiler gives a name, read from the first test after its preamble.
fn seccompiler_number(arch: Arch, name: &str) -> Option<u32> {
    static NUMBERS: LazyLock<[HashMap<&str, u32>; 2]> = LazyLock::new(|| {
        ARCHES.map(|arch| {
            let numbered = |Syscall { name, .. }| {
                let filter = seccompiler_filter(arch, &json!("allow"), &[json!({"syscall": name})]);
                Some((name, filter?[4].k))
            };
            Syscall::all().filter_map(numbered).collect()
        })
    });
    NUMBERS[arch as usize].get(name).copied()
}

/// seccompiler has one action for each filter, so a profile is a list of filters to try in order.
struct Reference {
    arch: Arch,
    filters: Vec<BpfProgram>,
    conditions: Vec<(u32, Vec<Value>)>,
}

impl Reference {
    fn new(arch: Arch, text: &str) -> Self {
        let mut reference = Self {
            arch,
            filters: Vec::new(),
            conditions: Vec::new(),
        };
        reference.add(text);
        reference
    }

    fn add(&mut self, text: &str) {
        let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
        let profile: Value = serde_json::from_str(text).unwrap();
        for group in list(&profile["groups"]) {
            let mut action = group["action"].clone();
            if let Some(name) = action["errno"].as_str() {
                let errno = (1..200).find(|&n| format!("{:?}", Errno::from_raw(n)) == name);
                action = json!({"errno": errno.unwrap()});
            }
            let plain = list(&group["syscalls"])
                .iter()
                .map(|name| json!({"syscall": name}))
                .collect();
            // Apart, because seccompiler forgets a plain rule beside one with conditions.
            for mut rules in [plain, list(&group["rules"])] {
                rules.retain(|rule| {
                    let number = seccompiler_number(self.arch, rule["syscall"].as_str().unwrap());
                    self.conditions
                        .extend(number.map(|number| (number, list(&rule["args"]))));
                    number.is_some()
                });
                self.filters
                    .push(seccompiler_filter(self.arch, &action, &rules).unwrap());
            }
        }
        if let Some(base) = profile["extends"].as_str() {
            self.add(SHIPPED_TEXTS[SHIPPED.iter().position(|name| *name == base).unwrap()]);
        }
    }

    fn verdict(&self, call: &Call) -> u32 {
        // seccompiler has no x32 check.
        if self.arch == Arch::X86_64 && call.number >> 30 == 1 {
            return SECCOMP_RET_KILL_PROCESS;
        }
        let mut verdicts = self.filters.iter().map(|filter| call.run(filter).verdict);
        let matched = verdicts.find(|verdict| *verdict != SECCOMP_RET_TRAP);
        matched.unwrap_or(SECCOMP_RET_ERRNO | libc::ENOSYS as u32)
    }

    /// Every number under every ABI, and for each condition the values next to its own.
    fn samples(&self, random: &mut Random) -> Vec<Call> {
        let mut calls = Vec::new();
        let edges = [0x3fff_ffff, 0x7fff_ffff, 0x8000_0000, 0xc000_0001, u32::MAX];
        for number in (0..1024).chain(0x4000_0000..0x4000_0400).chain(edges) {
            let call = Call::new(self.arch, number, [0; 6]);
            // i386, 32-bit Arm, and the other one of ours.
            let foreign = [
                0x4000_0003,
                0x4000_0028,
                ARCHES[1 - self.arch as usize].audit_value(),
            ];
            calls.extend(foreign.map(|audit_arch| Call { audit_arch, ..call }));
            calls.extend([
                call,
                Call {
                    args: [u64::MAX; 6],
                    ..call
                },
            ]);
        }
        for (number, conditions) in &self.conditions {
            let wanted = Vec::from_iter(conditions.iter().map(|condition| {
                let [index, value] = ["index", "val"].map(|key| condition[key].as_u64().unwrap());
                (index as usize, value)
            }));
            let mut base = Call::new(self.arch, *number, [0; 6]);
            for &(index, value) in &wanted {
                base.args[index] = value;
            }
            for &(index, value) in &wanted {
                let steps =
                    [0, 1, u64::MAX, 1 << 32, u64::MAX << 32].map(|step| value.wrapping_add(step));
                for near in (0..64).map(|bit| value ^ (1 << bit)).chain(steps) {
                    let mut call = base;
                    call.args[index] = near;
                    calls.push(call);
                }
                calls.extend((0..8).map(|_| {
                    let args = base.args.map(|kept| {
                        let other = random.value();
                        random.pick(&[kept, other])
                    });
                    Call { args, ..base }
                }));
            }
        }
        calls
    }
}

fn assert_agreement(arch: Arch, label: &str, text: &str) -> BpfProgram {
    let ours = profile::compile(arch, text).unwrap();
    let reference = Reference::new(arch, text);
    for call in reference.samples(&mut Random(1)) {
        assert_eq!(
            call.run(&ours).verdict,
            reference.verdict(&call),
            "{label} on {arch:?}: {call:x?}"
        );
    }
    ours
}

/// SplitMix64, so that a failure repeats.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.next() as usize % choices.len()].clone()
    }

    /// Mostly from a few edges, so that conditions and arguments often meet.
    fn value(&mut self) -> u64 {
        let halves = [0, 0, 1, 2, 0x8000_0000, 0xffff_ffff, self.next() >> 32];
        (self.pick(&halves) << 32) | self.pick(&halves)
    }

    fn condition(&mut self) -> Value {
        let (width, bits) = self.pick(&[("dword", 0xffff_ffff), ("qword", u64::MAX)]);
        let (value, mask) = (self.value() & bits, self.value() & bits);
        let (op, value) = match self.pick(&["eq", "ne", "lt", "le", "gt", "ge", "mask", "mask"]) {
            "mask" => (json!({"masked_eq": mask}), value & mask),
            op => (json!(op), value),
        };
        json!({"index": self.next() % 6, "type": width, "op": op, "val": value})
    }

    fn profile(&mut self, rules_in_a_group: u64) -> String {
        let names = Syscall::all().map(|syscall| syscall.name);
        let mut plain = Vec::from_iter(names.filter(|name| {
            !NEWER_THAN_SECCOMPILER.contains(name) && !["execve", "exit_group"].contains(name)
        }));
        let filtered = [(); 8].map(|()| plain.swap_remove(self.next() as usize % plain.len()));
        let shared = [(); 3].map(|()| self.condition());
        let mut groups =
            vec![json!({"reason": "-", "action": "allow", "syscalls": ["execve", "exit_group"]})];
        for _ in 0..5 {
            let errno = json!({"errno": 1 + self.next() % 4095});
            let action = self.pick(&[json!("allow"), json!("kill_process"), errno]);
            let syscalls = Vec::from_iter(plain.extract_if(.., |_| self.next().is_multiple_of(5)));
            let rules = Vec::from_iter((0..rules_in_a_group).map(|_| {
                let mut args = Vec::from_iter((0..self.next() % 3).map(|_| self.pick(&shared)));
                args.push(self.condition());
                json!({"syscall": self.pick(&filtered), "args": args})
            }));
            groups.push(
                json!({"reason": "-", "action": action, "syscalls": syscalls, "rules": rules}),
            );
        }
        let extends = self.pick(&[None, None, Some("default"), Some("strict")]);
        json!({"version": 1, "extends": extends, "groups": groups}).to_string()
    }
}

#[test]
fn syscall_numbers_agree_with_seccompiler() {
    for arch in ARCHES {
        for syscall in Syscall::all() {
            let newer = NEWER_THAN_SECCOMPILER
                .iter()
                .zip(463..)
                .find(|(name, _)| **name == syscall.name);
            let expected =
                seccompiler_number(arch, syscall.name).or(newer.map(|(_, number)| number));
            assert_eq!(
                syscall.number(arch),
                expected,
                "{} on {arch:?}",
                syscall.name
            );
        }
    }
}

#[test]
fn shipped_profiles_agree_with_seccompiler() {
    for (name, text) in SHIPPED.iter().zip(SHIPPED_TEXTS) {
        for arch in ARCHES {
            let program = assert_agreement(arch, name, text);
            if Arch::named(std::env::consts::ARCH) == Ok(arch) {
                assert_eq!(Filter::shipped(name).unwrap().program(), program);
            }
        }
    }
}

#[test]
fn random_profiles_agree_with_seccompiler() {
    let mut far_jumps = 0;
    for seed in 0..24 {
        let text = Random(seed).profile(1 + seed * 2);
        let program = assert_agreement(ARCHES[seed as usize % 2], &format!("seed {seed}"), &text);
        far_jumps += program
            .iter()
            .filter(|step| u32::from(step.code) == libc::BPF_JMP)
            .count();
    }
    assert!(far_jumps > 0, "no profile outgrew a conditional jump");
}

#[test]
fn every_jump_distance_around_the_limit_lands_right() {
    for length in 240..270 {
        let rules = Vec::from_iter((1..=length).map(|value| {
            json!({"syscall": "read", "args": [{"index": 0, "type": "dword", "op": "eq", "val": value}]})
        }));
        let group = json!({"reason": "-", "action": "allow", "syscalls": ["execve", "exit_group"], "rules": rules});
        let text = json!({"version": 1, "groups": [group]}).to_string();
        let ours = profile::compile(Arch::X86_64, &text).unwrap();
        let reference = Reference::new(Arch::X86_64, &text);
        for value in 0..300 {
            for number in [0, value] {
                let call = Call::new(Arch::X86_64, number, [value.into(); 6]);
                assert_eq!(
                    call.run(&ours).verdict,
                    reference.verdict(&call),
                    "{length} rules: {call:?}"
                );
            }
        }
    }
}
