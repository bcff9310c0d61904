//! Just enough netlink to send a few fixed requests and hear whether the kernel took them.

use std::os::fd::{AsRawFd, BorrowedFd};

use nix::{
    Result,
    errno::Errno,
    sys::socket::{MsgFlags, recv, send},
};

const HEADER: usize = 16;

/// A list of attributes.
#[derive(Clone, Default)]
pub(crate) struct Attrs(Vec<u8>);

impl Attrs {
    pub(crate) fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        self.0.extend((4 + value.len() as u16).to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(4), 0);
        self
    }

    /// In network byte order, as nftables wants it.
    pub(crate) fn number(self, kind: u16, value: i32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(crate) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), b"\0"].concat())
    }

    pub(crate) fn nested(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | libc::NLA_F_NESTED as u16, &inner.0)
    }
}

/// Requests that go to the kernel together.
#[derive(Default)]
pub(crate) struct Requests(Vec<u8>);

impl Requests {
    pub(crate) fn add(&mut self, kind: i32, flags: i32, head: &[u8], fields: Attrs) {
        let length = HEADER + head.len() + fields.0.len();
        self.0.extend((length as u32).to_ne_bytes());
        self.0.extend((kind as u16).to_ne_bytes());
        self.0
            .extend(((flags | libc::NLM_F_REQUEST) as u16).to_ne_bytes());
        // The sequence number and the port.
        self.0.extend([0; 8]);
        self.0.extend(head);
        self.0.extend(fields.0);
    }

    /// The kernel does the work inside `send`, and only answers what failed.
    pub(crate) fn send(self, socket: BorrowedFd) -> Result<()> {
        send(socket.as_raw_fd(), &self.0, MsgFlags::empty())?;
        let mut result = Ok(());
        let mut answer = [0; HEADER + 4];
        loop {
            match recv(socket.as_raw_fd(), &mut answer, MsgFlags::MSG_DONTWAIT) {
                Ok(_) => {
                    let [.., a, b, c, d] = answer;
                    let errno = Errno::from_raw(-i32::from_ne_bytes([a, b, c, d]));
                    result = result.and(Err(errno));
                }
                Err(Errno::EAGAIN) => return result,
                // More failures than the socket holds.
                Err(Errno::ENOBUFS) => {}
                Err(errno) => return Err(errno),
            }
        }
    }
}
