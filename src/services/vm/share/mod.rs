//! Serves the sandbox's root to the guest by FUSE, for the places that can change. Over 9p the
//! guest never asks again for a name that it holds open, and would write to a file that the host has
//! replaced. This runs in the sandbox, which alone decides what is allowed.

mod locks;
mod message;
mod node;
mod nodes;
mod opened;
mod requests;
#[cfg(test)]
mod tests;

use std::{
    io::{self, BufReader, Read, Write},
    mem::take,
    net::TcpStream,
    os::fd::AsFd,
    path::PathBuf,
    time::{Duration, Instant},
};

use launch::{has_passed, readable, wait_for};
use rustix::io::Errno;

pub(super) use self::message::{LONGEST_MESSAGE, REPLY_HEAD};
use self::{
    message::{Fields, Head, Reply, kind},
    nodes::Nodes,
    requests::Share,
};

/// The host tells nobody when it lets go of a lock, so one that waits is tried so often.
const RETRY: Duration = Duration::from_millis(50);
const MOST_WAITING: usize = 1024;
/// Each file that the guest remembers takes a descriptor, and keeps the host's inode in memory.
const MOST_REMEMBERED: usize = 8192;

struct Server {
    share: Share,
    /// The requests for a lock that somebody holds.
    waiting: Vec<(Head, Vec<u8>)>,
    retry_at: Instant,
    /// The guest is asked to forget files once it knows `room` more than the fewest since it last was.
    fewest: usize,
    room: usize,
    replies: Vec<u8>,
}

/// Answers in turn until the guest leaves, or sends a message of no possible length. Its first byte
/// says whether it has these files to itself.
pub(super) fn serve(guest: &TcpStream, granted: Vec<PathBuf>, most_files: u64) -> io::Result<()> {
    let (mut requests, mut is_cached) = (BufReader::new(guest), [0]);
    requests.read_exact(&mut is_cached)?;
    let nodes = Nodes::new(b"/", is_cached != [0], granted)?;
    let mut server = Server::new(nodes, MOST_REMEMBERED.min(most_files as usize / 8));
    loop {
        let is_due = server.waiting.is_empty() || !requests.buffer().is_empty() || {
            let ready = wait_for([Some(readable(guest.as_fd()))], Some(server.retry_at));
            ready.map_err(io::Error::other)? == [true]
        };
        if is_due {
            let mut length = [0; 4];
            requests.read_exact(&mut length)?;
            let length = u32::from_le_bytes(length) as usize;
            if !(4..=LONGEST_MESSAGE).contains(&length) {
                return Err(io::ErrorKind::InvalidData.into());
            }
            let mut request = vec![0; length - 4];
            requests.read_exact(&mut request)?;
            server.take(&mut Fields(&request))?;
        }
        if has_passed(Some(server.retry_at)) {
            server.retry();
        }
        { guest }.write_all(&take(&mut server.replies))?;
    }
}

impl Server {
    fn new(nodes: Nodes, room: usize) -> Self {
        Self {
            share: Share::new(nodes),
            waiting: Vec::new(),
            retry_at: Instant::now(),
            fewest: 0,
            room,
            replies: Vec::new(),
        }
    }

    fn take(&mut self, asked: &mut Fields) -> rustix::io::Result<()> {
        let head = asked.head()?;
        match head.kind {
            kind::FORGET => self.share.nodes.forget(head.node, asked.u64()?),
            kind::BATCH_FORGET => {
                asked.u64()?;
                while let Ok([node, lookups]) = asked.u64s() {
                    self.share.nodes.forget(node, lookups);
                }
            }
            // Any other request has been answered by now.
            kind::INTERRUPT => {
                let number = asked.u64()?;
                for _ in self.waiting.extract_if(.., |it| it.0.number == number) {
                    self.replies.extend(Reply::to(number, Err(Errno::INTR)));
                }
            }
            _ => self.answer(head, asked.0),
        }
        if let kind::SETLK | kind::SETLKW | kind::FLUSH | kind::RELEASE = head.kind {
            self.retry();
        }
        let count = self.share.nodes.count();
        self.fewest = self.fewest.min(count);
        if count > self.fewest + self.room {
            // No request has this number.
            self.replies.extend(Reply::to(0, Ok(Reply::default())));
            self.fewest = count;
        }
        Ok(())
    }

    fn answer(&mut self, head: Head, fields: &[u8]) {
        let result = match self.share.answer(head, &mut Fields(fields)) {
            Err(Errno::AGAIN) if head.kind == kind::SETLKW => {
                if self.waiting.len() < MOST_WAITING {
                    // A lock's fields, whatever else the guest has sent.
                    return self.waiting.push((head, fields[..44].into()));
                }
                Err(Errno::NOLCK)
            }
            result => result,
        };
        self.replies.extend(Reply::to(head.number, result));
    }

    fn retry(&mut self) {
        self.retry_at = Instant::now() + RETRY;
        for (head, fields) in take(&mut self.waiting) {
            self.answer(head, &fields);
        }
    }
}
