use super::filter::Filter;

fn passed(text: &str) -> String {
    Filter::default().pass(text.as_bytes())
}

fn undone(text: &str) -> String {
    let mut filter = Filter::default();
    filter.pass(text.replace('^', "\x1b").as_bytes());
    filter.modes.undo().replace('\x1b', "^")
}

const DRAWING: &[&str] = &[
    "plain ” 日本\r\n\t\x07",
    "\x1b[38:2::1:2:3m",
    "\x1b[?1049h",
    "\x1b[?1049l",
    "\x1b[?1000;1006h",
    "\x1b[?2026$p",
    "\x1b[>1u",
    "\x1b[<u",
    "\x1b[=5;1u",
    "\x1b[2;9r\x1b[22;0;0t",
    "\x1b(0\x0e",
    "\x1b7\x1bM\x1b=",
    "\x1b]0;✳ title\x07",
    "\x1b]8;;https://example.com\x1b\\",
    "\x1b]11;?\x07",
    "\x1b]1337;File=inline=1;size=2:aGk=\x07",
    "\x1bP+q544e\x1b\\",
    "\x1bP0;1q#0~-\x1b\\",
    "\x1b_Ga=T,t=d;aGk=\x1b\\",
];

const REACHING: &[&str] = &[
    "\x1b]52;c;aGk=\x07",
    "\x1b]5\x002;c;?\x1b\\",
    "\x1b\x1b]5522;type=read\x1b\\",
    "\x1b]1337;Copy=:aGk=\x07",
    "\x1b]1337;File=inline=1;inline=0:aGk=\x07",
    "\x1b]50;CopyToClipboard=\x07",
    "\x1b]9;7;calc\x07",
    "\x1b]2;title\x1b]52;c;aGk=\x07",
    "\x1bPtmux;\x1b\x1b]52;c;aGk=\x07\x1b\\",
    "\x1b_Ga=T,t=f;aGk=\x1b\\",
    "\x1b%@",
    "\x1b[5i",
    "\x1b[021t",
    "\x1b[?1;5522h",
    "\x1b[?66536h",
    "\x1b]R",
    "\x1b]P1ff0000",
];

#[test]
fn drawing_passes_unchanged_and_the_rest_is_dropped() {
    for text in DRAWING {
        assert_eq!(passed(text), *text);
    }
    for text in REACHING {
        assert_eq!(passed(&format!("<{text}>")), "<>", "{text:?}");
    }
}

#[test]
fn a_sequence_past_its_limit_is_dropped_whole() {
    assert_eq!(passed(&format!("\x1b[{}m.", "1;".repeat(200))), ".");
    assert_eq!(
        passed(&format!("\x1b]2;{}\x07.", "🐇".repeat(4 << 20))),
        "."
    );
}

#[test]
fn only_what_is_left_changed_is_undone() {
    for (text, undo) in [
        ("text^[1mbold^[0m^[?25l^[?25h^]11;?\x07^]4;1;?\x07", ""),
        ("^[?1049h^[>1u^[<u^[?1049l^[>4;2m^[>4;m", ""),
        ("^[?47h^[?01000;25l^[?1002h^[4h", "^[?47l^[4l^[?1002l^[?25h"),
        ("^[?1000h^[?1000s^[?1000l^[?1000r", "^[?1000l"),
        ("^[=1u^[>1u^[?1049h^[>3u^[>3u", "^[<u^[<u^[?1049l^[<u^[=0u"),
        ("^[?1049h^[>1u^[?1049l", "^[?1049h^[<u^[?1049l"),
        ("^[8m^[5 q^[>4;2m^=^(0\x0e", "\x0f^(B^>^[0 q^[>4m^[m"),
        ("^[2;5r^]10;red;red\x07", "^7^[r^8^]110^\\^]111^\\"),
        ("^]8;;https://a\x07^]4;1;red\x07", "^]104^\\^]8;;^\\"),
    ] {
        assert_eq!(undone(text), undo, "{text}");
    }
    let flood = String::from_iter((3000..9000).map(|number| format!("^[?{number}h^[>1u")));
    assert!(undone(&flood).len() < 2000);
}

/// Judges output as the most lenient terminal would read it.
fn assert_tame(output: &str) {
    assert!(!output.contains(|it| ('\u{80}'..'\u{a0}').contains(&it)));
    let mut pieces = output.split('\x1b').skip(1);
    while let Some(piece) = pieces.next() {
        assert!(piece.starts_with(|it: char| it.is_ascii_graphic() && it != '\\'));
        if piece.starts_with([']', 'P', '_', '^', 'X', 'k']) {
            for barred in ["]5", "]05", "]1337;C", "Ptmux", "P@", "^", "X"] {
                assert!(!piece.starts_with(barred), "{output:?}");
            }
            match piece.find(char::is_control) {
                Some(end) => assert!(piece.starts_with(']') && piece[end..].starts_with('\x07')),
                None => assert!(pieces.next().unwrap().starts_with('\\'), "{output:?}"),
            }
        }
    }
}

#[test]
fn any_output_is_tame_however_it_is_split_and_its_modes_can_be_undone() {
    let mut seed = 0x9e37_79b9_7f4a_7c15_u64;
    let mut below = |end: usize| {
        seed ^= seed << 13;
        seed ^= seed >> 7;
        seed ^= seed << 17;
        (seed >> 8) as usize % end
    };
    let pieces = [DRAWING, REACHING].concat();
    let telling = b"\x1b\x1b\x07\x18\n\\[]P_;0\x90\x9b\x9c\x9d\xc2\xe2";
    for _ in 0..10_000 {
        let mut bytes = Vec::new();
        for _ in 0..=below(5) {
            bytes.extend(pieces[below(pieces.len())].bytes());
        }
        for _ in 0..below(4) {
            let at = below(bytes.len());
            let end = bytes.len().min(at + below(3));
            bytes.splice(at..end, [telling[below(telling.len())]]);
        }
        let (mut whole, mut split) = (Filter::default(), Filter::default());
        let output = whole.pass(&bytes);
        let parts = bytes.chunks(1 + below(4)).map(|part| split.pass(part));
        assert_eq!(String::from_iter(parts), output);
        assert_tame(&output);
        assert_eq!(passed(&output), output);

        let (undo, mut terminal) = (whole.modes.undo(), Filter::default());
        terminal.pass((output + &undo).as_bytes());
        let left = terminal.modes.undo();
        // Flags that were set to zero still count as set.
        let left = left
            .replace("\x1b[=0u", "")
            .replace("\x1b[?1049h\x1b[?1049l", "");
        assert_eq!(left, "", "{}", bytes.escape_ascii());
    }
}
