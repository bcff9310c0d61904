//! Shows what layers change: as a summary, as a patch for `git apply`, or as JSON.

mod binary;
mod json;
mod page;
mod patch;
mod summary;

use std::{
    io::{self, Write},
    path::{Component, Path, PathBuf},
};

use launch::{Cannot, Error, Result};

pub(crate) use self::page::{Style, escaped};
use super::{Change, Layer, changes, crash, ignored};

#[derive(Debug, Clone, Copy, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Format {
    Json,
    Patch,
    /// The control protocol does not offer it.
    #[serde(skip)]
    Summary,
}

#[derive(Clone, Copy)]
pub(crate) struct Options {
    pub(crate) format: Format,
    pub(crate) style: Style,
    /// Leave out what git ignores.
    pub(crate) skip_ignored: bool,
    /// A sandbox that is not paused may be writing the layers.
    pub(crate) is_changing: bool,
}

/// How often to list a layer in which a running sandbox keeps moving folders.
const ATTEMPTS: usize = 5;

/// A layer, and those of its changes that were asked for.
type Section<'a> = (&'a Layer, Vec<Change>);

/// Writes the changes at or below `paths`, or all if there are none. A path is absolute, or
/// relative to a layer's folder. Returns warnings on what the format could not show.
pub(crate) fn write(
    layers: &[Layer],
    paths: &[PathBuf],
    options: Options,
    out: &mut dyn Write,
) -> Result<Vec<String>> {
    let sections = select(layers, paths, options)?;
    let (mut page, mut warnings) = (page::Page::new(out, options.style), Vec::new());
    for layer in layers {
        warnings.extend(crash::doubt(layer)?);
    }
    let written = match options.format {
        Format::Summary => summary::write(&sections, paths.is_empty(), &mut page),
        Format::Patch => patch::write(&sections, options.is_changing, &mut page, &mut warnings),
        Format::Json => json::write(&sections, &mut page),
    };
    match written.and_then(|()| page.finish()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Vec::new()),
        result => result.map(|()| warnings).cannot("write the diff"),
    }
}

fn select<'a>(
    layers: &'a [Layer],
    paths: &[PathBuf],
    options: Options,
) -> Result<Vec<Section<'a>>> {
    for path in paths {
        let meets = |it: &Layer| path.starts_with(&it.source) || it.source.starts_with(path);
        if path.components().any(|part| part == Component::ParentDir)
            || path.is_absolute() && !layers.iter().any(meets)
        {
            return Err(Error::invalid(format!(
                "{} is not in a --cow folder; write it without \"..\", in full or relative to \
                 the folder",
                path.display()
            )));
        }
    }
    let section = |layer: &'a Layer| {
        let wanted: Vec<_> = paths.iter().map(|path| layer.source.join(path)).collect();
        let is_wanted = |path: &Path| wanted.iter().any(|wanted| path.starts_with(wanted));
        let attempts = if options.is_changing { ATTEMPTS } else { 1 };
        let mut changes =
            (1..attempts).fold(changes(layer), |it, _| it.or_else(|_| changes(layer)))?;
        if options.skip_ignored {
            let mut ignored = ignored::among(layer, &changes).into_iter();
            changes.retain(|_| ignored.next().flatten().is_none());
        }
        changes.retain(|change| paths.is_empty() || is_wanted(&layer.source.join(&change.path)));
        Ok((layer, changes))
    };
    layers.iter().map(section).collect()
}

#[derive(Clone, Copy, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
enum Verb {
    Added,
    Modified,
    Deleted,
}

impl Verb {
    fn of(change: &Change) -> Self {
        match (&change.before, &change.after) {
            (None, _) => Self::Added,
            (_, None) => Self::Deleted,
            _ => Self::Modified,
        }
    }
}
