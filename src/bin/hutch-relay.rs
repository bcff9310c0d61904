//! The network relay of one sandbox. Only hutch starts it.

fn main() -> std::process::ExitCode {
    hutchbox::relay_main(std::env::args_os().collect()).into()
}
