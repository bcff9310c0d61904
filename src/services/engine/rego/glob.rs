//! `glob.match` as OPA has it. Its matcher, gobwas/glob 0.2.3, departs from the usual meaning in
//! two ways that common patterns meet, and those are followed here. Patterns that it gets wrong in
//! other ways are refused.

use std::{iter::Peekable, rc::Rc, str::Chars};

use regex::bytes::Regex;

use super::regex::{Cache, cached, literal};

type Read<T> = Result<T, &'static str>;

pub(super) struct Glob(Vec<Matcher>);

enum Matcher {
    /// The two ends of `/data/**/key` may overlap, so that it matches `/data/key`.
    Ends(String, String),
    /// A `?` takes one byte. A pattern of fixed length counts characters as well, and so lets
    /// the last ones go unchecked.
    Bytes(Regex, Option<usize>),
}

#[derive(Clone, PartialEq)]
enum Piece {
    Text(String),
    /// Any text without a delimiter, and any text at all.
    Star,
    Stars,
    /// The members, as a regular expression has them.
    Class(String),
    /// `?` or a negated class, with what it does not match.
    Except(String),
    Choice(Vec<Vec<Piece>>),
}

impl Glob {
    pub(super) fn compile(pattern: &str, delimiters: &[char]) -> Result<Rc<Self>, String> {
        thread_local!(static CACHE: Cache<Glob> = Cache::default());
        cached(&CACHE, &format!("{delimiters:?}{pattern}"), || {
            if !delimiters.iter().all(char::is_ascii) {
                let why = "the embedded engine takes only ASCII delimiters; use regex.match";
                return Err(why.into());
            }
            let build = |pieces| {
                let matchers = alternatives(pieces)?.into_iter();
                matchers.map(|it| Matcher::new(&it, delimiters)).collect()
            };
            let matchers = read(&mut pattern.chars().peekable(), delimiters, false).and_then(build);
            (matchers.map(Self)).map_err(|why| format!("in the glob `{pattern}`, {why}"))
        })
    }

    pub(super) fn matches(&self, text: &str) -> bool {
        self.0.iter().any(|matcher| match matcher {
            Matcher::Ends(start, end) => text.starts_with(start) && text.ends_with(end),
            Matcher::Bytes(regex, length) => {
                length.is_none_or(|it| it == text.chars().count())
                    && regex.is_match(text.as_bytes())
            }
        })
    }
}

pub(super) fn quote(text: &str) -> String {
    let escape = |it| r"*?\[]{}".contains(it).then_some('\\');
    text.chars()
        .flat_map(|it| escape(it).into_iter().chain([it]))
        .collect()
}

fn read(rest: &mut Peekable<Chars>, delimiters: &[char], is_inner: bool) -> Read<Vec<Piece>> {
    let (mut pieces, mut is_in_text) = (Vec::new(), false);
    while let Some(first) = rest.next_if(|it| !(is_inner && ",}".contains(*it))) {
        let piece = match first {
            '*' if rest.next_if_eq(&'*').is_some() || delimiters.is_empty() => Piece::Stars,
            '*' => Piece::Star,
            '?' => Piece::Except(delimiters.iter().copied().map(literal).collect()),
            '[' => class(rest)?,
            '{' if is_inner => return Err("braces are nested; list each alternative"),
            '{' => {
                let mut choices = vec![read(rest, delimiters, true)?];
                while rest.next().ok_or("a { is not closed; escape it")? == ',' {
                    choices.push(read(rest, delimiters, true)?);
                }
                Piece::Choice(choices)
            }
            _ => {
                let character = unescaped(first, rest)?;
                match pieces.last_mut() {
                    Some(Piece::Text(text)) if is_in_text => text.push(character),
                    _ => pieces.push(Piece::Text(character.into())),
                }
                is_in_text = true;
                continue;
            }
        };
        pieces.push(piece);
        is_in_text = false;
    }
    Ok(pieces)
}

fn unescaped(first: char, rest: &mut Peekable<Chars>) -> Read<char> {
    let meant = match first {
        '\\' => rest.next(),
        _ => Some(first),
    };
    match meant {
        None => Err("a backslash comes last; double it"),
        Some('\0' | '\u{fffd}') => Err("OPA can't read U+0000 and U+FFFD; use regex.match"),
        Some(character) => Ok(character),
    }
}

fn class(rest: &mut Peekable<Chars>) -> Read<Piece> {
    const MALFORMED: &str = "a class is not one range or one list of ASCII; use regex.match";
    let is_negated = rest.next_if_eq(&'!').is_some();
    let mut listed = Vec::new();
    let members = match rest.clone().take(4).collect::<Vec<_>>()[..] {
        [low @ '\x01'..='\x7f', '-', high, ']'] if low <= high && high.is_ascii() => {
            rest.nth(3);
            format!("{}-{}", literal(low), literal(high))
        }
        [_, '-', ..] => return Err(MALFORMED),
        _ => {
            while rest.next_if_eq(&']').is_none() {
                listed.push(unescaped(rest.next().ok_or(MALFORMED)?, rest)?);
            }
            if listed.is_empty() || !listed.iter().all(char::is_ascii) {
                return Err(MALFORMED);
            }
            listed.iter().copied().map(literal).collect()
        }
    };
    Ok(match listed[..] {
        _ if is_negated => Piece::Except(members),
        [only] => Piece::Text(only.into()),
        _ => Piece::Class(members),
    })
}

