"""Runs cells inside the sandbox, one at a time, in a `__main__` that holds nothing of ours.

Its start is on the path to every first result: at the top it imports only what a bare interpreter
has loaded or built in. The other kernel_* modules load when a cell first needs them.
"""

import _ast
import _signal  # type: ignore[import-not-found]
import _thread
import builtins
import os
import sys
import time

from . import kernel_wire as wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType
    from typing import Any

# Out of the way of code that picks small numbers for itself.
REQUESTS, STDOUT, STDERR = 60, 61, 62
MAX_TEXT = 1 << 20
MAX_SOURCES = 1000
CODE = type((lambda: 0).__code__)
CO_COROUTINE = 0x80
CO_FUTURE_ANNOTATIONS = 0x1000000
PLAIN_TYPES = (int, float, bool, str, bytes, complex)
CHANGING_FOLDERS = [os.getcwd(), *os.environ.get("PYTHONPATH", "").split(":")]
HAS_LAYER = "HUTCH_PYTHON" in os.environ
FIRST_PATH = [entry for entry in sys.path if entry]
# The modules that kernel_libraries adapts.
LIBRARIES = "IPython PIL.ImageShow plotly.io._renderers rich.console tqdm.notebook webbrowser"


def load(name: str) -> "Any":
    """Imports a module for our own use, past the cells' files: one of them may be `token.py`."""
    if name not in sys.modules:
        theirs, sys.path = sys.path, FIRST_PATH[:]
        try:
            __import__(name)
        finally:
            sys.path = theirs
    return sys.modules[name]


def part(name: str) -> "Any":
    return load(f"{__package__}.kernel_{name}")


def encoded(text: str) -> bytes:
    if len(text) > MAX_TEXT:
        text = f"{text[:MAX_TEXT]}\n[hutch: {len(text) - MAX_TEXT} characters cut]"
    return text.encode(errors="backslashreplace")


def identities() -> "list[int]":
    return [os.fstat(fd).st_ino for fd in (REQUESTS, STDOUT, STDERR)]


class Link:
    """Our own copies of the three pipes, so that a cell may do as it likes with 0, 1 and 2."""

    def __init__(self, mark: bytes) -> None:
        self.mark = mark
        self.pid = os.getpid()
        self.sending = _thread.RLock()
        for fd, copy in enumerate((REQUESTS, STDOUT, STDERR)):
            os.dup2(fd, copy, inheritable=False)
        self.identities = identities()
        self.stdout_end = wire.frames(mark, wire.DONE, b"")[0]
        nothing = os.open(os.devnull, os.O_RDONLY)
        os.dup2(nothing, 0)
        os.close(nothing)
        for stream in (sys.stdout, sys.stderr):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]

    def read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            chunk = os.read(REQUESTS, size - len(data))
            if not chunk:
                os._exit(0)
            data += chunk
        return data

    def write(self, fd: int, frame: bytes) -> None:
        while True:
            try:
                os.write(fd, frame)
                return
            except BlockingIOError:  # The flag is shared with every child. Node sets it.
                os.set_blocking(fd, True)

    def send(self, kind: int, fields: "dict[str, bytes]") -> None:
        if os.getpid() == self.pid:
            with self.sending:
                for frame in wire.frames(self.mark, kind, wire.pack(fields)):
                    self.write(STDERR, frame)

    def finish(self, fields: "dict[str, bytes]") -> None:
        self.write(STDOUT, self.stdout_end)
        self.send(wire.DONE, fields)

    def mend(self) -> None:
        """Undoes what a cell did to the standard streams."""
        try:
            intact = identities() == self.identities
        except OSError:
            intact = False
        if not intact:
            os._exit(wire.LOST_DESCRIPTORS_EXIT)
        os.set_blocking(REQUESTS, True)
        for name, fd, copy in (("stdout", 1, STDOUT), ("stderr", 2, STDERR)):
            os.dup2(copy, fd)
            try:
                getattr(sys, name).flush()
            except Exception:
                io = load("io")
                raw = io.FileIO(fd, "w", closefd=False)
                stream = io.TextIOWrapper(raw, "utf-8", "backslashreplace", write_through=True)
                setattr(sys, name, stream)
        try:
            os.fstat(0)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        if getattr(getattr(sys, "stdin", None), "closed", True):
            sys.stdin = open(0, closefd=False)  # noqa: SIM115


