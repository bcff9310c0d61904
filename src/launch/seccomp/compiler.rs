//! Turns ordered rules into a binary search over ranges of system call numbers. No argument is
//! read before the number has been found, so the kernel can cache every unconditional allow.

use std::collections::BTreeMap;

use seccompiler::{SeccompAction, SeccompCmpArgLen, SeccompCmpOp, sock_filter};

use super::{
    assembler::{Graph, NodeId, Test, Word},
    syscall::{Arch, Syscall},
};

const NUMBER: Word = Word::at(0);
const ARCH: Word = Word::at(4);
const ARGUMENTS_OFFSET: u32 = 16;

/// x32 shares the audit value of x86_64 and differs in these numbers. Negative numbers are no
/// calls at all: a tracer writes -1 to skip one.
const X32_NUMBERS: std::ops::Range<u32> = 0x4000_0000..0x8000_0000;

/// Gives `action`, any `SECCOMP_RET_*` value, to a call that meets all of the conditions.
#[derive(Debug, Clone)]
pub struct Rule {
    pub syscall: Syscall,
    pub conditions: Vec<Condition>,
    pub action: u32,
}

/// An unsigned comparison of one argument, or of its low half, with `value`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Condition {
    pub index: u8,
    pub width: SeccompCmpArgLen,
    pub op: SeccompCmpOp,
    pub value: u64,
}

/// The first rule that matches decides, and `otherwise` if none does. A call made through
/// another ABI kills the process, because its numbers mean something else.
pub fn compile(arch: Arch, rules: &[Rule], otherwise: u32) -> Result<Vec<sock_filter>, String> {
    let mut by_number: BTreeMap<u32, Vec<&Rule>> = BTreeMap::new();
    for rule in rules {
        if let Some(number) = rule.syscall.number(arch) {
            by_number.entry(number).or_default().push(rule);
        }
    }

    let mut graph = Graph::default();
    let otherwise = graph.verdict(otherwise);
    let kill = graph.verdict(SeccompAction::KillProcess.into());
    // Each range runs from its key up to the next key.
    let mut starts = BTreeMap::from([(0, otherwise)]);
    for (number, rules) in by_number {
        starts.insert(number, first_match(&mut graph, &rules, 0, otherwise));
        starts.insert(number + 1, otherwise);
    }
    if arch == Arch::X86_64 {
        starts.extend([(X32_NUMBERS.start, kill), (X32_NUMBERS.end, otherwise)]);
    }
    let mut ranges = Vec::from_iter(starts);
    ranges.dedup_by_key(|(_, node)| *node);

    let native = search(&mut graph, &ranges);
    let root = graph.branch(ARCH, Test::Equal, arch.audit_value(), [native, kill]);
    graph.assemble(root)
}

fn search(graph: &mut Graph, ranges: &[(u32, NodeId)]) -> NodeId {
    match *ranges {
        [(_, only)] => only,
        [(_, around), (number, inside), (end, after)] if around == after && end == number + 1 => {
            graph.branch(NUMBER, Test::Equal, number, [inside, around])
        }
        _ => {
            let (below, above) = ranges.split_at(ranges.len() / 2);
            let next = [search(graph, above), search(graph, below)];
            graph.branch(NUMBER, Test::AtLeast, above[0].0, next)
        }
    }
}

/// Tries one call's rules in order, given that their first `met` conditions hold. Neighbours
/// that go on with the same condition test it once.
fn first_match(graph: &mut Graph, rules: &[&Rule], met: usize, otherwise: NodeId) -> NodeId {
    let runs = rules.chunk_by(|a, b| a.conditions.get(met) == b.conditions.get(met));
    runs.rfold(otherwise, |later, run| match run[0].conditions.get(met) {
        None => graph.verdict(run[0].action),
        Some(condition) => {
            let holds = first_match(graph, run, met + 1, later);
            compare(graph, condition, holds, later)
        }
    })
}

fn compare(graph: &mut Graph, condition: &Condition, holds: NodeId, fails: NodeId) -> NodeId {
    let (test, mask, [yes, no]) = match condition.op {
        SeccompCmpOp::Eq => (Test::Equal, u64::MAX, [holds, fails]),
        SeccompCmpOp::Ne => (Test::Equal, u64::MAX, [fails, holds]),
        SeccompCmpOp::Gt => (Test::Greater, u64::MAX, [holds, fails]),
        SeccompCmpOp::Le => (Test::Greater, u64::MAX, [fails, holds]),
        SeccompCmpOp::Ge => (Test::AtLeast, u64::MAX, [holds, fails]),
        SeccompCmpOp::Lt => (Test::AtLeast, u64::MAX, [fails, holds]),
        SeccompCmpOp::MaskedEq(mask) => (Test::Equal, mask, [holds, fails]),
    };
    // Both architectures are little-endian: the low half comes first.
    let [low, high] = [0, 1].map(|half| {
        let offset = ARGUMENTS_OFFSET + 8 * u32::from(condition.index) + 4 * half;
        let [mask, value] = [mask, condition.value].map(|bits| (bits >> (32 * half)) as u32);
        (Word { offset, mask }, value)
    });
    let mut branch = |(word, value): (Word, u32), test, [yes, no]: [NodeId; 2]| {
        if test == Test::Equal && value == 0 {
            // One instruction, which leaves the accumulator whole for the next test.
            graph.branch(Word::at(word.offset), Test::AnyBit, word.mask, [no, yes])
        } else {
            graph.branch(word, test, value, [yes, no])
        }
    };

    let by_low_half = branch(low, test, [yes, no]);
    if condition.width == SeccompCmpArgLen::Dword {
        return by_low_half;
    }
    let unless_greater = branch(high, Test::Equal, [by_low_half, no]);
    match test {
        Test::Equal => unless_greater,
        _ => branch(high, Test::Greater, [yes, unless_greater]),
    }
}
