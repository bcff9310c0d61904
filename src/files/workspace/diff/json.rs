//! The diff for a program: a JSON array with one change a line.

use std::{ffi::OsStr, io, os::unix::ffi::OsStrExt};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};

use super::{
    Section, Verb,
    page::{Colour, Page, escaped},
};
use crate::files::workspace::Entry;

pub(super) fn write(sections: &[Section], page: &mut Page) -> io::Result<()> {
    let mut left: usize = sections.iter().map(|(_, changes)| changes.len()).sum();
    page.line(Colour::Plain, "[")?;
    for (layer, changes) in sections {
        for change in changes {
            let mut object = json!({
                "change": Verb::of(change),
                "before": change.before.as_ref().map(entry),
                "after": change.after.as_ref().map(entry),
            });
            set_name(&mut object, "folder", layer.source.as_os_str());
            set_name(&mut object, "path", change.path.as_os_str());
            left -= 1;
            let comma = if left == 0 { "" } else { "," };
            page.line(Colour::Plain, escaped(object.to_string()) + comma)?;
        }
    }
    page.line(Colour::Plain, "]")
}

fn entry(entry: &Entry) -> Value {
    let mut object = json!({"kind": entry.kind, "mode": entry.mode, "size": entry.size});
    if let Some(target) = &entry.target {
        set_name(&mut object, "target", target);
    }
    object
}

/// JSON holds only Unicode, so other names get a second field with their bytes.
fn set_name(object: &mut Value, key: &str, name: &OsStr) {
    object[key] = name.to_string_lossy().into();
    if name.to_str().is_none() {
        object[format!("{key}_base64")] = STANDARD.encode(name.as_bytes()).into();
    }
}
