//! `{project}` in `--home`. A home holds programs and settings that its next sandbox runs, so each
//! project gets one of its own.

use std::{env, path::PathBuf, time::UNIX_EPOCH};

use launch::{
    Cannot, Result,
    spec::{Grant, Spec},
};

const MARK: &str = "{project}";

pub(super) fn name_home(spec: &mut Spec) -> Result<()> {
    if let Some(home) = spec.home.as_ref().filter(|it| it.contains(MARK)) {
        spec.home = Some(home.replace(MARK, &name(&folders(spec)?)));
    }
    Ok(())
}

/// The writable folder that the caller stands in, or else all. Projects may share one for results.
#[inline(never)]
fn folders(spec: &Spec) -> Result<Vec<PathBuf>> {
    let here = env::current_dir().cannot("find the current folder");
    let real = |grants: &[Grant]| {
        let paths = grants.iter().flat_map(|it| it.path.canonicalize());
        Vec::from_iter(paths.filter(|it| it.is_dir()))
    };
    let writable = [real(&spec.rw), real(&spec.cow)].concat();
    let all = [writable.clone(), real(&spec.ro)].concat();
    let choice = if writable.is_empty() { &all } else { &writable };
    let is_around = |it: &&PathBuf| here.as_ref().is_ok_and(|here| here.starts_with(it));
    Ok(match choice.iter().filter(is_around).max() {
        Some(innermost) => vec![innermost.clone()],
        None if all.is_empty() => vec![here?],
        None => all,
    })
}

/// The time of birth tells a folder from another project that had its path before.
#[inline(never)]
fn name(folders: &[PathBuf]) -> String {
    let mut hash = sha1_smol::Sha1::new();
    for folder in folders {
        let born = folder.metadata().and_then(|it| it.created()).ok();
        let born = born.and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        hash.update(folder.as_os_str().as_encoded_bytes());
        hash.update(format!("\0{}\0", born.unwrap_or_default().as_nanos()).as_bytes());
    }
    let own = folders.first().and_then(|it| it.file_name());
    let own = own.unwrap_or_default().to_string_lossy();
    let letters = own.chars().filter(char::is_ascii_alphanumeric).take(24);
    let name = format!(
        "{}-{:.16}",
        String::from_iter(letters),
        hash.digest().to_string()
    );
    name.trim_start_matches('-').into()
}
