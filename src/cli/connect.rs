//! `hutch connect`: the control protocol on the standard streams, for a client that can't check
//! who holds an abstract socket, or is on another machine.

use std::{
    fs::File,
    io::{self, ErrorKind, Read},
    net::Shutdown,
    os::{fd::AsFd, unix::net::UnixStream},
};

use launch::{Cannot, Result, readable, spawn_thread, supervisor::Sink, wait_for};
use nix::poll::PollFlags;

use super::run::inherited_streams;
use crate::control;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The sandbox's name or id
    name: String,
}

pub(super) fn main(arguments: &Arguments) -> Result<u8> {
    let [input, output, _] = inherited_streams()?.map(File::from);
    let connection = control::connect(&arguments.name)?;
    let copy_of_socket = || connection.as_fd().try_clone_to_owned().cannot("connect");
    let (replies, requests) = (copy_of_socket()?.into(), copy_of_socket()?.into());
    let sending = UnixStream::from(copy_of_socket()?);
    spawn_thread(move || {
        // If the sandbox takes no more, its last reply says why.
        let _ = copy(&input, &requests);
        let _ = sending.shutdown(Shutdown::Write);
    })
    .cannot("connect")?;
    match copy(&replies, &output) {
        Err(it)
            if matches!(
                it.kind(),
                ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
            ) =>
        {
            Ok(0)
        }
        copied => copied.map(|()| 0).cannot("pass on the sandbox's replies"),
    }
}

/// Also ends when nobody reads `to` any more. Either may have been made non-blocking.
fn copy(mut from: &File, to: &File) -> io::Result<()> {
    let mut buffer = vec![0; 64 << 10];
    loop {
        let sources = [readable(from.as_fd()), (to.as_fd(), PollFlags::empty())];
        match wait_for(sources.map(Some), None).map_err(io::Error::other)? {
            [_, true] => return Ok(()),
            [true, _] => match from.read(&mut buffer)? {
                0 => return Ok(()),
                size => Sink::write(to, &buffer[..size])?,
            },
            _ => {}
        }
    }
}
