//! Carries a WebSocket. A server's message is scrubbed across its frames, so those are cut anew,
//! as RFC 6455 lets a go-between do.

use std::{io, mem};

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{reply::is_curt_end, scrub::Scrub};

const FINAL: u8 = 0x80;
const EXTENSIONS: u8 = 0x70;
const CONTROL: u8 = 0x08;
const OPCODE: u8 = 0x0f;

pub(super) struct Tunnel {
    pub(super) client: OnUpgrade,
    pub(super) server: OnUpgrade,
    pub(super) scrub: Option<Scrub>,
}

impl Tunnel {
    pub(super) async fn carry(self) -> io::Result<()> {
        let ends = tokio::try_join!(self.client, self.server).map_err(io::Error::other)?;
        let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(ends.0));
        let (mut from_server, mut to_server) = tokio::io::split(TokioIo::new(ends.1));
        let up = async {
            let copied = tokio::io::copy(&mut from_client, &mut to_server).await;
            let _ = to_server.shutdown().await;
            copied.or_else(as_end)
        };
        let down = async {
            let (mut frames, mut buffer) = (self.scrub.map(Frames::new), vec![0; 64 << 10]);
            while let count @ 1.. = from_server.read(&mut buffer).await.or_else(as_end)? {
                let clean = frames.as_mut().map(|it| it.pass(&buffer[..count]));
                let clean = clean.transpose()?;
                (to_client.write_all(clean.as_deref().unwrap_or(&buffer[..count]))).await?;
                to_client.flush().await?;
            }
            to_client.shutdown().await
        };
        tokio::try_join!(up, down).map(drop)
    }
}

fn as_end<T: Default>(error: io::Error) -> io::Result<T> {
    is_curt_end(&error).then(T::default).ok_or(error)
}

struct Frames {
    scrub: Scrub,
    /// The start of a header, or of a control frame.
    pending: Vec<u8>,
    /// How much of a data frame is still to come, and whether it ends its message.
    frame: Option<(u64, bool)>,
    /// That of a message of which nothing has gone out yet, and otherwise 0.
    opcode: u8,
}

/// The first byte and the length of the frame that `bytes` start with, and what follows.
fn header(bytes: &[u8]) -> Option<([u8; 2], u64, &[u8])> {
    let (start, rest) = bytes.split_first_chunk()?;
    let (digits, rest) = match start {
        [_, 126] => rest.split_at_checked(2)?,
        [_, 127] => rest.split_at_checked(8)?,
        _ => (&start[1..], rest),
    };
    let length = digits.iter().fold(0, |sum, &it| sum << 8 | u64::from(it));
    Some((*start, length, rest))
}

fn write_frame(out: &mut Vec<u8>, first: u8, payload: &[u8]) {
    let digits = (payload.len() as u64).to_be_bytes();
    out.push(first);
    out.extend(match payload.len() {
        ..126 => vec![digits[7]],
        126..65536 => [&[126], &digits[6..]].concat(),
        _ => [&[127], &digits[..]].concat(),
    });
    out.extend(payload);
}

impl Frames {
    fn new(scrub: Scrub) -> Self {
        Self {
            scrub,
            pending: Vec::new(),
            frame: None,
            opcode: 0,
        }
    }

    /// Takes the server's next bytes, and returns those for the client.
    fn pass(&mut self, bytes: &[u8]) -> io::Result<Vec<u8>> {
        let all = [&mem::take(&mut self.pending), bytes].concat();
        let (mut rest, mut out) = (&all[..], Vec::new());
        loop {
            if let Some((left, is_final)) = self.frame.take() {
                let piece;
                (piece, rest) = rest.split_at(left.min(rest.len() as u64) as usize);
                let left = left - piece.len() as u64;
                self.send(piece, is_final && left == 0, &mut out);
                if left > 0 {
                    self.frame = Some((left, is_final));
                    break;
                }
            }
            let Some(([first, second], length, after)) = header(rest) else {
                break;
            };
            let (is_control, is_masked) = (first & CONTROL != 0, second > 127);
            if first & EXTENSIONS != 0 || is_masked || is_control && length > 125 {
                return Err(io::ErrorKind::InvalidData.into());
            }
            if !is_control {
                self.opcode |= first & OPCODE;
                (self.frame, rest) = (Some((length, first & FINAL != 0)), after);
            } else if let Some((payload, after)) = after.split_at_checked(length as usize) {
                let clean = self.scrub.whole(payload);
                write_frame(&mut out, first, clean.as_deref().unwrap_or(payload));
                rest = after;
            } else {
                break;
            }
        }
        self.pending = rest.into();
        Ok(out)
    }

    fn send(&mut self, piece: &[u8], is_last: bool, out: &mut Vec<u8>) {
        let clean = self.scrub.piece(piece, is_last);
        let payload = clean.as_deref().unwrap_or(piece);
        if is_last || !payload.is_empty() {
            let flag = if is_last { FINAL } else { 0 };
            write_frame(out, flag | mem::take(&mut self.opcode), payload);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{
        super::scrub::tests::{VALUE, scrub},
        *,
    };
    use crate::fuzz::dice::Dice;

    const PING: u8 = 9;

    fn messages(mut bytes: &[u8]) -> Vec<(u8, Vec<u8>)> {
        let (mut all, mut open) = (Vec::new(), (0, Vec::new()));
        while let Some(([first, _], length, rest)) = header(bytes) {
            let payload;
            (payload, bytes) = rest.split_at(length as usize);
            if first & CONTROL != 0 {
                all.push((first & OPCODE, payload.into()));
                continue;
            }
            assert!((open.0 == 0) != (first & OPCODE == 0));
            open = (open.0 | first & OPCODE, [&open.1, payload].concat());
            all.extend((first & FINAL != 0).then(|| mem::take(&mut open)));
        }
        assert!(bytes.is_empty() && open.0 == 0);
        all
    }

    #[test]
    fn each_message_arrives_whole_and_scrubbed_however_it_is_cut() {
        let (mut dice, long) = (Dice::new(), "y".repeat(70_000));
        for _ in 0..300 {
            let mut sent = Vec::new();
            for _ in 0..dice.below(4) {
                let pieces = [VALUE, VALUE, "sk-", "x", &long[..200], &long];
                let text = String::from_iter((0..dice.below(4)).map(|_| dice.pick(&pieces)));
                let (mut rest, mut opcode) = (text.as_bytes(), dice.pick(&[1, 2]));
                while let Some(piece) = rest.split_off(..dice.pick(&[0, 5, 130, 66_000])) {
                    write_frame(&mut sent, mem::take(&mut opcode), piece);
                    write_frame(&mut sent, FINAL | PING, VALUE.as_bytes());
                }
                write_frame(&mut sent, FINAL | opcode, rest);
            }
            let (mut frames, size) = (Frames::new(scrub()), dice.pick(&[7, 500, 100_000]));
            let got = Vec::from_iter(sent.chunks(size).flat_map(|it| frames.pass(it).unwrap()));
            let (mut wanted, scrub) = (messages(&sent), scrub());
            for (_, text) in &mut wanted {
                *text = scrub.whole(text).unwrap_or(text.clone());
            }
            assert!(messages(&got) == wanted);
        }
    }

    #[test]
    fn a_frame_that_could_hide_its_text_ends_the_connection() {
        for frame in [
            &[0xc1, 1, b'x'][..],
            &[0x81, 0x81, 1, 2, 3, 4, 5],
            &[0x89, 126, 1, 0],
        ] {
            assert!(Frames::new(scrub()).pass(frame).is_err());
        }
    }
}
