"""Starts the sandboxes of a forked pool, from a template that has done the imports and the setup.

The template is a sandbox whose last cell never ends (`_inside/kernel_fork.py`). Each supervisor
serves one job's sandbox at a time, and then waits for the next (src/cli/forked.rs).
"""

from __future__ import annotations

import contextlib
import json
import os
import select
import subprocess
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import Context
from typing import Any

from . import _supervisor
from ._connection import PATIENCE_SECONDS, deadline_after, parse, poll
from ._control import Control
from ._errors import SandboxError
from ._options import Options
from ._sandbox import Sandbox

_CALL = '__import__("_hutch.kernel_fork").kernel_fork.{}({})'


class _Template:
    """Its jobs' sandboxes lie inside it. So they hold it, and it ends when it is collected."""

    def __init__(self, options: Options, preload: Sequence[str]) -> None:
        quiet = options._replace(config={**options.config, "quiet": True}, role="template")
        self.box = Sandbox._from_options(quiet, ("_hutch.kernel_seeds", *preload))
        self.box._skip_grace()
        self.is_lost = False
        grants = self.box._control.info["grants"]
        self.writable = [it.get("dest", it["path"]) for it in grants if it["kind"] == "rw"]

    def serve(self) -> None:
        if error := self.box.run_python(_CALL.format("prepare", self.writable)).error:
            raise SandboxError(
                f"cannot fork after the preload and the setup: {error.value}, or drop fork=True",
                "unsupported",
            )
        self._cell = self.box._control._connect()
        self._cell.send("run_cell", code=_CALL.format("serve", ""))

    def has_ended(self) -> bool:
        try:
            while not self.is_lost and (message := self._cell.receive(0)):
                self.is_lost = message["event"] != "output"
        except SandboxError:
            self.is_lost = True
        return self.is_lost


class _Supervisor:
    """A process that serves one sandbox after another."""

    def __init__(self, options: Options) -> None:
        with _supervisor.memory_file() as config:
            os.write(config.fileno(), json.dumps(options.config).encode())
            path = f"/proc/self/fd/{config.fileno()}"
            options = options._replace(role="forked")
            self.process = _supervisor.spawn(options, path, [config.fileno()], subprocess.DEVNULL)
        assert self.process.stdin
        assert self.process.stdout
        self._input, self._output = self.process.stdin, self.process.stdout
        self._unread = b""

    def tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError):  # `hear` tells of its end.
            self._input.write(f"{line}\n".encode())

    def has_news(self, seconds: float = 0) -> bool:
        events = {self._output.fileno(): select.POLLIN}
        return b"\n" in self._unread or bool(poll(events, deadline_after(seconds)))

    def hear(self) -> dict[str, Any]:
        while b"\n" not in self._unread:
            if not self.has_news(PATIENCE_SECONDS):
                raise SandboxError("the sandbox's supervisor does not answer", "timeout")
            if not (more := self._output.read(1 << 16)):
                raise SandboxError("the sandbox's supervisor has ended", "ended")
            self._unread += more
        line, _, self._unread = self._unread.partition(b"\n")
        return parse(line)

    def close(self) -> None:
        with self._input, self._output:
            _supervisor.end(self.process)


class _Turn:
    """One sandbox's time with a supervisor, which to its `Control` is all of a supervisor."""

    def __init__(self, forker: Forker, supervisor: _Supervisor, template: _Template, socket: str):
        self._forker = forker
        self._supervisor: _Supervisor | None = supervisor
        self._template: _Template | None = template
        self._socket = socket
        self._owner = os.getpid()

    @property
    def running(self) -> bool:
        try:
            return (supervisor := self._supervisor) is not None and not supervisor.has_news()
        except ValueError:  # Another thread has just closed it.
            return False

    def stop(self, at_once: bool = False) -> dict[str, Any]:
        supervisor, self._supervisor = self._supervisor, None
        if supervisor is None or os.getpid() != self._owner:
            return {}
        try:
            if not at_once:
                with contextlib.suppress(SandboxError):  # It has ended.
                    _supervisor.ask_to_stop(self._socket, False)
            supervisor.tell("")
            report: dict[str, Any] = supervisor.hear()["report"]
        except BaseException as error:
            supervisor.close()
            if isinstance(error, SandboxError):
                return {}
            raise
        finally:
            self._template = None
        self._forker.take_back(supervisor)
        return report


class Forker:
    """Any thread may use it. A template or a supervisor that has ended is replaced."""

    def __init__(
        self, options: Options, preload: Sequence[str], set_up: Callable[[Sandbox], None], size: int
    ) -> None:
        self._options = options
        self._preload = preload
        self._set_up = set_up
        self._most_idle = 2 * size
        self._making = threading.Lock()
        self._template: _Template | None = None
        self._templates: weakref.WeakSet[_Template] = weakref.WeakSet()
        self._idle: deque[_Supervisor] = deque()
        self._closed = False

    def start(self, before_fork: Callable[[Sandbox], None]) -> Sandbox:
        """A sandbox with its interpreter. It tries twice, as the template may just have died."""
        template = self._living_template()
        try:
            return self._fork(template, before_fork)
        except SandboxError as error:
            # The news of its end may be slower than this, and one that hangs sends none.
            template.is_lost |= "the pool's template" in str(error)
            return self._fork(self._living_template(), before_fork)

    def _living_template(self) -> _Template:
        with self._making:
            if self._template is None or self._template.has_ended():
                self._check_open()
                if self._template and self._template.writable:
                    raise SandboxError(
                        "the pool's template has ended, and another could load what jobs have "
                        "written through rw=; check those files, and make a new pool"
                    )
                self._template = None
                template = _Template(self._options, self._preload)
                self._templates.add(template)
                try:
                    self._check_open()
                    self._set_up(template.box)
                    template.serve()
                except BaseException:
                    template.box.close()
                    raise
                self._template = template
            return self._template

    def _check_open(self) -> None:
        if self._closed:
            raise SandboxError("the pool is closed", "ended")

    def _fork(self, template: _Template, before_fork: Callable[[Sandbox], None]) -> Sandbox:
        self._check_open()
        # It outlasts this job, so it must not start under this job's span.
        supervisor = self._idle_supervisor() or Context().run(_Supervisor, self._options)
        try:
            supervisor.tell(template.box.id)
            info = supervisor.hear()
        except BaseException as error:
            supervisor.close()
            if isinstance(error, SandboxError):
                error.args = (f"cannot start the sandbox: {error}", *error.args[1:])
            raise
        turn = _Turn(self, supervisor, template, info["socket"])
        control = Control(info, bool(self._options.config.get("quiet")), turn)
        try:
            box = Sandbox._over(control)
            box._note_grants(self._options)
            before_fork(box)
            connection = control.borrow()
            connection.send("notebook", start=True, preload=list(self._preload))
            connection.expect("notebook")
            control.give_back(connection)
        except BaseException:
            control.stop()
            raise
        return box

    def _idle_supervisor(self) -> _Supervisor | None:
        with contextlib.suppress(IndexError):
            while (supervisor := self._idle.pop()).has_news():
                supervisor.close()
            return supervisor
        return None

    def take_back(self, supervisor: _Supervisor) -> None:
        self._idle.append(supervisor)
        self._dismiss_idle()

    def _dismiss_idle(self) -> None:
        with contextlib.suppress(IndexError):
            while len(self._idle) > (0 if self._closed else self._most_idle):
                self._idle.popleft().close()

    def close(self) -> None:
        """Ends the templates, and with them every sandbox."""
        self._closed = True
        self._dismiss_idle()
        for template in list(self._templates):
            template.box.close()
