//! Stands between the caller's terminal and the command's own pseudo-terminal. The command never
//! holds the caller's, so it can't type into it, change its modes or read it from the background.

pub(crate) mod screen;

use std::{
    fs::File,
    io::{self, IsTerminal, Read, Write},
    ops::Deref,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    sync::{Arc, Mutex, MutexGuard},
    time::{Duration, Instant},
};

use isolate::sys;
use launch::{lock, supervisor::Transfer};
use nix::{
    errno::Errno,
    poll::{PollFd, PollFlags, poll},
    sys::termios::{
        LocalFlags, OutputFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw, tcgetattr,
        tcgetsid, tcsetattr,
    },
    unistd::{getpgrp, tcgetpgrp},
};

use self::screen::Screen;

/// How often to look whether the keyboard has become ours. No signal announces that.
const GLANCE_MS: u16 = 100;
/// How long after Ctrl-Z a stop counts as the user's wish.
const SUSPEND_WINDOW: Duration = Duration::from_secs(5);

/// How far a command may take over the caller's terminal.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keyboard {
    /// Every key goes to it at once, if its input and output are both that terminal.
    Raw,
    /// The terminal keeps its modes, and sends whole lines.
    Lines,
}

pub(crate) struct Terminal {
    host: File,
    screen: Arc<Screen>,
    master: File,
    /// The command's end. While no copy of it is open, reading the master fails.
    inside: File,
    /// Which of the three standard streams are the caller's terminal.
    streams: [bool; 3],
    /// Whether the command's terminal does the echoing and line editing, with the caller's raw.
    is_interactive: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The caller's modes, while we have changed them.
    saved: Option<Termios>,
    is_closed: bool,
    suspend_typed_at: Option<Instant>,
}

impl Terminal {
    /// Joins the first terminal among `streams` to `master`, and puts the command's end in its
    /// place. Returns the transfers that connect the two.
    #[inline(never)]
    pub(crate) fn join(
        streams: &mut [File; 3],
        master: OwnedFd,
        keyboard: Keyboard,
    ) -> io::Result<(Borrowed, Vec<Transfer>)> {
        let first = streams
            .iter()
            .find(|stream| stream.is_terminal())
            .ok_or(Errno::ENOTTY)?;
        // `/dev/tty` is another device than the terminal that it stands for.
        let device = |file: &File| file.metadata().map(|it| it.rdev()).ok();
        let is_same = |file: &File| match (tcgetsid(file), tcgetsid(first)) {
            (Ok(session), Ok(firsts)) => session == firsts,
            _ => device(file) == device(first),
        };
        let joined = streams
            .each_ref()
            .map(|stream| stream.is_terminal() && is_same(stream));
        let screen = [1, 2].into_iter().find(|&number| joined[number]);
        let screen = screen
            .map_or(first, |number| &streams[number])
            .try_clone()?;
        let screen = Screen::new(screen);
        let terminal = Self {
            // With the output in a pipe, a pager further down may want the keyboard.
            is_interactive: keyboard == Keyboard::Raw
                && joined[0]
                && joined[1]
                && is_foreground(first),
            host: first.try_clone()?,
            screen: Arc::clone(&screen),
            inside: sys::terminal::open_peer(master.as_fd())?.into(),
            master: master.into(),
            streams: joined,
            state: Mutex::default(),
        };
        for number in (0..3).filter(|&number| joined[number]) {
            streams[number] = terminal.inside.try_clone()?;
        }
        terminal.set_modes()?;
        let pipe = terminal.master.try_clone()?;
        let terminal = Arc::new(terminal);
        let mut transfers = vec![Transfer::Output { pipe, host: screen }];
        let keyboard = Arc::clone(&terminal);
        transfers
            .extend(joined[0].then(|| Transfer::Custom(Box::new(move || keyboard.copy_keys()))));
        Ok((Borrowed::new(terminal)?, transfers))
    }

    fn set_modes(&self) -> io::Result<()> {
        let host_modes = tcgetattr(&self.host)?;
        let mut modes = tcgetattr(&self.inside)?;
        if !self.is_interactive {
            modes.local_flags -= LocalFlags::ECHO;
            modes.output_flags -= OutputFlags::OPOST;
        } else if !is_raw(&host_modes) {
            modes = host_modes;
        }
        tcsetattr(&self.inside, SetArg::TCSANOW, &modes)?;
        self.resize();
        Ok(())
    }

