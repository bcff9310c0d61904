//! What the output has changed in a terminal, and the sequences that undo it. Only what was
//! changed is undone, so plain output gets nothing added.

use std::collections::BTreeMap;

/// More than any terminal has of modes, or keeps of keyboard flags.
const MAX_CHANGES: usize = 128;
const ALTERNATE_SCREENS: [u16; 3] = [47, 1047, 1049];

#[derive(Default)]
pub(super) struct Modes {
    /// By the sequence that undoes a change, the last one that made it.
    changes: BTreeMap<String, String>,
    /// The mode by which the alternate screen is on.
    alternate: Option<u16>,
    /// What pushed or set kitty's keyboard flags. Each screen has a stack: main, then alternate.
    keyboard: [Vec<String>; 2],
}

impl Modes {
    fn set(&mut self, undo: &str, sequence: &str, is_changed: bool) {
        if is_changed {
            self.changes.insert(undo.into(), sequence.into());
        } else {
            self.changes.remove(undo);
        }
    }

    pub(super) fn is_full_screen(&self) -> bool {
        self.alternate.is_some()
    }

    pub(super) fn note_shift(&mut self, shift: char) {
        self.set("\x0f", "\x0e", shift == '\x0e');
    }

    /// Takes a sequence without its ESC. False if it must be dropped, as it could not be undone.
    pub(super) fn note(&mut self, sequence: &str) -> bool {
        let is_zero = |numbers: &[u8]| matches!(numbers, b"" | b"0" | b"00");
        let (undo, is_changed) = match sequence.as_bytes() {
            [b'[', b'?', list @ .., end @ (b'h' | b'l' | b'r')] => {
                return self.switch("?", list, *end);
            }
            [b'[', list @ .., end @ (b'h' | b'l')] => return self.switch("", list, *end),
            [b'[', b'>' | b'<' | b'=', .., b'u'] => return self.note_keyboard(sequence),
            [b'[', b'>', b'4', level @ .., b'm'] => {
                ("\x1b[>4m", !matches!(level, b"" | b";" | b";0"))
            }
            [b'[', b'<'..=b'?', ..] => return true,
            [b'[', style @ .., b'm'] => ("\x1b[m", !is_zero(style)),
            [b'[', shape @ .., b' ', b'q'] => ("\x1b[0 q", !is_zero(shape)),
            // Setting the margins moves the cursor.
            [b'[', margins @ .., b'r'] => {
                let redo = format!("\x1b7\x1b{sequence}\x1b8");
                self.set("\x1b7\x1b[r\x1b8", &redo, !is_zero(margins));
                return true;
            }
            [b'(', .., set] => ("\x1b(B", *set != b'B'),
            [keypad @ (b'=' | b'>')] => ("\x1b>", *keypad == b'='),
            _ => return true,
        };
        self.set(undo, &format!("\x1b{sequence}"), is_changed);
        true
    }

    /// `end` is `h` to set, `l` to reset, or `r` to restore a saved value, which may be either.
    fn switch(&mut self, private: &str, list: &[u8], end: u8) -> bool {
        let numbers = list.split(|&byte| byte == b';').filter(|it| !it.is_empty());
        let numbers = numbers.map(|digits| str::from_utf8(digits).ok()?.parse().ok());
        let Some(numbers) = numbers.collect::<Option<Vec<u16>>>() else {
            return false;
        };
        // VT52 and Tektronix modes have other syntaxes. The rest tie selections and pastes to the
        // clipboard, in xterm and kitty.
        let is_barred = |number: &u16| matches!(number, 2 | 38 | 1040 | 1041 | 1044 | 5522);
        let is_private = !private.is_empty();
        if is_private && numbers.iter().any(is_barred) {
            return false;
        }
        let mut changes = Vec::new();
        for &number in &numbers {
            let (usual, other) = match (is_private, number) {
                // 1048 saves and restores the cursor.
                (true, 47 | 1047..=1049) => continue,
                // Wrapping, key repeat, the cursor, and no local echo.
                (true, 7 | 8 | 25) | (false, 12) => ('h', 'l'),
                _ => ('l', 'h'),
            };
            let [undo, redo] = [usual, other].map(|end| format!("\x1b[{private}{number}{end}"));
            changes.push((undo, redo, char::from(end) != usual));
        }
        let is_new = |it: &&(String, _, bool)| it.2 && !self.changes.contains_key(&it.0);
        let new = changes.iter().filter(is_new).count();
        if new > 0 && self.changes.len() + new > MAX_CHANGES {
            return false;
        }
        for (undo, redo, is_changed) in changes {
            self.set(&undo, &redo, is_changed);
        }
        let screen = numbers.iter().rfind(|it| ALTERNATE_SCREENS.contains(it));
        if is_private && screen.is_some() {
            self.alternate = screen.copied().filter(|_| end != b'l');
        }
        true
    }

