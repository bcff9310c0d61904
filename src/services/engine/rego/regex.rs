//! Regular expressions with the meaning that they have in Go. A pattern is read piece by piece and
//! written anew for Rust's regex crate, so nothing that only one of the two knows gets through.

use std::{cell::RefCell, collections::HashMap, rc::Rc, thread::LocalKey};

use launch::is_among;
use regex::{Captures, Regex};

const MOST_REPEATS: u32 = 1000;
const MOST_CACHED: usize = 4096;
const CLASSES: &str =
    "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit";
const CATEGORIES: &str = "Cc Cf Co L Ll Lm Lo Lt Lu M Mc Me Mn N Nd Nl No P Pc Pd Pe Pf Pi Po Ps S Sc Sk Sm \
    So Z Zl Zp Zs Arabic Cyrillic Devanagari Greek Han Hangul Hebrew Hiragana Katakana Latin Thai";

pub(super) type Cache<T> = RefCell<HashMap<String, Rc<T>>>;

/// Patterns may come from the input, so the cache is bounded.
pub(super) fn cached<T>(
    cache: &'static LocalKey<Cache<T>>,
    key: &str,
    make: impl FnOnce() -> Result<T, String>,
) -> Result<Rc<T>, String> {
    cache.with_borrow_mut(|cache| {
        if let Some(found) = cache.get(key) {
            return Ok(Rc::clone(found));
        } else if cache.len() >= MOST_CACHED {
            cache.clear();
        }
        let made = Rc::new(make()?);
        cache.insert(key.into(), Rc::clone(&made));
        Ok(made)
    })
}

pub(super) fn compile(pattern: &str) -> Result<Rc<Regex>, String> {
    thread_local!(static CACHE: Cache<Regex> = Cache::default());
    cached(&CACHE, pattern, || {
        let translated = Reader { rest: pattern }.translate();
        let built = translated.and_then(|text| {
            Regex::new(&text).map_err(|error| match error {
                regex::Error::CompiledTooBig(_) => "it is too large; split it",
                _ => "a group, a range or a repetition is malformed; correct it",
            })
        });
        built.map_err(|why| format!("in the pattern `{pattern}`, {why}"))
    })
}

/// The pattern that `regex.template_match` stands for.
pub(super) fn of_template(template: &str, open: &str, close: &str) -> Result<Rc<Regex>, String> {
    if open.len() != 1 || close.len() != 1 {
        return Err("each delimiter must be one ASCII character".into());
    }
    let unbalanced = || format!("the delimiters in `{template}` are unbalanced; pair them");
    let (mut pattern, mut depth, mut start) = (String::from("^"), 0_usize, 0);
    for (index, piece) in template.match_indices(|it| open.contains(it) || close.contains(it)) {
        let before = &template[start..index];
        depth = match piece == open {
            true => depth + 1,
            false => depth.checked_sub(1).ok_or_else(unbalanced)?,
        };
        match (piece == open, depth) {
            (true, 1) => pattern += &regex::escape(before),
            (false, 0) => pattern += &compile(before).map(|_| format!("({before})"))?,
            _ => continue,
        }
        start = index + 1;
    }
    match depth {
        0 => compile(&format!("{pattern}{}$", regex::escape(&template[start..]))),
        _ => Err(unbalanced()),
    }
}

/// An empty match at either end splits nothing off.
pub(super) fn split<'a>(pattern: &str, text: &'a str) -> Result<Vec<&'a str>, String> {
    let regex = compile(pattern)?;
    if text.is_empty() && !pattern.is_empty() {
        return Ok(vec![""]);
    }
    let (mut parts, mut start, mut end) = (Vec::new(), 0, 0);
    for found in regex.find_iter(text) {
        end = found.start();
        if found.end() != 0 {
            parts.push(&text[start..end]);
        }
        start = found.end();
    }
    parts.extend((end != text.len()).then(|| &text[start..]));
    Ok(parts)
}

