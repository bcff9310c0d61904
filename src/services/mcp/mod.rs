//! The MCP server: tools that drive one live sandbox through the control protocol. It never asks
//! for a grant or a limit, and opens no path that a client names, so the options are the ceiling.

mod answer;
mod catalog;
mod commands;
mod instructions;
mod kernel;
mod notebook;
mod process;
mod sandbox;
pub(crate) mod scaler;
mod snapshots;
mod wire;

use std::{
    io,
    os::fd::AsFd,
    sync::{Arc, OnceLock},
    time::Duration,
};

use launch::{Cannot, Error, GRACE, Result, wait_for};
use nix::poll::PollFlags;
use rmcp::{
    ErrorData, RoleServer, ServerHandler, ServiceExt,
    model::{
        CacheScope, CallToolRequestParams, CallToolResponse, Implementation, ListToolsResult,
        PaginatedRequestParams, ServerCapabilities, ServerConfig,
    },
    service::{RequestContext, ServerInitializeError},
};
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{Mutex, Semaphore},
    task::spawn_blocking,
};

use self::{
    answer::ToolResult,
    catalog::{InNotebook, ToolAction},
    notebook::Notebook,
    sandbox::{LiveSandbox, ToolCall},
};
use crate::control::Info;

/// What the server needs of the sandbox's options, and `info` does not say.
#[derive(Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) workspace: Option<String>,
    pub(crate) holds_requests: bool,
    pub(crate) quiet: bool,
}

/// The warnings of the sandbox's end, once it has ended.
pub(crate) type LastWarnings = Arc<OnceLock<Vec<String>>>;

struct McpServer {
    sandbox: Arc<LiveSandbox>,
    /// Cells, snapshots and rollbacks take turns, in the order that they came.
    notebook: Arc<Mutex<Notebook>>,
    /// Commands and file calls wait here, or together they would use up the sandbox's tasks.
    slots: Semaphore,
    longest_call: Duration,
    instructions: String,
    is_online: bool,
    last_warnings: LastWarnings,
}

/// Serves the client on the standard streams until it leaves. Returns a warning for the user.
pub(crate) fn serve(
    info: Info,
    python: &str,
    longest_call: Duration,
    settings: &Settings,
    last_warnings: LastWarnings,
) -> Result<Option<String>> {
    let sandbox = Arc::new(LiveSandbox::new(info, python)?);
    let notebook = Arc::new(Mutex::new(Notebook::new(Arc::clone(&sandbox))));
    let server = McpServer {
        notebook: Arc::clone(&notebook),
        instructions: instructions::write(&sandbox, settings),
        is_online: settings.holds_requests || instructions::has_hosts(&sandbox),
        slots: Semaphore::new(slots(&sandbox.info)),
        sandbox,
        longest_call,
        last_warnings,
    };
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().build().cannot("start the server")?;
    let result = runtime.block_on(async {
        tokio::select! {
            result = converse(server) => result,
            () = client_has_left() => Ok(()),
        }
    });
    // Calls that still run end with the sandbox.
    runtime.shutdown_background();
    let warning = notebook.try_lock().ok().and_then(|mut idle| idle.exit());
    result.map(|()| warning)
}

/// How many commands and file calls run at once.
fn slots(info: &Info) -> usize {
    const MOST: u64 = 16;
    const TASKS_EACH: u64 = 8;
    let tasks = info.enforced["limits"]["pids"].as_u64();
    tasks.map_or(MOST, |tasks| (tasks / TASKS_EACH).clamp(1, MOST)) as usize
}

async fn converse(server: McpServer) -> Result<()> {
    let failure = |why: String| Error::setup(format!("cannot serve the MCP client: {why}"));
    match server.serve(rmcp::transport::stdio()).await {
        Ok(session) => (session.waiting().await.map(drop)).map_err(|it| failure(it.to_string())),
        Err(ServerInitializeError::ConnectionClosed(_)) => Ok(()),
        Err(error) => Err(failure(error.to_string())),
    }
}

/// rmcp would wait for running calls, for longer than clients wait for a server to exit.
async fn client_has_left() {
    let watch = || {
        let (input, output) = (io::stdin(), io::stdout());
        // With no events asked for, only a hang-up or an error counts.
        let streams = [input.as_fd(), output.as_fd()].map(|fd| Some((fd, PollFlags::empty())));
        while wait_for(streams, None) == Ok([false; 2]) {}
    };
    let _ = spawn_blocking(watch).await;
    tokio::time::sleep(GRACE).await;
}

impl McpServer {
    async fn perform(&self, action: ToolAction, call: ToolCall) -> Result<ToolResult> {
        let sandbox = Arc::clone(&self.sandbox);
        let _slot = match action {
            ToolAction::Notebook(_) => None,
            _ => Some(self.slots.acquire().await),
        };
        let work = match action {
            ToolAction::Shell { line, cwd } => {
                spawn_blocking(move || commands::shell(&sandbox, &line, cwd, &call))
            }
            ToolAction::Files(words, input) => {
                spawn_blocking(move || commands::files(&sandbox, words, &input, &call))
            }
            ToolAction::Notebook(action) => {
                let mut notebook = Arc::clone(&self.notebook).lock_owned().await;
                call.check()?;
                spawn_blocking(move || match action {
                    InNotebook::Cell(code) => notebook.run(&code, &call),
                    InNotebook::Snapshot { variables } => notebook.snapshot(variables),
                    InNotebook::Rollback(mark) => notebook.rollback(mark),
                    InNotebook::Forget(mark) => notebook.forget(mark),
                })
            }
        };
        work.await.map_err(|it| Error::setup(it.to_string()))?
    }
}

impl ServerHandler for McpServer {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("hutch", env!("CARGO_PKG_VERSION")))
            .with_instructions(&self.instructions)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        Ok(ListToolsResult {
            tools: catalog::tools(self.longest_call, self.is_online),
            ttl_ms: Some(0),
            cache_scope: Some(CacheScope::Private),
            ..ListToolsResult::default()
        })
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let (name, arguments) = (request.name, request.arguments.unwrap_or_default());
        let unknown = || ErrorData::invalid_params(format!("no tool is called {name:?}"), None);
        let parsed = catalog::parse(&name, arguments, self.longest_call).ok_or_else(unknown)?;
        let result = async {
            let (action, timeout) = parsed?;
            let call = ToolCall::new(timeout, move || context.ct.is_cancelled());
            self.perform(action, call).await
        };
        let mut answer = result.await.unwrap_or_else(ToolResult::failure);
        answer.note(self.last_warnings.get().into_iter().flatten().cloned());
        let finished = match answer.images.is_empty() {
            true => Ok(answer.finish()),
            false => spawn_blocking(|| answer.finish()).await,
        };
        (finished.map(Into::into)).map_err(|it| ErrorData::internal_error(it.to_string(), None))
    }
}
