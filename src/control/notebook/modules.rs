//! The Python that runs inside the sandbox. Its sources are the Python package's, built in.

macro_rules! inside {
    ($name:literal) => {
        include_str!(concat!("../../../python/hutchbox/_inside/", $name))
    };
}

/// Reads the modules from standard input, and serves them as the package `_hutch`.
pub(super) const BOOT: &str = inside!("boot.txt");
pub(super) const STAND_IN: &str = inside!("stand_in.py");
pub(super) const PIP_HOOK: &str = inside!("kernel_pip.py");

pub(super) const MODULES: &[(&str, &str)] = &[
    ("_hutch", ""),
    ("_hutch.kernel", inside!("kernel.py")),
    ("_hutch.kernel_await", inside!("kernel_await.py")),
    ("_hutch.kernel_charts", inside!("kernel_charts.py")),
    ("_hutch.kernel_display", inside!("kernel_display.py")),
    ("_hutch.kernel_e2b", inside!("kernel_e2b.py")),
    ("_hutch.kernel_errors", inside!("kernel_errors.py")),
    ("_hutch.kernel_fallback", inside!("kernel_fallback.py")),
    ("_hutch.kernel_fork", inside!("kernel_fork.py")),
    ("_hutch.kernel_holdings", inside!("kernel_holdings.py")),
    ("_hutch.kernel_ipython", inside!("kernel_ipython.py")),
    ("_hutch.kernel_libraries", inside!("kernel_libraries.py")),
    ("_hutch.kernel_magic", inside!("kernel_magic.py")),
    ("_hutch.kernel_magic_code", inside!("kernel_magic_code.py")),
    ("_hutch.kernel_marks", inside!("kernel_marks.py")),
    ("_hutch.kernel_pyplot", inside!("kernel_pyplot.py")),
    ("_hutch.kernel_rich", inside!("kernel_rich.py")),
    ("_hutch.kernel_seeds", inside!("kernel_seeds.py")),
    ("_hutch.kernel_wire", inside!("kernel_wire.py")),
];
