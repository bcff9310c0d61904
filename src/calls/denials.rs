//! Lets the supervisor see what a profile denies. An errno outranks a notification, so the profile
//! moves into the listener's filter with each errno turned into one. The supervisor then runs the
//! unchanged program to learn the errno. With no supervisor, the kernel answers ENOSYS.

use std::borrow::Cow;

use launch::seccomp::{
    Filter,
    assembler::{AND, JUMP, LOAD, MAX_INSTRUCTIONS, RETURN, Test},
};
use libc::{SECCOMP_RET_ACTION_FULL, SECCOMP_RET_DATA, SECCOMP_RET_ERRNO, seccomp_data};
use seccompiler::sock_filter;

use super::filter::{ALLOW, ASK, Rules, SET_IDS, WHOLE, fail, from_tables, name_of};

/// The calls whose verdict stays in the kernel, in a filter that is installed last. `ASK` only
/// marks them.
const UNSEEN: Rules = &[
    // What a command's process needs between the two filters.
    (
        "sendmsg close fcntl dup2 dup3 close_range chdir faccessat rt_sigprocmask getrlimit \
         setrlimit",
        &[],
        ASK,
    ),
    ("prlimit64", &[(0, WHOLE, 0)], ASK),
    ("seccomp", &[(1, WHOLE, 0)], ASK),
    // libc tries it for every thread, and only falls back on ENOSYS.
    ("clone3", &[], ASK),
];

/// libc tries it for every thread, and each shipped profile gives this answer.
const CLONE3: Rules = &[("clone3", &[], fail(libc::ENOSYS))];

/// Whether `profile` allows all that hutch does to start a command. Then it can be part of
/// the filter with the listener, and the kernel compiles one program in place of two.
pub(crate) fn lets_commands_start(profile: &Filter) -> bool {
    let is_named = |name| Filter::shipped(name).as_ref() == Some(profile);
    is_named("default") || is_named("debug")
}

/// One filter with the verdicts of `profile` and of `held`.
pub(crate) fn joined(profile: &Filter, held: &Filter) -> Filter {
    Filter(continued(profile.program(), ALLOW, held.program()).into())
}

/// A template's filter, which its forks inherit: `profile`, and the calls that take a fork into a
/// sandbox. The fork's own filter then denies those too.
pub(crate) fn for_template(profile: &Filter) -> Result<Filter, String> {
    let sorter = from_tables(&[&[("setns seccomp", &[], ASK)]])?;
    Ok(Filter(excepting(&sorter, profile.program()).into()))
}

/// `profile`, but with no say on the calls that set a setuid or setgid bit. They must be held.
#[inline(never)]
pub(crate) fn for_image(profile: &Filter) -> Result<Filter, String> {
    let program = excepting(&from_tables(&[SET_IDS])?, profile.program());
    match program.len() <= MAX_INSTRUCTIONS {
        true => Ok(Filter(program.into())),
        false => Err(too_long("--image", &program)),
    }
}

fn too_long(option: &str, program: &[sock_filter]) -> String {
    format!(
        "with {option} the seccomp profile compiles to {} instructions and the kernel takes \
         {MAX_INSTRUCTIONS}; merge conditions into ranges or masks",
        program.len()
    )
}

/// Allows the calls that `sorter` marks with `ASK`, and leaves the rest to `program`.
fn excepting(sorter: &Filter, program: &[sock_filter]) -> Vec<sock_filter> {
    // No call is ever answered with this, so it can stand in while two verdicts trade places.
    let spare = libc::SECCOMP_RET_LOG;
    let swapped = returning(sorter.program(), |verdict| match verdict {
        ASK => ALLOW,
        ALLOW => spare,
        other => other,
    });
    continued(&swapped, spare, program)
}

/// One program with the verdict that a sandbox's filters give together.
pub(crate) struct Denials(Vec<sock_filter>);

impl Denials {
    /// Of several errnos the kernel takes that of the newest filter, which is the first one here.
    pub(crate) fn new(profile: &Filter, ceiling: Option<&Filter>, held: &Filter) -> Self {
        let older = ceiling.into_iter().chain([held]);
        Self(older.fold(profile.program().to_vec(), |newer, older| {
            continued(&newer, ALLOW, older.program())
        }))
    }

    fn notifying(&self) -> Vec<sock_filter> {
        returning(&self.0, |verdict| {
            errno_in(verdict).map_or(verdict, |_| ASK)
        })
    }

    /// The only filter, for a profile that [`lets_commands_start`].
    #[inline(never)]
    pub(crate) fn whole(&self) -> Result<Filter, String> {
        let notifying = Filter(self.notifying().into());
        Ok(joined(&from_tables(&[CLONE3])?, &notifying))
    }

    /// The filter with the listener, and the one to install in the profile's place.
    #[inline(never)]
    pub(crate) fn split(&self) -> Result<(Filter, Filter), String> {
        let sorter = from_tables(&[UNSEEN])?;
        let first = excepting(&sorter, &self.notifying());
        let last = continued(sorter.program(), ASK, &self.0);
        if first.len() > MAX_INSTRUCTIONS {
            return Err(too_long("--audit", &first));
        }
        Ok((Filter(Cow::Owned(first)), Filter(Cow::Owned(last))))
    }

