//! Snapshots of a notebook: the sandbox keeps the files, and a parked fork of the kernel keeps the
//! variables (see `_inside/kernel_marks.py`).
//!
//! A step that can be refused comes before any step that changes the sandbox. The kernel's answers
//! are untrusted: a false one can end or spare a few of the workload's processes, and no more.

use std::sync::Arc;

use launch::{Error, ErrorKind, Result, lock, plan, supervisor::Known};

use super::{
    Notebook, Notebooks,
    interpreter::{Interpreter, exec_parent, hear, said},
    kernel::Kernel,
    wire::{Fields, FrameMark},
};
use crate::{
    control::{
        Connection, Server,
        message::{Rollback, Snapshot},
    },
    live::RolledBack,
};

const MAX_TEXT: usize = 2000;
const MAX_LOSSES: usize = 20;
/// The kernel, and for a resumed one its waiter and its stand-in.
const MAX_PIDS: usize = 3;

#[derive(Clone)]
pub(super) struct Saved {
    notebook: Arc<Notebook>,
    has_variables: bool,
    /// `None` also if no kernel was running.
    parked: Option<Parked>,
    key: Option<String>,
}

#[derive(Clone)]
struct Parked {
    /// Its id inside.
    pid: u32,
    process: Option<Known>,
    address: String,
    mark: FrameMark,
}

impl Saved {
    fn release(self, server: &Server) {
        if let Some(process) = self.parked.and_then(|it| it.process) {
            server.live().end_process(process);
        }
    }
}

impl Notebooks {
    /// The ids inside of all parked forks.
    pub(super) fn parked(&self) -> Vec<u32> {
        let saved = lock(&self.saved);
        saved
            .values()
            .flat_map(|it| Some(it.parked.as_ref()?.pid))
            .collect()
    }

    fn spared(&self, others: &[&[u32]]) -> Vec<u32> {
        [others.concat(), self.parked()].concat()
    }

    pub(in crate::control) fn snapshot(
        &self,
        server: &Server,
        client: &Connection,
        request: Snapshot,
    ) -> Result<u64> {
        let wanted = &|| server.check_wanted(client);
        let take = |spare: &[u32], alone| {
            let spared = self.spared(&[&request.spare, spare]);
            (server.snapshots).take(&server.access, &spared, request.alone || alone, wanted)
        };
        let Some(has_variables) = request.variables else {
            return take(&[], false);
        };
        let notebook = self.get(&request.notebook)?;
        let mut turn = notebook.await_turn(wanted)?;
        let init = server.live().init();
        // Without namespaces, the sandbox's refusal says more than the kernel's would.
        let (parked, idle) = match has_variables && init.plan.has_namespaces {
            true => park(server, &notebook, &mut turn)?.unzip(),
            false => (None, None),
        };
        let saved = Saved {
            notebook: notebook.clone(),
            has_variables,
            parked: parked.clone(),
            key: request.key.clone(),
        };
        let idle = idle.unwrap_or_default();
        let spare = Vec::from_iter(parked.iter().map(|it| it.pid).chain(idle.iter().copied()));
        let mark = take(&spare, has_variables).inspect_err(|_| saved.clone().release(server))?;
        lock(&self.saved).insert(mark, saved);
        // That limit ends a command's whole tree, and the first kernel's holds the forks.
        let moves = idle.len() == 1 && init.resources.enforced.limits.max_output.is_some();
        let moved = match parked.filter(|_| moves) {
            Some(parked) => resume(server, &notebook, &parked).and_then(|(kernel, _)| {
                turn.adopt(Some(kernel));
                enter(server, &notebook, &mut turn).map(drop)
            }),
            None => Ok(()),
        };
        // This comes after the entry, so a client that leaves and then forgets its key misses none.
        (moved.and_then(|()| wanted())).inspect_err(|_| drop(self.forget(server, mark)))?;
        Ok(mark)
    }

    pub(in crate::control) fn rollback(
        &self,
        server: &Server,
        client: &Connection,
        Rollback { mark, spare }: Rollback,
    ) -> Result<RolledBack> {
        let (wanted, alive) = (&|| server.check_wanted(client), &|| server.check_alive());
        let restore = |idle: &[u32]| {
            let spared = self.spared(&[&spare, idle]);
            (server.snapshots).rollback(&server.access, mark, &spared, [wanted, alive])
        };
        let Some(Saved {
            notebook,
            has_variables,
            parked,
            ..
        }) = lock(&self.saved).get(&mark).cloned()
        else {
            return restore(&[]);
        };
        let mut turn = notebook.await_turn(wanted)?;
        let mut done = match (has_variables, parked) {
            // The kernel is replaced only once its successor is known to be alive.
            (true, Some(parked)) => {
                let (kernel, idle) = resume(server, &notebook, &parked)?;
                restore(&idle).inspect(|_| turn.adopt(Some(kernel)))?
            }
            (true, None) => restore(&[]).inspect(|_| turn.adopt(None))?,
            (false, _) => match turn.ask(server, &notebook, ["hold", ""])? {
                None => restore(&[])?,
                Some(answer) => {
                    refusal(&answer, |why| {
                        Error::unsupported(format!("cannot roll back: {why}"))
                    })?;
                    restore(&pids(&answer, "pids")?)?
                }
            },
        };
        done.warnings.extend(enter(server, &notebook, &mut turn)?);
        done.variables = has_variables;
        Ok(done)
    }

