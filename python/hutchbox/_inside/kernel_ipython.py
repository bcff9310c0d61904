"""What `get_ipython()` gives. Cells never run in IPython: its shell is only made, once something
has imported IPython, so that libraries can display through it and register with it.
"""

import builtins
import sys
from types import SimpleNamespace

from .kernel import PLAIN_TYPES, get_ipython, load, part, running

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Libraries tell Jupyter by this name of the shell's class, by its `kernel`, or by its `config`.
JUPYTER_NAME = "ZMQInteractiveShell"
JUPYTER_CONFIG = {"IPKernelApp": {"parent_appname": "hutch"}}
# These would take over the process: its `__main__`, its `sys.path`, and its variables at the exit.
SKIPPED = ("init_sys_modules", "init_virtualenv", "init_prompts", "atexit_operations", "enable_gui")
KNOWN = "!command, %pip, %cd, %pwd, %env, %time, %timeit, %run, %%capture, %%bash and %%writefile"

shell: "Any" = None


class Shell:
    """The calls that a notebook which was exported as a script makes. They need no IPython."""

    kernel = SimpleNamespace()

    def run_line_magic(self, magic_name: str, line: str, _stack_depth: int = 1) -> object:
        return part("magic").perform(f"%{magic_name} {line}", None, sys._getframe(1))

    def run_cell_magic(self, magic_name: str, line: str, cell: str) -> object:
        return part("magic").perform(f"%%{magic_name} {line}", cell, sys._getframe(1))

    def system(self, cmd: str) -> None:
        part("magic").perform(f"! {cmd}", None, sys._getframe(1))

    def getoutput(self, cmd: str) -> object:
        return part("magic").perform(f"!!{cmd}", None, sys._getframe(1))

    def run_cell(self, raw_cell: str, *_: object, **__: object) -> object:
        value = running().execute(raw_cell, "<string>", running().variables)
        if value is not None:
            part("display").display(value)
        return SimpleNamespace(result=value, success=True, error_in_exec=None)


class Deferred(Shell):
    """pandas and others only ask whether this is Jupyter, which is not worth IPython's import."""

    config = JUPYTER_CONFIG

    def __getattr__(self, name: str) -> object:
        if not name.startswith("__") and is_installed():
            load("IPython")
        if shell is None:
            raise AttributeError(f"get_ipython().{name} needs IPython: %pip install ipython")
        return getattr(shell, name)


def is_installed() -> bool:
    return bool(running().imports.search("IPython"))


def current() -> object:
    return shell or type(JUPYTER_NAME if is_installed() else "Shell", (Deferred,), {})()


def start(_ipython: object) -> None:
    global shell
    base = load("IPython.core.interactiveshell").InteractiveShell
    results, kernel = part("display"), running()

    def skip(*_: object, **__: object) -> None: ...

    kind: Any = type(base)(JUPYTER_NAME, (Shell, base), dict.fromkeys(SKIPPED, skip))
    # The history has a thread, which a snapshot could not save.
    settings = {**JUPYTER_CONFIG, "HistoryManager": {"enabled": False, "hist_file": ":memory:"}}
    config = load("traitlets.config").Config(settings)
    shell = kind.instance(user_ns={}, config=config)
    # Only now, since it sets `_` and more in the variables that it starts with.
    shell.user_module, shell.user_ns = sys.modules["__main__"], kernel.variables
    shell.display_pub.publish = lambda data, metadata=None, source=None, **options: results.publish(
        data, transient=options.get("transient"), update=options.get("update", False)
    )
    shell.display_pub.clear_output = results.clear_output
    shell.display_formatter.format = lambda obj, include=None, exclude=None: (
        results.to_publish(obj, include, exclude),
        {},
    )
    results.own_displays.insert(0, registered_display)
    part("rich").printers.append(registered_forms)
    vars(builtins)["get_ipython"] = get_ipython
    kernel.plain_types = PLAIN_TYPES  # sympy, for one, has a printer for lists.
    kernel.before_cell.append(lambda: announce("pre_execute", "pre_run_cell"))
    kernel.after_cell.insert(0, lambda: announce("post_execute", "post_run_cell"))


def announce(bare: str, with_details: str) -> None:
    cell = SimpleNamespace(raw_cell=running().source, transformed_cell=running().source)
    shell.events.trigger(bare)
    shell.events.trigger(with_details, SimpleNamespace(**vars(cell), info=cell))


def registered(formatter: "Any", value: object) -> "Any":
    """What a library has registered for the value's type, with `for_type`."""
    try:
        return formatter.enabled and formatter.lookup(value)
    except (KeyError, AttributeError):
        return None


def registered_display(value: object) -> object:
    printer = registered(shell.display_formatter.ipython_display_formatter, value)
    return printer and (lambda: printer(value))


def registered_forms(value: object) -> "dict[str, Any]":
    formatters, offered = shell.display_formatter, {}
    if registered(formatters.mimebundle_formatter, value):
        offered.update(formatters.mimebundle_formatter(value)[0])
    for media_type, formatter in formatters.formatters.items():
        if media_type != "text/plain" and registered(formatter, value):
            form = formatter(value)
            offered[media_type] = form[0] if isinstance(form, tuple) else form
    return {media_type: form for media_type, form in offered.items() if form is not None}


def other_magic(name: str, line: str, body: "str | None") -> object:
    """Leaves a `%` command that is not ours to IPython and its extensions."""
    if is_installed():
        load("IPython")
    if shell and (magic := shell.find_magic(name.lstrip("%"), "line" if body is None else "cell")):
        local = {"local_ns": shell.user_ns} if getattr(magic, "needs_local_scope", False) else {}
        return magic(line, **local) if body is None else magic(line, body, **local)
    if name == "%autoreload" and not shell:
        part("rich").warn("%autoreload needs IPython, so use importlib.reload")
    elif shell or (name, line) not in (("%load_ext", "autoreload"), ("%reload_ext", "autoreload")):
        more = "" if shell else ", and more after %pip install ipython"
        raise part("magic").UsageError(f"{name} is not supported; a cell knows {KNOWN}{more}")
    return None
