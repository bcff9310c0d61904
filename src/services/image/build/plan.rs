//! Which stages a build needs, and what each starts from and copies from.

use std::collections::BTreeMap;

use serde_json::Value;

use super::{
    dockerfile::Dockerfile, instruction::Instruction, lines::Mistake, settings::Settings,
    words::Variables,
};
use crate::{image::reference::Reference, services::image::oci::ARCHITECTURE};

/// `RUN` gets these with no `ARG`, and a change of one keeps the cache.
const PROXIES: [&str; 5] = [
    "http_proxy",
    "https_proxy",
    "ftp_proxy",
    "no_proxy",
    "all_proxy",
];

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Origin {
    Scratch,
    Stage(usize),
    Image(String),
}

pub(super) struct Plan {
    /// The `ARG`s before the first `FROM`.
    pub(super) global: Variables,
    /// By their place in the file.
    pub(super) stages: BTreeMap<usize, Needs>,
}

pub(super) struct Needs {
    pub(super) base: Origin,
    /// For each `--from` as it is written, with its first line.
    pub(super) others: BTreeMap<String, (usize, Origin)>,
}

pub(super) fn is_proxy(name: &str) -> bool {
    PROXIES
        .iter()
        .any(|it| *it == name || it.to_uppercase() == name)
}

/// The names in `given` that no `ARG` takes.
pub(super) fn unused<'a>(file: &Dockerfile, given: &'a Variables) -> Vec<&'a str> {
    let mut names = Vec::from_iter(given.keys().map(String::as_str).filter(|it| !is_proxy(it)));
    for step in file
        .arguments
        .iter()
        .chain(file.stages.iter().flat_map(|it| &it.steps))
    {
        if let Instruction::Arg(declared) = &step.instruction {
            names.retain(|name| !declared.iter().any(|it| it.0 == *name));
        }
    }
    names
}

impl Plan {
    pub(super) fn new(
        file: &Dockerfile,
        target: usize,
        given: &Variables,
    ) -> Result<Self, Mistake> {
        let platform = format!("linux/{ARCHITECTURE}");
        let mut outer = Settings::new(Value::Null, file.escape);
        outer.variables.clear();
        for (part, value) in [
            ("PLATFORM", &*platform),
            ("OS", "linux"),
            ("ARCH", ARCHITECTURE),
            ("VARIANT", ""),
        ] {
            let names = ["BUILD", "TARGET"].map(|side| format!("{side}{part}"));
            outer
                .variables
                .extend(names.map(|name| (name, value.into())));
        }
        for step in &file.arguments {
            let earlier = outer.variables.clone();
            let applied = outer.apply(&step.instruction, given, &earlier);
            applied.map_err(|why| Mistake {
                line: step.line,
                why,
            })?;
        }
        let (mut stages, mut wanted) = (BTreeMap::new(), vec![target]);
        while let Some(index) = wanted.pop() {
            if stages.contains_key(&index) {
                continue;
            }
            let stage = &file.stages[index];
            let at = |line| move |why| Mistake { line, why };
            let asked = outer.optional(&stage.platform).map_err(at(stage.line))?;
            if let Some(asked) = asked.filter(|it| !is_ours(it)) {
                return Err(at(stage.line)(format!(
                    "it asks for {asked}, and hutch builds only for this host, {platform}"
                )));
            }
            let find = |word: &str, is_base| origin(file, index, &outer.word(word)?, is_base);
            let base = find(&stage.base, true).map_err(at(stage.line))?;
            let mut others = BTreeMap::new();
            for step in stage.steps.iter().rev() {
                for word in step.instruction.origins() {
                    others.insert(
                        word.to_owned(),
                        (step.line, find(word, false).map_err(at(step.line))?),
                    );
                }
            }
            for origin in others.values().map(|it| &it.1).chain([&base]) {
                if let Origin::Stage(earlier) = origin {
                    wanted.push(*earlier);
                }
            }
            stages.insert(index, Needs { base, others });
        }
        Ok(Self {
            global: outer.variables,
            stages,
        })
    }
}

fn is_ours(platform: &str) -> bool {
    let mut parts = platform.split('/');
    parts.all(|it| ["linux", ARCHITECTURE, std::env::consts::ARCH, "v1", "v8"].contains(&it))
}

/// What `name` means in the stage `own`. A stage's name hides an image's only from later stages.
fn origin(file: &Dockerfile, own: usize, name: &str, is_base: bool) -> Result<Origin, String> {
    let number = name.parse().ok().filter(|_| !is_base);
    match file.stage_named(name).or(number) {
        Some(index) if index < own => Ok(Origin::Stage(index)),
        Some(_) if !is_base => Err(format!(
            "the stage {name} comes later or is this one; copy from an earlier one"
        )),
        _ if name.is_empty() => Err(
            "the image's name is empty; give its ARG a value before the first FROM, \
             or with --build-arg"
                .into(),
        ),
        _ if name == "scratch" => Ok(Origin::Scratch),
        _ => Reference::parse(name)
            .map(|_| Origin::Image(name.into()))
            .map_err(|why| why.to_string()),
    }
}
