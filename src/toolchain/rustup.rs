//! Picks the toolchain that one of rustup's proxies would start, in rustup's order of precedence.
//! The proxy itself never runs, so nothing is downloaded and its home stays hidden.

use std::{
    collections::BTreeMap,
    env::{self, consts::ARCH},
    path::{Path, PathBuf},
};

use launch::{Error, Result, quoted};
use serde::Deserialize;
use serde_json::Value;

use super::{
    callers_home, names, read,
    search::identity,
    shims::{not_installed, variable},
};

#[derive(Default, Deserialize)]
#[serde(default)]
struct RustupFile {
    default_toolchain: Option<String>,
    default_host_triple: Option<String>,
    overrides: BTreeMap<String, String>,
    /// The one table of a `rust-toolchain.toml`, which is read into the same type.
    toolchain: Toolchain,
}

#[derive(Default, Deserialize)]
struct Toolchain {
    channel: Option<String>,
    path: Option<String>,
}

pub(super) fn is_proxy(program: &Path) -> bool {
    let rustup = identity(&program.with_file_name("rustup"));
    rustup.is_some() && rustup == identity(program) && !program.ends_with("rustup")
}

/// `$variable`, or else a folder in the caller's home.
pub(super) fn home(variable: &str, default: &str) -> PathBuf {
    let named = env::var_os(variable).filter(|value| !value.is_empty());
    let in_home = || callers_home().unwrap_or("/".into()).join(default);
    named.map_or_else(in_home, Into::into)
}

/// The program behind `proxy`. `asked` is the name in an argument such as `+nightly`.
pub(super) fn resolve(proxy: &Path, asked: Option<&str>, here: &Path) -> Result<PathBuf> {
    let home = here.join(home("RUSTUP_HOME", ".rustup"));
    let (file, store) = (home.join("settings.toml"), home.join("toolchains"));
    let settings = parse(&read(&file).unwrap_or_default(), &file)?;
    let mut chosen = (asked.map(|name| (name.to_owned(), "the + argument".to_owned())))
        .or_else(|| variable("RUSTUP_TOOLCHAIN"));
    for folder in here.ancestors() {
        if chosen.is_none() {
            chosen = match settings.overrides.get(&*folder.to_string_lossy()) {
                Some(name) => Some((name.clone(), quoted(&file))),
                None => toolchain_file(folder)?,
            };
        }
    }
    let default = || Some((settings.default_toolchain.clone()?, quoted(&file)));
    let (name, source) = chosen.or_else(default).ok_or_else(|| {
        Error::invalid(format!(
            "{} names no toolchain; run \"rustup default stable\"",
            quoted(&file)
        ))
    })?;
    let host = (settings.default_host_triple).unwrap_or(format!("{ARCH}-unknown-linux-gnu"));
    let all = names(&store);
    let spellings = [
        name.clone(),
        format!("{name}-{host}"),
        format!("{name}-{ARCH}-unknown-linux-musl"),
    ];
    let prefix = match spellings.iter().find(|spelling| all.contains(spelling)) {
        Some(found) => store.join(found),
        None if name.starts_with('/') && Path::new(&name).is_dir() => name.into(),
        None => return Err(not_installed(&source, &store)),
    };
    let tool = Path::new(proxy.file_name().unwrap_or_default());
    Some(prefix.join("bin").join(tool))
        .filter(|program| program.exists())
        .ok_or_else(|| {
            Error::invalid(format!(
                "the toolchain that {source} names has no {}; add it with \"rustup component add\"",
                quoted(tool)
            ))
        })
}

fn toolchain_file(folder: &Path) -> Result<Option<(String, String)>> {
    for file in ["rust-toolchain", "rust-toolchain.toml"].map(|name| folder.join(name)) {
        let Some(text) = read(&file) else { continue };
        let name = match file.extension().is_none() && text.trim().lines().count() == 1 {
            true => Some(text.trim().to_owned()),
            false => {
                let Toolchain { channel, path } = parse(&text, &file)?.toolchain;
                channel.or(path)
            }
        };
        return Ok(name.map(|name| (name, quoted(&file))));
    }
    Ok(None)
}

fn parse(text: &str, file: &Path) -> Result<RustupFile> {
    let table = toml::from_str::<Value>(text).ok();
    let parsed = table.and_then(|it| serde_json::from_value(it).ok());
    let file = quoted(file);
    parsed.ok_or_else(|| Error::invalid(format!("{file} is not valid; \"rustup show\" says why")))
}
