//! Quotes, escapes and variables in an instruction's arguments, by Docker's rules.

use std::{cell::Cell, collections::BTreeMap, iter::Peekable, str::Chars};

use regex::{NoExpand, Regex};

use super::patterns;

/// Values that double in each line must end somewhere.
pub(super) const MAX_FILLED_IN: usize = 4 << 20;
const MAX_DEPTH: usize = 32;

pub(super) type Variables = BTreeMap<String, String>;

/// The first word, and what follows the spaces after it.
pub(super) fn first(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

/// Cuts at the spaces that are neither quoted nor escaped, and leaves the words as written.
pub(super) fn split(text: &str, escape: char) -> Vec<&str> {
    let (mut quote, mut is_escaped) = (None, false);
    let words = text.split(|letter: char| {
        match quote {
            _ if is_escaped => is_escaped = false,
            None | Some('"') if letter == escape => is_escaped = true,
            None if letter.is_whitespace() => return true,
            None if letter == '"' || letter == '\'' => quote = Some(letter),
            Some(open) if letter == open => quote = None,
            _ => {}
        }
        false
    });
    words.filter(|it| !it.is_empty()).collect()
}

#[derive(Clone, Copy)]
pub(super) struct Expander<'a> {
    pub(super) escape: char,
    /// `None` only checks the syntax.
    pub(super) variables: Option<&'a Variables>,
    /// What is left of [`MAX_FILLED_IN`].
    pub(super) room: &'a Cell<usize>,
}

#[derive(Clone, Copy, PartialEq)]
enum Within {
    Word,
    DoubleQuotes,
    /// Escapes are left for the pattern's reader.
    Pattern,
    Heredoc,
}

type Letters<'a> = Peekable<Chars<'a>>;

