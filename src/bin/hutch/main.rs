//! The `hutch` command.

fn main() {}
