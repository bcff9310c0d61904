//! A socket for the event loop. Its bytes count as those of any other connection do.

use std::{
    io::{self, ErrorKind, IoSlice},
    net::TcpStream,
    pin::Pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, BufReader, ReadBuf};

use super::progress::Progress;
use crate::net::firewall::Admission;

/// rustls alone would read 4 KiB at a time.
const READ_AHEAD: usize = 128 << 10;

pub(super) trait Duplex: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Duplex for T {}

/// With or without TLS.
pub(super) type Stream = Box<dyn Duplex>;

pub(super) enum Side {
    Client,
    Server(Arc<Progress>),
}

struct Socket {
    stream: tokio::net::TcpStream,
    side: Side,
    admission: Arc<Admission>,
}

impl Side {
    /// `socket` must not block.
    pub(super) fn stream(
        self,
        socket: &TcpStream,
        admission: &Arc<Admission>,
    ) -> io::Result<Stream> {
        let socket = Socket {
            stream: tokio::net::TcpStream::from_std(socket.try_clone()?)?,
            side: self,
            admission: Arc::clone(admission),
        };
        Ok(Box::new(BufReader::with_capacity(READ_AHEAD, socket)))
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (this, room) = (self.get_mut(), buffer.remaining());
        ready!(Pin::new(&mut this.stream).poll_read(context, buffer))?;
        let count = room - buffer.remaining();
        let counted = this.admission.firewall.state().budget.carry(count);
        let counted = counted.inspect_err(|why| this.admission.refuse(why));
        Poll::Ready(counted.map_err(io::Error::other))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let written = Pin::new(&mut this.stream).poll_write_vectored(context, pieces);
        let passed = match &this.side {
            Side::Client => &this.admission.account.received,
            Side::Server(progress) => {
                progress.is_blocked.store(written.is_pending(), Relaxed);
                let hang_ups = [ErrorKind::BrokenPipe, ErrorKind::ConnectionReset];
                // hyper would stop here, and not read the answer that the server has left.
                if matches!(&written, Poll::Ready(Err(it)) if hang_ups.contains(&it.kind())) {
                    progress.is_cut_short.store(true, Relaxed);
                    return Poll::Ready(Ok(pieces.iter().map(|it| it.len()).sum()));
                }
                &this.admission.account.sent
            }
        };
        let count = ready!(written)?;
        passed.fetch_add(count as u64, Relaxed);
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(context)
    }
}
