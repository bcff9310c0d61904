//! Finds the files outside `.git` that the host's git runs or obeys because its settings name them.
//! git itself is never run: that is how a planted setting would act.

use std::{
    collections::HashSet,
    io::ErrorKind,
    path::{Path, PathBuf},
};

use launch::resolver;

use crate::git::{self, config, settings};

const MAX_FILES: usize = 64;

/// For the working tree at `top`: its hooks, programs and included settings, by their real paths
/// and by those that lead there. Every value counts, whatever overrides it or is its condition.
/// `None` if some of the settings can't be read, so that any file may be named.
pub(super) fn files(top: &Path, home: Option<&Path>) -> Option<Vec<PathBuf>> {
    let own = git::folder_of(&top.join(".git")).unwrap_or(top.join(".git"));
    let common = git::common_of(&own);
    let mut files = vec![common.join("config"), own.join("config.worktree")];
    files.extend(settings::users_files(home));

    let (mut hooks, mut named) = (vec![common.join("hooks")], Vec::new());
    let mut read = HashSet::new();
    for index in 0.. {
        let Some(file) = files.get(index).cloned() else {
            break;
        };
        // Nor does git find settings in any other kind of file.
        let Some(real) = file.canonicalize().ok().filter(|it| it.is_file()) else {
            continue;
        };
        // Relative includes start where the file is named.
        if !read.insert((real.clone(), file.parent()?.canonicalize().ok())) {
            continue;
        }
        let settings = match config::read(&real) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => continue,
            settings => settings.ok().filter(|_| read.len() <= MAX_FILES)?,
        };
        for setting in settings {
            let value = setting.value.as_deref().unwrap_or_default();
            let from = |folder: &Path, name: &[u8]| settings::path_from(folder, name, home);
            match (&*setting.section, &*setting.key) {
                _ if value.is_empty() => {}
                ("core", "hookspath") => hooks.push(from(top, value)),
                ("include" | "includeif", "path") => {
                    files.push(from(file.parent().unwrap_or(top), value))
                }
                _ => {
                    for word in settings::command_words(&setting) {
                        let path = from(top, word);
                        if path.is_file() || word.contains(&b'/') && !path.is_dir() {
                            named.push(path);
                        }
                    }
                }
            }
        }
    }
    // Husky's hooks lie in `.husky/_`, and run their namesakes in `.husky`.
    hooks.extend(Vec::from_iter(
        (hooks.iter().filter(|it| it.ends_with("_"))).filter_map(|it| Some(it.parent()?.into())),
    ));
    for folder in &hooks {
        let entries = folder.read_dir().into_iter().flatten().flatten();
        named.extend(entries.map(|it| it.path()).filter(|it| it.is_symlink()));
    }
    named.extend(hooks.into_iter().chain(files));
    Some(named.iter().flat_map(|path| ways_to(path)).collect())
}

/// The links that `path` leads through, and the place where it ends, which need not exist.
fn ways_to(path: &Path) -> Vec<PathBuf> {
    let mut found = Vec::new();
    let end = resolver::resolve(Path::new("/"), PathBuf::new(), path, |entry, _| {
        Ok((entry.read_link().ok()).inspect(|_| found.push(entry.into())))
    });
    found.extend(end.ok());
    found
}
