//! What a kernel lacks, with the fix that fits this kind of host.

use std::{fs, path::Path, thread};

use isolate::sys;
use nix::{errno::Errno, sys::prctl};

use super::{refusal, sysctl_is};
use crate::error::{Error, cause};

/// gVisor gives this as the build date of the kernel that it stands in for.
const GVISORS_DATE: &str = "Sun Jan 10 15:06:54 PST 2016";

fn version() -> String {
    fs::read_to_string("/proc/version").unwrap_or_default()
}

/// The cause and the fix, if this is gVisor. No option of Linux helps there.
pub fn gvisor_lacks(what: &str) -> Option<String> {
    (version().contains(GVISORS_DATE)).then(|| {
        format!("this host is gVisor, which has no {what}; use a runtime with a Linux kernel")
    })
}

/// Goes by the number, so a distribution may have brought a later feature back to it.
pub fn kernel_is_before(major: u32, minor: u32) -> bool {
    let version = version();
    let release = version.split(' ').nth(2).unwrap_or_default();
    let numbers: Vec<u32> = release.split('.').map_while(|it| it.parse().ok()).collect();
    numbers.len() >= 2 && (numbers[0], numbers[1]) < (major, minor)
}

/// Why no system call can be held here, and the fix. Any other failure is left to the launch.
pub fn listener_obstacle() -> Option<String> {
    if sys::listener::is_surely_available() {
        return None;
    }
    // The filter stays on the thread that installs it.
    let attempt = || prctl::set_no_new_privs().and_then(|()| sys::listener::try_one());
    let answer = thread::Builder::new().spawn(attempt).ok()?.join().ok()?;
    match answer.err()? {
        Errno::EBUSY if version().contains("microsoft") => Some(
            "WSL's mirrored networking holds the one seccomp listener that a process may have; set \
             networkingMode=nat in .wslconfig and run `wsl --shutdown`"
                .into(),
        ),
        Errno::EBUSY => Some(
            "a container or sandbox around hutch holds the one seccomp listener that a process may \
             have; switch off its interception of system calls, or run hutch outside it"
                .into(),
        ),
        Errno::EINVAL => Some(gvisor_lacks("seccomp listeners").unwrap_or_else(|| {
            "this kernel has no seccomp listeners; use Linux 5.19 or later".into()
        })),
        _ => None,
    }
}

/// Explains a failure to open nftables or to install the relay's rules.
pub fn nftables_refused(errno: Errno) -> Error {
    const BUILT: &str = "a kernel with CONFIG_NF_TABLES_IPV4, CONFIG_NF_TABLES_IPV6 and \
                         CONFIG_NFT_TPROXY";
    let why = gvisor_lacks("tproxy").unwrap_or_else(|| match errno {
        Errno::EPERM | Errno::EACCES => refusal::denial(),
        Errno::ENOMEM | Errno::ENOBUFS | Errno::EMFILE | Errno::ENFILE => "try again".into(),
        _ if !Path::new("/proc/sys/kernel/modules_disabled").exists() => {
            format!("this kernel lacks it and takes no modules; boot {BUILT}")
        }
        _ if sysctl_is("kernel/modules_disabled", "1") => {
            "kernel.modules_disabled is 1; list nft_tproxy in /etc/modules-load.d and reboot".into()
        }
        _ => format!(
            "run `sudo modprobe nft_tproxy`, on the host if this is a container; if there is no \
             such module, boot {BUILT}"
        ),
    });
    Error::unsupported(format!(
        "--allow-net needs nftables with tproxy ({}): {why}",
        cause(errno)
    ))
}
