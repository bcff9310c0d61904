//! The bytes between the server and a kernel, as `_inside/kernel_wire.py` describes them.
//! Whatever a kernel sends is bounded, and only ever taken as bytes.

use std::collections::BTreeMap;

use super::modules::MODULES;

pub(super) const DONE: u8 = b'd';
pub(super) const MISSED_INTERRUPT: u8 = b'm';
pub(super) const LOST_DESCRIPTORS_EXIT: i32 = 119;
const FIRST: u8 = 1;
const LAST: u8 = 2;
const FRAME_HEADER: usize = size_of::<FrameMark>() + 4;
const MAX_MESSAGE: usize = 16 << 20;
const MAX_FIELDS: usize = 32;
const MAX_NAME: usize = 100;

/// Starts every frame. Its first byte is in no UTF-8 text, so text is never held back.
pub(super) type FrameMark = [u8; 8];

/// A client's compilation of the modules, and the `sys.version` that can run it.
#[derive(Default)]
pub(super) struct Bytecode {
    pub(super) version: String,
    pub(super) marshalled: Vec<u8>,
}

/// A tag, a size and a body. A request has this form, and so do Python's marshalled values.
fn tagged(tag: u8, size: usize, body: &[u8]) -> Vec<u8> {
    [&[tag], &(size as u32).to_le_bytes()[..], body].concat()
}

fn sized(tag: u8, body: &[u8]) -> Vec<u8> {
    tagged(tag, body.len(), body)
}

fn text(text: &str) -> Vec<u8> {
    sized(b'u', text.as_bytes())
}

fn tuple(items: &[Vec<u8>]) -> Vec<u8> {
    tagged(b'(', items.len(), &items.concat())
}

fn dict(entries: impl Iterator<Item = [Vec<u8>; 2]>) -> Vec<u8> {
    [&b"{"[..], &Vec::from_iter(entries.flatten()).concat(), b"0"].concat()
}

/// What `boot.txt` reads.
pub(super) fn boot(mark: &FrameMark, preload: &[String], bytecode: &Bytecode) -> Vec<u8> {
    let module = |(name, source): &(&str, &str)| [text(name), sized(b's', source.as_bytes())];
    let preload = tuple(&Vec::from_iter(preload.iter().map(|name| text(name))));
    tuple(&[
        text(&bytecode.version),
        sized(b's', &bytecode.marshalled),
        dict(MODULES.iter().map(module)),
        tuple(&[sized(b's', mark), preload]),
    ])
}

/// A fenced cell lets late interrupts pass before it starts.
pub(super) fn cell(code: &[u8], env: &BTreeMap<String, String>, is_fenced: bool) -> Vec<u8> {
    let mut request = Vec::new();
    if !env.is_empty() {
        let variable = |(name, value): (&String, &String)| [text(name), text(value)];
        request = sized(b'e', &dict(env.iter().map(variable)));
    }
    request.extend(sized(if is_fenced { b'f' } else { b'c' }, code));
    request
}

/// Has the kernel end as a script does.
pub(super) fn exit() -> Vec<u8> {
    sized(b'x', &[])
}

/// Has the kernel do its part of a snapshot or a rollback.
pub(super) fn snapshot_step(step: &str, address: &str) -> Vec<u8> {
    sized(b'm', &tuple(&[text(step), text(address)]))
}

/// A message's named parts, in the order in which they came.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Fields(pub(super) Vec<(String, Vec<u8>)>);

impl Fields {
    pub(super) fn unpack(mut message: &[u8]) -> Self {
        let mut next = || {
            let (size, rest) = message.split_first_chunk()?;
            let piece;
            (piece, message) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
            Some(piece)
        };
        let field = || {
            let name = next()?;
            let name = String::from_utf8_lossy(&name[..name.len().min(MAX_NAME)]);
            Some((name.into(), next()?.to_vec()))
        };
        Self(std::iter::from_fn(field).take(MAX_FIELDS).collect())
    }