    /// The errno that the call must fail with, unless it is only held.
    pub(crate) fn errno(&self, call: &seccomp_data) -> Option<i32> {
        match run(&self.0, call) {
            Some(ASK) => None,
            verdict => Some(verdict.and_then(errno_in).unwrap_or(libc::ENOSYS)),
        }
    }
}

pub(crate) fn call_name(number: i32) -> String {
    name_of(number).map_or_else(|| number.to_string(), Into::into)
}

pub(super) fn errno_in(verdict: u32) -> Option<i32> {
    let is_errno = verdict & SECCOMP_RET_ACTION_FULL == SECCOMP_RET_ERRNO;
    is_errno.then_some((verdict & SECCOMP_RET_DATA) as i32)
}

fn returning(program: &[sock_filter], change: impl Fn(u32) -> u32) -> Vec<sock_filter> {
    let mut program = program.to_vec();
    for step in program.iter_mut().filter(|step| step.code == RETURN) {
        step.k = change(step.k);
    }
    program
}

/// Runs `first`, and goes on with `second` where that would return `verdict`.
fn continued(first: &[sock_filter], verdict: u32, second: &[sock_filter]) -> Vec<sock_filter> {
    let mut program = first.to_vec();
    for (distance, step) in (0..).zip(program.iter_mut().rev()) {
        if (step.code, step.k) == (RETURN, verdict) {
            (step.code, step.k) = (JUMP, distance);
        }
    }
    program.extend_from_slice(second);
    program
}

/// `None` for an instruction that the assembler never writes.
pub(crate) fn run(program: &[sock_filter], call: &seccomp_data) -> Option<u32> {
    let (mut next, mut word) = (0, 0);
    loop {
        let &sock_filter { code, jt, jf, k } = program.get(next)?;
        next += 1;
        let skip = |passed| usize::from(if passed { jt } else { jf });
        match (code, k) {
            (LOAD, 0) => word = call.nr as u32,
            (LOAD, 4) => word = call.arch,
            (LOAD, 16..) => word = (call.args.get(k as usize / 8 - 2)? >> (k % 8 * 8)) as u32,
            (AND, _) => word &= k,
            (JUMP, _) => next += k as usize,
            (RETURN, _) => return Some(k),
            _ if code == Test::Equal as u16 => next += skip(word == k),
            _ if code == Test::Greater as u16 => next += skip(word > k),
            _ if code == Test::AtLeast as u16 => next += skip(word >= k),
            _ if code == Test::AnyBit as u16 => next += skip(word & k != 0),
            _ => return None,
        }
    }
}

#[cfg(test)]
#[path = "../../tests/seccomp/interpreter.rs"]
#[allow(dead_code)]
mod interpreter;

#[cfg(test)]
mod tests {
    use std::env;

    use launch::seccomp::{SHIPPED, syscall::Arch};

    use super::{interpreter::Call, *};
    use crate::calls::filter::{Hold, holding};

    const VALUES: [u64; 9] = [0, 1, 2, 8, 0o100, 0o4755, 0x5412, 0x1000_0000, u64::MAX];

    #[test]
    fn a_denied_call_is_never_allowed_and_gets_the_profiles_errno() {
        let arch = Arch::named(env::consts::ARCH).unwrap();
        let held = holding(&[Hold::Opens, Hold::Execs, Hold::Changes]).unwrap();
        for profile in SHIPPED.map(|name| Filter::shipped(name).unwrap()) {
            let denials = Denials::new(&profile, None, &held);
            let (first, last) = denials.split().unwrap();
            let whole = denials.whole().unwrap();
            let joined = joined(&profile, &held);
            let numbers = (0..600).chain([0x4000_0000, u32::MAX]);
            let pairs = VALUES
                .iter()
                .flat_map(|&a| VALUES.map(|b| [a, b, b, b, 0, 0]));
            for call in numbers.flat_map(|nr| pairs.clone().map(move |it| Call::new(arch, nr, it)))
            {
                let verdict = |filter: &Filter| call.run(filter.program()).verdict;
                let data = libc::seccomp_data {
                    nr: call.number as i32,
                    arch: call.audit_arch,
                    instruction_pointer: 0,
                    args: call.args,
                };
                // The kernel takes the lowest verdict as a signed number.
                let together = (verdict(&first) as i32).min(verdict(&last) as i32) as u32;
                let outcome = |verdict| match verdict {
                    ASK => (denials.errno(&data))
                        .map_or(ALLOW, |it| libc::SECCOMP_RET_ERRNO | it as u32),
                    other => other,
                };
                assert_eq!(outcome(together), verdict(&profile), "{call:?}");
                assert_eq!(outcome(verdict(&whole)), verdict(&profile), "{call:?}");
                let stacked = (verdict(&profile) as i32).min(verdict(&held) as i32) as u32;
                // Of two errnos the kernel takes the profile's.
                let both_refuse =
                    verdict(&profile) != ALLOW && ![ALLOW, ASK].contains(&verdict(&held));
                let stacked = if both_refuse {
                    verdict(&profile)
                } else {
                    stacked
                };
                assert_eq!(verdict(&joined), stacked, "{call:?}");
                assert_ne!(verdict(&last), ASK, "{call:?} is held where nobody listens");
            }
        }
    }
}
