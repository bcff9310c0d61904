//! Where a diff is written. Names and contents come from a sandbox, so a terminal gets them as
//! text that it can't take for commands.

use std::{
    env,
    io::{self, BufWriter, IsTerminal, Write},
};

use launch::escaped_but;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Style {
    /// For a program: a patch holds the files' very bytes.
    Exact,
    Escaped,
    Coloured,
}

impl Style {
    pub(crate) fn of(stream: &impl IsTerminal) -> Self {
        let plain = env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty())
            || env::var_os("TERM").is_some_and(|name| name == "dumb");
        match (stream.is_terminal(), plain) {
            (false, _) => Self::Exact,
            (true, true) => Self::Escaped,
            (true, false) => Self::Coloured,
        }
    }
}

/// The values are the terminal's codes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Colour {
    Plain = 0,
    Bold = 1,
    Red = 31,
    Green = 32,
    Yellow = 33,
    Cyan = 36,
}

pub(super) struct Page<'a> {
    out: BufWriter<&'a mut dyn Write>,
    style: Style,
}

impl<'a> Page<'a> {
    pub(super) fn new(out: &'a mut dyn Write, style: Style) -> Self {
        let out = BufWriter::with_capacity(1 << 16, out);
        Self { out, style }
    }

    pub(super) fn line(&mut self, colour: Colour, text: impl AsRef<[u8]>) -> io::Result<()> {
        let text = text.as_ref();
        match self.style {
            Style::Exact => self.out.write_all(text)?,
            Style::Coloured if colour != Colour::Plain => {
                write!(self.out, "\x1b[{}m{}\x1b[0m", colour as u8, escaped(text))?;
            }
            _ => self.out.write_all(escaped(text).as_bytes())?,
        }
        self.out.write_all(b"\n")
    }

    pub(super) fn finish(mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// Tabs stay, as a patch's lines are indented with them.
pub(crate) fn escaped(bytes: impl AsRef<[u8]>) -> String {
    escaped_but("\t", bytes.as_ref())
}
