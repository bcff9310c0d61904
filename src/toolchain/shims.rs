//! Works out which program a version manager's shim would start, by reading its files and running
//! nothing. A shim that can't be read this way is an error, never a reason to use another version.

use std::{
    env, fs,
    iter::once,
    path::{Component, Path, PathBuf},
};

use launch::{Error, Result, quoted};
use serde_json::Value;

use super::{callers_home, names, read, rustup::home};

pub(super) enum ShimTarget {
    Program(PathBuf),
    /// The manager hands over to the next program of that name on `PATH`.
    Next,
}

/// Managers that share one design: their variables' prefix, and their version file.
const PYENV_FAMILY: [(&str, &str); 3] = [
    ("PYENV", ".python-version"),
    ("RBENV", ".ruby-version"),
    ("NODENV", ".node-version"),
];

/// In mise's order of precedence.
const MISE_FILES: [&str; 6] = [
    "mise.local.toml",
    ".mise.local.toml",
    "mise.toml",
    ".mise.toml",
    ".config/mise.toml",
    ".tool-versions",
];

/// Bounds what a version file can select: the versions of one tool, and those of all.
const MAX_VERSIONS: usize = 16;
const MAX_TOOLS: usize = 64;

const ASDF_NOTE: &str = "# asdf-plugin:";

/// The folders of programs that a manager has selected, in order. An error stands for a version
/// that is not installed.
type Bins = Vec<Result<PathBuf>>;

pub(super) struct Manager {
    kind: ManagerKind,
    /// The folder that holds its shims' folder and its installations.
    root: PathBuf,
}

enum ManagerKind {
    /// With its row of `PYENV_FAMILY`.
    Pyenv(&'static str, &'static str),
    Asdf,
    Mise,
    Volta,
}

impl Manager {
    fn of(shim: &Path) -> Option<Self> {
        let folder = shim.parent()?;
        let target = fs::read_link(shim).unwrap_or_default();
        let kind = if target.ends_with("volta-shim") {
            ManagerKind::Volta
        } else if target.ends_with("mise") && !shim.ends_with("mise") {
            ManagerKind::Mise
        } else {
            let text = folder.ends_with("shims").then(|| read(shim))??;
            let mut family = PYENV_FAMILY.iter();
            match family.find(|(manager, _)| text.contains(&format!("{manager}_ROOT="))) {
                Some((manager, file)) => ManagerKind::Pyenv(manager, file),
                None => text.contains(ASDF_NOTE).then_some(ManagerKind::Asdf)?,
            }
        };
        let root = folder.parent()?.into();
        Some(Self { kind, root })
    }

    /// The manager whose shims lie in `folder`.
    pub(super) fn of_folder(folder: &Path) -> Option<Self> {
        if !folder.ends_with("shims") {
            return Self::of(&folder.join("node"));
        }
        let mut shims = fs::read_dir(folder).ok()?.flatten().take(4);
        shims.find_map(|shim| Self::of(&shim.path()))
    }

    /// All that it has selected for the folder `here`.
    pub(super) fn selected(&self, here: &Path) -> Bins {
        let root = &self.root;
        match self.kind {
            ManagerKind::Pyenv(manager, file) => pyenv(manager, file, root, here),
            ManagerKind::Asdf => (names(&root.join("installs")).iter())
                .flat_map(|plugin| asdf(plugin, root, here).0)
                .collect(),
            ManagerKind::Mise => mise(root, here),
            ManagerKind::Volta => volta(root, here),
        }
    }
}

/// What `shim` stands for in the folder `here`, or `None` if it is no shim.
pub(super) fn resolve(shim: &Path, here: &Path) -> Result<Option<ShimTarget>> {
    let (Some(manager), Some(name)) = (Manager::of(shim), shim.file_name()) else {
        return Ok(None);
    };
    let (mut bins, mut hands_over) = (Vec::new(), false);
    match manager.kind {
        ManagerKind::Pyenv(..) => (bins, hands_over) = (manager.selected(here), true),
        ManagerKind::Asdf => {
            let text = read(shim).unwrap_or_default();
            let notes = text.lines().filter_map(|line| line.strip_prefix(ASDF_NOTE));
            for plugin in notes.filter_map(|note| note.split_whitespace().next()) {
                let (own, has_system) = asdf(plugin, &manager.root, here);
                bins.extend(own);
                hands_over |= has_system;
            }
        }
        // These list every tool, and a missing one matters only if no other has the program.
        ManagerKind::Mise | ManagerKind::Volta => {
            let missing: Bins;
            (bins, missing) = manager.selected(here).into_iter().partition(Result::is_ok);
            bins.extend(missing);
        }
    }
    for bin in bins {
        let program = bin?.join(name);
        if program.exists() {
            return Ok(Some(ShimTarget::Program(program)));
        }
    }
    let command = match manager.kind {
        ManagerKind::Asdf if !hands_over => "asdf",
        ManagerKind::Mise => "mise",
        ManagerKind::Volta => "volta",
        _ => return Ok(Some(ShimTarget::Next)),
    };
    Err(Error::invalid(format!(
        "{} is a shim, and only running it would tell its version; name the real program, as in \
         \"$({command} which {})\"",
        quoted(shim),
        quoted(name.as_ref())
    )))
}

