//! The control protocol of live sandboxes, from both sides. `docs/protocol.md` describes it.

mod address;
mod connection;
mod message;
mod server;
mod session;

pub(crate) use self::{
    address::{Listeners, connect, live_ids},
    connection::Connection,
    message::{Exec, Grant, Info, NewLimits, Reply, Request, Revoke},
    server::Server,
};
