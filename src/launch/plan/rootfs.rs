//! `--rootfs`: the system's programs and settings, taken from an unpacked root file system.
//! That tree is untrusted, so none of its links is ever followed on the host.

use std::{
    fs,
    path::{Path, PathBuf},
};

use isolate::Tree;

use super::{
    grants::Granted,
    layout::Layout,
    system::{self, PROGRAM_FOLDERS, PUBLIC_SETTINGS},
};
use crate::{
    error::{Cannot, Error, Result, cause},
    resolver::PathResolver,
    spec::{Spec, refuse_planted_link},
};

/// The real path of the root file system, if the caller named one.
pub fn resolve(spec: &Spec) -> Result<Option<PathBuf>> {
    let Some(path) = &spec.rootfs else {
        return Ok(None);
    };
    refuse_planted_link("--rootfs", path, spec)?;
    let refuse = |why: &str| {
        Error::invalid(format!(
            "--rootfs {}: {why}; name the top folder of an unpacked root file system",
            path.display()
        ))
    };
    let root = fs::canonicalize(path).map_err(|error| refuse(&cause(error)))?;
    let is_folder = |name| fs::symlink_metadata(root.join(name)).is_ok_and(|found| found.is_dir());
    match is_folder("usr") || is_folder("bin") {
        true => Ok(Some(root)),
        false => Err(refuse("it holds no usr or bin folder")),
    }
}

/// Shows of `root` what a sandbox would otherwise see of the host.
#[inline(never)]
pub fn show(
    layout: &mut Layout,
    root: &Path,
    mut tree: impl FnMut(&Granted) -> Result<Tree>,
) -> Result<()> {
    let java = within(root, Path::new("/usr/lib/jvm")).map(|jvm| system::java_settings(&jvm));
    let settings = (PUBLIC_SETTINGS.iter().copied())
        .chain(java.iter().flatten().map(String::as_str))
        .map(|name| Path::new("/etc").join(name));
    let programs = PROGRAM_FOLDERS.map(|name| Path::new("/").join(name));
    for dest in programs.into_iter().chain(settings) {
        let folder = dest.parent().and_then(|parent| within(root, parent));
        let Some(source) = folder.zip(dest.file_name()).map(|(at, name)| at.join(name)) else {
            continue;
        };
        let inspecting = format!("inspect {}", source.display());
        let metadata = match fs::symlink_metadata(&source) {
            Err(error) if system::is_out_of_reach(&error) => continue,
            result => result.cannot(&inspecting)?,
        };
        if metadata.is_symlink() {
            layout.link(dest, fs::read_link(&source).cannot(&inspecting)?)?;
        } else if metadata.is_dir() || metadata.is_file() {
            let part = Granted::part_of_system(source, dest, metadata);
            layout.grant(&part.dest, tree(&part)?, part.rights())?;
        }
    }
    Ok(())
}

fn within(root: &Path, path: &Path) -> Option<PathBuf> {
    let mut resolver = PathResolver::new(root);
    resolver.follow(path).ok().map(|()| resolver.end)
}
