//! What must hold for any profile.

use std::{array, env};

use launch::seccomp::{
    compiler::Condition,
    profile::{compile, parse},
    syscall::{Arch, Syscall},
};
use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, seccomp_data};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp};

use crate::calls::denials::run;

/// Says whether the bytes are a profile.
pub fn profile(bytes: &[u8]) -> bool {
    let text = String::from_utf8_lossy(bytes);
    let arch = Arch::named(env::consts::ARCH).unwrap();
    let program = match compile(arch, &text) {
        Ok(program) => program,
        Err(why) => {
            assert!(!why.contains(char::is_control), "{why:?}");
            return false;
        }
    };
    assert!((1..=4096).contains(&program.len()));
    let verdict = |arch, number: u32, args| {
        let call = seccomp_data {
            nr: number as i32,
            arch,
            instruction_pointer: 0,
            args,
        };
        run(&program, &call).expect("the program ends without a verdict")
    };
    let execve = Syscall::named("execve").unwrap().number(arch).unwrap();
    let own = arch.audit_value();
    assert_eq!(verdict(own, execve, [0; 6]), SECCOMP_RET_ALLOW);
    assert_eq!(verdict(!own, execve, [0; 6]), SECCOMP_RET_KILL_PROCESS);

    // The profile's own rules come first. Each is tried at the edges of its conditions.
    let rules = parse(&text).unwrap();
    for rule in rules.iter().take(16) {
        let Some(number) = rule.syscall.number(arch) else {
            continue;
        };
        for step in [0, 1, u64::MAX, 1 << 32] {
            let args = array::from_fn(|index| {
                let mut conditions = rule.conditions.iter();
                let condition = conditions.find(|it| usize::from(it.index) == index);
                condition.map_or(0, |it| it.value.wrapping_add(step))
            });
            let mut of_call = (rules.iter()).filter(|it| it.syscall.name == rule.syscall.name);
            let first = of_call.find(|it| it.conditions.iter().all(|it| holds(it, args)));
            let expected = first.map_or(SECCOMP_RET_ERRNO | libc::ENOSYS as u32, |it| it.action);
            assert_eq!(verdict(own, number, args), expected, "{rule:?} {args:?}");
        }
    }
    true
}

fn holds(condition: &Condition, args: [u64; 6]) -> bool {
    let (whole, value) = (args[usize::from(condition.index)], condition.value);
    let argument = match condition.width {
        SeccompCmpArgLen::Dword => whole & 0xffff_ffff,
        SeccompCmpArgLen::Qword => whole,
    };
    match condition.op {
        SeccompCmpOp::Eq => argument == value,
        SeccompCmpOp::Ne => argument != value,
        SeccompCmpOp::Ge => argument >= value,
        SeccompCmpOp::Gt => argument > value,
        SeccompCmpOp::Le => argument <= value,
        SeccompCmpOp::Lt => argument < value,
        SeccompCmpOp::MaskedEq(mask) => argument & mask == value,
    }
}
