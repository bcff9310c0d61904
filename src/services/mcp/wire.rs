//! The bytes between the host and the kernel, as `_inside/kernel_wire.py` of the Python package
//! defines them. The kernel's sources are that package's, and are built into this program.

use std::collections::BTreeMap;

/// The text of a file that the Python package runs inside the sandbox.
macro_rules! inside {
    ($name:literal) => {
        include_str!(concat!("../../../python/hutchbox/_inside/", $name))
    };
}
pub(super) use inside;

const MODULES: &[(&str, &str)] = &[
    ("_hutch", ""),
    ("_hutch.kernel", inside!("kernel.py")),
    ("_hutch.kernel_wire", inside!("kernel_wire.py")),
    ("_hutch.kernel_errors", inside!("kernel_errors.py")),
    ("_hutch.kernel_await", inside!("kernel_await.py")),
    ("_hutch.kernel_rich", inside!("kernel_rich.py")),
    ("_hutch.kernel_pyplot", inside!("kernel_pyplot.py")),
    ("_hutch.kernel_magic", inside!("kernel_magic.py")),
    ("_hutch.kernel_magic_code", inside!("kernel_magic_code.py")),
    ("_hutch.kernel_display", inside!("kernel_display.py")),
    ("_hutch.kernel_ipython", inside!("kernel_ipython.py")),
    ("_hutch.kernel_fallback", inside!("kernel_fallback.py")),
    ("_hutch.kernel_libraries", inside!("kernel_libraries.py")),
];
const MARK_MODULES: &[(&str, &str)] = &[
    ("_hutch.kernel_marks", inside!("kernel_marks.py")),
    ("_hutch.kernel_holdings", inside!("kernel_holdings.py")),
];

pub(super) const DONE: u8 = b'd';
pub(super) const MISSED_INTERRUPT: u8 = b'm';
pub(super) const LOST_DESCRIPTORS_EXIT: i32 = 119;
const FIRST: u8 = 1;
const LAST: u8 = 2;
const FRAME_HEADER: usize = size_of::<FrameMark>() + 4;
const MAX_MESSAGE: usize = 16 << 20;
const MAX_FIELDS: usize = 32;

/// Starts every frame. Its first byte is in no UTF-8 text.
pub(super) type FrameMark = [u8; 8];
pub(super) type Fields = BTreeMap<String, Vec<u8>>;

/// A tag, a size and a body. A request has this form, and so do Python's marshalled strings.
fn tagged(tag: u8, size: usize, body: &[u8]) -> Vec<u8> {
    [&[tag], &(size as u32).to_le_bytes()[..], body].concat()
}

fn sized(tag: u8, body: &[u8]) -> Vec<u8> {
    tagged(tag, body.len(), body)
}

fn marshal_tuple(items: &[Vec<u8>]) -> Vec<u8> {
    tagged(b'(', items.len(), &items.concat())
}

fn marshal_modules(modules: &[(&str, &str)]) -> Vec<u8> {
    let mut entries = Vec::new();
    for (name, source) in modules {
        entries.extend([sized(b'u', name.as_bytes()), sized(b's', source.as_bytes())]);
    }
    [&b"{"[..], &entries.concat(), b"0"].concat()
}

/// What `kernel_boot.txt` reads: no version, since the modules are source, and nothing to preload.
pub(super) fn boot(mark: &FrameMark) -> Vec<u8> {
    let arguments = marshal_tuple(&[sized(b's', mark), tagged(b'[', 0, &[])]);
    marshal_tuple(&[vec![b'N'], marshal_modules(MODULES), arguments])
}

/// A fenced cell lets late interrupts pass before it starts.
pub(super) fn cell(code: &str, is_fenced: bool) -> Vec<u8> {
    sized(if is_fenced { b'f' } else { b'c' }, code.as_bytes())
}

/// Has the kernel end as a script does.
pub(super) fn exit() -> Vec<u8> {
    sized(b'x', &[])
}

pub(super) fn marks_request(request: &str, address: &str) -> Vec<u8> {
    let [request, address] = [request, address].map(|text| sized(b'u', text.as_bytes()));
    let call = marshal_tuple(&[marshal_modules(MARK_MODULES), request, address]);
    sized(b'm', &call)
}

/// Makes a bounded number of fields of any bytes.
pub(super) fn unpack(mut message: &[u8]) -> Fields {
    let mut next = || {
        let (size, rest) = message.split_first_chunk()?;
        let (piece, rest) = rest.split_at_checked(u32::from_le_bytes(*size) as usize)?;
        message = rest;
        Some(piece)
    };
    let field = || Some((String::from_utf8_lossy(next()?).into(), next()?.to_vec()));
    std::iter::from_fn(field).take(MAX_FIELDS).collect()
}

pub(super) enum Piece {
    Output(Vec<u8>),
    Message(u8, Vec<u8>),
}

/// Parts one pipe's bytes into output and messages.
#[derive(Default)]
pub(super) struct Frames {
    partial: Option<Vec<u8>>,
}

impl Frames {
    /// Takes the next piece from `unread`, or leaves less than a frame there.
    pub(super) fn next(&mut self, unread: &mut Vec<u8>, mark: &FrameMark) -> Option<Piece> {
        loop {
            let may_start = |&at: &usize| unread[at..].iter().zip(mark).all(|(a, b)| a == b);
            let start = (0..unread.len()).find(may_start).unwrap_or(unread.len());
            if start > 0 {
                return Some(Piece::Output(unread.drain(..start).collect()));
            }
            let &[.., kind, flags, low, high] = unread.first_chunk::<FRAME_HEADER>()?;
            let end = FRAME_HEADER + usize::from(u16::from_le_bytes([low, high]));
            let part = unread.get(FRAME_HEADER..end)?.to_vec();
            unread.drain(..end);
            // A whole one may come from a signal handler, amid another.
            if flags == FIRST | LAST {
                return Some(Piece::Message(kind, part));
            }
            if flags & FIRST != 0 {
                self.partial = Some(Vec::new());
            }
            if let Some(message) = &mut self.partial {
                message.extend(&part[..part.len().min(MAX_MESSAGE - message.len())]);
            }
            if let Some(message) = self.partial.take_if(|_| flags & LAST != 0) {
                return Some(Piece::Message(kind, message));
            }
        }
    }
}