/// Braces around all of a pattern may hold wildcards, as long as OPA matches each alternative by
/// itself, or takes one star out of them all and leaves plain text.
fn alternatives(pieces: Vec<Piece>) -> Read<Vec<Vec<Piece>>> {
    let [Piece::Choice(choices)] = &pieces[..] else {
        return Ok(vec![pieces]);
    };
    let shared = |end: fn(&[Piece]) -> Option<&Piece>| {
        end(&choices[0]).filter(|&piece| choices.iter().all(|it| end(it) == Some(piece)))
    };
    let (first, last) = (shared(<[_]>::first), shared(<[_]>::last));
    if first.is_none() && last.is_none() {
        return Ok(choices.clone());
    }
    let [first, last] =
        [first, last].map(|it| Vec::from_iter(it.filter(|it| it.is_star()).cloned()));
    let middles = choices.iter().map(|choice| {
        let middle = choice.strip_prefix(&first[..])?.strip_suffix(&last[..])?;
        Some(middle.to_vec())
    });
    let middle = Piece::Choice(middles.collect::<Option<_>>().ok_or(WILD_CHOICE)?);
    Ok(vec![[first, vec![middle], last].concat()])
}

const WILD_CHOICE: &str =
    "OPA mishandles wildcards in these braces; match each alternative by itself";

impl Piece {
    fn is_star(&self) -> bool {
        matches!(self, Self::Star | Self::Stars)
    }

    fn texts(&self) -> Read<Vec<&str>> {
        match self {
            Self::Text(text) => Ok(vec![text]),
            Self::Choice(choices) => (choices.iter())
                .map(|choice| match &choice[..] {
                    [] => Ok(""),
                    [Self::Text(text)] => Ok(&**text),
                    _ => Err(WILD_CHOICE),
                })
                .collect(),
            _ => Ok(Vec::new()),
        }
    }

    /// In characters, if all that it matches have the same.
    fn length(&self) -> Option<usize> {
        let mut lengths = self.texts().ok()?.into_iter().map(|it| it.chars().count());
        let first = lengths.next().unwrap_or(1);
        (!self.is_star() && lengths.all(|it| it == first)).then_some(first)
    }
}

impl Matcher {
    fn new(pieces: &[Piece], delimiters: &[char]) -> Read<Self> {
        if let [Piece::Text(start), Piece::Stars, Piece::Text(end)] = pieces {
            return Ok(Self::Ends(start.clone(), end.clone()));
        }
        let mut regex = String::from("(?s-u)^");
        for (index, piece) in pieces.iter().enumerate() {
            check(&pieces[..index], piece, &pieces[index + 1..], delimiters)?;
            regex += &match piece {
                Piece::Stars => ".*".into(),
                Piece::Star => {
                    let delimiters: String = delimiters.iter().copied().map(literal).collect();
                    format!("[^{delimiters}]*")
                }
                Piece::Class(members) => format!("[{members}]"),
                Piece::Except(members) if members.is_empty() => ".".into(),
                Piece::Except(members) => format!("[^{members}]"),
                Piece::Text(_) | Piece::Choice(_) => {
                    let texts: Vec<_> = piece.texts()?.into_iter().map(regex::escape).collect();
                    format!("(?u:{})", texts.join("|"))
                }
            };
        }
        let length: Option<usize> = pieces.iter().map(Piece::length).sum();
        regex += if length.is_none() { "$" } else { "" };
        let regex = Regex::new(&regex).map_err(|_| "it is too large; split it")?;
        Ok(Self::Bytes(regex, length))
    }
}

/// Refuses a piece that OPA would get wrong between these neighbours.
fn check(before: &[Piece], piece: &Piece, after: &[Piece], delimiters: &[char]) -> Read<()> {
    let texts = piece.texts()?;
    let neighbours = || before.last().into_iter().chain(after.first());
    let is_except = |it: &Piece| matches!(it, Piece::Except(_));
    let follows_star = before.last().is_some_and(Piece::is_star);
    if piece.is_star() && follows_star {
        Err("three stars stand together; write * or **")
    } else if is_except(piece)
        && match before.last() {
            Some(previous) => previous.length().is_none(),
            None => (after.iter().find(|it| !is_except(it))).is_none_or(|it| it.length().is_none()),
        }
    {
        Err("OPA mishandles a ? or [!..] that follows no fixed text; use regex.match")
    } else if texts.iter().any(|it| !it.is_ascii()) && neighbours().any(|it| !it.is_star()) {
        Err("OPA mishandles text beyond ASCII beside ?, [..] or {..}; use regex.match")
    } else if matches!(piece, Piece::Choice(_))
        && (texts.iter().all(|it| *it == texts[0])
            || texts.contains(&"") && neighbours().any(|it| it.length().is_none())
            || piece.length().is_none() && follows_star && delimiters.len() > 1)
    {
        Err("OPA mishandles these braces; match each alternative by itself")
    } else {
        Ok(())
    }
}
