//! The `hutch` command.
#![cfg_attr(not(test), no_main)]

#[cfg(not(test))]
isolate::entry_point!(hutchbox::cli_main);
