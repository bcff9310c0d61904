//! Writes a layer's changes to the host: all that were chosen, or none.
//!
//! New entries are built beside their targets and then exchanged with them. A journal outside the
//! layer lets the next call undo that, or, once the last exchange is on disk, clear up after it.

mod backup;
mod fingerprint;
mod git;
mod git_named;
mod hazards;
mod journal;
mod moves;
mod outline;
mod report;
mod select;
mod stage;
mod stamp;
mod tidy;
mod transaction;

use std::{
    collections::BTreeMap,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use launch::{Cannot, Error, Result};

pub(crate) use self::{fingerprint::Fingerprint, report::Applied};
use self::{journal::HostFolder, report::PathNote, select::Chooser, transaction::Transaction};
use super::{Change, Layer, changes, crash, layer::open_source};
use crate::tree;

/// What a policy says of a change. With a fingerprint, only the change that has it is allowed.
pub(crate) type Verdict = Result<Option<Fingerprint>, String>;
/// By the path on the host.
pub(crate) type Verdicts = BTreeMap<PathBuf, Verdict>;
/// A change's path on the host, with its fingerprint if a sandbox can still alter it.
pub(crate) type Foreseen = (PathBuf, Option<Fingerprint>);

#[derive(Clone, Copy, Default)]
pub(crate) struct Options<'a> {
    /// With these, only the changes that they allow are made.
    pub(crate) verdicts: Option<&'a Verdicts>,
    /// Leave what git ignores in the layers.
    pub(crate) skip_ignored: bool,
    /// An overlay is mounted on the layers, so what is applied has to stay in them.
    pub(crate) mounted: bool,
    /// Has the last word once the layers have been read, before anything of the host's is moved.
    pub(crate) confirm: Option<&'a dyn Fn() -> Result<()>>,
}

/// Applies the changes at and below `chosen`, or all if that is empty. A path is the host's, or
/// relative to a layer's folder. An ordinary user needs [`gain_rights`](super::gain_rights) first.
/// Conflicts are listed in the report.
pub(crate) fn attempt(layers: &[Layer], chosen: &[PathBuf], options: Options) -> Result<Applied> {
    let mut layers: Vec<_> = layers.iter().collect();
    // Every caller takes the folders' locks in the same order.
    layers.sort_by_key(|layer| &layer.source);
    let lock = |it: &&Layer| HostFolder::lock(&it.source, &it.lower);
    let sites = layers.iter().map(lock).collect::<Result<Vec<_>>>()?;
    backup::expire();
    let mut report = Applied::default();
    for site in &sites {
        report.kept.extend(site.recover()?);
    }
    let written = write(&layers, &sites, chosen, options, &mut report);
    written.map_err(|error| report.adding_kept_to(error))?;
    Ok(report)
}

/// What [`attempt`] would change if no policy objected.
pub(crate) fn foresee(
    layers: &[Layer],
    chosen: &[PathBuf],
    options: Options,
) -> Result<Vec<Foreseen>> {
    let layers: Vec<_> = layers.iter().collect();
    layers.iter().try_for_each(|layer| recover(&layer.source))?;
    let all = all_changes(&layers)?;
    let (selections, _) = Chooser::of(&layers, &all, chosen, options.skip_ignored)?.conclude();
    let mut foreseen = Vec::new();
    for (layer, selection) in layers.iter().zip(selections) {
        let upper = layer.upper()?;
        for change in selection.taken {
            let path = layer.source.join(&change.path);
            let read = || Fingerprint::of(upper.as_fd(), &change.path, change.after.as_ref());
            let fingerprint = (options.mounted.then(read).transpose())
                .cannot(format_args!("read {}", tree::abridged(&path)))?;
            foreseen.push((path, fingerprint));
        }
    }
    Ok(foreseen)
}

fn all_changes(layers: &[&Layer]) -> Result<Vec<Vec<Change>>> {
    layers.iter().map(|layer| changes(layer)).collect()
}

fn write(
    layers: &[&Layer],
    sites: &[HostFolder],
    chosen: &[PathBuf],
    options: Options,
    report: &mut Applied,
) -> Result<()> {
    (layers.iter()).try_for_each(|layer| crash::check_apply(layer, chosen))?;
    let all = all_changes(layers)?;
    let mut choice = Chooser::of(layers, &all, chosen, options.skip_ignored)?;
    if let Some(verdicts) = options.verdicts {
        choice.obey(verdicts);
    }
    let selections;
    (selections, report.withheld) = choice.conclude();
    let mut transactions = Vec::new();
    for ((layer, site), selection) in layers.iter().zip(sites).zip(selections) {
        let transaction = Transaction::plan(layer, site, selection, &mut report.conflicts)?;
        transactions.push(transaction);
    }
    if !report.conflicts.is_empty() {
        return Ok(());
    }
    let mut outcome = commit(&mut transactions, options, &mut report.conflicts);
    for site in sites {
        match site.recover() {
            Ok(kept) => report.kept.extend(kept),
            Err(error) => outcome = outcome.and(Err(error)),
        }
    }
    if outcome? {
        for transaction in transactions {
            transaction.conclude(options, report)?;
        }
    }
    Ok(())
}

/// Says whether it got through. Either way, the journals tell what is left to do.
fn commit(
    transactions: &mut [Transaction],
    options: Options,
    conflicts: &mut Vec<PathNote>,
) -> Result<bool> {
    let selections = || transactions.iter().map(|it| &it.selection);
    let is_partial = selections().any(|it| !it.left.is_empty());
    // Folders are sealed one by one, so a kill can leave an apply to several partial.
    let backs_up = is_partial || selections().filter(|it| !it.taken.is_empty()).count() > 1;
    (transactions.iter_mut()).try_for_each(|it| it.stage(options.verdicts, backs_up))?;
    options.confirm.map_or(Ok(()), |confirm| confirm())?;
    for transaction in transactions.iter() {
        if let Some(conflict) = transaction.swap()? {
            conflicts.push(conflict);
            return Ok(false);
        }
    }
    transactions.iter().try_for_each(Transaction::seal)?;
    if !is_partial {
        transactions.iter().try_for_each(Transaction::drop_backup)?;
    }
    Ok(true)
}

/// Undoes or finishes an apply to `source` that was interrupted, if there is one.
pub(super) fn recover(source: &Path) -> Result<()> {
    if !journal::exists(source)? || !source.is_dir() {
        return Ok(());
    }
    let report = Applied {
        kept: HostFolder::lock(source, &open_source(source)?)?.recover()?,
        ..Applied::default()
    };
    match report.kept.is_empty() {
        true => Ok(()),
        false => Err(report.adding_kept_to(Error::setup(
            "an interrupted apply set files aside; look at them, then try again",
        ))),
    }
}
