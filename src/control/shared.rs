//! Commands that outlast the client that started them, and that any client can follow, feed or kill.
//! Each is an ordinary `exec`, on a connection that the server holds to itself.

use std::{
    os::fd::AsFd,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use launch::{Cannot, Error, ErrorKind, Result, lock, readable, supervisor::ENDED, wait_for};
use nix::poll::PollFlags;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Connection, Exec, Reply, Request, Server, connect};
use crate::live::Size;

/// With less than twice this much input on its way, the command's thread still hears a kill.
const MAX_INPUT: usize = 256 << 10;
/// A follower that doesn't read holds back the news of the end.
const KILL_PATIENCE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(25);
/// Between two pieces of output that nobody wants, so that a flood costs the host next to nothing.
const DISCARD_PAUSE: Duration = Duration::from_millis(2);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Order {
    Input,
    CloseInput,
    Resize(Size),
    Kill,
}

struct Command {
    name: String,
    /// Its `exec`, as it is listed.
    listed: Value,
    has_terminal: bool,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// `None` once it has ended.
    orders: Option<Connection>,
    takes_input: bool,
    untaken: usize,
    new_followers: Vec<Connection>,
}

/// Those that run, oldest first.
#[derive(Default)]
pub(super) struct SharedCommands(Mutex<Vec<Arc<Command>>>);

fn duplicate(connection: &Connection) -> Result<Connection> {
    let socket = connection.as_fd().try_clone_to_owned();
    Ok(Connection::to_client(socket.cannot("share a command")?))
}

fn not_running(name: &str) -> Error {
    let message = format!("no shared command called {name:?} is running");
    Error::new(ErrorKind::NotFound, message)
}

impl SharedCommands {
    pub(super) fn list(&self) -> Reply {
        let commands = lock(&self.0).iter().map(|it| it.listed.clone()).collect();
        Reply::Shared { commands }
    }

    fn find(&self, name: &str) -> Result<Arc<Command>> {
        let found = lock(&self.0).iter().find(|it| it.name == name).cloned();
        found.ok_or_else(|| not_running(name))
    }

    /// Returns at the command's end. `client` is its first follower, and takes no more requests.
    pub(super) fn run(
        &self,
        server: &Server,
        client: &mut Connection,
        mut exec: Exec,
    ) -> Result<()> {
        if !(client.take_fds().is_empty() && client.take_bytes().is_empty()) {
            return Err(Error::invalid(
                "a shared command takes no descriptors or \"bytes\"; send its input with order",
            ));
        }
        let (listed, name) = (json!(exec), exec.shared.take().unwrap_or_default());
        let mut replies = connect(&server.live().init().plan.id)
            .map_err(|error| server.check_alive().err().unwrap_or(error))?;
        let command = Arc::new(Command {
            name,
            listed,
            has_terminal: exec.terminal.is_some(),
            state: Mutex::new(State {
                orders: Some(duplicate(&replies)?),
                takes_input: exec.more,
                untaken: 0,
                new_followers: vec![duplicate(client)?],
            }),
            changed: Condvar::new(),
        });
        let mut all = lock(&self.0);
        if all.iter().any(|it| it.name == command.name) {
            return Err(Error::invalid("a shared command of that name is running"));
        }
        replies.ask(&Request::Exec(exec), &[])?;
        all.push(command.clone());
        drop(all);
        let mut followers = Vec::new();
        let last = command.pass_on(server, &mut replies, client, &mut followers);
        lock(&self.0).retain(|it| !Arc::ptr_eq(it, &command));
        let mut state = lock(&command.state);
        state.orders = None;
        followers.append(&mut state.new_followers);
        drop(state);
        command.changed.notify_all();
        tell(
            server,
            &mut followers,
            &last.unwrap_or_else(Reply::from),
            &[],
        );
        Ok(())
    }

    /// `client` gets the command's replies from now on, and takes no more requests.
    pub(super) fn follow(&self, client: &Connection, name: &str) -> Result<()> {
        let (command, follower) = (self.find(name)?, duplicate(client)?);
        let mut state = lock(&command.state);
        state.orders.as_ref().ok_or_else(|| not_running(name))?;
        client.reply(&Reply::Noted, &[])?;
        state.new_followers.retain(|it| !it.has_left());
        state.new_followers.push(follower);
        Ok(())
    }

    pub(super) fn order(
        &self,
        server: &Server,
        client: &mut Connection,
        name: &str,
        order: Order,
    ) -> Result<()> {
        let (command, mut input) = (self.find(name)?, client.take_bytes());
        let mut state = lock(&command.state);
        let request = match order {
            Order::Input if input.len() > MAX_INPUT => {
                return Err(Error::invalid("send at most 256 KiB of input at a time"));
            }
            Order::Input => {
                while state.orders.is_some() && state.untaken > MAX_INPUT {
                    server.check_wanted(client)?;
                    state = command.pause(state);
                }
                if !state.takes_input {
                    return Err(Error::invalid("the command's input is closed"));
                }
                state.untaken += input.len();
                Request::Input
            }
            Order::CloseInput => {
                state.takes_input = false;
                Request::CloseInput
            }
            Order::Resize(size) if command.has_terminal => Request::Resize(size),
            Order::Resize(_) => return Err(Error::invalid("the command has no terminal")),
            Order::Kill => Request::Kill,
        };
        if !matches!(request, Request::Input) {
            input.clear();
        }
        let orders = state.orders.as_mut().ok_or_else(|| not_running(name))?;
        orders.queue(&request.versioned(), &input);
        orders.drain(Some(server.closing()))?;
        let (is_kill, began) = (matches!(request, Request::Kill), Instant::now());
        while is_kill && state.orders.is_some() && began.elapsed() < KILL_PATIENCE {
            state = command.pause(state);
        }
        Ok(())
    }
}

impl Command {
    fn pause<'a>(&self, state: MutexGuard<'a, State>) -> MutexGuard<'a, State> {
        let waited = self.changed.wait_timeout(state, TICK);
        waited.unwrap_or_else(PoisonError::into_inner).0
    }

    /// Returns the last reply. If the `starter` leaves before the start, the command is withdrawn.
    fn pass_on(
        &self,
        server: &Server,
        replies: &mut Connection,
        starter: &Connection,
        followers: &mut Vec<Connection>,
    ) -> Result<Reply> {
        let mut hang_up = Some((starter.as_fd(), PollFlags::empty()));
        loop {
            let reply = match replies.take_reply()? {
                Some(reply @ Reply::Ended(_)) => return Ok(reply),
                Some(Reply::Taken { size }) => {
                    lock(&self.state).untaken -= size;
                    self.changed.notify_all();
                    continue;
                }
                Some(reply) => reply,
                None => {
                    let [has_left, _] = wait_for([hang_up, Some(readable(replies.as_fd()))], None)?;
                    match !has_left && replies.fill()? {
                        true => continue,
                        false => return Err(Error::setup(ENDED)),
                    }
                }
            };
            hang_up = None;
            followers.append(&mut lock(&self.state).new_followers);
            tell(server, followers, &reply, &replies.take_bytes());
            if followers.is_empty() {
                thread::sleep(DISCARD_PAUSE);
            }
        }
    }
}

/// Waits for each that is slow, and drops each that has left.
fn tell(server: &Server, followers: &mut Vec<Connection>, reply: &Reply, bytes: &[u8]) {
    followers.retain_mut(|follower| {
        follower.queue(reply, bytes);
        follower.drain(Some(server.closing())).is_ok()
    });
}
