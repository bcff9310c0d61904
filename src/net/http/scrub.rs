//! Finds secrets in what a host sends back, and writes their placeholders over them. No length
//! changes, so a reply keeps its framing.

use std::{mem, sync::Arc};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use base64::{
    Engine,
    engine::general_purpose::{STANDARD_NO_PAD, URL_SAFE_NO_PAD},
};

use super::swap::for_query;
use crate::net::{endpoint::Endpoint, secrets::Key};

/// So many values that were replaced or revoked are still looked for.
const MOST_RETIRED: usize = 16;
/// The end of a piece is held back if so many bytes of it start a secret. To compare more would let
/// a sandbox guess the secret byte by byte, from what is delayed.
const TELLING: usize = 3;

pub(super) struct Scrubber {
    keys: Vec<Key>,
    forms: Vec<Form>,
    /// Without one, nothing passes.
    search: Option<AhoCorasick>,
}

/// One spelling of a secret.
struct Form {
    secret: Vec<u8>,
    cover: Vec<u8>,
    key: usize,
}

/// In JSON, in a URL and in HTML.
const ESCAPES: [fn(u8) -> String; 7] = [
    |it| format!("\\u{it:04X}"),
    |it| format!("\\u{it:04x}"),
    |it| format!("%{it:02X}"),
    |it| format!("%{it:02x}"),
    |it| format!("&#{it};"),
    |it| format!("&#x{it:X};"),
    |it| format!("&#x{it:x};"),
];
/// Each library escapes other signs. So many of a secret's are tried one by one, the last with all
/// that follow it.
const SIGNS: usize = 4;

/// `text`, with the signs escaped whose bits are in `chosen`.
fn escaped(text: &str, chosen: usize, escape: fn(u8) -> String) -> String {
    let (mut signs, mut out) = (Vec::new(), String::new());
    for byte in text.bytes() {
        if !byte.is_ascii_alphanumeric() && !b"-._~".contains(&byte) && !signs.contains(&byte) {
            signs.push(byte);
        }
        match signs.iter().position(|it| *it == byte) {
            Some(index) if chosen >> index.min(SIGNS - 1) & 1 == 1 => out += &escape(byte),
            _ => out.push(byte.into()),
        }
    }
    out
}

/// The ways in which a server may write `text`. Two texts of one length have theirs in one order.
fn spellings(text: &str) -> Vec<String> {
    let (quoted, encoded) = (serde_json::json!(text).to_string(), for_query(text));
    let in_json = &quoted[1..quoted.len() - 1];
    let mut all = vec![text.into(), text.to_ascii_lowercase(), in_json.into()];
    all.extend([in_json.replace('/', "\\/"), encoded.replace("%20", "+")]);
    all.extend([encoded.replace("%2F", "/"), for_query(&encoded), encoded]);
    for chosen in 1..1 << SIGNS {
        let some = ESCAPES.map(|escape| escaped(text, chosen, escape));
        all.extend(some[..2].iter().map(|json| json.replace('/', "\\/")));
        all.extend(some);
    }
    for (engine, offset) in [STANDARD_NO_PAD, URL_SAFE_NO_PAD]
        .iter()
        .flat_map(|it| [(it, 0), (it, 1), (it, 2)])
    {
        // The digits at both edges also depend on what stands around it.
        let digits = engine.encode(" ".repeat(offset) + text);
        all.push(digits[(offset * 4).div_ceil(3)..(offset + text.len()) * 4 / 3].into());
    }
    all
}

fn fitted(text: &str, length: usize) -> String {
    text.chars().cycle().take(length).collect()
}

impl Scrubber {
    pub(super) fn new(secrets: &[Key], earlier: Option<&Self>) -> Self {
        let retired = earlier.iter().flat_map(|it| &it.keys);
        let retired = retired
            .filter(|it| !secrets.contains(it))
            .take(MOST_RETIRED);
        let (keys, mut forms) = (
            Vec::from_iter(secrets.iter().chain(retired).cloned()),
            Vec::new(),
        );
        for (index, key) in keys.iter().enumerate() {
            let covers = spellings(&fitted(&key.placeholder, key.value.len()));
            for (secret, cover) in spellings(&key.value).into_iter().zip(covers) {
                if !forms.iter().any(|it: &Form| it.secret == secret.as_bytes()) {
                    forms.push(Form {
                        cover: fitted(&cover, secret.len()).into(),
                        secret: secret.into(),
                        key: index,
                    });
                }
            }
        }
        let mut builder = AhoCorasick::builder();
        // The quickest kind takes half a kilobyte for each byte that it looks for.
        let is_long = forms.iter().map(|it| it.secret.len()).sum::<usize>() > 4096;
        let search = (builder.match_kind(MatchKind::LeftmostLongest))
            .kind(is_long.then_some(AhoCorasickKind::ContiguousNFA))
            .build(forms.iter().map(|it| &it.secret))
            .ok();
        Self {
            keys,
            forms,
            search,
        }
    }

    /// Whether a secret may have gone to `target`.
    pub(super) fn concerns(&self, target: &Endpoint) -> bool {
        self.keys.iter().any(|it| target.is_among(&it.hosts))
    }

    /// Where a secret may start that `bytes` end in the middle of.
    fn open_end(&self, bytes: &[u8]) -> usize {
        let longest = self.forms.iter().map(|it| it.secret.len()).max();
        let tail = &bytes[bytes.len().saturating_sub(longest.unwrap_or(0))..];
        // No secret has a line's end, so no event of a stream is ever held back.
        let text = tail.rsplit(|it| !matches!(it, b' '..=b'~')).next();
        let text = text.unwrap_or_default();
        let may_go_on = |rest: &&[u8]| {
            let start = &rest[..rest.len().min(TELLING)];
            let is_cut = |it: &Form| it.secret.len() > rest.len() && it.secret.starts_with(start);
            self.forms.iter().any(is_cut)
        };
        let open = (0..text.len()).map(|at| &text[at..]).find(may_go_on);
        bytes.len() - open.map_or(0, <[u8]>::len)
    }
}