impl Expander<'_> {
    /// Fills in the variables, and takes away quotes and escapes.
    pub(super) fn word(self, text: &str) -> Result<String, String> {
        Ok(self
            .until(&mut text.chars().peekable(), &[], Within::Word, 0)?
            .0)
    }

    /// As a shell reads one: quotes are plain text.
    pub(super) fn heredoc(mut self, text: &str) -> Result<String, String> {
        self.escape = '\\';
        Ok(self
            .until(&mut text.chars().peekable(), &[], Within::Heredoc, 0)?
            .0)
    }

    pub(super) fn spend(self, bytes: usize) -> Result<(), String> {
        let left = self.room.get().checked_sub(bytes);
        left.map(|it| self.room.set(it)).ok_or_else(|| {
            "the stage's variables and ranges come to more than the limit of 4 MiB".into()
        })
    }

    /// Reads up to one of `ends`, which it returns too, or else to the end.
    fn until(
        self,
        letters: &mut Letters,
        ends: &[char],
        within: Within,
        depth: usize,
    ) -> Result<(String, Option<char>), String> {
        if depth > MAX_DEPTH {
            return Err(format!(
                "variables nest deeper than the limit of {MAX_DEPTH}"
            ));
        }
        let unclosed = |sign| format!("a closing {sign} is missing");
        let has_quotes = matches!(within, Within::Word | Within::Pattern);
        let mut text = String::new();
        while let Some(letter) = letters.next() {
            match letter {
                _ if ends.contains(&letter) => return Ok((text, Some(letter))),
                '$' => text += &self.variable(letters, depth)?,
                '"' if has_quotes => {
                    text += &self
                        .until(letters, &['"'], Within::DoubleQuotes, depth + 1)?
                        .0
                }
                '\'' if has_quotes => {
                    text.extend(std::iter::from_fn(|| letters.next_if(|&it| it != '\'')));
                    letters.next().ok_or_else(|| unclosed('\''))?;
                }
                _ if letter == self.escape => match (within, letters.next()) {
                    (_, None) | (Within::Heredoc, Some('\n')) => {}
                    (Within::Pattern, Some(next)) => text.extend(['\\', next]),
                    (Within::Word, Some(next)) | (Within::DoubleQuotes, Some(next @ '"')) => {
                        text.push(next)
                    }
                    (_, Some(next)) if next == '$' || next == letter => text.push(next),
                    (_, Some(next)) => text.extend([letter, next]),
                },
                _ => text.push(letter),
            }
        }
        ends.last()
            .map_or(Ok((text, None)), |&end| Err(unclosed(end)))
    }

    /// Reads what follows a `$`.
    fn variable(self, letters: &mut Letters, depth: usize) -> Result<String, String> {
        let has_braces = letters.next_if_eq(&'{').is_some();
        let name = name(letters);
        let value = self
            .variables
            .and_then(|all| all.get(&name))
            .map(String::as_str);
        self.spend(value.map_or(0, str::len))?;
        if !has_braces {
            return Ok(if name.is_empty() {
                "$"
            } else {
                value.unwrap_or_default()
            }
            .into());
        }
        let counts_empty = letters.next_if_eq(&':').is_some();
        let value = value.filter(|it| !(counts_empty && it.is_empty()));
        let sign = letters.next().ok_or("a closing } is missing")?;
        let is_double = "#%/".contains(sign) && letters.next_if_eq(&sign).is_some();
        let mut read = |ends, within| self.until(letters, ends, within, depth + 1);
        let text = value.unwrap_or_default();
        match (sign, counts_empty) {
            _ if name.is_empty() => Err("${ must be followed by a variable's name".into()),
            ('}', false) => Ok(text.into()),
            ('-' | '+' | '?', _) => match (sign, value, read(&['}'], Within::Word)?.0) {
                ('-', None, word) | ('+', Some(_), word) => Ok(word),
                ('?', None, word) if self.variables.is_some() => Err(match word.is_empty() {
                    true => format!("{name} is not set; give it with --build-arg"),
                    false => format!("{name}: {word}"),
                }),
                _ => Ok(text.into()),
            },
            ('#' | '%', false) => {
                let pattern = patterns::in_text(&read(&['}'], Within::Pattern)?.0)?;
                let form = match (sign, is_double) {
                    ('#', false) => format!("^(?U:{pattern})(.*)$"),
                    ('#', true) => format!("^{pattern}(.*)$"),
                    (_, false) => format!("^(.*){pattern}$"),
                    (_, true) => format!("^(.*?){pattern}$"),
                };
                Ok(regex(&form)?.replace(text, "$1").into())
            }
            ('/', false) => {
                let (pattern, end) = read(&['/', '}'], Within::Pattern)?;
                let new = (end == Some('/')).then(|| read(&['}'], Within::Word));
                let new = new.transpose()?.unwrap_or_default().0;
                let found = regex(&patterns::in_text(&pattern)?)?;
                let most = if is_double { usize::MAX } else { 1 };
                let count = found.find_iter(text).take(most).count();
                self.spend(count * new.len())?;
                Ok(match pattern.is_empty() {
                    true => text.into(),
                    false => found.replacen(text, count, NoExpand(&new)).into(),
                })
            }
            _ => Err(format!(
                "${{{name}{}{sign}…}} is a form that Dockerfiles lack; write \\$ to keep \
                 it as text",
                if counts_empty { ":" } else { "" }
            )),
        }
    }
}

fn name(letters: &mut Letters) -> String {
    if let Some(special) = letters.next_if(|&it| "@*#?-$!".contains(it)) {
        return special.into();
    }
    let is_number = letters.peek().is_some_and(char::is_ascii_digit);
    let fits =
        |it: &char| it.is_ascii_digit() || !is_number && (it.is_alphanumeric() || *it == '_');
    std::iter::from_fn(|| letters.next_if(fits)).collect()
}

fn regex(form: &str) -> Result<Regex, String> {
    Regex::new(&format!("(?s){form}")).map_err(|_| "a variable's pattern can't be read".into())
}
