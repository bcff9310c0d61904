//! A notebook's interpreter: a kernel, which is started on demand and replaced when it is lost.

use std::time::{Duration, Instant};

use launch::{Error, GRACE, Result, Status, has_passed, readable, wait_for};

use super::{
    Notebook, TICK,
    cell::CellError,
    kernel::{Kernel, Loss, Response, Restart, Shown},
    process::PATIENCE,
    wire::{self, Fields},
};
use crate::control::{Server, Stream};

pub(super) const LOST: &str =
    "the interpreter was restarted: variables are lost, and files are kept";
/// How much output is kept for the next cell, or for an error.
const MAX_EARLY: usize = 1 << 20;
const MAX_SAID: usize = 2000;

#[derive(Default)]
pub(super) struct Interpreter {
    pub(super) kernel: Option<Kernel>,
    /// A loss that no cell has told of yet.
    pub(super) unreported: Option<Loss>,
    /// What threads have printed during a snapshot or a rollback.
    pub(super) early_output: Vec<Shown>,
    /// The limit of the whole sandbox that took the last kernel.
    pub(super) struck_limit: Option<Status>,
}

impl Interpreter {
    /// Launches a kernel if none runs, and waits until it has imported `preload`.
    /// `None` if the caller has given up meanwhile: the kernel then goes on starting.
    pub(super) fn ready(
        &mut self,
        server: &Server,
        notebook: &Notebook,
        gives_up: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<Option<&mut Kernel>> {
        self.notice_loss(server)?;
        if self.kernel.is_none() {
            server.check_open()?;
            let python = notebook.require_python(server)?;
            self.kernel = Some(Kernel::launch(server, &python, &notebook.setup())?);
        }
        if let Some(mut kernel) = self.kernel.take_if(|it| it.greeting.is_some()) {
            let mut greeting = kernel.greeting.take().unwrap_or_default();
            if !hear(&mut kernel, &mut greeting, gives_up)? {
                kernel.greeting = Some(greeting);
                self.kernel = Some(kernel);
                return Ok(None);
            }
            if !greeting.is_complete() {
                let (path, said) = (&notebook.require_python(server)?.path, said(&greeting));
                let why = self.bury(server, kernel)?.why;
                let message = format!("cannot start {path}: {why}: {said}");
                return Err(Error::setup(message.trim_end_matches([':', ' '])));
            }
            if let Some(error) = CellError::of(&greeting.fields) {
                let (names, why) = (notebook.setup().preload.join(", "), error.summary());
                return Err(Error::setup(format!("cannot preload {names}: {why}")));
            }
            kernel.exec_parent = exec_parent(&greeting.fields);
            self.kernel = Some(kernel);
        }
        Ok(self.kernel.as_mut())
    }

    /// The kernel, if one is running.
    pub(super) fn idle(
        &mut self,
        server: &Server,
        notebook: &Notebook,
    ) -> Result<Option<&mut Kernel>> {
        self.notice_loss(server)?;
        match self.kernel {
            Some(_) => self.ready(server, notebook, &mut || Ok(false)),
            None => Ok(None),
        }
    }

    pub(super) fn notice_loss(&mut self, server: &Server) -> Result<()> {
        if let Some(mut kernel) = self.kernel.take_if(|it| it.greeting.is_none()) {
            kernel.await_end(Instant::now())?;
            match kernel.has_ended() {
                true => self.unreported = Some(self.bury(server, kernel)?),
                false => self.kernel = Some(kernel),
            }
        }
        Ok(())
    }

    /// Says why a kernel has ended. It is an error if the whole sandbox has.
    pub(super) fn bury(&mut self, server: &Server, kernel: Kernel) -> Result<Loss> {
        self.struck_limit = kernel.struck_limit();
        if self.struck_limit.is_some() {
            return Err(Error::setup("the sandbox has ended, by one of its limits"));
        }
        if kernel.has_vanished() {
            // So has the sandbox, most likely, and that news is slower.
            let deadline = Some(Instant::now() + GRACE);
            wait_for([Some(readable(server.closing()))], deadline)?;
        }
        server.check_alive()?;
        Ok(kernel.loss().unwrap_or_else(uninterruptible))
    }

    /// Has the kernel do its part of a snapshot or a rollback. `None` if none is running.
    pub(super) fn ask(
        &mut self,
        server: &Server,
        notebook: &Notebook,
        [step, address]: [&str; 2],
    ) -> Result<Option<Fields>> {
        self.idle(server, notebook)?;
        let Some(mut kernel) = self.kernel.take() else {
            return Ok(None);
        };
        let mut response = Response::default();
        kernel.send(&wire::snapshot_step(step, address));
        if let Err(error) = hear(&mut kernel, &mut response, &mut || Ok(false)) {
            self.unreported = Some(uninterruptible());
            return Err(error);
        }
        if response.is_complete() {
            self.kernel = Some(kernel);
            self.early_output.append(&mut response.shown);
            keep_last(&mut self.early_output);
            return Ok(Some(response.fields));
        }
        let had_ended = kernel.missed_request();
        let loss = self.bury(server, kernel)?;
        let error = Error::setup(format!("{}; {LOST}", loss.why));
        self.unreported = Some(loss);
        if had_ended { Ok(None) } else { Err(error) }
    }

    /// Goes on with a kernel that is ready, or else with a new one at the next cell.
    pub(super) fn adopt(&mut self, kernel: Option<Kernel>) {
        *self = Self {
            kernel,
            ..Self::default()
        };
    }

    /// Kills the kernel and all that it started, but for the parked forks.
    pub(super) fn kill(server: &Server, kernel: &mut Kernel) {
        let leaves_some = kernel.shares_tree || kernel.has_ended();
        kernel.end();
        if let Some(parent) = kernel.exec_parent.filter(|_| leaves_some) {
            (server.live()).end_children(parent, &server.notebooks.parked());
        }
    }
}

pub(super) fn uninterruptible() -> Loss {
    Loss {
        restart: Restart::Uninterruptible,
        why: "the code could not be interrupted".into(),
    }
}

/// Waits for a reply that no cell delays, or for the kernel's end. False if the caller gave up.
pub(super) fn hear(
    kernel: &mut Kernel,
    response: &mut Response,
    gives_up: &mut dyn FnMut() -> Result<bool>,
) -> Result<bool> {
    let deadline = Some(Instant::now() + PATIENCE);
    while kernel.is_answering(response) {
        if gives_up()? {
            return Ok(false);
        }
        if has_passed(deadline) {
            return Err(Error::setup("Python did not answer in time"));
        }
        kernel.listen(response, true, None, Instant::now() + TICK)?;
        keep_last(&mut response.shown);
    }
    Ok(true)
}

fn keep_last(shown: &mut Vec<Shown>) {
    let mut size = 0;
    let too_old = shown
        .iter()
        .rposition(|(Shown::Output(_, bytes) | Shown::Value(bytes))| {
            size += bytes.len() + size_of::<Shown>();
            size > MAX_EARLY
        });
    shown.drain(..too_old.map_or(0, |at| at + 1));
}

/// The end of what a kernel wrote to its errors.
pub(super) fn said(response: &Response) -> String {
    let errors = response.shown.iter().filter_map(|it| match it {
        Shown::Output(Stream::Stderr, bytes) => Some(&bytes[..]),
        _ => None,
    });
    let errors = Vec::from_iter(errors).concat();
    let end = String::from_utf8_lossy(&errors[errors.len().saturating_sub(MAX_SAID)..]);
    Vec::from_iter(end.split_whitespace()).join(" ")
}

pub(super) fn exec_parent(fields: &Fields) -> Option<u32> {
    fields.text("parent")?.parse().ok()
}

/// How long an idle interpreter may take to exit before it is interrupted.
pub(super) const EXIT_TIME: Duration = Duration::from_secs(2);