    pub(super) fn text(&self, name: &str) -> Option<String> {
        let (_, value) = self.0.iter().find(|(known, _)| known == name)?;
        Some(String::from_utf8_lossy(value).into())
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Piece {
    Output(Vec<u8>),
    Message(u8, Vec<u8>),
}

/// Parts one pipe's bytes into output and messages.
#[derive(Default)]
pub(super) struct Frames {
    unread: Vec<u8>,
    /// How much of `unread` has been taken.
    taken: usize,
    partial: Option<Vec<u8>>,
}

impl Frames {
    pub(super) fn add(&mut self, bytes: &[u8]) {
        self.unread.drain(..std::mem::take(&mut self.taken));
        self.unread.extend_from_slice(bytes);
    }

    /// The next piece, unless less than a frame is left.
    pub(super) fn next(&mut self, mark: &FrameMark) -> Option<Piece> {
        loop {
            let unread = &self.unread[self.taken..];
            let may_start = |&at: &usize| unread[at..].iter().zip(mark).all(|(a, b)| a == b);
            let start = match unread.contains(&mark[0]) {
                true => (0..unread.len()).find(may_start),
                false => None,
            };
            if let start @ 1.. = start.unwrap_or(unread.len()) {
                self.taken += start;
                return Some(Piece::Output(unread[..start].into()));
            }
            let &[.., kind, flags, low, high] = unread.first_chunk::<FRAME_HEADER>()?;
            let end = FRAME_HEADER + usize::from(u16::from_le_bytes([low, high]));
            let part = unread.get(FRAME_HEADER..end)?;
            self.taken += end;
            // A whole one may come from a signal handler, amid another.
            if flags == FIRST | LAST {
                return Some(Piece::Message(kind, part.into()));
            }
            if flags & FIRST != 0 {
                self.partial = Some(Vec::new());
            }
            if let Some(message) = &mut self.partial {
                message.extend_from_slice(&part[..part.len().min(MAX_MESSAGE - message.len())]);
            }
            if let Some(message) = self.partial.take_if(|_| flags & LAST != 0) {
                return Some(Piece::Message(kind, message));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fuzz::dice::Dice;

    const MARK: FrameMark = *b"\xffmark123";

    /// Neighbouring output is joined, as only its bytes are promised.
    fn read(bytes: &[u8], dice: &mut Dice) -> Vec<Piece> {
        let (mut frames, mut pieces) = (Frames::default(), Vec::new());
        for chunk in bytes.chunks(1 + dice.below(40)) {
            frames.add(chunk);
            while let Some(piece) = frames.next(&MARK) {
                match (pieces.last_mut(), piece) {
                    (Some(Piece::Output(last)), Piece::Output(more)) => last.extend(more),
                    (_, piece) => pieces.push(piece),
                }
            }
        }
        pieces
    }

    #[test]
    fn output_and_messages_come_apart_wherever_the_reads_end() {
        let mut dice = Dice::new();
        for _ in 0..2000 {
            let (mut sent, mut expected) = (Vec::new(), Vec::new());
            for _ in 0..=dice.below(4) {
                let output = [dice.text(b"\xffmark\n", 20), vec![b'.']].concat();
                let value = dice.text(b"\xffmark123\0", 60);
                let message = [&sized(0, b"name")[1..], &sized(0, &value)[1..]].concat();
                assert_eq!(Fields::unpack(&message).0, [("name".into(), value)]);
                sent.extend(&output);
                let parts = Vec::from_iter(message.chunks(1 + dice.below(80)));
                for (at, part) in parts.iter().enumerate() {
                    let flags = u8::from(at == 0) * FIRST + u8::from(at + 1 == parts.len()) * LAST;
                    sent.extend([&MARK[..], &[b'v', flags, part.len() as u8, 0], part].concat());
                }
                expected.extend([Piece::Output(output), Piece::Message(b'v', message)]);
            }
            assert_eq!(read(&sent, &mut dice), expected);
            let garbled = dice.corrupt(&sent);
            let sizes = read(&garbled, &mut dice)
                .into_iter()
                .map(|piece| match piece {
                    Piece::Output(bytes) => bytes.len(),
                    Piece::Message(_, it) => {
                        Fields::unpack(&it).0.iter().map(|it| it.1.len()).sum()
                    }
                });
            assert!(sizes.sum::<usize>() <= garbled.len());
        }
    }
}