/// A variable's value, and its name for messages.
pub(super) fn variable(name: &str) -> Option<(String, String)> {
    let value = env::var(name).ok().filter(|value| !value.is_empty())?;
    Some((value, format!("${name}")))
}

pub(super) fn not_installed(source: &str, store: &Path) -> Error {
    Error::invalid(format!(
        "{source} names a version that is not in {}; install it, or name another",
        quoted(store)
    ))
}

/// The folder of a version, which must lie below `store`.
fn installed(store: &Path, version: &str) -> Option<PathBuf> {
    let is_name = |part| matches!(part, Component::Normal(_));
    let is_below = Path::new(version).components().all(is_name);
    Some(store.join(version)).filter(|folder| is_below && folder.is_dir())
}

/// The newest release whose number starts with `series`, as 3.12.10 does with 3.12.
fn newest(store: &Path, series: &str) -> Option<PathBuf> {
    let rest = |name: &str| -> Option<Vec<u32>> {
        let rest = name.strip_prefix(series)?.strip_prefix(['.', '-'])?;
        rest.split('.').map(|number| number.parse().ok()).collect()
    };
    let releases = names(store).into_iter();
    let newest = releases.filter_map(|it| Some((rest(&it)?, it))).max()?;
    Some(store.join(newest.1))
}

/// Where a release keeps its programs. One that came as an archive may lie a folder deeper.
fn bin_in(prefix: PathBuf) -> PathBuf {
    let deeper = names(&prefix).into_iter().map(|name| prefix.join(name));
    let deeper: Vec<_> = deeper.filter(|path| path.is_dir()).collect();
    let mut bins = once(&prefix).chain(&deeper).map(|it| it.join("bin"));
    match (bins.find(|bin| bin.is_dir()), &deeper[..]) {
        (Some(bin), _) => bin,
        (None, [only]) if names(&prefix).len() == 1 => only.clone(),
        _ => prefix.clone(),
    }
}

fn pyenv(manager: &str, file: &str, root: &Path, here: &Path) -> Bins {
    let start = variable(&format!("{manager}_DIR")).map_or(here.into(), |dir| here.join(dir.0));
    let chosen = variable(&format!("{manager}_VERSION")).or_else(|| {
        let files = start.ancestors().map(|folder| folder.join(file));
        let mut files = files.chain([root.join("version")]);
        files.find_map(|file| Some((read(&file)?, quoted(&file))))
    });
    let (text, source) = chosen.unwrap_or_default();
    let words = text.lines().filter_map(|it| it.split_whitespace().next());
    let words = words.filter(|word| !word.starts_with('#'));
    let versions = words.flat_map(|word| word.split(':'));
    let store = root.join("versions");
    let bin = |version: &str| {
        let short = version.strip_prefix("python-").unwrap_or(version);
        let prefix = (installed(&store, version).or_else(|| installed(&store, short)))
            .or_else(|| newest(&store, short));
        let bin = prefix.map(|it| it.join("bin"));
        bin.ok_or_else(|| not_installed(&source, &store))
    };
    let versions = versions.take_while(|version| *version != "system");
    versions.take(MAX_VERSIONS).map(bin).collect()
}

/// The tools in the text of a `.tool-versions`, each with its versions.
fn tool_versions(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = text.lines().filter_map(|line| line.split('#').next());
    lines.filter_map(|line| line.trim().split_once([' ', '\t']))
}

