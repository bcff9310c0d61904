//! Tells `--hide`'s globs from its paths, by their spelling alone. A sandbox could plant a file
//! with a glob's name.

use std::path::Path;

use crate::words::has_slash;

pub fn is_glob(path: &Path) -> bool {
    let bytes = path.as_os_str().as_encoded_bytes();
    bytes.contains(&b'*') || bytes.contains(&b'?')
}

/// Such a glob matches a name in any folder, so it is relative to none.
pub fn is_name_glob(path: &Path) -> bool {
    is_glob(path) && !has_slash(path)
}
