//! Passes on text, and the escape sequences that only draw or ask about drawing. Terminals differ
//! on malformed input, so they get none: only UTF-8 without C1 controls, and whole sequences with
//! no control inside. Libraries parse to draw, and don't give a sequence's bytes back.

use std::mem::take;

use super::modes::Modes;

const ESC: char = '\x1b';
const MAX_SEQUENCE: usize = 256;
/// A string may hold an image.
const MAX_STRING: usize = 16 << 20;

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Text,
    Escape,
    /// After `ESC [`.
    Control,
    /// In an OSC, a DCS or their kin.
    String,
    /// After an ESC in a string.
    StringEnd,
}

#[derive(Default)]
pub(super) struct Filter {
    pub(super) modes: Modes,
    state: State,
    /// The sequence so far, without its ESC. It stops growing just past its limit.
    held: String,
    /// The start of a character that the last write cut.
    cut: Vec<u8>,
}

impl Filter {
    pub(super) fn pass(&mut self, bytes: &[u8]) -> String {
        let bytes = [&take(&mut self.cut), bytes].concat();
        let mut out = String::with_capacity(bytes.len());
        let mut chunks = bytes.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            for character in chunk.valid().chars() {
                self.step(character, &mut out);
            }
            match str::from_utf8(chunk.invalid()).map_err(|error| error.error_len()) {
                Ok(_) => {}
                Err(None) if chunks.peek().is_none() => self.cut = chunk.invalid().into(),
                Err(_) => self.step(char::REPLACEMENT_CHARACTER, &mut out),
            }
        }
        out
    }

    fn step(&mut self, character: char, out: &mut String) {
        match (self.state, character) {
            (_, '\u{80}'..='\u{9f}') => self.step(char::REPLACEMENT_CHARACTER, out),
            (State::String, ESC) => self.state = State::StringEnd,
            (State::StringEnd, '\\') => self.end_string("\x1b\\", out),
            (State::String, '\x07') if self.held.starts_with(']') => self.end_string("\x07", out),
            (State::StringEnd, _) | (_, ESC) => {
                let is_second = character != ESC;
                (self.state, self.held) = (State::Escape, String::new());
                if is_second {
                    self.step(character, out);
                }
            }
            // CAN and SUB give a sequence up.
            (_, '\x18' | '\x1a') => self.state = State::Text,
            (State::String, '\0'..' ' | '\x7f') => {}
            (State::String, _) => {
                self.hold(character, MAX_STRING);
                // The Linux console's two commands for its palette have no terminator.
                if self.held == "]R" || self.held.starts_with("]P") && self.held.len() >= 9 {
                    self.state = State::Text;
                }
            }
            (State::Text, _) | (_, '\0'..' ' | '\x7f') => {
                if let '\x0e' | '\x0f' = character {
                    self.modes.note_shift(character);
                }
                out.push(character);
            }
            (_, '\u{a0}'..) => {
                self.state = State::Text;
                out.push(character);
            }
            (State::Escape | State::Control, _) => {
                self.hold(character, MAX_SEQUENCE);
                match (self.state, &*self.held, character) {
                    (State::Escape, "[", _) => self.state = State::Control,
                    (State::Escape, "]" | "P" | "X" | "^" | "_" | "k", _) => {
                        self.state = State::String;
                    }
                    (State::Escape, _, '0'..) | (_, _, '@'..) => self.end_sequence(out),
                    _ => {}
                }
            }
        }
    }

    fn hold(&mut self, character: char, limit: usize) {
        if self.held.len() <= limit {
            self.held.push(character);
        }
    }

    fn end_sequence(&mut self, out: &mut String) {
        self.state = State::Text;
        let held = &*self.held;
        if held.len() <= MAX_SEQUENCE && is_harmless_sequence(held) && self.modes.note(held) {
            out.extend(["\x1b", held]);
        }
    }

    fn end_string(&mut self, terminator: &str, out: &mut String) {
        self.state = State::Text;
        let held = &*take(&mut self.held);
        if held.len() <= MAX_STRING && is_harmless_string(held) {
            self.modes.note_string(held);
            out.extend(["\x1b", held, terminator]);
        }
    }
}

fn is_harmless_sequence(sequence: &str) -> bool {
    match sequence.as_bytes() {
        // A change of encoding would make C1 controls of the bytes within characters.
        [b'%' | b' ', ..] => false,
        // A terminator without its string.
        b"\\" => false,
        // Printing, which a terminal may send to a command or to the clipboard.
        [b'[', .., b'i'] => false,
        // Asking for the title would have the terminal type text of the command's choice.
        [b'[', b'0'..=b'9', .., b't'] => {
            let first = sequence[1..].split(|it: char| !it.is_ascii_digit()).next();
            matches!(first.map(str::parse::<u8>), Some(Ok(..20 | 22..)))
        }
        _ => true,
    }
}

/// A list of what is known, since each terminal has strings of its own that reach the clipboard,
/// the host's files or its programs. Those that tmux and screen would unwrap are not on it.
fn is_harmless_string(string: &str) -> bool {
    let (kind, body) = string.split_at(1);
    let (command, rest) = body.split_once(';').unwrap_or((body, ""));
    let is_number = |it: char| it.is_ascii_digit() || it == ';';
    match kind {
        "]" => match command {
            // Titles, links, sized text, notifications and prompt marks.
            "0" | "1" | "2" | "8" | "66" | "99" | "133" => true,
            // Colours.
            "4" | "10" | "11" | "12" | "104" | "110" | "111" | "112" => true,
            "777" => rest.starts_with("notify;"),
            // A notification or progress. ConEmu's other numbers run programs.
            "9" => rest.starts_with("4;") || !rest.starts_with(is_number),
            // iTerm2 saves a file that is not inline.
            "1337" => rest.strip_prefix("File=").is_some_and(|file| {
                let keys = file.split(':').next().unwrap_or(file).split(';');
                keys.filter(|key| key.contains("inline")).eq(["inline=1"])
            }),
            _ => false,
        },
        // A window's name in tmux and screen.
        "k" => true,
        _ if !body.is_ascii() => false,
        // Sixel images, and questions about settings and capabilities.
        "P" => {
            body.trim_start_matches(is_number).starts_with('q')
                || body.starts_with("$q")
                || body.starts_with("+q")
        }
        // kitty's images. Any other medium than `d` names a file of the host.
        "_" => command
            .strip_prefix('G')
            .is_some_and(|keys| (keys.split(',')).all(|key| key == "t=d" || !key.contains("t="))),
        _ => false,
    }
}
