//! Tells the user of a pull on standard error: one line, and on a terminal a bar below it.

use std::{
    env,
    io::{self, IsTerminal, Write},
    sync::Mutex,
    time::{Duration, Instant},
};

use launch::lock;

use crate::image::name::Name;

const WIDTH: u64 = 20;
const BETWEEN_FRAMES: Duration = Duration::from_millis(100);
const CLEAR_LINE: &str = "\r\x1b[K";

/// Dropping it takes the bar away.
pub(super) struct Progress(Option<Mutex<Bar>>);

struct Bar {
    done: u64,
    total: u64,
    next_frame: Instant,
}

impl Progress {
    pub(super) const NONE: Self = Self(None);

    pub(super) fn start(name: &Name, total: u64) -> Self {
        if total == 0 {
            return Self::NONE;
        }
        show(&format!(
            "hutch: pulling {name} ({:.1} MB)\n",
            megabytes(total)
        ));
        let can_redraw =
            io::stderr().is_terminal() && env::var_os("TERM").is_none_or(|it| it != "dumb");
        let bar = Bar {
            done: 0,
            total,
            next_frame: Instant::now(),
        };
        let progress = Self(can_redraw.then_some(bar.into()));
        progress.advance(0);
        progress
    }

    pub(super) fn advance(&self, bytes: usize) {
        let Some(mut bar) = self.0.as_ref().map(lock) else {
            return;
        };
        bar.done = bar.total.min(bar.done + bytes as u64);
        let (Bar { done, total, .. }, now) = (&*bar, Instant::now());
        if now < bar.next_frame && done < total {
            return;
        }
        let filled =
            "#".repeat((u128::from(*done) * u128::from(WIDTH) / u128::from(*total)) as usize);
        let state = match done < total {
            true => format!("{:.1} MB", megabytes(*done)),
            false => "unpacking".into(),
        };
        show(&format!(
            "{CLEAR_LINE}[{filled:0$}] {state}",
            WIDTH as usize
        ));
        bar.next_frame = now + BETWEEN_FRAMES;
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        if self.0.is_some() {
            show(CLEAR_LINE);
        }
    }
}

fn megabytes(bytes: u64) -> f64 {
    bytes as f64 / 1e6
}

/// A pull goes on if nobody is listening.
fn show(text: &str) {
    let _ = io::stderr().write_all(text.as_bytes());
}
