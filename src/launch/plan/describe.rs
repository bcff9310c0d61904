//! A step in words, for `--dry-run` and for the error that names the step which failed.

use std::path::Path;

use isolate::{Action, Cover, Covered, Home, Overlay, Step};

use crate::error::quoted;

/// The reason of a mask that the caller asked for.
pub const HIDDEN: &str = "--hide";

pub fn describe(step: &Step) -> String {
    let path = step.path.to_string_lossy();
    in_words(
        &step.action,
        &format!("/{}", if path == "." { "" } else { &path }),
    )
}

fn in_words(action: &Action, path: &str) -> String {
    match action {
        Action::Image => "lay that over the image, with changes on disk, as the root".into(),
        Action::Ensure(entry) => in_words(entry, path) + " in the image",
        Action::Folder(_) => format!("make the folder {path}"),
        Action::File(_) | Action::Placeholder => format!("make the file {path}"),
        Action::Link(target) => format!("link {path} to {}", target.to_string_lossy()),
        Action::Bind(source) => match source.to_string_lossy() {
            host if host.starts_with('/') => format!("mount the system's {host} at {path}"),
            _ => format!("mount scratch space at {path}"),
        },
        Action::Overlay(Overlay { lower, home }) => {
            let source = lower.source.to_string_lossy();
            let home = match home {
                Home::Disk(home) => home.source.to_string_lossy(),
                Home::Scratch(_) => "scratch space".into(),
            };
            format!("mount {source} copy-on-write at {path}, with changes in {home}")
        }
        Action::AllowEntries => format!("allow full use of what the image has in {path}"),
        Action::HoldHomes => "set scratch space aside for --cow changes".into(),
        Action::Guard(Covered { cover, why, .. }) => {
            // The name may be one that a sandbox chose.
            let place = quoted(Path::new(path));
            match cover {
                Cover::Pin => format!("keep {place} from being moved"),
                Cover::ReadOnly => format!("make {place} read-only ({why})"),
                Cover::Mask if *why == HIDDEN => format!("hide {place}"),
                Cover::Mask => format!("mask {place} ({why})"),
            }
        }
        Action::RunOnly(mount) => format!(
            "let only programs in /{} run, and make /proc read-only",
            mount.to_string_lossy()
        ),
        Action::Seal => "make everything so far read-only".into(),
        Action::Mount { kind, options, .. } => {
            let (kind, options) = (kind.to_string_lossy(), options.to_string_lossy());
            format!("mount a new {kind} at {path} ({options})")
        }
        Action::Grant(tree) => {
            let access = match tree.mount_flags & libc::MOUNT_ATTR_RDONLY {
                0 => "writable",
                _ => "read-only",
            };
            format!("mount {} {access} at {path}", tree.source.to_string_lossy())
        }
        Action::Allow { rights, .. } => format!("allow {} {path} in Landlock", rights.wording()),
    }
}
