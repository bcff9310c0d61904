//! `hutch start --forked`: a supervisor of a forked pool. It serves one live sandbox after another,
//! since starting a process for each would take as long as a small job.
//!
//! A line of its input names the template for the next sandbox, and an empty one ends the present
//! sandbox at once. It prints a line when a sandbox is ready, and one when it is gone. After an
//! error it prints that, and exits.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
};

use isolate::sys;
use launch::{
    Cannot, Outcome, Result, Status, plan, readable, spec::Spec, supervisor::RunEvent, wait_for,
};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use super::{print_json, run::recorded, start::bid_farewell};
use crate::{
    control::{Connection, Listeners, Reply, Request, Server, connect},
    events::bus::EventBus,
    live::{Live, Template},
    sandbox::Prepared,
    signals::Signals,
};

struct Supervisor<'a> {
    spec: &'a Spec,
    python: Option<&'a str>,
    signals: Signals,
    /// Readable when there is input, or the owner has gone.
    orders: Epoll,
    is_signalled: bool,
}

pub(super) fn main(spec: &Spec, python: Option<&str>, owner: BorrowedFd) -> Result<u8> {
    sys::process::use_one_heap();
    let orders = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC).cannot("wait for orders")?;
    for source in [io::stdin().as_fd(), owner] {
        (orders.add(source, EpollEvent::new(EpollFlags::EPOLLIN, 0))).cannot("wait for orders")?;
    }
    let mut supervisor = Supervisor {
        spec,
        python,
        signals: Signals::catch()?,
        orders,
        is_signalled: false,
    };
    match supervisor.serve(owner) {
        Ok(()) => Ok(0),
        Err(error) => print_json(&Reply::from(error)).map(|()| 125),
    }
}

impl Supervisor<'_> {
    fn serve(&mut self, owner: BorrowedFd) -> Result<()> {
        let mut known: Option<(String, Template)> = None;
        while let Some(name) = self.next_order(owner)? {
            let template = match known.take().filter(|(it, _)| *it == name) {
                Some((_, template)) => template,
                None => fetch(&name)?,
            };
            let (id, spec) = (plan::new_id()?, self.spec);
            let supervise = |bus: &_| self.supervise(&id, bus, template.clone());
            let (outcome, stoppers) = recorded(&id, spec, &[], supervise)?;
            bid_farewell(&stoppers, &outcome);
            let report = serde_json::json!(outcome);
            print_json(&Reply::StoppedSandbox { report })?;
            known = Some((name, template));
        }
        Ok(())
    }

    /// `None` once it is to exit.
    fn next_order(&mut self, owner: BorrowedFd) -> Result<Option<String>> {
        let (input, mut chunk) = (io::stdin(), [0; 64]);
        while !self.is_signalled {
            let sources = [owner, self.signals.as_fd(), input.as_fd()];
            match wait_for(sources.map(|fd| Some(readable(fd))), None)? {
                [true, ..] => break,
                [_, true, _] => self.is_signalled = self.signals.next_fatal()?.is_some(),
                // Each line is written whole, and nothing follows an order until it is answered.
                [.., true] => {
                    match nix::unistd::read(&input, &mut chunk).cannot("read an order")? {
                        0 => break,
                        length => match String::from_utf8_lossy(&chunk[..length]).trim() {
                            "" => {}
                            name => return Ok(Some(name.into())),
                        },
                    }
                }
                _ => {}
            }
        }
        Ok(None)
    }

    fn supervise(
        &mut self,
        id: &str,
        bus: &EventBus,
        template: Template,
    ) -> Result<(Outcome, Vec<Connection>)> {
        let listeners = Listeners::bind(id, None)?;
        let mut prepared = Prepared::new(id.into(), self.spec, &[], bus)?;
        prepared.nest_in(template.nest.clone())?;
        let mut run = prepared.launch_idle()?;
        let mut live = Live::of(&run)?;
        live.fork_from(template);
        let mut server = Server::new(live, self.spec, None)?;
        self.python.inspect(|name| server.use_python(name));
        let mut outcome = server.serve_during(listeners, Some(self.orders.0.as_fd()), || {
            loop {
                match run.next_event(Some(self.signals.as_fd()))? {
                    RunEvent::Started => print_json(&Reply::Info(server.info()))?,
                    RunEvent::Woken if self.signals.next_fatal()?.is_some() => {
                        self.is_signalled = true;
                        server.decide_end();
                        run.end(Status::Signaled);
                    }
                    RunEvent::Ended(outcome) => return Ok(*outcome),
                    RunEvent::Woken | RunEvent::Stopped => {}
                }
            }
        })?;
        let stoppers = server.close(&mut outcome);
        Ok((outcome, stoppers))
    }
}

fn fetch(name: &str) -> Result<Template> {
    let mut template = connect(name)?;
    template.call(&Request::Template, None)?;
    Template::from_fds(template.take_fds())
}
