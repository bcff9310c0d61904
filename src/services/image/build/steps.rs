//! Takes one instruction: from the cache, in a sandbox, or with a worker on the image's files.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    fs::{self, File},
    os::fd::AsFd,
    path::{Path, PathBuf},
    rc::Rc,
};

use launch::{
    Cannot, Error, ErrorKind, Result,
    plan::limits::DEFAULT_DISK_IN_IMAGE,
    spec::{Spec, Variable},
};
use serde_json::{Value, json};

use super::{
    Build, Failure, chmod,
    dockerfile::{self, Step},
    files::{FileTask, Placed, Placement},
    gather::{self, Room, Source, Tree},
    instruction::{self, Command, Copy, Instruction, Mount, Run},
    plan::is_proxy,
    settings::Settings,
    words::Variables,
};
use crate::{
    image::{
        ids::IdMap,
        store::{Stored, sha256},
    },
    plain_file,
    services::image::{
        store::{Changes, Image, Store},
        worker::{Root, Task},
    },
};

/// Changes whenever a step would give other files than it did, so that the cache is not used.
const VERSION: u32 = 1;
/// Where a `RUN` finds its heredoc, if that starts with `#!`.
const SCRIPT: &str = "/.heredoc";
/// More than a policy or a seccomp profile can have.
const MAX_RULES: u64 = 64 << 20;

/// A stage as far as it has come.
#[derive(Clone)]
pub(super) struct Progress {
    /// Its settings are out of date.
    image: Image,
    /// An image with the same files, or `None` for no files.
    stored: Option<Rc<Stored>>,
    pub(super) settings: Settings,
}

impl Progress {
    pub(super) fn new(mut image: Image, stored: Option<Stored>, settings: Settings) -> Self {
        if image.config["history"].as_array().is_none_or(Vec::is_empty) {
            image.config["history"] = vec![json!({}); image.layers.len()].into();
        }
        Self {
            image,
            stored: stored.map(Rc::new),
            settings,
        }
    }

    pub(super) fn image(&self) -> Image {
        let mut image = self.image.clone();
        image.config["config"] = self.settings.config.clone();
        image
    }

    /// It stands for all the files.
    fn top_layer(&self) -> Option<&String> {
        self.stored.as_ref()?.layers.last()
    }

    fn add_history(&mut self, entry: Value) {
        if let Value::Array(history) = &mut self.image.config["history"] {
            history.push(entry);
        }
    }
}

/// The options that refuse a step something and let it go on. It may well succeed without that, as
/// `apt-get update` and `curl URL | sh` do with no network.
fn rules(spec: &Spec) -> Value {
    let mut hosts = BTreeSet::from_iter(spec.allow_net.iter().map(ToString::to_string));
    hosts.extend(spec.allow_http.iter().cloned());
    hosts.extend(
        spec.secret
            .iter()
            .map(|it| format!("{}@{}", it.name, it.hosts)),
    );
    let files = [&spec.policy, &spec.seccomp].map(|path| {
        let path = path.as_deref()?;
        let text = plain_file::text_through_links(path, MAX_RULES);
        Some(text.unwrap_or_else(|| path.to_string_lossy().into()))
    });
    let quotas = json!([spec.max_connections, spec.max_requests, spec.max_net_bytes]);
    json!([hosts, spec.allow_private, quotas, files])
}

/// A grant would mask them, but an image without them is not what was asked for.
fn refuse_secrets(secrets: &[PathBuf]) -> Result<()> {
    let mut names = Vec::from_iter(secrets.iter().take(5).map(|it| it.display().to_string()));
    if secrets.len() > names.len() {
        names.push(format!("and {} more", secrets.len() - names.len()));
    }
    match names.is_empty() {
        true => Ok(()),
        false => Err(Error::invalid(format!(
            "the step would bring along what may be secret: {}; add each to .dockerignore, name \
             it as a source, or pass --copy-secrets",
            names.join(", ")
        ))),
    }
}

/// The stages and images that a stage takes files from, by their names in its `--from`s.
pub(super) type Others<'a> = BTreeMap<&'a str, &'a Progress>;

