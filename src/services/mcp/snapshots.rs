//! Snapshots and rollbacks. The supervisor keeps a mark's files, and a parked fork of the kernel
//! its variables. A false answer of the kernel can keep a few of its own processes alive, no more.

use launch::{Error, Result, plan};
use serde_json::json;

use super::{
    answer::ToolResult,
    kernel::{Kernel, Parked, STAND_IN},
    notebook::{LOST, Notebook},
    wire::Fields,
};
use crate::control::{Reply, Request, Rollback, Snapshot};

const MAX_TEXT: usize = 2000;

#[derive(Clone)]
pub(super) enum Saved {
    Files,
    /// No kernel was running, so there were no variables.
    Blank,
    Variables(Parked),
}

impl Notebook {
    pub(super) fn snapshot(&mut self, variables: bool) -> Result<ToolResult> {
        self.notice_loss();
        let enforced = &self.sandbox.info.enforced;
        let limits_output = !enforced["limits"]["max_output"].is_null();
        // Without namespaces, the supervisor's refusal says more than the kernel's would.
        let (saved, idle) = match (variables, enforced["namespaces"] == true) {
            (true, true) => self.park()?,
            _ => (Saved::Files, Vec::new()),
        };
        let mut spare = idle.clone();
        spare.extend(self.parked_pids().chain(saved.pid()));
        let alone = variables;
        let request = Request::Snapshot(Snapshot {
            spare,
            alone,
            ..Default::default()
        });
        let mark = match self.sandbox.request(&request) {
            Ok(Reply::Snapshot { mark }) => mark,
            other => {
                self.dismiss(&saved);
                return Err(other.err().unwrap_or_else(garbled));
            }
        };
        self.saved.insert(mark, saved.clone());
        if let Saved::Variables(parked) = &saved
            && limits_output
            && idle.len() == 1
        {
            // That limit ends a command's whole tree, and the first kernel's holds the forks.
            self.resume(parked, None)?;
        }
        let what = scope(variables);
        let text = format!("Snapshot {mark} holds the {what}.");
        Ok(ToolResult::saying(text))
    }

    pub(super) fn rollback(&mut self, mark: u64) -> Result<ToolResult> {
        let saved = self.find(mark)?;
        self.notice_loss();
        let warnings = match &saved {
            Saved::Variables(parked) => self.resume(parked, Some(mark))?,
            Saved::Blank => {
                let warnings = self.restore_files(mark, Vec::new())?;
                self.adopt(None);
                warnings
            }
            Saved::Files if self.kernel.is_none() => self.restore_files(mark, Vec::new())?,
            Saved::Files => {
                let idle = pids(&self.ask("hold", "", "roll back")?, "pids")?;
                [self.restore_files(mark, idle)?, self.enter()?].concat()
            }
        };
        let what = scope(!matches!(saved, Saved::Files));
        let mut answer = ToolResult::saying(format!("The {what} are as at snapshot {mark}."));
        answer.note(warnings);
        Ok(answer)
    }

    pub(super) fn forget(&mut self, mark: u64) -> Result<ToolResult> {
        let saved = self.find(mark)?;
        self.sandbox.request(&Request::Forget {
            mark: Some(mark),
            key: None,
        })?;
        self.saved.remove(&mark);
        self.dismiss(&saved);
        Ok(ToolResult::saying(format!("Snapshot {mark} is forgotten.")))
    }

    pub(super) fn parked_pids(&self) -> impl Iterator<Item = u32> {
        self.saved.values().filter_map(Saved::pid)
    }

    fn find(&self, mark: u64) -> Result<Saved> {
        self.saved.get(&mark).cloned().ok_or_else(|| {
            let known: Vec<_> = self.saved.keys().collect();
            Error::invalid(format!("there is no snapshot {mark}; there are {known:?}"))
        })
    }

    /// The new fork, and the processes of the kernel, which goes on as it was.
    fn park(&mut self) -> Result<(Saved, Vec<u32>)> {
        let Some(mark) = self.kernel.as_ref().map(|kernel| kernel.mark) else {
            return Ok((Saved::Blank, Vec::new()));
        };
        let address = format!("hutch-mark/{}{}", plan::new_id()?, plan::new_id()?);
        let advice = "With variables=false, it saves the files alone";
        let fields = (self.ask("park", &address, "save the variables"))
            .map_err(|why| Error::unsupported(format!("{why}. {advice}")))?;
        if let Some(kernel) = &mut self.kernel {
            kernel.keeper = Some(pids(&fields, "keeper")?[0]);
        }
        let pid = pids(&fields, "parked")?[0];
        let parked = Parked { pid, address, mark };
        Ok((Saved::Variables(parked), pids(&fields, "pids")?))
    }

