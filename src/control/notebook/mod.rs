//! The sandbox's notebooks: interpreters that run cells and keep their variables, for any client.
//! Requests on one notebook take turns, and a client that leaves at any moment harms nothing.

mod caller;
mod cell;
mod interpreter;
mod kernel;
mod modules;
mod process;
mod python;
mod snapshots;
mod turn;
mod wire;

use std::{
    collections::BTreeMap,
    os::fd::AsFd,
    path::PathBuf,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use launch::{
    Error, ErrorKind, Result, has_passed, lock, plan::Environment, readable, spec::Spec, wait_for,
};
use serde::{Deserialize, Serialize};

pub(super) use self::cell::run_cell;
pub(crate) use self::cell::{CellDone, RunCell};
use self::{
    caller::Caller,
    cell::CellStatus,
    interpreter::{EXIT_TIME, Interpreter},
    kernel::{Loss, Restart},
    python::Python,
    snapshots::Saved,
    turn::{Turn, Turns},
    wire::Bytecode,
};
use super::{Connection, Exec, Reply, Server};

/// How soon a wait notices an interrupt, or that it is no longer wanted.
const TICK: Duration = Duration::from_millis(25);
/// How long a stop waits for a request that has the turn and runs no cell, such as another stop.
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const MAX_NOTEBOOKS: usize = 256;
const MAX_NAME: usize = 256;
const USUAL_PYTHON: &str = "python3";

/// A client's request to make a notebook, to set it up or to ask about it.
#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct NotebookOptions {
    pub(crate) notebook: String,
    pub(crate) python: Option<String>,
    pub(crate) preload: Option<Vec<String>>,
    pub(crate) cwd: Option<PathBuf>,
    /// The `sys.version` that compiled the request's bytes.
    pub(crate) bytecode: Option<String>,
    pub(crate) start: bool,
}

/// How a notebook's next kernel is started.
#[derive(Clone, Default)]
struct Setup {
    preload: Vec<String>,
    cwd: Option<PathBuf>,
    bytecode: Arc<Bytecode>,
}

#[derive(Default)]
struct Notebook {
    /// `None` until it is named or first needed.
    python: Mutex<Option<Arc<Python>>>,
    setup: Mutex<Setup>,
    turns: Turns<Interpreter>,
    is_interrupted: AtomicBool,
    /// Whether its kernel is at work on a cell.
    runs_cell: AtomicBool,
}

pub(super) struct Notebooks {
    by_name: Mutex<BTreeMap<String, Arc<Notebook>>>,
    saved: Mutex<BTreeMap<u64, Saved>>,
    /// For a notebook that names none.
    usual_python: String,
    /// What `--env` has set.
    chosen: Environment,
    has_hosts_system: bool,
    /// An image has none: pip installs into it, as it would in a container.
    has_pip_layer: bool,
    /// The host's programs that `--toolchain` names.
    toolchains: Vec<PathBuf>,
    /// Whether a policy or a log takes each cell's code.
    keeps_code: bool,
}

impl Notebook {
    fn setup(&self) -> Setup {
        lock(&self.setup).clone()
    }

    /// The inner error says why there is none. It is looked for again, as one may be installed.
    fn python(&self, server: &Server) -> Result<Result<Arc<Python>, String>> {
        if let Some(python) = lock(&self.python).clone() {
            return Ok(Ok(python));
        }
        let found = Python::find(server, &server.notebooks.usual_python)?;
        Ok(found.map(|it| lock(&self.python).get_or_insert(it.into()).clone()))
    }

    fn require_python(&self, server: &Server) -> Result<Arc<Python>> {
        self.python(server)?.map_err(|why| python::missing(&why))
    }

    fn take_turn(
        &self,
        gives_up: &mut dyn FnMut() -> Result<bool>,
    ) -> Result<Option<Turn<'_, Interpreter>>> {
        (self
            .turns
            .take(|| gives_up().map(|it| it.then_some(())).transpose()))
        .map_or_else(|why| why.map(|()| None), |turn| Ok(Some(turn)))
    }

    fn await_turn(&self, wanted: &dyn Fn() -> Result<()>) -> Result<Turn<'_, Interpreter>> {
        self.turns.take(|| wanted().err())
    }

    /// Lets the kernel end as a script does, and says whether it had the time that it needed.
    /// With `sweeps`, what it has left running is ended too.
    fn let_exit(
        &self,
        server: &Server,
        interpreter: &mut Interpreter,
        sweeps: bool,
    ) -> Result<bool> {
        interpreter.notice_loss(server)?;
        let Some(mut kernel) = interpreter.kernel.take().filter(|it| it.is_used) else {
            return Ok(true);
        };
        let _running = server.access.gate().respite(&|| server.check_alive())?;
        let mut caller = Caller::new(server, self, None);
        caller.start_clock(Some(EXIT_TIME));
        let (status, _) = caller.attend_exit(&mut kernel)?;
        if sweeps {
            Interpreter::kill(server, &mut kernel);
        }
        Ok(status == CellStatus::Ok)
    }
}

impl Notebooks {
    pub(super) fn new(spec: &Spec) -> Result<Self> {
        let mut chosen = Environment::default();
        chosen.apply(&spec.env)?;
        Ok(Self {
            by_name: Mutex::new([Default::default()].into()),
            saved: Mutex::default(),
            usual_python: USUAL_PYTHON.into(),
            chosen,
            has_hosts_system: spec.rootfs.is_none() && spec.image.is_none(),
            has_pip_layer: spec.image.is_none(),
            toolchains: spec.toolchain.clone(),
            keeps_code: spec.policy.is_some() || spec.audit.is_some(),
        })
    }

