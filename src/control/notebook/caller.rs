//! The client that waits for a cell: what it is shown, and its word on when the cell must stop.
//! One that is slow to read holds up the cell, but never its timeout or an interrupt.

use std::{
    os::fd::AsFd,
    sync::atomic::Ordering::Relaxed,
    thread,
    time::{Duration, Instant},
};

use launch::{Error, Result, has_passed, readable, wait_for};
use nix::poll::PollFlags;

use super::{
    Notebook, TICK,
    cell::CellStatus,
    interpreter::{Interpreter, uninterruptible},
    kernel::{Kernel, Loss, Response, Shown},
    wire::{self, Fields},
};
use crate::control::{Connection, Reply, Request, Server, Stream};

/// One is not always enough: `os.system` ignores it, and only its child ends.
const INTERRUPTS: usize = 4;
const INTERRUPT_TIME: Duration = Duration::from_millis(500);
/// A guest may be emulated, and is slow to read the modules for a traceback.
const GUESTS_INTERRUPT_TIME: Duration = Duration::from_secs(5);
const MAX_RESULTS: usize = 1000;
const MAX_RESULT_BYTES: usize = 64 << 20;
/// How much output is kept for a client that is behind, once the cell can't wait for it.
const MAX_BACKLOG: usize = 16 << 20;

pub(super) struct Caller<'a> {
    server: &'a Server,
    notebook: &'a Notebook,
    /// `None` if nobody listens.
    client: Option<&'a mut Connection>,
    /// Whether it has stopped sending, or can't be written to.
    pub(super) has_left: bool,
    /// It must not cost the variables, so it is told once the cell has been stopped.
    pub(super) mistake: Option<Error>,
    is_cancelled: bool,
    /// Set once it has the turn. Until then, an interrupt is for another's cell.
    heeds_interrupts: bool,
    deadline: Option<Instant>,
    paused_at: Option<Instant>,
    /// The bytes that were queued since it last had read all.
    backlog: usize,
    dropped_output: usize,
    results: usize,
    result_bytes: usize,
    dropped_results: usize,
}

impl<'a> Caller<'a> {
    pub(super) fn new(
        server: &'a Server,
        notebook: &'a Notebook,
        client: Option<&'a mut Connection>,
    ) -> Self {
        Self {
            server,
            notebook,
            client,
            has_left: false,
            mistake: None,
            is_cancelled: false,
            heeds_interrupts: false,
            deadline: None,
            paused_at: None,
            backlog: 0,
            dropped_output: 0,
            results: 0,
            result_bytes: 0,
            dropped_results: 0,
        }
    }

    pub(super) fn heed_interrupts(&mut self) {
        self.notebook.is_interrupted.store(false, Relaxed);
        self.heeds_interrupts = true;
    }

    pub(super) fn start_clock(&mut self, timeout: Option<Duration>) {
        self.deadline = timeout.and_then(|time| Instant::now().checked_add(time));
        self.paused_at = None;
    }

