//! Cuts a Dockerfile into its instructions: directives, comments, continued lines and heredocs.

use std::iter::Peekable;

use super::words;

/// Why a Dockerfile can't be built, and the line that is to blame.
#[derive(Debug, PartialEq)]
pub(super) struct Mistake {
    pub(super) line: usize,
    pub(super) why: String,
}

/// An instruction on one line.
#[derive(Debug, PartialEq)]
pub(super) struct Line {
    /// Where it starts in the file.
    pub(super) number: usize,
    /// In capitals.
    pub(super) keyword: String,
    pub(super) rest: String,
    pub(super) heredocs: Vec<Heredoc>,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Heredoc {
    pub(super) name: String,
    pub(super) body: String,
    /// False if the name was quoted.
    pub(super) expands: bool,
}

/// Returns the escape character too.
pub(super) fn split(text: &str) -> Result<(char, Vec<Line>), Mistake> {
    let mut source = (1..).zip(text.lines()).peekable();
    let (escape, mut lines) = (directives(&mut source)?, Vec::new());
    let is_code =
        |(_, it): &(usize, &str)| !matches!(it.trim_start().chars().next(), None | Some('#'));
    while let Some((number, mut piece)) = source.find(is_code) {
        let mut joined = String::new();
        while let Some(start) = continued(piece, escape) {
            joined.push_str(start);
            piece = source.find(is_code).map_or("", |it| it.1);
        }
        joined.push_str(piece);
        let (keyword, rest) = words::first(joined.trim());
        let mut line = Line {
            number,
            keyword: keyword.to_ascii_uppercase(),
            rest: rest.into(),
            heredocs: Vec::new(),
        };
        if ["RUN", "COPY", "ADD"].contains(&&*line.keyword) {
            for marker in markers(rest) {
                let heredoc = read_heredoc(&marker, source.by_ref().map(|it| it.1));
                line.heredocs
                    .push(heredoc.map_err(|why| Mistake { line: number, why })?);
            }
        }
        lines.extend((!keyword.is_empty()).then_some(line));
    }
    Ok((escape, lines))
}

/// Takes the directives at the top, of which only `escape` changes what the file means.
fn directives<'a>(
    source: &mut Peekable<impl Iterator<Item = (usize, &'a str)>>,
) -> Result<char, Mistake> {
    let mut escape = '\\';
    while let Some(&(line, text)) = source.peek()
        && let Some((name, value)) = text
            .trim()
            .strip_prefix('#')
            .and_then(|it| it.split_once('='))
    {
        match (&*name.trim().to_ascii_lowercase(), value.trim()) {
            ("syntax" | "check", _) => {}
            ("escape", "\\") => escape = '\\',
            ("escape", "`") => escape = '`',
            ("escape", _) => {
                let why = "the escape character must be \\ or `".into();
                return Err(Mistake { line, why });
            }
            _ => break,
        }
        source.next();
    }
    Ok(escape)
}

/// The line without its mark, if it goes on in the next.
fn continued(line: &str, escape: char) -> Option<&str> {
    let start = line.trim_end_matches([' ', '\t']).strip_suffix(escape)?;
    (!start.ends_with(escape)).then_some(start)
}

/// What follows each `<<` that opens a heredoc.
fn markers(rest: &str) -> Vec<String> {
    let mut words = words::split(rest, '\\').into_iter();
    let (mut markers, mut in_arithmetic) = (Vec::new(), false);
    while let Some(word) = words.next().filter(|it| !it.starts_with('#')) {
        if let Some(marker) = after_arrows(word).filter(|_| !in_arithmetic) {
            let is_apart = matches!(marker, "" | "-");
            let name = is_apart.then(|| words.next()).flatten().unwrap_or_default();
            markers.push([marker, name].concat());
        }
        let [opened, closed] = ["((", "))"].map(|it| word.rfind(it));
        in_arithmetic = opened > closed || in_arithmetic && closed.is_none();
    }
    markers
}

/// The rest of a word such as `<<EOF` or `3<<EOF`.
pub(super) fn after_arrows(word: &str) -> Option<&str> {
    let rest = word.trim_start_matches(|it: char| it.is_ascii_digit());
    rest.strip_prefix("<<").filter(|it| !it.starts_with('<'))
}

fn read_heredoc<'a>(marker: &str, lines: impl Iterator<Item = &'a str>) -> Result<Heredoc, String> {
    let (strips_tabs, marker) = marker
        .strip_prefix('-')
        .map_or((false, marker), |it| (true, it));
    let written = marker
        .split([';', '|', '&', '>', ')'])
        .next()
        .unwrap_or_default();
    let name = written.replace(['"', '\'', '\\'], "");
    if name.is_empty() {
        return Err("<< needs a name for its heredoc, such as <<EOF".into());
    }
    let mut body = String::new();
    for line in lines {
        let line = if strips_tabs {
            line.trim_start_matches('\t')
        } else {
            line
        };
        if line == name {
            let expands = name == written;
            return Ok(Heredoc {
                name,
                body,
                expands,
            });
        }
        body.extend([line, "\n"]);
    }
    Err(format!(
        "the heredoc {name} never ends; close it with a line that holds only {name}, with no spaces"
    ))
}
