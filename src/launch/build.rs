//! Compiles the shipped seccomp profiles for the target, so that a launch parses nothing.

use std::{env, error::Error, fmt::Write, fs, path::Path};

#[path = "seccomp/assembler.rs"]
mod assembler;
#[path = "seccomp/compiler.rs"]
mod compiler;
#[path = "seccomp/profile.rs"]
mod profile;
#[path = "seccomp/syscall.rs"]
mod syscall;

fn main() -> Result<(), Box<dyn Error>> {
    // Cargo reruns this script whenever a file compiled into it changes, profiles included.
    println!("cargo::rerun-if-changed=build.rs");
    let arch = syscall::Arch::named(&env::var("CARGO_CFG_TARGET_ARCH")?)?;
    let mut source = String::from("[\n");
    for (name, text) in profile::SHIPPED.iter().zip(profile::SHIPPED_TEXTS) {
        let program = profile::compile(arch, text)
            .map_err(|why| format!("seccomp-profiles/{name}.json: {why}"))?;
        writeln!(source, "&{program:?},")?;
    }
    source.push(']');
    let path = Path::new(&env::var("OUT_DIR")?).join("shipped_filters.rs");
    fs::write(path, source)?;
    Ok(())
}
