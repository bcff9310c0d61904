//! Links the programs statically, and lays out the hot code of `hutch`.

use std::{env, error::Error, fs, path::Path, process::Command};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");

    if env::var("CARGO_CFG_TARGET_FEATURE")?.contains("crt-static") || link_statically()? {
        lay_out_release_binary()?;
    }
    Ok(())
}

/// `cargo install` from a git URL or a registry ignores `.cargo/config.toml`, and a build script
/// can't set `crt-static`. So each shared library that std asks for gets a linker script in its
/// place, which names the archives. Says whether the programs will be static.
fn link_statically() -> Result<bool, Box<dyn Error>> {
    let target = env::var("TARGET")?;
    let is_usual = target == env::var("HOST")? && target.ends_with("-linux-gnu");
    let is_declined = env::var("CARGO_ENCODED_RUSTFLAGS")?.contains("-crt-static");
    let linker = env::var("RUSTC_LINKER").unwrap_or("cc".into());
    let has = |archive: &str| {
        let found = Command::new(&linker)
            .arg(format!("-print-file-name={archive}"))
            .output();
        found.is_ok_and(|it| it.stdout.starts_with(b"/"))
    };
    if !is_usual || is_declined {
        return Ok(false);
    }
    if !["libc.a", "libm.a", "libgcc_eh.a"].into_iter().all(has) {
        println!("cargo::warning=hutch will start later, as there is no libc.a to link it with");
        return Ok(false);
    }
    let folder = Path::new(&env::var("OUT_DIR")?).join("static");
    fs::create_dir_all(&folder)?;
    // These call each other, so they are searched as a group.
    let runtime = "-l:libc.a -l:libgcc.a -l:libgcc_eh.a";
    for name in ["c", "gcc_s"] {
        fs::write(
            folder.join(format!("lib{name}.so")),
            format!("GROUP({runtime})"),
        )?;
    }
    for name in ["m", "dl", "pthread", "rt", "util"] {
        let script = format!("GROUP(-l:lib{name}.a {runtime})");
        fs::write(folder.join(format!("lib{name}.so")), script)?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", folder.display());
    for program in ["hutch", "hutch-services"] {
        println!("cargo::rustc-link-arg-bin={program}=-static");
        println!("cargo::rustc-link-arg-bin={program}=-no-pie");
    }
    println!("cargo::rustc-link-arg-bin=hutch-relay=-static-pie");
    Ok(true)
}

/// `benches/order.py` writes the script, and links with the same options. Only the LLD that Rust
/// ships, and uses for this target, is known to take it.
fn lay_out_release_binary() -> Result<(), Box<dyn Error>> {
    const TARGET: &str = "x86_64-unknown-linux-gnu";
    let libraries = Command::new(env::var("RUSTC")?)
        .args(["--print", "target-libdir"])
        .output()?;
    let lld = Path::new(str::from_utf8(&libraries.stdout)?.trim()).with_file_name("bin/gcc-ld");
    let is_usual = env::var("TARGET")? == TARGET && env::var_os("RUSTC_LINKER").is_none();
    if env::var("PROFILE")? == "release" && is_usual && lld.exists() {
        // Cargo reuses this output for a checkout in another place, so it must name no source path.
        let script = Path::new(&env::var("OUT_DIR")?).join("hutch.ld");
        fs::copy("packaging/hutch.ld", &script)?;
        println!("cargo::rerun-if-changed=packaging/hutch.ld");
        println!("cargo::rustc-link-arg-bin=hutch=-T{}", script.display());
        println!("cargo::rustc-link-arg-bin=hutch=-Wl,--no-eh-frame-hdr,--icf=all");
    }
    Ok(())
}
