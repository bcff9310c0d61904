//! An error after clone: a stage and an errno. The supervisor turns it into words.

use nix::errno::Errno;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Failure {
    pub stage: Stage,
    /// For `Stage::Step`, the index into `Setup::steps`.
    pub index: usize,
    pub errno: Errno,
}

pub(crate) type Result<T> = std::result::Result<T, Failure>;

macro_rules! stages {
    ($($name:ident => $action:literal,)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Stage { $($name,)* }

        impl Stage {
            pub(crate) const ALL: &[Self] = &[$(Self::$name,)*];

            /// What was tried, to follow "cannot".
            pub fn action(self) -> &'static str {
                match self { $(Self::$name => $action,)* }
            }
        }
    };
}

stages! {
    Descriptors => "close the inherited descriptors",
    Session => "leave the caller's session",
    Cgroup => "enter the cgroup",
    Namespaces => "take charge of the new namespaces",
    Network => "bring up the loopback interface",
    Identity => "become the sandbox's user",
    Layers => "open the image's layers",
    CommandLine => "hide the caller's command line",
    User => "become the command's user",
    Root => "mount the new root",
    Step => "build the new root",
    Pivot => "detach the host's files",
    UserNamespaces => "forbid further user namespaces",
    Pids => "set the template's process ids apart from its jobs'",
    Privileges => "drop privileges",
    Landlock => "enforce the Landlock ruleset",
    Channel => "hear from the supervisor",
    Process => "start a process",
    Cores => "run on all the caller's cores",
    Terminal => "give the command a terminal",
    Streams => "connect the standard streams",
    Rlimits => "set the resource limits",
    WorkingFolder => "enter the working folder",
    Listener => "install the seccomp listener that --audit, --policy, --cow and --without namespaces need",
    Seccomp => "install the seccomp filter",
    Execute => "execute the command",
}

impl Stage {
    pub(crate) fn failed(self) -> impl Fn(Errno) -> Failure {
        move |errno| Failure {
            stage: self,
            index: 0,
            errno,
        }
    }
}

pub(crate) trait During<T> {
    fn during(self, stage: Stage) -> Result<T>;
}

impl<T> During<T> for nix::Result<T> {
    fn during(self, stage: Stage) -> Result<T> {
        self.map_err(stage.failed())
    }
}
