//! Signal dispositions and masks, for every signal number: libc hides the ones it reserves.

use nix::Result;

use super::done;

const SET_BYTES: usize = size_of::<u64>();

/// The calling thread's signals, blocked until this is dropped.
pub struct AllBlocked(u64);

impl AllBlocked {
    pub fn new() -> Result<Self> {
        set_mask(u64::MAX).map(Self)
    }
}

impl Drop for AllBlocked {
    fn drop(&mut self) {
        let _ = set_mask(self.0);
    }
}

pub(crate) fn unblock_all() -> Result<()> {
    set_mask(0).map(drop)
}

fn set_mask(mask: u64) -> Result<u64> {
    let (how, mut old) = (libc::SIG_SETMASK, 0u64);
    // SAFETY: both sets have the size that is passed.
    done(unsafe { libc::syscall(libc::SYS_rt_sigprocmask, how, &mask, &mut old, SET_BYTES) })?;
    Ok(old)
}

/// The kernel's sigaction: handler, flags, restorer and mask. All zero is the default action.
type Action = [usize; 4];

pub(crate) fn reset_dispositions() -> Result<()> {
    let default = Action::default();
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: the default action runs no code of ours.
        done(unsafe {
            libc::syscall(libc::SYS_rt_sigaction, signal, &default, 0usize, SET_BYTES)
        })?;
    }
    Ok(())
}

pub fn is_ignored(signal: i32) -> bool {
    let (call, mut action) = (libc::SYS_rt_sigaction, Action::default());
    // SAFETY: the call only writes the current action, which fits.
    unsafe { libc::syscall(call, signal, 0usize, &mut action, SET_BYTES) };
    action[0] == libc::SIG_IGN
}