    /// Whether standard stream `number` is this terminal.
    pub(crate) fn serves(&self, number: usize) -> bool {
        self.streams[number]
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    pub(crate) fn resize(&self) {
        // It only fails once the caller's terminal has hung up.
        let _ = sys::terminal::copy_size(self.host.as_fd(), self.master.as_fd());
    }

    fn take_over(&self, state: &mut State) -> io::Result<()> {
        if !self.is_interactive
            || state.is_closed
            || state.saved.is_some()
            || !is_foreground(&self.host)
        {
            return Ok(());
        }
        let modes = tcgetattr(&self.host)?;
        // Whoever made it raw, such as another hutch, will also restore it.
        if !is_raw(&modes) {
            let mut raw = modes.clone();
            cfmakeraw(&mut raw);
            tcsetattr(&self.host, SetArg::TCSANOW, &raw)?;
            state.saved = Some(modes);
            self.resize();
        }
        Ok(())
    }

    fn give_back(&self, state: &mut State) {
        if let Some(modes) = state.saved.take() {
            // Pending input may be the terminal's answer to a query that the command printed,
            // and must not reach the caller's shell.
            let _ = tcsetattr(&self.host, SetArg::TCSAFLUSH, &modes);
        }
    }

    /// Restores the caller's terminal for as long as `pause` takes.
    #[inline(never)]
    pub(crate) fn while_given_back(&self, pause: impl FnOnce()) {
        let mut state = self.state();
        self.screen.while_reset(|| {
            self.give_back(&mut state);
            pause();
            let _ = self.take_over(&mut state);
            is_foreground(&self.host)
        });
    }

    /// Whether the user has just asked for a stop. A command must not be able to stop its own
    /// supervisor.
    pub(crate) fn take_suspend_wish(&self) -> bool {
        self.state()
            .suspend_typed_at
            .take()
            .is_some_and(|at| at.elapsed() < SUSPEND_WINDOW)
    }

    /// Passes on what the user types, until the terminal is given back.
    fn copy_keys(&self) -> io::Result<()> {
        let mut keys = [0; 4096];
        loop {
            let keyboard = PollFd::new(self.host.as_fd(), PollFlags::POLLIN);
            let typed = poll(&mut [keyboard], GLANCE_MS)? > 0;
            let mut state = self.state();
            if state.is_closed {
                return Ok(());
            }
            // Without modes to read, the terminal has hung up.
            let (Ok(host_modes), Ok(modes)) = (tcgetattr(&self.host), tcgetattr(&self.master))
            else {
                return Ok(());
            };
            self.take_over(&mut state)?;
            // A pager further down the pipeline takes the terminal out of line mode.
            let is_ours = is_foreground(&self.host)
                && (self.is_interactive || host_modes.local_flags.contains(LocalFlags::ICANON));
            let suspend = modes.control_chars[SpecialCharacterIndices::VSUSP as usize];
            drop(state);
            if typed && !is_ours {
                poll(&mut [], GLANCE_MS)?;
            } else if typed {
                let keys = match (&self.host).read(&mut keys) {
                    Ok(0) => &[modes.control_chars[SpecialCharacterIndices::VEOF as usize]],
                    Ok(length) => &keys[..length],
                    // Another reader was quicker, or we have just been sent to the background.
                    Err(_) => continue,
                };
                if keys.contains(&suspend) {
                    self.state().suspend_typed_at = Some(Instant::now());
                }
                (&self.master).write_all(keys)?;
            }
        }
    }
}

fn is_raw(modes: &Termios) -> bool {
    !modes
        .local_flags
        .intersects(LocalFlags::ICANON | LocalFlags::ISIG)
}

/// A terminal that does not control our session has no background to be in.
fn is_foreground(terminal: &File) -> bool {
    tcgetpgrp(terminal).map_or(true, |group| group == getpgrp())
}

/// Restores the caller's terminal when dropped, whatever the copying threads are doing.
pub(crate) struct Borrowed(Arc<Terminal>);

impl Borrowed {
    fn new(terminal: Arc<Terminal>) -> io::Result<Self> {
        terminal.take_over(&mut terminal.state())?;
        Ok(Self(terminal))
    }
}

impl Deref for Borrowed {
    type Target = Terminal;

    fn deref(&self) -> &Terminal {
        &self.0
    }
}

impl Drop for Borrowed {
    fn drop(&mut self) {
        // This goes first, so that the last reports of the mouse are flushed with the input.
        self.screen.close();
        let mut state = self.state();
        state.is_closed = true;
        self.give_back(&mut state);
    }
}