/// Also says whether the system's own version follows.
fn asdf(plugin: &str, root: &Path, here: &Path) -> (Bins, bool) {
    let key = plugin.to_ascii_uppercase().replace('-', "_");
    let listed = |folder: &Path| {
        let file = folder.join(".tool-versions");
        let text = read(&file)?;
        let (_, versions) = tool_versions(&text).find(|(tool, _)| *tool == plugin)?;
        Some((versions.to_owned(), quoted(&file)))
    };
    let chosen = variable(&format!("ASDF_{key}_VERSION"))
        .or_else(|| here.ancestors().find_map(listed))
        .or_else(|| listed(&callers_home()?));
    let (versions, source) = chosen.unwrap_or_default();
    let store = root.join("installs").join(plugin);
    let mut versions = versions.split_whitespace().take(MAX_VERSIONS);
    let own = versions.clone().take_while(|version| *version != "system");
    let bins = own.map(|version| {
        (installed(&store, version).map(bin_in)).ok_or_else(|| not_installed(&source, &store))
    });
    (bins.collect(), versions.any(|version| version == "system"))
}

/// The tools in one of mise's files, each with its versions.
fn mise_tools(file: &Path) -> Option<Vec<(String, String)>> {
    let text = read(file)?;
    if file.extension().is_none() {
        let owned = |(tool, versions): (&str, &str)| (tool.into(), versions.into());
        return Some(tool_versions(&text).map(owned).collect());
    }
    let version = |it: &Value| Some(it.as_str().or(it["version"].as_str())?.to_owned());
    let config: Value = toml::from_str(&text).ok()?;
    let tools = config["tools"].as_object()?.clone().into_iter();
    let tools = tools.map(|(tool, value)| {
        let list = match value {
            Value::Array(list) => list,
            one => vec![one],
        };
        let versions: Vec<_> = list.iter().filter_map(version).collect();
        (tool, versions.join(" "))
    });
    Some(tools.collect())
}

/// mise keeps a link for each name of a version, such as `lts` or `latest`.
fn mise(root: &Path, here: &Path) -> Bins {
    let local = |folder: &Path| MISE_FILES.map(|name| folder.join(name));
    let global = home("XDG_CONFIG_HOME", ".config").join("mise/config.toml");
    let (mut bins, mut seen) = (Vec::new(), Vec::new());
    for file in here.ancestors().flat_map(local).chain([global]) {
        for (tool, versions) in mise_tools(&file).into_iter().flatten() {
            let tool = match &*tool {
                "nodejs" => "node".into(),
                "golang" => "go".into(),
                name => name.replace('@', "").replace([':', '/'], "-"),
            };
            if seen.contains(&tool) || bins.len() >= MAX_TOOLS {
                continue;
            }
            let key = format!("MISE_{}_VERSION", tool.to_ascii_uppercase());
            let (versions, source) = variable(&key).unwrap_or((versions, quoted(&file)));
            let store = root.join("installs");
            let versions = versions.split_whitespace().filter(|it| *it != "system");
            bins.extend(versions.take(MAX_VERSIONS).map(|version| {
                installed(&store, &tool)
                    .and_then(|own| installed(&own, version).or_else(|| newest(&own, version)))
                    .map(bin_in)
                    .ok_or_else(|| not_installed(&source, &store))
            }));
            seen.push(tool);
        }
    }
    bins
}

fn volta(root: &Path, here: &Path) -> Bins {
    let json = |file: PathBuf| {
        let value: Value = serde_json::from_str(&read(&file)?).ok()?;
        Some((value, quoted(&file)))
    };
    let packages = here.ancestors().map(|it| it.join("package.json"));
    let pin = |(package, source): (Value, _)| (package["volta"].clone(), source);
    let mut pins: Vec<_> = packages.filter_map(json).map(pin).collect();
    pins.extend(json(root.join("tools/user/platform.json")));
    // A pinned npm goes ahead of the one that comes with Node.
    let tools = [
        ("npm", ["/npm", "/node/npm"]),
        ("pnpm", ["/pnpm"; 2]),
        ("yarn", ["/yarn"; 2]),
        ("node", ["/node", "/node/runtime"]),
    ];
    let bins = tools.iter().filter_map(|(tool, places)| {
        let (version, source) = pins.iter().find_map(|(pin, source)| {
            let version = places.iter().find_map(|it| pin.pointer(it)?.as_str())?;
            Some((version, source))
        })?;
        let store = root.join("tools/image").join(tool);
        Some((installed(&store, version).map(bin_in)).ok_or_else(|| not_installed(source, &store)))
    });
    bins.collect()
}
