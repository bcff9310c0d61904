//! A command, packed into the file that init executes it from. [`isolate::sys::image`] has its
//! format.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs::File,
    io::Write,
    path::{Path, PathBuf},
};

use isolate::sys::image::WORD;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::Environment;
use crate::error::{Cannot, Error, Result};

pub struct Program {
    pub name: OsString,
    pub(crate) cwd: PathBuf,
    bytes: Vec<u8>,
}

impl Program {
    /// `ids` are the uid, the gid and the groups of a command in an image. Without any, it has init's.
    pub fn new(
        argv: &[OsString],
        environment: &Environment,
        cwd: &Path,
        ids: &[u32],
    ) -> Result<Self> {
        let name = argv.first().filter(|name| !name.is_empty());
        let name =
            name.ok_or_else(|| Error::invalid("the command is empty; name a program to run"))?;
        let paths = places(name, environment);
        let variables: Vec<_> = (environment.iter())
            .map(|(name, value)| [name, value].join(OsStr::new("=")))
            .collect();

        let words = 5 + paths.len() + argv.len() + variables.len();
        let mut bytes = vec![0; words * WORD];
        bytes[..WORD].copy_from_slice(&words.to_ne_bytes());
        bytes.extend(ids.iter().flat_map(|id| id.to_ne_bytes()));
        let lists = [&paths[..], argv, &variables];
        let entries = (lists.into_iter())
            .flat_map(|list| list.iter().map(|text| Some(&**text)).chain([None]));
        let head = [None, Some(cwd.as_os_str())];
        for (index, entry) in head.into_iter().chain(entries).enumerate() {
            let Some(text) = entry.map(OsStr::as_encoded_bytes) else {
                continue;
            };
            if text.contains(&0) {
                return Err(Error::invalid(
                    "an argument or variable holds a zero byte; remove it",
                ));
            }
            let offset = bytes.len().to_ne_bytes();
            bytes[index * WORD..][..WORD].copy_from_slice(&offset);
            bytes.extend_from_slice(text);
            bytes.push(0);
        }
        Ok(Self {
            name: name.clone(),
            cwd: cwd.into(),
            bytes,
        })
    }

    /// This is a step of its own, so that a launch can take it while init is starting.
    pub fn image(&self) -> Result<File> {
        let image = memfd_create(c"hutch-command", MFdFlags::MFD_CLOEXEC);
        let mut image = File::from(image.cannot("store the command line")?);
        image
            .write_all(&self.bytes)
            .cannot("store the command line")?;
        Ok(image)
    }
}

/// The paths that `name` may stand for inside the sandbox, in the order to try them.
fn places(name: &OsStr, environment: &Environment) -> Vec<OsString> {
    if name.as_encoded_bytes().contains(&b'/') {
        return vec![name.into()];
    }
    let folders = env::split_paths(environment.get("PATH").unwrap_or_default());
    folders.map(|folder| folder.join(name).into()).collect()
}