    pub(in crate::control) fn forget(&self, server: &Server, mark: u64) -> Result<()> {
        let saved = lock(&self.saved).remove(&mark);
        saved.into_iter().for_each(|it| it.release(server));
        server.snapshots.forget(mark)
    }

    pub(in crate::control) fn forget_key(&self, server: &Server, key: &str) {
        for mark in self.marks(|saved| saved.key.as_deref() == Some(key)) {
            // Its maker may be forgetting it just now.
            let _ = self.forget(server, mark);
        }
    }

    /// Frees the variables of the snapshots whose files an apply has dropped.
    pub(in crate::control) fn release_stale(&self, server: &Server) {
        for mark in self.marks(|_| true) {
            if !server.snapshots.is_usable(mark) {
                let saved = lock(&self.saved).remove(&mark);
                saved.into_iter().for_each(|it| it.release(server));
            }
        }
    }

    /// Frees the snapshots of a notebook that is gone.
    pub(super) fn forget_all_of(&self, server: &Server, notebook: &Arc<Notebook>) {
        for mark in self.marks(|saved| Arc::ptr_eq(&saved.notebook, notebook)) {
            let _ = self.forget(server, mark);
        }
    }

    fn marks(&self, is_chosen: impl Fn(&Saved) -> bool) -> Vec<u64> {
        let saved = lock(&self.saved);
        (saved
            .iter()
            .filter(|(_, it)| is_chosen(it))
            .map(|(&mark, _)| mark))
        .collect()
    }
}

/// A new fork, and the processes of the kernel, which goes on as it was. `None` if none runs.
fn park(
    server: &Server,
    notebook: &Notebook,
    interpreter: &mut Interpreter,
) -> Result<Option<(Parked, Vec<u32>)>> {
    let address = format!("hutch-mark/{}", plan::new_id()?);
    let answer = interpreter.ask(server, notebook, ["park", &address])?;
    let Some((answer, kernel)) = answer.zip(interpreter.kernel.as_mut()) else {
        return Ok(None);
    };
    refusal(&answer, |why| {
        Error::unsupported(format!(
            "cannot save the variables: {why}. snapshot(variables=False) saves the files alone"
        ))
    })?;
    kernel.shares_tree = true;
    let pid = pids(&answer, "parked")?[0];
    let parked = Parked {
        pid,
        process: server.live().find_process(pid),
        address,
        mark: kernel.mark,
    };
    Ok(Some((parked, pids(&answer, "pids")?)))
}

/// A new kernel from a parked fork, and its processes.
fn resume(server: &Server, notebook: &Notebook, parked: &Parked) -> Result<(Kernel, Vec<u32>)> {
    let python = notebook.require_python(server)?;
    let mut kernel = Kernel::resume(server, &python, &parked.address, parked.mark)?;
    let mut greeting = kernel.greeting.take().unwrap_or_default();
    hear(&mut kernel, &mut greeting, &mut || Ok(false))?;
    if !greeting.is_complete() {
        let why = Some(said(&greeting)).filter(|it| !it.is_empty());
        let why = why.unwrap_or("its interpreter ended at once".into());
        let message = format!("cannot roll back, and nothing has changed: {why}");
        return Err(Error::new(ErrorKind::NotFound, message));
    }
    kernel.exec_parent = exec_parent(&greeting.fields);
    Ok((kernel, pids(&greeting.fields, "pids")?))
}

/// Moves the kernel over to the restored files, and returns what it could not take along.
fn enter(
    server: &Server,
    notebook: &Notebook,
    interpreter: &mut Interpreter,
) -> Result<Vec<String>> {
    let answer = (interpreter.ask(server, notebook, ["enter", ""])?).unwrap_or_default();
    refusal(&answer, |why| {
        Error::setup(format!(
            "the files are back, but the interpreter can't reach them: {why}"
        ))
    })?;
    let losses = answer.text("losses").unwrap_or_default();
    let losses = losses
        .splitn(MAX_LOSSES + 1, '\n')
        .filter(|it| !it.is_empty());
    Ok(losses.map(shortened).collect())
}

fn refusal(answer: &Fields, error: impl FnOnce(String) -> Error) -> Result<()> {
    answer
        .text("refusal")
        .map_or(Ok(()), |why| Err(error(shortened(&why))))
}

fn shortened(text: &str) -> String {
    text.trim().chars().take(MAX_TEXT).collect()
}

fn pids(answer: &Fields, name: &str) -> Result<Vec<u32>> {
    let words = answer.text(name).unwrap_or_default();
    let pids = words.split(' ').take(MAX_PIDS + 1).map(str::parse);
    (pids.collect::<Result<Vec<_>, _>>().ok())
        .filter(|pids| pids.len() <= MAX_PIDS)
        .ok_or_else(|| Error::setup("the interpreter's answer is garbled"))
}
