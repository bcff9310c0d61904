//! The requests `measure` and `usage`, between which a client runs a job on its other connections.

use std::os::fd::AsFd;

use launch::{Error, Result, readable, wait_for};

use super::{Connection, Reply, Request, Server};
use crate::live::{JobLimits, Meter};

/// The figures are also sent unasked if the sandbox ends, since nobody could ask afterwards.
pub(super) fn serve(server: &Server, client: &mut Connection, limits: JobLimits) -> Result<Reply> {
    let mut meter = Meter::start(server.live(), limits)?;
    client.reply(&Reply::Noted, &[])?;
    loop {
        match client.take_request()? {
            Some(Request::Usage) => break,
            Some(_) => return Err(Error::invalid("only \"usage\" can follow \"measure\"")),
            None => {}
        }
        let sources = [server.closing(), client.as_fd()].map(|fd| Some(readable(fd)));
        match wait_for(sources, meter.deadline())? {
            [false, false] => meter.look(),
            [false, true] if client.fill()? => {}
            _ => break,
        }
    }
    Ok(Reply::Usage(meter.finish()))
}
