//! Wildcards as Docker reads them, in a source of `COPY`, a variable and `.dockerignore`.

use std::path::{Component, Path, PathBuf};

use regex::{Regex, RegexSet, escape};

use super::lines::Mistake;

const SIGNS: [char; 4] = ['*', '?', '[', '\\'];

/// A relative path with no `.` or `..`. Above the top is the top.
pub(super) fn clean(path: impl AsRef<Path>) -> PathBuf {
    let mut clean = PathBuf::new();
    for part in path.as_ref().components() {
        match part {
            Component::Normal(name) => clean.push(name),
            Component::ParentDir => drop(clean.pop()),
            _ => {}
        }
    }
    clean
}

pub(super) fn has_wildcards(text: &str) -> bool {
    text.contains(SIGNS)
}

/// For one name of a path.
pub(super) fn for_name(pattern: &str) -> Result<Regex, String> {
    let form = format!("(?s)^{}$", translate(pattern, "[^/]")?);
    Regex::new(&form).map_err(|_| unreadable(pattern))
}

/// A regular expression for a pattern in which a slash is a letter like any other.
pub(super) fn in_text(pattern: &str) -> Result<String, String> {
    translate(pattern, ".")
}

fn unreadable(pattern: &str) -> String {
    format!("the pattern {pattern} can't be read; write [[] for a plain [")
}

fn translate(pattern: &str, any: &str) -> Result<String, String> {
    let (mut form, mut letters) = (String::new(), pattern.chars().peekable());
    let plain = |letter: char| escape(letter.encode_utf8(&mut [0; 4]));
    while let Some(letter) = letters.next() {
        match letter {
            '*' if letters.next_if_eq(&'*').is_some() => match letters.next_if_eq(&'/') {
                Some(_) => form += "(?:.*/)?",
                None => form += ".*",
            },
            '*' => form.extend([any, "*"]),
            '?' => form += any,
            '\\' => form += &plain(letters.next().unwrap_or('\\')),
            '[' => {
                form.push('[');
                form.extend(letters.next_if_eq(&'^'));
                loop {
                    match letters.next().ok_or_else(|| unreadable(pattern))? {
                        ']' => break,
                        '-' => form.push('-'),
                        '\\' => form.extend(letters.next().map(plain)),
                        other => form += &plain(other),
                    }
                }
                form.push(']');
            }
            _ => form += &plain(letter),
        }
    }
    Ok(form)
}

/// What `.dockerignore` keeps out of a build.
#[derive(Default)]
pub(super) struct Ignored {
    patterns: RegexSet,
    /// For each pattern that lets paths in again, how all of those start.
    exceptions: Vec<Option<String>>,
}

impl Ignored {
    pub(super) fn parse(text: &str) -> Result<Self, Mistake> {
        let (mut forms, mut exceptions) = (Vec::new(), Vec::new());
        for (line, text) in (1..).zip(text.lines()).filter(|it| !it.1.starts_with('#')) {
            let exception = text.trim().strip_prefix('!');
            let path = clean(exception.unwrap_or(text).trim());
            let pattern = path.to_string_lossy();
            if pattern.is_empty() {
                continue;
            }
            let form = translate(&pattern, "[^/]").and_then(|form| {
                let is_sound = !pattern.contains('[') || Regex::new(&form).is_ok();
                is_sound.then_some(form).ok_or_else(|| unreadable(&pattern))
            });
            forms.push(format!(
                "(?s)^{}(?:/|$)",
                form.map_err(|why| Mistake { line, why })?
            ));
            exceptions.push(exception.and(pattern.split(SIGNS).next()).map(Into::into));
        }
        let patterns = RegexSet::new(forms).map_err(|_| Mistake {
            line: text.lines().count(),
            why: "there are too many patterns; name folders instead of their files".into(),
        })?;
        Ok(Self {
            patterns,
            exceptions,
        })
    }

    /// The last pattern that matches the path or a folder above it, unless that is an exception.
    fn rule_against(&self, path: &Path) -> Option<usize> {
        let last = self
            .patterns
            .matches(&path.to_string_lossy())
            .into_iter()
            .next_back();
        last.filter(|&it| self.exceptions[it].is_none() && path != Path::new(""))
    }

    pub(super) fn has(&self, path: &Path) -> bool {
        self.rule_against(path).is_some()
    }

    /// Whether all that may lie below `path` is ignored too.
    pub(super) fn has_all_of(&self, path: &Path) -> bool {
        self.rule_against(path).is_some_and(|rule| {
            let folder = format!("{}/", path.display());
            let mut later = self.exceptions[rule..].iter().flatten();
            !later.any(|start| start.starts_with(&folder) || folder.starts_with(start))
        })
    }
}