    /// Ends a parked fork. One that is gone already needs no more.
    fn dismiss(&mut self, saved: &Saved) {
        let Saved::Variables(Parked { address, .. }) = saved else {
            return;
        };
        self.notice_loss();
        // The first way works even at the limit of processes.
        match self.kernel {
            Some(_) => drop(self.ask("forget", address, "forget")),
            None => drop(self.sandbox.run_script(STAND_IN, &["forget", address])),
        }
    }

    /// Replaces the kernel, once its successor is known to be alive. Returns warnings.
    fn resume(&mut self, parked: &Parked, files: Option<u64>) -> Result<Vec<String>> {
        let (mut kernel, fields) = Kernel::resume(&self.sandbox, parked)?;
        let mut prepare = || {
            kernel.keeper = Some(pids(&fields, "keeper")?[0]);
            let idle = pids(&fields, "pids")?;
            files.map_or(Ok(Vec::new()), |mark| self.restore_files(mark, idle))
        };
        match prepare() {
            Ok(warnings) => {
                self.adopt(Some(kernel));
                Ok([warnings, self.enter()?].concat())
            }
            Err(error) => {
                kernel.end();
                Err(error)
            }
        }
    }

    fn adopt(&mut self, kernel: Option<Kernel>) {
        self.drop_kernel(false);
        (self.kernel, self.unreported) = (kernel, None);
    }

    fn restore_files(&self, mark: u64, mut spare: Vec<u32>) -> Result<Vec<String>> {
        spare.extend(self.parked_pids());
        let request = Request::Rollback(Rollback { mark, spare });
        let reply = self.sandbox.request(&request)?;
        serde_json::from_value(json!(reply)["warnings"].take()).map_err(|_| garbled())
    }

    /// Moves the kernel over to the restored files, and returns what it lost by that.
    fn enter(&mut self) -> Result<Vec<String>> {
        let fields = self.ask("enter", "", "reach the files, which are back, from Python")?;
        let losses = fields.get("losses").map(|it| text(it)).unwrap_or_default();
        Ok(losses.lines().map(Into::into).collect())
    }

    fn ask(&mut self, request: &str, address: &str, action: &str) -> Result<Fields> {
        let cannot = |why: &str| Error::unsupported(format!("cannot {action}: {why}"));
        let Some(kernel) = &mut self.kernel else {
            return Err(cannot("Python has ended"));
        };
        let why = match kernel.ask(request, address) {
            Ok(response) if response.is_complete() => {
                return match response.fields.get("refusal") {
                    Some(refusal) => Err(cannot(&text(refusal))),
                    None => Ok(response.fields),
                };
            }
            Ok(_) => kernel.loss().unwrap_or_default(),
            Err(error) => error.to_string(),
        };
        self.drop_kernel(false);
        Err(cannot(&format!("{why}; {LOST}")))
    }
}

impl Saved {
    fn pid(&self) -> Option<u32> {
        match self {
            Self::Variables(parked) => Some(parked.pid),
            Self::Files | Self::Blank => None,
        }
    }
}

/// Never just "files": those of a writable grant are no part of a snapshot.
fn scope(variables: bool) -> &'static str {
    match variables {
        true => "variables, scratch folders and copy-on-write folders",
        false => "scratch folders and copy-on-write folders",
    }
}

/// One to three.
fn pids(fields: &Fields, name: &str) -> Result<Vec<u32>> {
    let words = text(fields.get(name).ok_or_else(garbled)?);
    let pids: Option<Vec<_>> = words.split(' ').map(|word| word.parse().ok()).collect();
    pids.filter(|pids| pids.len() <= 3).ok_or_else(garbled)
}

fn text(said: &[u8]) -> String {
    String::from_utf8_lossy(&said[..said.len().min(MAX_TEXT)]).into()
}

fn garbled() -> Error {
    Error::setup("the sandbox's answer is garbled")
}
