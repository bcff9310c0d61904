//! The part of the `hutch` command that a launch does not need. `hutch` hands over to it.

fn main() -> std::process::ExitCode {
    hutchbox::services_main(std::env::args_os().collect()).into()
}
