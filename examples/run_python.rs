//! Runs untrusted Python with limits, and reports how it ended.
//!
//!     cargo run --example run_python -- 'print(6 * 7)'

use std::time::Duration;

fn main() -> Result<(), hutchbox::Error> {
    let code = std::env::args().nth(1).unwrap_or("print(6 * 7)".into());
    let output = hutchbox::Command::new("python3")
        .args(["-c", &code])
        .timeout(Duration::from_secs(10))
        .max_output(1 << 20)
        .output()?;
    // The text is the sandbox's, so it is printed quoted.
    println!("stdout: {:?}", String::from_utf8_lossy(&output.stdout));
    println!("stderr: {:?}", String::from_utf8_lossy(&output.stderr));
    println!(
        "{:?} after {} ms",
        output.status.status, output.status.wall_ms
    );
    Ok(())
}
