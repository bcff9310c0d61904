//! The shipped config files, and the last steps that make options whole: the name of a project's
//! home, and the values of the secrets.

mod project;

use launch::{Error, Result, spec::Spec};

use crate::net::secrets;

macro_rules! shipped {
    ($($name:literal)*) => {
        [$(($name, include_str!(concat!($name, ".toml")))),*]
    };
}

pub(crate) const PRESETS: [(&str, &str); 10] =
    shipped!("claude" "codex" "gemini" "opencode" "aider" "pypi" "npm" "crates" "debian" "github");

pub(crate) fn text(name: &str) -> Result<&'static str> {
    let found = PRESETS.iter().find(|it| it.0 == name);
    found.map(|it| it.1).ok_or_else(|| {
        let names = PRESETS.map(|it| it.0).join(", ");
        Error::invalid(format!(
            "there is no preset {name:?}; choose from {names}, or name a file with --config"
        ))
    })
}

/// Lays the options over their presets. It is for options that are otherwise complete, and once.
pub(crate) fn settle(spec: &mut Spec) -> Result<()> {
    let mut names = spec.preset.clone();
    while let Some(name) = names.pop() {
        if !names.contains(&name) {
            let preset = Spec::from_text(text(&name)?).map_err(Error::setup)?;
            *spec = std::mem::take(spec).over(preset);
        }
    }
    project::name_home(spec)?;
    let asked = std::mem::take(&mut spec.secret);
    for mut secret in asked.iter().cloned() {
        // The caller's own word on a variable counts, and so a key need not go to a preset's host.
        let is_taken = spec.env.iter().any(|it| it.name == *secret.name)
            || asked
                .iter()
                .any(|it| it.name == secret.name && !it.optional);
        if secret.optional && is_taken {
            continue;
        }
        let is_there = secrets::fetch(&mut secret);
        // A launch that fails is logged too.
        spec.secret
            .extend((is_there != Ok(false)).then_some(secret));
        is_there?;
    }
    Ok(())
}
