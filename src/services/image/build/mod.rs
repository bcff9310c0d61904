//! Builds an image from a Dockerfile. Each `RUN` is a sandbox, and each step that changes files is
//! kept under a key of all that it depends on.

mod chmod;
mod context;
mod dockerfile;
mod files;
mod gather;
mod instruction;
mod lines;
mod patterns;
mod plan;
mod settings;
mod steps;
#[cfg(test)]
mod tests;
mod words;

use std::{collections::BTreeMap, ffi::OsString, path::Path};

use launch::{Error, Outcome, Result, spec::Spec};
use serde_json::json;

pub(crate) use self::files::FileTask;
use self::{
    context::{Context, blame},
    gather::Tree,
    lines::Mistake,
    plan::{Origin, Plan},
    settings::Settings,
    steps::{Progress, Steps},
};
use super::store::{Image, Store};
use crate::{
    image::{ids::IdMap, name::Name, store::Stored},
    sandbox::Run,
};

/// Runs a command to its end, and returns the sandbox with its files still in place.
pub(crate) type Runner<'a> = &'a dyn Fn(&Spec, &[OsString]) -> Result<(Outcome, Run)>;

pub(crate) struct Build<'a> {
    pub(crate) context: &'a Path,
    pub(crate) file: Option<&'a Path>,
    pub(crate) name: Name,
    pub(crate) target: Option<&'a str>,
    pub(crate) arguments: BTreeMap<String, String>,
    pub(crate) uses_cache: bool,
    pub(crate) copies_secrets: bool,
    /// For each `RUN`.
    pub(crate) spec: &'a Spec,
    pub(crate) run: Runner<'a>,
    /// Takes progress and warnings.
    pub(crate) say: &'a dyn Fn(&str),
}

/// With the exit status of the `RUN` that failed, if one did.
pub(crate) struct Failure {
    pub(crate) error: Error,
    pub(crate) status: u8,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self {
            status: error.exit_status(),
            error,
        }
    }
}

impl From<String> for Failure {
    fn from(why: String) -> Self {
        Error::invalid(why).into()
    }
}

impl Build<'_> {
    /// The name only changes its meaning once all steps have succeeded.
    pub(crate) fn finish(&self) -> Result<Stored, Failure> {
        let Context {
            top,
            ignored,
            dockerfile,
            path,
        } = Context::open(self.context, self.file)?;
        let at = |line| {
            let path = &path;
            move |it: Failure| Failure {
                error: blame(
                    path,
                    Mistake {
                        line,
                        why: it.error.to_string(),
                    },
                ),
                ..it
            }
        };
        let target = self.target.map_or(Some(dockerfile.stages.len() - 1), |it| {
            dockerfile.stage_named(it)
        });
        let target = target.ok_or_else(|| {
            let names =
                Vec::from_iter(dockerfile.stages.iter().filter_map(|it| it.name.as_deref()));
            let names = if names.is_empty() {
                "none".into()
            } else {
                names.join(", ")
            };
            format!(
                "--target {}: there is no such stage; those with a name are {names}",
                self.target.unwrap_or_default()
            )
        })?;
        let plan =
            Plan::new(&dockerfile, target, &self.arguments).map_err(|it| blame(&path, it))?;
        for name in plan::unused(&dockerfile, &self.arguments) {
            (self.say)(&format!("no ARG takes --build-arg {name}"));
        }

        let (ids, store) = (IdMap::of_caller(self.spec.single_user)?, Store::open()?);
        let files = Tree::of_context(top, ignored, &self.spec.secret_files());
        let steps = Steps {
            build: self,
            store: &store,
            ids: &ids,
            context: &files,
            global: &plan.global,
        };
        let start = |image: Image, stored: Option<Stored>| {
            let settings = Settings::new(image.config["config"].clone(), dockerfile.escape);
            Progress::new(image, stored, settings)
        };
        let mut done = BTreeMap::from([(Origin::Scratch, start(Image::scratch(), None))]);
        // An image that can't be had should not be found out after an hour's work.
        for (&index, needs) in &plan.stages {
            let base = (dockerfile.stages[index].line, needs.base.clone());
            for (line, origin) in [&base].into_iter().chain(needs.others.values()) {
                if let (Origin::Image(name), None) = (origin, done.get(origin)) {
                    let fetched = store
                        .fetch(name, &ids)
                        .and_then(|it| Ok(start(store.image(&it)?, Some(it))));
                    done.insert(origin.clone(), fetched.map_err(|it| at(*line)(it.into()))?);
                }
            }
            if done
                .get(&needs.base)
                .is_some_and(|it| !it.settings.list("OnBuild").is_empty())
            {
                let why = "the image has ONBUILD instructions, which are not supported; build \
                     on one without";
                return Err(at(base.0)(why.to_owned().into()));
            }
        }

        let count: usize = plan
            .stages
            .keys()
            .map(|&it| dockerfile.stages[it].steps.len())
            .sum();
        let mut number = 0;
        for (&index, needs) in &plan.stages {
            let mut progress = done[&needs.base].clone();
            progress.settings.has_cmd = false;
            let others = needs
                .others
                .iter()
                .map(|(word, (_, origin))| (word.as_str(), &done[origin]));
            let others = others.collect();
            for step in &dockerfile.stages[index].steps {
                number += 1;
                let title = format!("[{number}/{count}] {}", abridged(&step.text));
                steps
                    .take(step, &title, &others, &mut progress)
                    .map_err(at(step.line))?;
            }
            done.insert(Origin::Stage(index), progress);
        }
        let image = done[&Origin::Stage(target)].image();
        // It is kept like a step, so that a build with nothing to do gives the same digest.
        let key = steps.key(&json!([image.config, image.layers]));
        let stored = match steps.find(&key)? {
            Some(stored) => stored,
            None => {
                store.remember_step(store.commit(image, None, "hutch image build", &ids)?, &key)?
            }
        };
        Ok(store.name(stored, &self.name)?)
    }
}

fn abridged(text: &str) -> String {
    let text = Vec::from_iter(text.split_whitespace()).join(" ");
    match text.char_indices().nth(100) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}
