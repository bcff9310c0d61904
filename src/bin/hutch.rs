//! The `hutch` command.

fn main() -> std::process::ExitCode {
    hutchbox::cli_main().into()
}
