//! Runs classic BPF as the kernel does, so that both architectures can be tested on either.

use launch::seccomp::syscall::Arch;
use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_JSET, BPF_LD,
    BPF_RET,
};
use seccompiler::sock_filter;

#[derive(Debug, Clone, Copy)]
pub(super) struct Call {
    pub(super) number: u32,
    pub(super) audit_arch: u32,
    pub(super) args: [u64; 6],
}

pub(super) struct Run {
    pub(super) verdict: u32,
    pub(super) read_arguments: bool,
    pub(super) steps: usize,
}

impl Call {
    pub(super) fn new(arch: Arch, number: u32, args: [u64; 6]) -> Self {
        let audit_arch = arch.audit_value();
        Self {
            number,
            audit_arch,
            args,
        }
    }

    /// Panics on an unknown instruction, a bad offset or a jump past the end.
    pub(super) fn run(&self, program: &[sock_filter]) -> Run {
        let (mut next, mut held, mut steps, mut read_arguments) = (0, 0, 0, false);
        loop {
            let sock_filter { code, jt, jf, k } = program[next];
            next += 1;
            steps += 1;
            let skip = |passed| usize::from(if passed { jt } else { jf });
            match (u32::from(code) & 7, u32::from(code) & !7) {
                (BPF_LD, BPF_ABS) => {
                    read_arguments |= k >= 16;
                    held = self.word(k);
                }
                (BPF_ALU, BPF_AND) => held &= k,
                (BPF_JMP, BPF_JA) => next += k as usize,
                (BPF_JMP, BPF_JEQ) => next += skip(held == k),
                (BPF_JMP, BPF_JGT) => next += skip(held > k),
                (BPF_JMP, BPF_JGE) => next += skip(held >= k),
                (BPF_JMP, BPF_JSET) => next += skip(held & k != 0),
                (BPF_RET, 0) => {
                    return Run {
                        verdict: k,
                        read_arguments,
                        steps,
                    };
                }
                _ => panic!("unknown opcode {code:#x}"),
            }
        }
    }

    fn word(&self, offset: u32) -> u32 {
        match offset {
            0 => self.number,
            4 => self.audit_arch,
            16..64 if offset.is_multiple_of(4) => {
                (self.args[(offset as usize - 16) / 8] >> (offset % 8 * 8)) as u32
            }
            _ => panic!("load from offset {offset}"),
        }
    }
}