    fn note_keyboard(&mut self, sequence: &str) -> bool {
        let stack = &mut self.keyboard[usize::from(self.alternate.is_some())];
        if let Some(count) = sequence.strip_prefix("[<") {
            let count = count.trim_end_matches('u').parse().unwrap_or(1);
            for _ in 0..count.clamp(1, MAX_CHANGES) {
                let pushed = stack.iter().rposition(|it| is_push(it));
                stack.truncate(pushed.unwrap_or(stack.len()));
            }
            return true;
        }
        let sequence = format!("\x1b{sequence}");
        stack.pop_if(|last| !is_push(last) && !is_push(&sequence));
        let has_room = stack.len() < MAX_CHANGES;
        stack.extend(has_room.then_some(sequence));
        has_room
    }

    /// Takes a string without its ESC and its terminator.
    pub(super) fn note_string(&mut self, string: &str) {
        let (command, rest) = string.split_once(';').unwrap_or((string, ""));
        let sets = rest
            .split(';')
            .any(|it| it != "?" && it.parse::<u8>().is_err());
        // Each of 10, 11 and 12 goes on to set the colours after it, if it has more values.
        let colours = |first| ["110", "111", "112"].into_iter().skip(first);
        let count = rest.split(';').count();
        let (undone_by, is_changed): (Vec<_>, _) = match command {
            "]4" if sets => (vec!["104"], true),
            "]10" if sets => (colours(0).take(count).collect(), true),
            "]11" if sets => (colours(1).take(count).collect(), true),
            "]12" if sets => (colours(2).collect(), true),
            "]104" | "]110" | "]111" | "]112" if rest.is_empty() => (vec![&command[1..]], false),
            "]8" => (vec!["8;;"], !rest.ends_with(';') || count > 2),
            "]9" if rest.starts_with("4;") => (vec!["9;4;0"], !rest.starts_with("4;0")),
            _ => return,
        };
        // These may be long, so they are not kept to be made again.
        for undo in undone_by {
            self.set(&format!("\x1b]{undo}\x1b\\"), "", is_changed);
        }
    }

    pub(super) fn undo(&self) -> String {
        let [main, alternate] = self.keyboard.each_ref().map(|stack| {
            let pushes = stack.iter().filter(|it| is_push(it)).count();
            let was_set = stack.first().is_some_and(|it| !is_push(it));
            "\x1b[<u".repeat(pushes) + if was_set { "\x1b[=0u" } else { "" }
        });
        // Leaving the alternate screen restores a style too, so it goes first.
        let mut text = match self.alternate {
            Some(number) => format!("{alternate}\x1b[?{number}l"),
            None if alternate.is_empty() => alternate,
            None => format!("\x1b[?1049h{alternate}\x1b[?1049l"),
        };
        text += &main;
        text.extend(self.changes.keys().map(String::as_str));
        text
    }

    pub(super) fn redo(&self) -> String {
        let mut text = self.keyboard[0].concat();
        if let Some(number) = self.alternate {
            text += &format!("\x1b[?{number}h{}", self.keyboard[1].concat());
        }
        text.extend(self.changes.values().map(String::as_str));
        text
    }
}

fn is_push(sequence: &str) -> bool {
    sequence.starts_with("\x1b[>")
}
