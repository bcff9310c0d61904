//! The record of a program that is executed. The environment is never read.

use std::{
    ffi::{CStr, OsStr},
    fs::File,
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, fs::FileExt},
    },
    path::{Path, PathBuf},
};

use isolate::sys::image::WORD;
use nix::Result;

use super::{named::Named, pid};
use crate::{
    calls::{
        Held,
        caller::{Caller, HERE},
    },
    events::{Event, FileUse},
};

const MAX_ARGUMENTS: usize = 256;
const MAX_ARGUMENT_BYTES: usize = 4096;
const MAX_ARGV_BYTES: usize = 16 * 1024;

/// Ends an argument or a list that was cut.
const CUT: &str = "…";

/// A command as hutch starts it. Until its exec, its process shares init's memory, which nobody
/// can read, so this comes from the file that `sys::image` describes.
pub(in crate::calls) struct Launch {
    /// The paths to try, each with its distance from the list of arguments.
    paths: Vec<(u64, String)>,
    argv: Vec<String>,
}

impl Launch {
    pub(in crate::calls) fn read(image: OwnedFd) -> Option<Self> {
        let image = File::from(image);
        let mut bytes = vec![0; image.metadata().ok()?.len() as usize];
        image.read_exact_at(&mut bytes, 0).ok()?;
        let text = |offset: usize| {
            let text = CStr::from_bytes_until_nul(bytes.get(offset..)?).ok()?;
            Some(text.to_bytes())
        };
        let words = bytes.as_chunks::<WORD>().0.iter();
        let mut words = words.map(|word| usize::from_ne_bytes(*word)).skip(1);
        let cwd = Path::new(OsStr::from_bytes(text(words.next()?)?));
        let offsets: Vec<_> = words.by_ref().take_while(|&offset| offset != 0).collect();
        let argv_offset = (offsets.len() + 3) * WORD;
        let path = |&offset: &usize| {
            let path = cwd.join(OsStr::from_bytes(text(offset)?));
            let path: PathBuf = path.components().collect();
            Some(((offset - argv_offset) as u64, launch::text(path)))
        };
        let argv = words.take_while(|&offset| offset != 0).map_while(text);
        Some(Self {
            paths: offsets.iter().map(path).collect::<Option<_>>()?,
            argv: bounded(argv.map(<[u8]>::to_vec)),
        })
    }

    fn event(&self, held: &Held) -> Option<Event> {
        let [path, argv, ..] = held.arguments();
        let (_, path) = (self.paths.iter()).find(|it| it.0 == path.wrapping_sub(argv))?;
        let file = FileUse {
            pid: pid(held),
            path: path.clone(),
            target: None,
        };
        let argv = self.argv.clone();
        Some(Event::Exec { file, argv })
    }
}

/// An error is the call's answer. A miss of a search along `PATH` is not recorded, so it is not
/// left to the kernel either, for which the file might have appeared.
pub(super) fn event(held: &Held, launch: Option<&Launch>) -> Result<Event> {
    let (caller, [a, b, c, ..]) = (held.caller(), held.arguments());
    let (folder, path, argv) = match held.name {
        "execve" => (HERE, a, b),
        _ => (a, b, c),
    };
    // Some memory is closed to other processes, and still open to the kernel.
    let named = Named::read(caller, folder, path, true).unwrap_or_default();
    if let Some(errno) = named.missing.filter(|_| named.was_absolute) {
        return Err(errno);
    }
    let file = named.used_by(held);
    let own = launch.filter(|_| file.path.is_empty());
    Ok(own.and_then(|it| it.event(held)).unwrap_or_else(|| {
        let argv = arguments(caller, argv);
        Event::Exec { file, argv }
    }))
}

fn arguments(caller: Caller, address: u64) -> Vec<String> {
    let mut table = [0; (MAX_ARGUMENTS + 1) * WORD];
    let table = caller.read(address, &mut table).unwrap_or_default();
    let addresses = table.as_chunks().0.iter().map(|it| u64::from_ne_bytes(*it));
    bounded(addresses.take_while(|&it| it != 0).map_while(|address| {
        let mut buffer = [0; MAX_ARGUMENT_BYTES + 1];
        let bytes = caller.read(address, &mut buffer).ok()?;
        Some(bytes.split(|&byte| byte == 0).next()?.to_vec())
    }))
}

fn bounded(arguments: impl Iterator<Item = Vec<u8>>) -> Vec<String> {
    let (mut kept, mut total) = (Vec::new(), 0);
    for argument in arguments {
        if kept.len() == MAX_ARGUMENTS || total >= MAX_ARGV_BYTES {
            kept.push(CUT.into());
            break;
        }
        let length = argument.len().min(MAX_ARGUMENT_BYTES);
        let end = if length < argument.len() { CUT } else { "" };
        kept.push(launch::text(OsStr::from_bytes(&argument[..length])) + end);
        total += length;
    }
    kept
}
