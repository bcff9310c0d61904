//! The filters of a sandbox with held calls, against the profile that they stand in for.

use std::env;

use super::interpreter::Call;
use crate::seccomp::{
    Denials, Filter, Hold, SHIPPED,
    held::{ALLOW, ASK},
    syscall::Arch,
};

const VALUES: [u64; 9] = [0, 1, 2, 8, 0o100, 0o4755, 0x5412, 0x1000_0000, u64::MAX];

#[test]
fn a_denied_call_is_never_allowed_and_gets_the_profiles_errno() {
    let arch = Arch::named(env::consts::ARCH).unwrap();
    let held = Filter::holding(&[Hold::Opens, Hold::Execs, Hold::Changes]).unwrap();
    for profile in SHIPPED.map(|name| Filter::shipped(name).unwrap()) {
        let denials = Denials::new(&profile, None, &held);
        let (first, last) = denials.split().unwrap();
        let whole = denials.whole().unwrap();
        let joined = profile.joined(&held);
        let numbers = (0..600).chain([0x4000_0000, u32::MAX]);
        let pairs = VALUES
            .iter()
            .flat_map(|&a| VALUES.map(|b| [a, b, b, b, 0, 0]));
        for call in numbers.flat_map(|nr| pairs.clone().map(move |it| Call::new(arch, nr, it))) {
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
                ASK => {
                    (denials.errno(&data)).map_or(ALLOW, |it| libc::SECCOMP_RET_ERRNO | it as u32)
                }
                other => other,
            };
            assert_eq!(outcome(together), verdict(&profile), "{call:?}");
            assert_eq!(outcome(verdict(&whole)), verdict(&profile), "{call:?}");
            let stacked = (verdict(&profile) as i32).min(verdict(&held) as i32) as u32;
            // Of two errnos the kernel takes the profile's.
            let both_refuse = verdict(&profile) != ALLOW && ![ALLOW, ASK].contains(&verdict(&held));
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
