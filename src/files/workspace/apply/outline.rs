//! The changes of all layers in one sorted list, in which each knows the changes around it.

use std::{ops::Range, path::Path};

use crate::files::workspace::{Change, Entry, Kind, Layer};

pub(super) struct Outline<'a> {
    pub(super) layers: &'a [&'a Layer],
    pub(super) items: Vec<Placed<'a>>,
}

#[derive(Clone, Copy)]
pub(super) struct Placed<'a> {
    pub(super) layer: usize,
    pub(super) change: &'a Change,
    /// The nearest change above it.
    pub(super) parent: Option<usize>,
    /// The changes below it follow it, up to here.
    pub(super) end: usize,
}

impl<'a> Outline<'a> {
    /// `all` has each layer's changes.
    pub(super) fn new(layers: &'a [&'a Layer], all: &'a [Vec<Change>]) -> Self {
        let mut items = Vec::<Placed>::new();
        for (layer, changes) in all.iter().enumerate() {
            let (mut parent, end) = (None::<usize>, items.len() + changes.len());
            for change in changes {
                while let Some(done) =
                    parent.filter(|&it| !change.path.starts_with(&items[it].change.path))
                {
                    items[done].end = items.len();
                    parent = items[done].parent;
                }
                items.push(Placed {
                    layer,
                    change,
                    parent,
                    end,
                });
                parent = Some(items.len() - 1);
            }
        }
        Self { layers, items }
    }

    pub(super) fn find(&self, layer: usize, path: &Path) -> Option<usize> {
        self.search(layer, path).ok()
    }

    pub(super) fn at_and_below(&self, layer: usize, path: &Path) -> Range<usize> {
        let (Ok(start) | Err(start)) = self.search(layer, path);
        let is_below = |it: &Placed| it.layer == layer && it.change.path.starts_with(path);
        start..start + self.items[start..].partition_point(is_below)
    }

    fn search(&self, layer: usize, path: &Path) -> Result<usize, usize> {
        (self.items).binary_search_by_key(&(layer, path), |it| (it.layer, &it.change.path))
    }
}

/// A chosen path, as one below the folder of `layer`.
pub(super) fn within<'a>(layer: &Layer, path: &'a Path) -> Option<&'a Path> {
    match path.is_absolute() {
        true => path.strip_prefix(&layer.source).ok(),
        false => Some(path.strip_prefix(".").unwrap_or(path)),
    }
}

pub(super) fn is_folder(entry: &Option<Entry>) -> bool {
    entry.as_ref().is_some_and(|it| it.kind == Kind::Folder)
}

pub(super) fn only_sets_mode(change: &Change) -> bool {
    is_folder(&change.before) && is_folder(&change.after)
}
