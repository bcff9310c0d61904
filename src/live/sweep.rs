//! Signals a whole tree of processes while the sandbox around it goes on.

use launch::supervisor::{Process, Stat, child_ids};

use super::Live;

/// Returns how many were alive. `None` if it may have missed one.
pub(super) fn signal_descendants(top: &Process, signal: i32) -> Option<usize> {
    let mut alive = 0;
    let is_whole = top.walk_whole(&mut |process, stat| {
        alive += usize::from(!stat.is_dead() && process.signal(signal))
    });
    is_whole.then_some(alive)
}

/// Kills what init has adopted from exec parents that were killed. A template's `fork` leaves its
/// orphans to init too, and those in its session are spared: no command can join that.
pub(super) fn kill_strays(init: &Process, fork: Option<i32>) -> Option<usize> {
    let before = child_ids(init.pid());
    let strays = (init.children())
        .filter(|(_, stat)| !stat.exits_as_exec_parent() && Some(stat.session()) != fork);
    let kill = |(stray, stat): (Process, Stat)| {
        let own = usize::from(!stat.is_dead() && stray.signal(libc::SIGKILL));
        Some(own + signal_descendants(&stray, libc::SIGKILL)?)
    };
    let alive = strays.map(kill).sum::<Option<usize>>();
    alive.filter(|_| child_ids(init.pid()).iter().all(|pid| before.contains(pid)))
}

/// Has the kernel take these, and not init or an exec parent, when memory runs out.
pub(super) fn offer_descendants_to_oom_killer(live: &Live, top: &Process) {
    top.walk(&mut |process, _| {
        // This is a preference, and a process that has already exited needs none.
        let _ = live.adjust(process, c"oom_score_adj", "1000");
    });
}
