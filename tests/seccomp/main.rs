//! The filter against seccompiler, against what the profiles promise, and on the real kernel.

mod agreement;
mod bad_profiles;
mod interpreter;
mod kernel;
mod promises;

use launch::seccomp::syscall::Arch;

const ARCHES: [Arch; 2] = [Arch::X86_64, Arch::Aarch64];