pub(super) fn replace(text: &str, pattern: &str, template: &str) -> Result<String, String> {
    let reference = compile(r"\$(?:(\$)|([\pL\p{Nd}_]+)|\{([\pL\p{Nd}_]+)\})")?;
    let expand = |groups: &Captures| {
        let group = |found: &Captures| {
            let name = found.extract::<1>().1[0];
            let group = match name.parse() {
                _ if name == "$" => return name.to_owned(),
                Ok(number) if name == "0" || !name.starts_with('0') => groups.get(number),
                _ => groups.name(name),
            };
            group.map_or("", |it| it.as_str()).to_owned()
        };
        reference.replace_all(template, group).into_owned()
    };
    Ok(compile(pattern)?.replace_all(text, expand).into_owned())
}

type Read<T> = Result<T, &'static str>;

struct Reader<'a> {
    rest: &'a str,
}

impl<'a> Reader<'a> {
    fn translate(mut self) -> Read<String> {
        let mut out = String::new();
        // Go bounds the product of nested counts. This is the highest in each open group.
        let mut products = vec![1];
        // That of the last piece, if it can be repeated.
        let mut last = None;
        while !self.rest.is_empty() {
            if let Some((text, count)) = self.repetition() {
                let product = last
                    .take()
                    .ok_or("a repetition has nothing to repeat; escape it")?;
                let product = count.max(1).saturating_mul(product);
                if product > MOST_REPEATS {
                    return Err("something is repeated over 1000 times; use * or +");
                }
                if let Some(highest) = products.last_mut() {
                    *highest = product.max(*highest);
                }
                out.extend([text, if self.eat("?") { "?" } else { "" }]);
                continue;
            }
            last = Some(1);
            if let Some(start) = self.token(&["("]) {
                let opening = self.group()?;
                products.extend((!opening.ends_with(')')).then_some(1));
                out.extend([start, opening]);
                last = None;
            } else if self.eat(")") {
                last = products.pop();
                let outer = products.last_mut().ok_or("a ) closes nothing; escape it")?;
                *outer = last.unwrap_or(1).max(*outer);
                out.push(')');
            } else if self.eat("|") {
                out.push('|');
                last = None;
            } else if self.eat("[") {
                out += &self.class()?;
            } else if let Some(same) = self.token(&[".", "^", "$", r"\A", r"\z"]) {
                out += same;
            } else if let Some(boundary) = self.token(&[r"\b", r"\B"]) {
                out += &format!("(?-u:{boundary})");
            } else if self.eat(r"\Q") {
                let quoted;
                (quoted, self.rest) = self.rest.split_once(r"\E").unwrap_or((self.rest, ""));
                out += &regex::escape(quoted);
                last = last.filter(|_| !quoted.is_empty());
            } else if let Some(class) = self.escaped_class()? {
                out += &class;
            } else {
                out += &literal(self.character()?);
            }
        }
        Ok(out)
    }

    /// With its highest count. A brace that starts no repetition stands for itself.
    fn repetition(&mut self) -> Option<(&'a str, u32)> {
        if let Some(operator) = self.token(&["*", "+", "?"]) {
            return Some((operator, 1));
        }
        let inside = self.rest.strip_prefix('{')?;
        let counts = &inside[..inside.find(|it: char| !it.is_ascii_digit() && it != ',')?];
        let number = |text: &str| {
            let is_plain = text == "0" || !(text.is_empty() || text.starts_with('0'));
            (is_plain && !text.contains(',')).then(|| text.parse().unwrap_or(u32::MAX))
        };
        let count = match counts.split_once(',') {
            None => number(counts)?,
            Some((least, "")) => number(least)?,
            Some((least, most)) => number(least)?.max(number(most)?),
        };
        let is_closed = inside[counts.len()..].starts_with('}');
        is_closed.then(|| (self.take(counts.len() + 2), count))
    }

