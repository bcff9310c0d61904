//! The processes that need large libraries. Each runs beside a supervisor, in
//! `hutch-services`, so a program that embeds the library can do without them.

pub(crate) mod engine;
pub(crate) mod export;
mod http;
pub(crate) mod image;
pub(crate) mod mcp;
pub(crate) mod vm;
