//! Opens a build's context, and reads its Dockerfile and its `.dockerignore`.

use std::{
    ffi::OsString,
    io::{self, ErrorKind},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use launch::{Error, Result, cause, text_file};
use rustix::fs::{Mode, OFlags};

use super::{dockerfile::Dockerfile, gather::Tree, lines::Mistake, patterns::Ignored};
use crate::tree;

pub(super) struct Context {
    pub(super) top: OwnedFd,
    pub(super) ignored: Ignored,
    pub(super) dockerfile: Dockerfile,
    /// Of the Dockerfile, for messages.
    pub(super) path: PathBuf,
}

pub(super) fn blame(path: &Path, Mistake { line, why }: Mistake) -> Error {
    Error::invalid(format!("{} line {line}: {why}", path.display()))
}

impl Context {
    /// A `file` that the caller names is trusted to lead anywhere. "-" is standard input.
    pub(super) fn open(folder: &Path, file: Option<&Path>) -> Result<Self> {
        let refuse = |why| {
            let (folder, why) = (folder.display(), cause(why));
            Error::invalid(format!(
                "cannot open the build's context {folder}: {why}; name a local folder"
            ))
        };
        let top = rustix::fs::open(folder, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let top = top.map_err(|errno| refuse(errno.into()))?;
        let whole = Tree::of_image(top.try_clone().map_err(refuse)?);
        let inside = |role, name: &str| {
            let path = folder.join(name);
            if !matches!(tree::look(&top, name), Ok(Some(_))) {
                return Ok(None);
            }
            let opened = whole
                .resolve(name.as_ref())
                .and_then(|it| tree::open_file(&top, it));
            let opened = opened.map_err(|why| match why.kind() {
                ErrorKind::NotFound => io::Error::other("it is a link to no file in the context"),
                _ => why,
            });
            text_file::read_from(role, &path, opened).map(|text| Some((path, text)))
        };
        let read = |role, path: PathBuf| text_file::read(role, &path).map(|text| (path, text));
        let ((path, text), own_rules) = match file {
            Some(path) if path == Path::new("-") => {
                let text = text_file::read_from("Dockerfile", path, Ok(io::stdin()))?;
                (("Dockerfile".into(), text), None)
            }
            Some(path) => {
                let rules = PathBuf::from(OsString::from_iter([
                    path.as_os_str(),
                    ".dockerignore".as_ref(),
                ]));
                let rules = rules
                    .is_file()
                    .then(|| read("ignore file", rules))
                    .transpose()?;
                (read("Dockerfile", path.into())?, rules)
            }
            None => {
                let found = inside("Dockerfile", "Dockerfile")?.ok_or_else(|| {
                    Error::invalid(format!(
                        "there is no Dockerfile in {}; name one with -f",
                        folder.display()
                    ))
                })?;
                (found, inside("ignore file", "Dockerfile.dockerignore")?)
            }
        };
        let dockerfile = Dockerfile::parse(&text).map_err(|it| blame(&path, it))?;
        let ignored = match own_rules
            .map_or_else(|| inside("ignore file", ".dockerignore"), |it| Ok(Some(it)))?
        {
            Some((path, text)) => Ignored::parse(&text).map_err(|it| blame(&path, it))?,
            None => Ignored::default(),
        };
        Ok(Self {
            top,
            ignored,
            dockerfile,
            path,
        })
    }
}