class AfterImport:
    """An import hook that adapts a module as soon as anyone has imported it."""

    def __init__(self, actions: "dict[str, Callable[[Any], None]]") -> None:
        self.actions = actions
        self.before_next = [self.offer_shell]

    def offer_shell(self) -> None:
        """A library that finds `get_ipython` goes on to import IPython, so that must be there."""
        if self.search("IPython"):
            vars(builtins).setdefault("get_ipython", get_ipython)

    def search(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        finders: list[Any] = [it for it in sys.meta_path if it is not self]
        return next(filter(None, (it.find_spec(name, path, target) for it in finders)), None)

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        due, self.before_next = self.before_next, []
        for action in due:
            action()
        if name not in self.actions:
            return None
        spec = self.search(name, path, target)
        if not spec and name == "IPython":
            return part("fallback").find_spec(sys._getframe(1))
        # A loader without a path is shared among modules.
        if spec and hasattr(spec.loader, "path"):
            execute = spec.loader.exec_module

            def execute_and_adapt(module: "Any") -> None:
                execute(module)
                self.actions[name](module)

            spec.loader.exec_module = execute_and_adapt
        return spec


class Kernel:
    def __init__(self, link: Link) -> None:
        self.link = link
        self.interruptible = False
        self.fence_passed = False
        self.count = 0
        self.flags = _ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        self.unlisted: dict[str, str] = {}
        self.defining_cells: list[str] = []
        # The next cell's own variables, and what those of the last one replaced.
        self.given: dict[str, str] = {}
        self.replaced: dict[str, str | None] = {}
        self.source = self.stale_source = ""
        self.plain_types: tuple[type, ...] = (*PLAIN_TYPES, list, tuple, dict, set)
        self.before_cell: list[Callable[[], None]] = []
        self.after_cell: list[Callable[[], None]] = []
        main = sys.modules["__main__"] = type(sys)("__main__")
        self.variables = vars(main)
        self.variables["__builtins__"] = builtins
        sys.argv = [""]
        vars(builtins).update(display=display, input=explained_input, __hutch__=self)
        self.imports = AfterImport(dict.fromkeys(LIBRARIES.split(), adapt))
        self.imports.actions.update(linecache=self.list_sources, matplotlib=choose_backend)
        sys.meta_path.insert(0, self.imports)

    def serve(self, preload: "list[str]") -> None:
        self.reply(self.attempt(import_all, preload) or {"parent": b"%d" % os.getppid()})
        while True:
            header = self.link.read(wire.REQUEST_HEADER)
            source = self.link.read(int.from_bytes(header[1:], "little"))
            if header[:1] == wire.EXIT:
                self.variables = {}  # This reference could keep them from being finalized.
                return
            if header[:1] == wire.MARKS:
                self.reply(part("marks").answer(self.link, *load("marshal").loads(source)))
                continue
            if header[:1] == wire.VARIABLES:
                self.given = load("marshal").loads(source)
                continue
            if self.given or self.replaced:
                self.swap_variables()
            if header[:1] == wire.FENCED_CELL:
                patience = time.monotonic() + 2
                while not self.fence_passed and time.monotonic() < patience:
                    time.sleep(0.001)
            self.fence_passed = False
            self.reply(self.run_cell(source.decode(errors="surrogatepass")))

    def run_cell(self, source: str) -> "dict[str, bytes]":
        # A cell may import what the last one wrote or installed.
        forget_folders()
        fields = self.attempt(self.evaluate, source)
        if "matplotlib.pyplot" in sys.modules:
            fields = self.finish_with(lambda: part("display").show_figures(), fields)
        for action in self.after_cell:
            fields = self.finish_with(action, fields)
        return fields

    def finish_with(
        self, action: "Callable[[], None]", fields: "dict[str, bytes]"
    ) -> "dict[str, bytes]":
        """Its error is the cell's, unless that has one."""
        failure = self.attempt(lambda _: action(), None)
        return failure if failure and "name" not in fields else fields

    def swap_variables(self) -> None:
        """A cell's variables last until the next, for the sake of its threads and exit handlers."""
        for name, old in self.replaced.items():
            if old is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = old
        self.replaced = {name: os.environ.get(name) for name in self.given}
        os.environ.update(self.given)
        self.given = {}

    def attempt(self, action: "Callable[[Any], Any]", argument: object) -> "dict[str, bytes]":
        """Runs code that is not ours. Only here does an interrupt raise."""
        _signal.signal(_signal.SIGINT, self.on_interrupt)
        try:
            try:
                self.interruptible = True
                return action(argument) or {}
            finally:
                self.interruptible = False
        except BaseException as error:
            if os.getpid() != self.link.pid:
                part("errors").end_child(error)
            return self.describe(error)

    def describe(self, error: BaseException) -> "dict[str, bytes]":
        fields = {"name": encoded(type(error).__name__)}
        try:
            self.list_sources(load("linecache"))
            fields.update(part("errors").describe(error))
        except BaseException:  # Out of descriptors or memory, or the cell broke the library.
            fields["value"] = encoded(" ".join(it for it in error.args if type(it) is str))
        return fields

    def reply(self, fields: "dict[str, bytes]") -> None:
        if os.getpid() != self.link.pid:
            os._exit(0)  # A fork ran off the end of its cell.
        _signal.signal(_signal.SIGINT, self.on_interrupt)
        _signal.signal(_signal.SIGURG, self.on_fence)
        _signal.pthread_sigmask(_signal.SIG_UNBLOCK, (_signal.SIGINT, _signal.SIGURG))
        self.link.mend()
        self.link.finish(fields)

    def on_interrupt(self, _number: int, _frame: object) -> None:
        if self.interruptible or os.getpid() != self.link.pid:
            raise KeyboardInterrupt
        self.link.send(wire.MISSED_INTERRUPT, {})

    def on_fence(self, _number: int, _frame: object) -> None:
        self.fence_passed = True

    def evaluate(self, source: str) -> "dict[str, bytes] | None":
        self.count += 1
        name = f"<cell {self.count}>"
        self.unlisted[name] = source
        self.unlisted.pop(self.stale_source, None)
        if "linecache" in sys.modules:
            sys.modules["linecache"].cache.pop(self.stale_source, None)
            self.list_sources(sys.modules["linecache"])
        self.source, self.stale_source = source, name
        if "get_ipython" in source:
            self.variables.setdefault("get_ipython", get_ipython)
        for action in self.before_cell:
            action()
        value = self.execute(source, name, self.variables)
        if value is None:
            return None
        self.variables["_"] = value
        if type(value) in self.plain_types:
            return {"text/plain": encoded(repr(value))}
        return part("display").main_result(value)  # type: ignore[no-any-return]

    def execute(self, source: str, name: str, scope: "dict[str, Any]") -> object:
        """Gives the value of the last expression."""
        codes = self.compile(source, name)
        constants = [type(constant) for code in codes for constant in code.co_consts]
        if CODE in constants and name == self.stale_source:
            # Its functions may show in later tracebacks.
            self.defining_cells.append(name)
            full = len(self.defining_cells) > MAX_SOURCES
            self.stale_source = self.defining_cells.pop(0) if full else ""
        if any(code.co_flags & CO_COROUTINE for code in codes):
            return part("await").complete(codes, scope)
        value = None
        for code in codes:
            value = eval(code, scope)
        return value

    def parse(self, source: str, name: str) -> "Any":
        return compile(source, name, "exec", self.flags | _ast.PyCF_ONLY_AST, True)

    def compile(self, source: str, name: str) -> "list[CodeType]":
        """The statements, and then the last expression if it is to be shown."""
        try:
            tree = self.parse(source, name)
        except SyntaxError:
            tree = None
        if tree is None:
            source = part("magic").translate(source, lambda text: self.parse(text, name))
            tree = self.parse(source, name)
        last = None
        if tree.body and type(tree.body[-1]) is _ast.Expr and not silenced(source, tree.body[-1]):
            last = _ast.Expression(tree.body.pop().value)
        codes = []
        if tree.body:
            codes.append(compile(tree, name, "exec", self.flags, True))
            self.flags |= codes[0].co_flags & CO_FUTURE_ANNOTATIONS
        if last:
            codes.append(compile(last, name, "eval", self.flags, True))
        return codes

    def list_sources(self, linecache: "Any") -> None:
        """Lets tracebacks, warnings and `inspect` find the cells' lines."""
        while self.unlisted:
            name, source = self.unlisted.popitem()
            lines = [line + "\n" for line in split_lines(source)]
            linecache.cache[name] = (len(source), None, lines, name)

    def magic(self, line: str, body: "str | None" = None) -> object:
        return part("magic").perform(line, body, sys._getframe(1))


def running() -> Kernel:
    return vars(builtins)["__hutch__"]  # type: ignore[no-any-return]


def display(*values: object, **options: "Any") -> object:
    """Adds each value to the cell's results. The options are those of IPython's `display`."""
    return part("display").display(*values, **options)


def get_ipython() -> object:
    return part("ipython").current()


def adapt(module: "Any") -> None:
    part("libraries").adapt(module)


def split_lines(source: str) -> "list[str]":
    """Splits as the compiler does, which `splitlines` does not."""
    return source.replace("\r\n", "\n").replace("\r", "\n").split("\n")


def silenced(source: str, last: "Any") -> bool:
    if ";" not in source:
        return False
    line = split_lines(source)[last.end_lineno - 1].encode()
    return bool(line[last.end_col_offset :].lstrip().startswith(b";"))


def forget_folders() -> None:
    """Python remembers what a folder held, and for good that one was missing, as pip's is at first.

    `importlib.invalidate_caches` would do, but is slow, and from 3.13 imports much.
    """
    cache: dict[str, Any] = sys.path_importer_cache
    for folder in CHANGING_FOLDERS:
        if hasattr(cache.get(folder), "invalidate_caches"):
            cache[folder].invalidate_caches()
        elif folder in cache and os.access(folder, os.F_OK):
            del cache[folder]
            load("site").addsitedir(folder)


def expect_packages() -> None:
    """Without a layer, pip installs to Python's own folders, which it skips if they are missing."""
    site = load("site")
    own = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    first = min((sys.path.index(it) for it in own if it in sys.path), default=len(sys.path))
    sys.path[first:first] = [it for it in own if it not in sys.path]
    CHANGING_FOLDERS.extend(own)


def import_all(names: "list[str]") -> None:
    for name in names:
        __import__(name)


def choose_backend(matplotlib: "Any") -> None:
    # Not through MPLBACKEND, which would send child processes after a module that they lack.
    if not os.environ.get("MPLBACKEND"):
        matplotlib.rcParams["backend"] = f"module://{__package__}.kernel_pyplot"


def explained_input(prompt: object = "", read: "Callable[[object], str]" = input) -> str:
    try:
        return read(prompt)
    except EOFError as error:
        error.args = ("a cell has no standard input; put the value in the code",)
        raise


def flush_files() -> None:
    """Python does this last: too late if a thread never ends, and in a cycle it may not at all."""
    io = load("io")
    kinds = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
    for file in [it for it in load("gc").get_objects() if type(it) in kinds]:
        try:
            if file.seekable():  # A pipe could block.
                file.flush()
        except (OSError, ValueError):
            continue


def main(mark: bytes, preload: "list[str]") -> None:
    """Returns for Python's own exit, which joins threads, runs `atexit` and closes files."""
    if not HAS_LAYER:
        expect_packages()
    Kernel(Link(mark)).serve(preload)
    flush_files()
    _signal.signal(_signal.SIGINT, _signal.default_int_handler)