    pub(super) fn socket(&self) -> Option<std::os::fd::BorrowedFd<'_>> {
        let client = self.client.as_ref().filter(|_| !self.has_left);
        client.map(|it| it.as_fd())
    }

    /// For a cell that has not begun: whether it is no longer wanted.
    pub(super) fn gives_up(&mut self) -> Result<bool> {
        self.server.check_open()?;
        self.obey()?;
        Ok(self.is_interrupted())
    }

    fn is_interrupted(&self) -> bool {
        self.is_cancelled
            || self.has_left
            || self.heeds_interrupts && self.notebook.is_interrupted.load(Relaxed)
    }

    fn obey(&mut self) -> Result<()> {
        let [has_spoken] = wait_for([self.socket().map(readable)], Some(Instant::now()))?;
        let Some(client) = &mut self.client else {
            return Ok(());
        };
        self.has_left |= has_spoken && !client.fill()?;
        while let Some(request) = client.take_request()? {
            match request {
                Request::Cancel => self.is_cancelled = true,
                Request::PauseTimeout => _ = self.paused_at.get_or_insert_with(Instant::now),
                Request::ResumeTimeout => {
                    let pause = self.paused_at.take().map(|at| at.elapsed());
                    let pause = pause.unwrap_or_default();
                    self.deadline = self.deadline.and_then(|at| at.checked_add(pause));
                }
                _ => {
                    return Err(Error::invalid(
                        "a running cell takes only cancel, pause_timeout and resume_timeout",
                    ));
                }
            }
        }
        Ok(())
    }

    pub(super) fn tell(&mut self, reply: &Reply, bytes: &[u8]) {
        if let Some(client) = &mut self.client {
            client.queue(reply, bytes);
            self.backlog += bytes.len() + size_of::<Reply>();
        }
    }

    pub(super) fn note(&mut self, note: &str) {
        let stream = Stream::Stderr;
        self.tell(
            &Reply::Output { stream },
            format!("[hutch: {note}]\n").as_bytes(),
        );
    }

    pub(super) fn show(&mut self, shown: Shown) {
        match shown {
            Shown::Output(_, bytes) if self.backlog > MAX_BACKLOG + self.result_bytes => {
                self.dropped_output += bytes.len();
            }
            Shown::Output(stream, bytes) => self.tell(&Reply::Output { stream }, &bytes),
            Shown::Value(message)
                if self.results < MAX_RESULTS
                    && self.result_bytes + message.len() <= MAX_RESULT_BYTES =>
            {
                self.results += 1;
                self.result_bytes += message.len();
                self.show_value(Fields::unpack(&message), false);
            }
            Shown::Value(_) => self.dropped_results += 1,
        }
    }

    pub(super) fn show_value(&mut self, Fields(forms): Fields, main: bool) {
        let bytes = Vec::from_iter(forms.iter().map(|(_, form)| &form[..])).concat();
        let forms = Vec::from_iter(forms.into_iter().map(|(kind, form)| (kind, form.len())));
        self.tell(&Reply::Result { main, forms }, &bytes);
    }

    /// Says what was left out, and whether anything was.
    pub(super) fn note_cuts(&mut self) -> bool {
        let cuts = [
            (self.dropped_output, "bytes"),
            (self.dropped_results, "results"),
        ];
        let cuts = Vec::from_iter(cuts.into_iter().filter(|(count, _)| *count > 0));
        for (count, what) in &cuts {
            self.note(&format!("{count} {what} cut"));
        }
        !cuts.is_empty()
    }

    /// Passes on what the kernel shows next. In a `hurry`, it does not wait for the client.
    fn relay(
        &mut self,
        kernel: &mut Kernel,
        response: &mut Response,
        until: Option<Instant>,
        hurry: bool,
    ) -> Result<()> {
        match self.client.as_mut().map(|it| it.flush()) {
            Some(Ok(false)) => {}
            Some(Err(_)) => (self.client, self.has_left, self.backlog) = (None, true, 0),
            _ => self.backlog = 0,
        }
        let mut events = PollFlags::POLLIN;
        events.set(PollFlags::POLLOUT, self.backlog > 0);
        let tick = Instant::now() + TICK;
        let (client, until) = (self.socket(), until.map_or(tick, |at| at.min(tick)));
        let reads = hurry || self.backlog == 0;
        let has_stirred = kernel.listen(response, reads, client.map(|fd| (fd, events)), until)?;
        for shown in std::mem::take(&mut response.shown) {
            self.show(shown);
        }
        if has_stirred && let Err(error) = self.obey() {
            (self.mistake, self.has_left) = (Some(error), true);
        }
        Ok(())
    }

    /// Sees the kernel's reply through. If that costs the kernel, it is ended, and this says why.
    pub(super) fn attend(
        &mut self,
        kernel: &mut Kernel,
        response: &mut Response,
    ) -> Result<(CellStatus, Option<Loss>)> {
        let status = loop {
            let deadline = self.deadline.filter(|_| self.paused_at.is_none());
            match () {
                () if !kernel.is_answering(response) => break CellStatus::Ok,
                () if self.is_interrupted() => break CellStatus::Interrupted,
                () if has_passed(deadline) => break CellStatus::Timeout,
                () => self.relay(kernel, response, deadline, false)?,
            }
        };
        if status == CellStatus::Timeout {
            self.tell(&Reply::CellTimedOut, &[]);
        }
        if status != CellStatus::Ok && !self.interrupt(kernel, response)? {
            Interpreter::kill(self.server, kernel);
            self.relay(kernel, response, Some(Instant::now()), true)?;
            return Ok((status, Some(uninterruptible())));
        }
        Ok((status, kernel.loss().filter(|_| !response.is_complete())))
    }

    /// Has the kernel end as a script does. An exit with 0 is no loss.
    pub(super) fn attend_exit(
        &mut self,
        kernel: &mut Kernel,
    ) -> Result<(CellStatus, Option<Loss>)> {
        kernel.send(&wire::exit());
        let (status, loss) = self.attend(kernel, &mut Response::default())?;
        let ending = kernel.process.ending.as_ref();
        Ok((
            status,
            loss.filter(|_| ending.is_none_or(|it| it.exit_status() != 0)),
        ))
    }

    /// False if the cell runs on.
    fn interrupt(&mut self, kernel: &mut Kernel, response: &mut Response) -> Result<bool> {
        // While another client has the files worked on, the kernel is paused, and not to blame.
        let server = self.server;
        let _running = server.access.gate().respite(&|| server.check_alive())?;
        let time = [INTERRUPT_TIME, GUESTS_INTERRUPT_TIME][usize::from(server.live().has_vm())];
        for _ in 0..INTERRUPTS {
            kernel.interrupt();
            let deadline = Some(Instant::now() + time);
            while !has_passed(deadline) {
                self.relay(kernel, response, deadline, true)?;
                if !kernel.is_answering(response) {
                    kernel.end_interrupts();
                    return Ok(true);
                }
                // It came before the cell had begun.
                if std::mem::take(&mut response.missed_interrupt) {
                    thread::sleep(Duration::from_millis(5));
                    kernel.interrupt();
                }
            }
        }
        Ok(false)
    }
}
