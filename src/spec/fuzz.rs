//! What must hold for any config file.

use super::Spec;

/// Says whether the bytes are a config.
pub fn config(bytes: &[u8]) -> bool {
    let Ok(Ok(spec)) = str::from_utf8(bytes).map(Spec::from_text) else {
        return false;
    };
    // `hutch policy learn` makes a config of what the log holds, so that must mean the same.
    let logged = spec.logged();
    let again = Spec::from_text(&logged.to_string());
    let again = again.unwrap_or_else(|why| panic!("{logged}: {why}"));
    let mut logged_again = again.logged();
    // A name without its value may be refused, and a second pass may find more credentials.
    for key in ["env", "policy"] {
        if let Some(value) = logged.get(key) {
            logged_again[key] = value.clone();
        }
    }
    assert_eq!(logged, logged_again);
    true
}
