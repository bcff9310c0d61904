//! The `hutch` command.
#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
hutchbox::cli_entry_point!();