/// Scrubs one reply, however it is split.
pub(super) struct Scrub {
    scrubber: Arc<Scrubber>,
    held: Vec<u8>,
    /// Hears the name of each secret that is found.
    tell: Box<dyn Fn(&str) + Send>,
}

impl Scrub {
    pub(super) fn new(scrubber: Arc<Scrubber>, tell: impl Fn(&str) + Send + 'static) -> Self {
        Self {
            scrubber,
            held: Vec::new(),
            tell: Box::new(tell),
        }
    }

    /// Covers the secrets that start before `end`. `None` if there are none.
    fn covered(&self, bytes: &[u8], end: usize) -> Option<Vec<u8>> {
        let Scrubber {
            keys,
            forms,
            search,
        } = &*self.scrubber;
        let Some(search) = search else {
            return Some(vec![b'*'; bytes.len()]);
        };
        let mut copy = None;
        for found in search.find_iter(bytes).take_while(|it| it.start() < end) {
            let form = &forms[found.pattern()];
            let copy = copy.get_or_insert_with(|| {
                (self.tell)(&keys[form.key].name);
                bytes.to_vec()
            });
            copy[found.range()].copy_from_slice(&form.cover);
        }
        copy
    }

    /// For a text that stands alone. `None` if it is clean.
    pub(super) fn whole(&self, bytes: &[u8]) -> Option<Vec<u8>> {
        self.covered(bytes, bytes.len())
    }

    /// Takes the next piece, and returns what may go out now. `None` stands for the piece itself.
    pub(super) fn piece(&mut self, piece: &[u8], is_last: bool) -> Option<Vec<u8>> {
        let joined = (!self.held.is_empty()).then(|| [&mem::take(&mut self.held), piece].concat());
        let bytes = joined.as_deref().unwrap_or(piece);
        let end = match is_last {
            true => bytes.len(),
            false => self.scrubber.open_end(bytes),
        };
        let is_cut = end < bytes.len();
        let changed = self.covered(bytes, end).or(joined);
        let mut out = changed.or_else(|| is_cut.then(|| piece.into()))?;
        self.held = out.split_off(end);
        Some(out)
    }
}

#[cfg(test)]
pub(super) mod tests {
    use base64::engine::general_purpose::STANDARD;
    use launch::holds;

    use super::*;
    use crate::fuzz::dice::Dice;

    pub(in crate::net) const VALUE: &str = "sk-Top/Se cret+\"0123456789";

    pub(in crate::net) fn scrub() -> Scrub {
        let key = |value: &str| Key {
            name: "KEY".into(),
            hosts: Vec::new(),
            value: value.into(),
            placeholder: "sk-hutchhutchhutchhutch".into(),
        };
        let first = Scrubber::new(&[key(VALUE)], None);
        Scrub::new(
            Scrubber::new(&[key(&VALUE[..9])], Some(&first)).into(),
            |_| (),
        )
    }

    #[test]
    fn a_reply_comes_out_the_same_however_it_is_split() {
        let (mut dice, all) = (Dice::new(), spellings(VALUE));
        let mut pieces = Vec::from_iter(all.iter().map(String::as_str));
        pieces.extend(["sk-", "s", " ", "\n", "sk-Top", "x", "\u{e9}"]);
        for _ in 0..2000 {
            let text = String::from_iter((0..dice.below(6)).map(|_| dice.pick(&pieces)));
            let (mut scrub, mut rest, mut out) = (scrub(), text.as_bytes(), Vec::new());
            let whole = scrub.whole(rest).unwrap_or(rest.into());
            while let Some(piece) = rest.split_off(..=dice.below(20)) {
                out.extend(scrub.piece(piece, false).unwrap_or(piece.into()));
            }
            out.extend(scrub.piece(rest, true).unwrap_or(rest.into()));
            assert_eq!((out.len(), &out), (text.len(), &whole), "{text:?}");
            assert!(!all.iter().any(|it| holds(&out, it)), "{text:?}");
        }
    }

    #[test]
    fn a_secret_is_covered_whichever_signs_a_library_escapes() {
        for spelling in [
            r"sk-Top/Se cret\u002B\u00220123456789",
            r"sk-Top\/Se cret+\u00220123456789",
            "sk-Top%2fSe%20cret%2b%220123456789",
            "sk-Top/Se cret&#43;&#34;0123456789",
            "sk-Top&#x2F;Se cret+&#x22;0123456789",
        ] {
            let covered = scrub().whole(spelling.as_bytes());
            assert!(covered.is_some_and(|it| !holds(&it, "789")), "{spelling}");
        }
    }

    #[test]
    fn a_login_is_covered_wherever_the_secret_starts_in_it() {
        for user in ["", "a", "ab", "abc"] {
            let login = STANDARD.encode(format!("{user}:{VALUE}"));
            let covered = scrub().whole(login.as_bytes()).unwrap();
            assert!(holds(&STANDARD.decode(covered).unwrap(), "-hutchhutch"));
        }
    }

    #[test]
    fn what_is_held_back_does_not_tell_whether_a_guess_was_right() {
        for guess in ["say sk-To", "say sk-XX"] {
            assert_eq!(scrub().piece(guess.as_bytes(), false).unwrap(), b"say ");
        }
        assert_eq!(scrub().piece(b"data: sk-To\n\n", false), None);
    }
}