    /// What follows an opening parenthesis: a name, flags or nothing.
    fn group(&mut self) -> Read<&'a str> {
        let Some(after) = self.rest.strip_prefix('?') else {
            return Ok("");
        };
        let is_word = |it: char| it.is_ascii_alphanumeric() || it == '_';
        let end = match after.strip_prefix("P<").or(after.strip_prefix('<')) {
            Some(name) => name.trim_start_matches(is_word).strip_prefix('>'),
            None => (after.trim_start_matches(['i', 'm', 's', 'U', '-'])).strip_prefix([':', ')']),
        };
        let end = end.ok_or("a group has a flag or a lookaround that OPA lacks; drop it")?;
        Ok(self.take(self.rest.len() - end.len()))
    }

    fn class(&mut self) -> Read<String> {
        let mut out = String::from(if self.eat("^") { "[^" } else { "[" });
        loop {
            if let Some(inside) = self.rest.strip_prefix("[:")
                && let Some((name, _)) = inside.split_once(":]")
            {
                if !is_among(CLASSES, name.strip_prefix('^').unwrap_or(name).as_bytes()) {
                    return Err("a [:class:] is unknown; check its name");
                }
                out += self.take(name.len() + 4);
            } else if let Some(class) = self.escaped_class()? {
                out += &class;
            } else {
                out += &literal(self.character()?);
                if !self.rest.starts_with("-]") && self.eat("-") {
                    out += &format!("-{}", literal(self.character()?));
                }
            }
            if self.eat("]") {
                return Ok(out + "]");
            }
        }
    }

    fn escaped_class(&mut self) -> Read<Option<String>> {
        let classes = [r"\d", r"\D", r"\s", r"\S", r"\w", r"\W", r"\p", r"\P"];
        let Some(escape) = self.token(&classes) else {
            return Ok(None);
        };
        let mut is_negated = escape.ends_with(char::is_uppercase);
        let members = match &escape[1..] {
            "d" | "D" => "0-9".into(),
            "s" | "S" => r"\t\n\f\r ".into(),
            "w" | "W" => "0-9A-Za-z_".into(),
            _ => {
                let name = self.argument(1).unwrap_or_default();
                is_negated ^= name.starts_with('^');
                let name = name.strip_prefix('^').unwrap_or(name);
                if !is_among(CATEGORIES, name.as_bytes()) {
                    return Err(r"the embedded engine lacks a \p class; list its ranges");
                }
                format!(r"\p{{{name}}}")
            }
        };
        let negation = if is_negated { "^" } else { "" };
        Ok(Some(format!("[{negation}{members}]")))
    }

    fn character(&mut self) -> Read<char> {
        let mut next = || -> Read<char> {
            let found = self.rest.chars().next();
            let found = found.ok_or("the end comes too soon; complete it")?;
            self.take(found.len_utf8());
            Ok(found)
        };
        let escaped = match next()? {
            '\\' => next()?,
            plain => return Ok(plain),
        };
        let meant = match escaped {
            'x' => (self.argument(2).filter(|digits| !digits.starts_with('+')))
                .and_then(|digits| char::from_u32(u32::from_str_radix(digits, 16).ok()?)),
            _ if escaped.is_ascii() && !escaped.is_ascii_alphanumeric() => Some(escaped),
            _ => ("afnrtv".find(escaped)).map(|index| b"\x07\x0c\n\r\t\x0b"[index].into()),
        };
        meant.ok_or(r"an escape is unknown; write a character's code as \x{1F}")
    }

    /// What is in braces, or else so many bytes.
    fn argument(&mut self, length: usize) -> Option<&'a str> {
        let found;
        (found, self.rest) = match self.rest.strip_prefix('{') {
            Some(inside) => inside.split_once('}')?,
            None => self.rest.split_at_checked(length)?,
        };
        Some(found)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.token(&[text]).is_some()
    }

    fn token(&mut self, choices: &[&str]) -> Option<&'a str> {
        let found = choices.iter().find(|it| self.rest.starts_with(**it))?;
        Some(self.take(found.len()))
    }

    fn take(&mut self, length: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }
}

pub(super) fn literal(character: char) -> String {
    regex::escape(character.encode_utf8(&mut [0; 4]))
}
