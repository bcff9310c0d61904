//! The network allowlist: what a sandbox may reach, and how it gets there.

mod dns;
mod greeting;
mod proxy;
pub(crate) mod public;
#[cfg(test)]
mod tests;
mod upstream;
