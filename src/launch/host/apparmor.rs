//! The two ways in which AppArmor stands in the way: Ubuntu's rule against user namespaces for
//! programs without a profile, and a container's profile that forbids mounts.

use std::{env, fs};

use super::{is_administrator, sysctl_is};

/// The cause and the fix, if Ubuntu's rule applies to this process.
pub(super) fn restriction() -> Option<String> {
    let applies = sysctl_is("kernel/apparmor_restrict_unprivileged_userns", "1")
        && !is_administrator()
        && label().is_none_or(|label| label == "unconfined");
    applies.then(|| {
        format!(
            "AppArmor allows user namespaces only to programs with a profile \
             (kernel.apparmor_restrict_unprivileged_userns is 1); {}",
            installation()
        )
    })
}

/// The cause and the fix, if a profile confines this process.
pub(super) fn confinement() -> Option<String> {
    let label = label()?;
    let profile = label.strip_suffix(" (enforce)")?;
    Some(format!(
        "this process is confined by the AppArmor profile {profile}; allow userns, mount and \
         pivot_root in it (Docker: --security-opt apparmor=unconfined)"
    ))
}

fn label() -> Option<String> {
    let label = fs::read_to_string("/proc/self/attr/apparmor/current").ok()?;
    Some(label.trim().into())
}

/// The path goes into a command for root, so one that the shell or AppArmor could misread doesn't.
fn installation() -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/._-+ ".contains(c);
    let program = env::current_exe()
        .ok()
        .and_then(|path| path.to_str().map(String::from));
    let Some(program) = program.filter(|path| path.chars().all(is_plain)) else {
        return "copy packaging/apparmor/hutch, give the file and the profile a new name and this \
                program's path, and install that"
            .into();
    };
    let programs = match program.trim_end_matches("-services") {
        hutch if hutch.ends_with("/hutch") => format!("{hutch}{{,-services}}"),
        _ => program,
    };
    // A profile replaces any other of its name, so each installation has a name of its own.
    let digest = sha1_smol::Sha1::from(&programs).digest().to_string();
    let name = format!("hutch-{}", &digest[..12]);
    format!(
        "install one with `echo 'abi <abi/4.0>, profile {name} \"{programs}\" flags=(unconfined) \
         {{ userns, }}' | sudo tee /etc/apparmor.d/{name} && sudo apparmor_parser -r \
         /etc/apparmor.d/{name}`"
    )
}