    pub(super) fn use_python(&mut self, name: &str) {
        self.usual_python = name.into();
    }

    /// Keeps the first notebook's cells out of `work`, which must not see half of what one writes.
    /// Any further request of the `client` ends the wait.
    pub(super) fn between_cells<T>(
        &self,
        server: &Server,
        client: &Connection,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let wanted = || match wait_for([Some(readable(client.as_fd()))], Some(Instant::now()))? {
            [true] => Err(Error::refused("the request was withdrawn")),
            [false] => server.check_open(),
        };
        let notebook = self.get("")?;
        let _turn = notebook.await_turn(&wanted)?;
        work()
    }

    fn get(&self, name: &str) -> Result<Arc<Notebook>> {
        lock(&self.by_name).get(name).cloned().ok_or_else(|| {
            let message = format!("this sandbox has no notebook {name:?}; make it first");
            Error::new(ErrorKind::NotFound, message)
        })
    }

    /// A new one takes after the first.
    fn get_or_make(&self, name: &str) -> Result<Arc<Notebook>> {
        let (first, mut all) = (self.get("")?, lock(&self.by_name));
        if !all.contains_key(name) && (all.len() >= MAX_NOTEBOOKS || name.len() > MAX_NAME) {
            return Err(Error::invalid(format!(
                "a sandbox has at most {MAX_NOTEBOOKS} notebooks, with names of up to {MAX_NAME} \
                 bytes; remove one, or shorten the name"
            )));
        }
        let make = || Notebook {
            python: lock(&first.python).clone().into(),
            setup: Mutex::new(Setup {
                bytecode: first.setup().bytecode,
                ..Setup::default()
            }),
            ..Notebook::default()
        };
        Ok(all
            .entry(name.into())
            .or_insert_with(|| make().into())
            .clone())
    }

    pub(super) fn set_up(
        &self,
        server: &Server,
        client: &mut Connection,
        options: NotebookOptions,
    ) -> Result<Reply> {
        let named = options.python.map(|name| {
            Python::find(server, &name)?.map_err(|why| {
                let message =
                    format!("cannot use that Python: {why}; give a name or a path inside");
                Error::new(ErrorKind::NotFound, message)
            })
        });
        let (named, notebook) = (named.transpose()?, self.get_or_make(&options.notebook)?);
        if let Some(python) = named {
            *lock(&notebook.python) = Some(python.into());
        }
        let old = notebook.setup();
        let bytecode = options.bytecode.map(|version| Bytecode {
            version,
            marshalled: client.take_bytes(),
        });
        *lock(&notebook.setup) = Setup {
            preload: options.preload.unwrap_or(old.preload),
            cwd: options.cwd.or(old.cwd),
            bytecode: bytecode.map_or(old.bytecode, Arc::new),
        };
        let python = notebook.python(server)?.ok().map(|it| it.path.clone());
        let wanted = || server.check_wanted(client);
        if options.start {
            let mut turn = notebook.await_turn(&wanted)?;
            turn.ready(server, &notebook, &mut || wanted().map(|()| false))?;
        }
        let running = match notebook.turns.try_take() {
            Some(mut turn) => turn.notice_loss(server).map(|()| turn.kernel.is_some())?,
            None => true,
        };
        Ok(Reply::Notebook { python, running })
    }

    pub(super) fn interrupt(&self, name: &str) -> Result<()> {
        self.get(name)
            .map(|it| it.is_interrupted.store(true, Relaxed))
    }

    /// Drops the variables, and keeps the files. The snapshots stay, unless it is to `remove` it.
    pub(super) fn restart(
        &self,
        server: &Server,
        client: &Connection,
        name: &str,
        remove: bool,
    ) -> Result<()> {
        let notebook = self.get(name)?;
        let mut turn = notebook.await_turn(&|| server.check_wanted(client))?;
        notebook.let_exit(server, &mut turn, true)?;
        turn.adopt(None);
        if remove && !name.is_empty() {
            lock(&self.by_name).remove(name);
            self.forget_all_of(server, &notebook);
        }
        Ok(())
    }

    /// Lets the idle kernels exit, so that their files are written. Returns a warning if one had to
    /// be hurried.
    pub(super) fn let_exit(&self, server: &Server) -> Option<String> {
        let (all, mut is_late) = (lock(&self.by_name).clone(), false);
        for notebook in all.values() {
            let deadline = Some(Instant::now() + STOP_PATIENCE);
            // An idle end waits for nobody, as any request calls it off.
            let waits = || server.check_open().is_err() && !notebook.runs_cell.load(Relaxed);
            let turn = (notebook.turns).take(|| (!waits() || has_passed(deadline)).then_some(()));
            if let Some(mut turn) = turn.ok().filter(|it| it.kernel.is_some()) {
                is_late |= notebook.let_exit(server, &mut turn, false) == Ok(false);
                // An idle end can still be called off.
                turn.unreported = Some(Loss {
                    restart: Restart::Exit,
                    why: "Python exited, as the sandbox was about to end".into(),
                });
            }
        }
        is_late.then(|| {
            format!(
                "the interpreter had not exited after {} s, so a thread or an exit handler was \
                 cut short",
                EXIT_TIME.as_secs()
            )
        })
    }

    /// Lets a command share what pip installs with the cells. Without Python it runs as it is.
    pub(super) fn add_pip_layer(&self, server: &Server, exec: &mut Exec) -> Result<()> {
        if self.has_pip_layer
            && let Ok(python) = self.get("")?.python(server)?
        {
            python.prepare_pip(server, &exec.argv.join(" "));
            exec.env = Some(python.with(exec.env.take().unwrap_or_default()));
        }
        Ok(())
    }
}
