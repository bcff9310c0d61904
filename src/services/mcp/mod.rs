//! The MCP server: tools that drive one live sandbox through the control protocol. It never asks
//! for a grant or a limit, and opens no path that a client names, so the options are the ceiling.

mod answer;
mod catalog;
mod cells;
mod commands;
mod files;
mod instructions;
mod sandbox;
pub(crate) mod scaler;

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
use tokio::{
    sync::{Mutex, Semaphore},
    task::spawn_blocking,
};

use self::{
    answer::ToolResult,
    catalog::{InNotebook, ToolAction, USUAL_TIMEOUT},
    cells::Snapshots,
    sandbox::{LiveSandbox, ToolCall},
};
use crate::control::Info;

pub(crate) struct Settings<'a> {
    /// The interpreter to give the notebook, in place of the one that it has.
    pub(crate) python: Option<&'a str>,
    pub(crate) longest_call: Duration,
    /// Whether the sandbox was live before the server, and goes on after it.
    pub(crate) is_shared: bool,
}

/// The warnings of the sandbox's end, once it has ended.
pub(crate) type LastWarnings = Arc<OnceLock<Vec<String>>>;

struct McpServer {
    sandbox: Arc<LiveSandbox>,
    /// Cells, snapshots and rollbacks take turns, in the order that they came.
    notebook: Arc<Mutex<Snapshots>>,
    /// Commands and file calls wait here, or together they would use up the sandbox's tasks.
    slots: Semaphore,
    longest_call: Duration,
    instructions: String,
    shell: &'static str,
    has_python: bool,
    is_online: bool,
    has_snapshots: bool,
    last_warnings: LastWarnings,
}

/// Serves the client on the standard streams until it leaves.
pub(crate) fn serve(info: Info, settings: &Settings, last_warnings: LastWarnings) -> Result<()> {
    let (sandbox, notebook) = (Arc::new(LiveSandbox { info }), Arc::default());
    let (info, call) = (&sandbox.info, ToolCall::new(USUAL_TIMEOUT, || false));
    let python = cells::set_up(&sandbox, settings.python, &call)?;
    let server = McpServer {
        sandbox: Arc::clone(&sandbox),
        notebook: Arc::clone(&notebook),
        slots: Semaphore::new(slots(info)),
        longest_call: settings.longest_call,
        instructions: instructions::write(info, python.as_deref(), settings.is_shared),
        shell: commands::find_shell(&sandbox, &call),
        // In an image the model can install one.
        has_python: python.is_some() || info.image.is_some(),
        // Another client may grant a host.
        has_snapshots: !info.enforced["vm"].is_string(),
        is_online: settings.is_shared || info.holds_requests || instructions::has_hosts(info),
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
    // That cancels the calls that still run.
    runtime.shutdown_background();
    if settings.is_shared {
        notebook.blocking_lock().forget_all(&sandbox);
    }
    result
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
                let shell = self.shell;
                spawn_blocking(move || {
                    commands::run(&sandbox, [shell, "-c", &line], cwd.as_deref(), &call)
                })
            }
            ToolAction::File(path, action) => {
                spawn_blocking(move || files::perform(&sandbox, &path, &action, &call))
            }
            ToolAction::Notebook(action) => {
                let mut snapshots = Arc::clone(&self.notebook).lock_owned().await;
                spawn_blocking(move || match action {
                    InNotebook::Cell(code) => cells::run(&sandbox, &code, &call),
                    InNotebook::Snapshot { variables } => {
                        snapshots.take(&sandbox, variables, &call)
                    }
                    InNotebook::Rollback(mark) => snapshots.roll_back(&sandbox, mark, &call),
                    InNotebook::Forget(mark) => snapshots.forget(&sandbox, mark),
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
        let mut tools = catalog::tools(self.longest_call, self.is_online);
        tools.retain(|tool| self.has_python || tool.name != "run_python");
        let is_for_snapshots = |name: &str| name.ends_with("snapshot") || name == "rollback";
        tools.retain(|tool| self.has_snapshots || !is_for_snapshots(&tool.name));
        Ok(ListToolsResult {
            tools,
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
