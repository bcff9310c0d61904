//! The side of a sandbox that stays outside its namespaces and its cgroup, and so survives every
//! limit. It launches init, watches the limits, and says how things ended.

mod broker;
mod explain;
mod init;
mod relay;
mod run;
mod streams;
mod terminal;

pub(crate) use self::{
    run::{Event, Run},
    terminal::{Keyboard, Terminal},
};