/// Files on their way into an image.
struct Transfer<'a> {
    sources: Vec<Source>,
    /// `None` if they are in the stream already.
    from: Option<&'a Progress>,
    stream: File,
    placement: Placement,
    /// What the result depends on.
    key: Value,
}

pub(super) struct Steps<'a> {
    pub(super) build: &'a Build<'a>,
    pub(super) store: &'a Store,
    pub(super) ids: &'a IdMap,
    pub(super) context: &'a Tree,
    pub(super) global: &'a Variables,
}

impl Steps<'_> {
    pub(super) fn take(
        &self,
        step: &Step,
        title: &str,
        others: &Others,
        progress: &mut Progress,
    ) -> Result<(), Failure> {
        progress
            .settings
            .apply(&step.instruction, &self.build.arguments, self.global)?;
        let (before, settings) = (&*progress, &progress.settings);
        let copied = |transfer: Transfer| {
            self.cached(title, before, &transfer.key, || {
                Ok(self.place(&[&transfer], before, &step.text)?.0)
            })
        };
        let after = match &step.instruction {
            Instruction::Run(run) => {
                let mut mounts = Vec::new();
                for mount in &run.mounts {
                    mounts.push(self.mount(mount, settings, others)?);
                }
                let mut argv = settings.argv(&run.command);
                if let Command::Script(body) = &run.command {
                    let source = Source::Text {
                        name: "script".into(),
                        body: body.clone(),
                    };
                    let (dest, chmod) = (SCRIPT.into(), Some("755".into()));
                    let placement = Placement {
                        dest,
                        chmod,
                        is_mount: true,
                        ..Default::default()
                    };
                    mounts.push(self.transfer(vec![source], None, false, placement)?);
                    argv = vec![SCRIPT.into()];
                }
                let keys = Vec::from_iter(mounts.iter().map(|it| &it.key));
                let (user, folder) = (settings.text("User"), settings.text("WorkingDir"));
                let rules = rules(&self.spec_for(run));
                let key = json!([argv, settings.variables, user, folder, rules, keys]);
                self.cached(title, before, &key, || {
                    self.run(run, &argv, &mounts, before, &step.text)
                })?
            }
            Instruction::Copy(copy) => copied(self.copy(copy, settings, others)?)?,
            Instruction::Workdir(_) => {
                let (dest, chown) = (settings.path(""), settings.text("User").map(Into::into));
                let placement = Placement {
                    dest,
                    chown,
                    is_folder: true,
                    ..Default::default()
                };
                copied(self.transfer(Vec::new(), None, false, placement)?)?
            }
            other => {
                (self.build.say)(title);
                if let Instruction::Maintainer(author) = other {
                    progress.image.config["author"] = json!(author);
                }
                progress.add_history(json!({"created_by": step.text, "empty_layer": true}));
                return Ok(());
            }
        };
        // It may come from a build with other settings, so only its files are taken.
        let Image { config, layers } = self.store.image(&after)?;
        let is_empty = layers.len() == progress.image.layers.len();
        let mut entry = json!({"created": config["created"], "created_by": step.text});
        if is_empty {
            entry["empty_layer"] = true.into();
        }
        progress.add_history(entry);
        progress.image.config["rootfs"] = config["rootfs"].clone();
        (progress.image.layers, progress.stored) = (layers, Some(after.into()));
        Ok(())
    }

    pub(super) fn key(&self, inputs: &Value) -> String {
        sha256(json!([VERSION, self.ids.is_single(), inputs]).to_string())
    }

    pub(super) fn find(&self, key: &str) -> Result<Option<Stored>> {
        match self.build.uses_cache {
            true => self.store.find_step(key, self.ids),
            false => Ok(None),
        }
    }

    fn cached(
        &self,
        title: &str,
        before: &Progress,
        inputs: &Value,
        make: impl FnOnce() -> Result<Stored, Failure>,
    ) -> Result<Stored, Failure> {
        let key = self.key(&json!([before.top_layer(), inputs]));
        if let Some(found) = self.find(&key)? {
            (self.build.say)(&format!("{title} (cached)"));
            return Ok(found);
        }
        (self.build.say)(title);
        Ok(self.store.remember_step(make()?, &key)?)
    }

    fn copy<'a>(
        &self,
        copy: &Copy,
        settings: &Settings,
        others: &Others<'a>,
    ) -> Result<Transfer<'a>, Failure> {
        let mut sources = Vec::new();
        for source in &copy.sources {
            sources.push(match source {
                instruction::Source::Path(word) => {
                    let path = settings.word(word)?;
                    dockerfile::refuse_url(&path)?;
                    // An unset variable must not come to mean the whole context.
                    if path.is_empty() {
                        return Err(format!("the source {word} is empty").into());
                    }
                    Source::Path(path)
                }
                instruction::Source::Heredoc(heredoc) => Source::Text {
                    name: heredoc.name.clone(),
                    body: match heredoc.expands {
                        true => settings.expander().heredoc(&heredoc.body)?,
                        false => heredoc.body.clone(),
                    },
                },
            });
        }
        let dest = settings.word(&copy.dest)?;
        let placement = Placement {
            is_folder: matches!(dest.rsplit('/').next(), Some("" | "." | "..")),
            dest: settings.path(&dest),
            chown: settings.optional(&copy.chown)?,
            chmod: settings.optional(&copy.chmod)?,
            ..Default::default()
        };
        self.transfer(
            sources,
            copy.from.as_deref().map(|it| others[it]),
            copy.is_add,
            placement,
        )
    }

    /// A mount is a copy in a layer that only the step itself has.
    fn mount<'a>(
        &self,
        mount: &Mount,
        settings: &Settings,
        others: &Others<'a>,
    ) -> Result<Transfer<'a>, Failure> {
        let [uid, gid] =
            [&mount.uid, &mount.gid].map(|it| settings.word(it.as_deref().unwrap_or("0")));
        let placement = Placement {
            dest: settings.path(&settings.word(&mount.target)?),
            is_folder: mount.source.is_none(),
            is_mount: true,
            chown: (mount.uid.is_some() || mount.gid.is_some())
                .then_some(format!("{}:{}", uid?, gid?)),
            chmod: settings.optional(&mount.mode)?,
            disk: None,
        };
        let source = mount
            .source
            .as_deref()
            .map(|it| settings.word(it))
            .transpose()?;
        let from = mount.from.as_deref().map(|it| others[it]);
        self.transfer(
            source.map(Source::Path).into_iter().collect(),
            from,
            false,
            placement,
        )
    }

    /// The context is read once, so its key is of the very bytes that are placed.
    fn transfer<'a>(
        &self,
        sources: Vec<Source>,
        from: Option<&'a Progress>,
        is_add: bool,
        mut placement: Placement,
    ) -> Result<Transfer<'a>, Failure> {
        if let Some(text) = placement
            .chmod
            .as_ref()
            .filter(|it| chmod::apply(it, 0, false).is_none())
        {
            return Err(format!("{text} is not a mode; write one such as 644 or u+x").into());
        }
        let scratch = self
            .store
            .scratch_file()
            .and_then(|(file, path)| fs::remove_file(path).map(|()| file));
        let stream = scratch.cannot("make a file in the store")?;
        let disk =
            (self.build.spec.disk).map_or(Some(DEFAULT_DISK_IN_IMAGE), |it| it.0.map(|it| it.0));
        let contents = match from {
            Some(from) => json!([from.top_layer(), sources]),
            None => {
                let secrets = self
                    .context
                    .gather(&sources, is_add, Room::new(disk), &stream)?;
                if !self.build.copies_secrets {
                    refuse_secrets(&secrets)?;
                }
                json!(gather::digest(&stream).cannot("read the copied files")?)
            }
        };
        let key = json!([contents, placement]);
        placement.disk = disk;
        Ok(Transfer {
            sources,
            from,
            stream,
            placement,
            key,
        })
    }

    fn place(
        &self,
        transfers: &[&Transfer],
        before: &Progress,
        text: &str,
    ) -> Result<(Stored, Vec<Placed>)> {
        let draft = self.store.draft(self.ids)?;
        let (root, mut placed) = (draft.root_over(before.stored.as_deref())?, Vec::new());
        for transfer in transfers {
            let work = |root, task| {
                draft
                    .start(Some(root), Task::Build(task), &[transfer.stream.as_fd()])?
                    .finish::<Placed>()
            };
            let source = transfer
                .from
                .map(|it| draft.root_over(it.stored.as_deref()))
                .transpose()?;
            if let Some(source) = &source {
                let (sources, disk) = (transfer.sources.clone(), transfer.placement.disk);
                work(source, FileTask::Gather(sources, disk))?;
            }
            placed.push(work(&root, FileTask::Place(transfer.placement.clone()))?);
        }
        let upper = draft.upper(&root)?;
        let changes = Changes {
            upper: upper.as_fd(),
            left_out: &[],
        };
        Ok((
            self.store
                .commit(before.image(), Some(changes), text, self.ids)?,
            placed,
        ))
    }

    fn spec_for(&self, run: &Run) -> Spec {
        let mut spec = self.build.spec.clone();
        if run.is_offline {
            (spec.allow_net, spec.allow_private) = Default::default();
            (spec.allow_http, spec.secret) = Default::default();
            (spec.max_connections, spec.max_requests, spec.max_net_bytes) = (None, None, None);
        }
        spec
    }

    fn run(
        &self,
        run: &Run,
        argv: &[String],
        mounts: &[Transfer],
        before: &Progress,
        text: &str,
    ) -> Result<Stored, Failure> {
        let settings = &before.settings;
        let is_current = |it: &Rc<Stored>| {
            let [user, folder] =
                ["User", "WorkingDir"].map(|key| settings.text(key).unwrap_or_default());
            it.env == settings.list("Env") && it.user == user && it.working_dir == folder
        };
        let (image, mounted) = match before.stored.clone().filter(is_current) {
            _ if !mounts.is_empty() => {
                let (image, mounted) = self.place(&Vec::from_iter(mounts), before, text)?;
                (image.into(), mounted)
            }
            Some(image) => (image, Vec::new()),
            None => (
                self.store
                    .commit(before.image(), None, text, self.ids)?
                    .into(),
                Vec::new(),
            ),
        };
        let mut spec = self.spec_for(run);
        spec.image = Some(image.digest.clone());
        let proxies = self
            .build
            .arguments
            .clone()
            .into_iter()
            .filter(|it| is_proxy(&it.0));
        let variables = proxies
            .filter(|it| !settings.variables.contains_key(&it.0))
            .chain(settings.arguments());
        spec.env = variables
            .map(|(name, value)| Variable {
                name: name.into(),
                value: Some(value.into()),
            })
            .collect();
        let (outcome, sandbox) =
            (self.build.run)(&spec, &Vec::from_iter(argv.iter().map(OsString::from))).map_err(
                |error| match error.kind() {
                    // Its own message would suggest a grant.
                    ErrorKind::NotFound => Error::new(
                        error.kind(),
                        format!(
                            "the image lacks {}, or its interpreter; install it first",
                            argv[0]
                        ),
                    ),
                    _ => error,
                },
            )?;
        if let status @ 1.. = outcome.exit_status() {
            // The statuses above are those of limits, signals and missing programs.
            let is_cut_off = status < 124 && !spec.has_hosts() && !run.is_offline;
            let hint = if is_cut_off {
                "; if it needs the network, add --allow-net HOST"
            } else {
                ""
            };
            let error = Error::invalid(format!("RUN failed with the exit status {status}{hint}"));
            return Err(Failure { error, status });
        }
        let root = sandbox.hooks.sandbox.features.image.as_ref();
        let root = root.ok_or_else(|| Error::setup("the sandbox has no image"))?;
        let (upper, mut left_out) = (root.changes.path.join("upper"), root.made.clone());
        if !mounted.is_empty() {
            let changes = Root {
                lowers: Vec::new(),
                upper: upper
                    .strip_prefix(&image.folder)
                    .map_or(upper.clone(), Path::to_owned),
            };
            let task = Task::Build(FileTask::Remove(
                mounted.iter().map(|it| it.dest.clone()).collect(),
            ));
            self.store
                .draft(self.ids)?
                .start(Some(&changes), task, &[])?
                .finish::<Placed>()?;
            left_out.extend(mounted.into_iter().flat_map(|it| it.made));
        }
        let upper = File::open(upper).cannot("open the step's changes")?;
        let changes = Changes {
            upper: upper.as_fd(),
            left_out: &left_out,
        };
        Ok(self
            .store
            .commit(before.image(), Some(changes), text, self.ids)?)
    }
}
