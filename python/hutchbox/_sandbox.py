"""`Sandbox`: cells, commands and files in one live sandbox. Any thread may use it."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar, overload

from . import _approvals, _cancel, _changes, _commands, _revoked
from ._approvals import ApprovalRequest, Approver, OnApproval
from ._cell import Cell
from ._changes import DIFF_BYTES, Applied, Change, Diff
from ._commands import (
    OUTPUT_LIMIT,
    BytesListener,
    CommandLine,
    Completed,
    Input,
    Listener,
    Process,
    Pty,
    StrPath,
)
from ._control import Control
from ._errors import SandboxError, SandboxWarning
from ._files import Files
from ._interpreter import EXIT_SECONDS, Interpreter
from ._marks import Mark, Marks
from ._options import Options, chosen_variables, resolve
from ._pip_layer import before_layer, pip_environment, prepare_pip, with_variables
from ._revoked import Revoked
from ._rootfs import find_interpreter

_T = TypeVar("_T")


class Sandbox:
    """A running sandbox. It ends on `close`, when it is collected, or with this process.

    The keywords are the keys of hutch's config file, such as `ro=["data"]` and `memory="512M"`.
    `python` names the interpreter for cells; the default is this one, with its packages.
    `on_approval` answers the requests that `policy` or `ask` holds.
    """

    files: Files

    def __init__(
        self,
        *,
        python: StrPath | None = None,
        on_approval: OnApproval | None = None,
        **options: object,
    ) -> None:
        resolved = resolve(python, options, on_approval)
        self._launch(resolved, ())
        self._warn(resolved)

    @classmethod
    def _from_options(cls, options: Options, preload: Sequence[str] = ()) -> Sandbox:
        box = cls.__new__(cls)
        box._launch(options, preload)
        return box

    def _launch(self, options: Options, preload: Sequence[str]) -> None:
        self._approver = None if options.on_approval is None else Approver(options.on_approval)
        on_socket = self._approver.start if self._approver else None
        self._control = Control.launch(options.config, options.folder, on_socket)
        self._python = find_interpreter(self._control, options)
        self._quiet = bool(options.config.get("quiet"))
        # Only then can there be notes, and asking for them takes as long as a small cell.
        self._has_grants_to_watch = any(map(options.config.get, ("allow_net", "policy", "ask")))
        # Whether anything that is done inside can have an effect outside.
        grants = self._control.info["grants"]
        self._has_outlet = self._has_grants_to_watch or any(map(_is_outlet, grants))
        layer = pip_environment(self._control.info, self._python)
        self._env = with_variables(layer, chosen_variables(options))
        self._interpreter = Interpreter(self._control, self._python, preload, self._env)
        self._interpreters = [self._interpreter]
        # As a finalizer, it also covers a sandbox that is collected, or open at Python's exit.
        self._let_cells_exit = weakref.finalize(self, _let_exit, self._control, self._interpreters)
        self._marks = Marks(self._control, self._interpreter)
        self._one_cell = threading.RLock()
        self.files = Files(self._control)

    def _with_own_interpreter(self, cwd: str) -> Sandbox:
        """The same sandbox, whose cells run in one more interpreter."""
        twin = Sandbox.__new__(Sandbox)
        vars(twin).update(vars(self))
        twin._interpreter = Interpreter(self._control, self._python, (), self._env, cwd)
        twin._marks = Marks(self._control, twin._interpreter)
        twin._one_cell = threading.RLock()
        self._interpreters.append(twin._interpreter)
        return twin

    def _restart(self) -> None:
        self._between_cells(self._marks.restart)

    def _warn(self, options: Options) -> None:
        try:
            for text in () if options.config.get("quiet") else self.warnings:
                warnings.warn(text, SandboxWarning, stacklevel=3)
        except SandboxWarning:  # The caller's filter makes it an error.
            self.close()
            raise

    @property
    def id(self) -> str:
        """What `hutch ps` shows, and `hutch exec` takes."""
        return str(self._control.info["id"])

    @property
    def warnings(self) -> list[str]:
        """What hutch warned of at the start and, once it is closed, at the end."""
        return self._control.notices.at_start + self._control.notices.at_end

    @property
    def closed(self) -> bool:
        """Whether it was closed, or has ended by itself."""
        return not self._control.alive

    @property
    def audit_head(self) -> str | None:
        """After `close`, the last hash of the audit log, for `hutch audit verify --head`."""
        if self.closed:  # A pool may still be closing it, or it has ended by itself.
            self._control.stop()
        return self._control.report.get("audit_head")

    def info(self) -> dict[str, Any]:
        """The sandbox's folders, its use of memory and CPU now, and what is enforced."""
        reply = self._control.request("info", "info")
        return {key: value for key, value in reply.items() if key not in ("event", "version")}

    def run_python(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> Cell:
        """Runs code as a notebook does. Cells take turns, and share their variables."""
        self._take_turn()
        try:
            with _cancel.ended_by(self._interpreter.interrupt):
                cell = self._interpreter.run(
                    code, timeout=timeout, on_stdout=on_stdout, on_stderr=on_stderr
                )
        finally:
            self._one_cell.release()
        if cell.restarted and self._control.refusing:
            raise SandboxError("the sandbox was closed while the cell ran", "ended")
        if cell.error and cell.status != "refused":
            self._explain_failure()
        return cell

    def _take_turn(self) -> None:
        if not self._control.owned:
            raise SandboxError("cells do not work across a fork; make a sandbox in this process")
        # Turns are taken here, so that cancelling a cell that waits can't interrupt another.
        while not self._one_cell.acquire(timeout=0.05):
            _cancel.check()
        if self._control.refusing:
            self._one_cell.release()
            raise SandboxError("the sandbox is closed", "ended")

    def _between_cells(self, action: Callable[[], _T]) -> _T:
        self._take_turn()
        try:
            _cancel.check()
            return action()
        finally:
            self._one_cell.release()

    def snapshot(self, *, variables: bool = True) -> Mark:
        """Saves the variables, and the files of the home folder, `/tmp` and the `cow` folders.

        What could not be brought back, such as a thread, makes it raise and say so.
        """
        return self._between_cells(lambda: self._marks.snapshot(variables))

    def rollback(self, mark: Mark) -> None:
        """Goes back, or forward, to a mark, which stays usable. Running commands are ended."""
        for text in self._between_cells(lambda: self._marks.rollback(mark)):
            if not self._quiet:
                warnings.warn(text, SandboxWarning, stacklevel=2)

    def forget(self, mark: Mark) -> None:
        """Frees the memory and the disk space that a mark holds."""
        self._between_cells(lambda: self._marks.forget(mark))

    def diff(
        self, *, patch: bool = True, max_bytes: int = DIFF_BYTES, skip_ignored: bool = False
    ) -> Diff:
        """How the `cow` folders differ from the host's. `skip_ignored` omits what git ignores."""
        return _changes.diff(self._control, patch, max_bytes, skip_ignored)

    def apply(
        self,
        paths: StrPath | Iterable[StrPath | Change] | None = None,
        *,
        skip_ignored: bool = False,
    ) -> Applied:
        """Writes the `cow` folders' changes to the host: all, or those at and below `paths`.

        A relative path starts at its `cow` folder. On a `ConflictError` nothing was written.
        Once something is written, the marks are gone: they held changes to the files of before.
        """

        def apply_and_forget() -> Applied:
            done = _changes.apply(self._control, paths, skip_ignored)
            if done.applied:
                self._marks.forget_all()
            return done

        return self._between_cells(apply_and_forget)

    def interrupt(self) -> None:
        """Interrupts the cell that is running, as Ctrl-C would."""
        self._interpreter.interrupt()

    @overload
    def run(
        self,
        command: CommandLine,
        *,
        background: Literal[False] = False,
        stdin: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        output_limit: int = OUTPUT_LIMIT,
        pty: Pty = False,
        on_stdout_bytes: BytesListener | None = None,
        on_stderr_bytes: BytesListener | None = None,
    ) -> Completed: ...

    @overload
    def run(
        self,
        command: CommandLine,
        *,
        background: Literal[True],
        stdin: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        output_limit: int = OUTPUT_LIMIT,
        pty: Pty = False,
        on_stdout_bytes: BytesListener | None = None,
        on_stderr_bytes: BytesListener | None = None,
    ) -> Process: ...

    def run(
        self,
        command: CommandLine,
        *,
        background: bool = False,
        stdin: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
        output_limit: int = OUTPUT_LIMIT,
        pty: Pty = False,
        on_stdout_bytes: BytesListener | None = None,
        on_stderr_bytes: BytesListener | None = None,
    ) -> Completed | Process:
        """Runs a shell line or an argv list. `timeout` ends all that the command started.

        The callbacks get all output as it comes. The result keeps `output_limit` bytes of each
        stream, from its start and its end. `pty` is True, or a terminal's rows and columns.
        """
        words = [command] if isinstance(command, str) else [os.fspath(word) for word in command]
        prepare_pip(self._control, self._python, " ".join(words))
        variables = {**self._env, **(env or {})}
        if env and isinstance(modules := env.get("PYTHONPATH"), str):
            variables["PYTHONPATH"] = before_layer(modules, self._env)
        request = _commands.Request(
            command, stdin, variables, cwd, timeout, on_stdout, on_stderr, output_limit
        )._replace(pty=pty, on_stdout_bytes=on_stdout_bytes, on_stderr_bytes=on_stderr_bytes)
        if background:
            return Process(self._control, request)
        done = _commands.run(self._control, request)
        if not done.ok and done.status != "refused":
            self._explain_failure()
        return done

    def grant(
        self,
        *,
        ro: StrPath | None = None,
        rw: StrPath | None = None,
        allow_net: str | None = None,
        seconds: float | None = None,
    ) -> None:
        """Lets the sandbox reach one more path or host, until it is revoked or for `seconds`."""
        what = {"ro": _absolute(ro), "rw": _absolute(rw), "allow_net": allow_net}
        reply = self._control.request("grant", "granted", seconds=seconds, **what)
        self._control.watched |= allow_net is None  # Its masks must follow the host's edits.
        self._has_outlet = True
        self._has_grants_to_watch |= allow_net is not None or seconds is not None
        for text in () if self._quiet else reply["warnings"]:
            warnings.warn(text, SandboxWarning, stacklevel=2)

    def revoke(self, *, path: StrPath | None = None, host: str | None = None) -> Revoked:
        """Takes a grant back. What still holds the path is ended, the interpreter included."""
        reply = self._control.request("revoke", "revoked", path=_absolute(path), host=host)
        revoked = _revoked.from_reply(reply)
        if revoked.ended:
            self._interpreter.doubt()
        return revoked

    def limit(
        self,
        *,
        memory: str | None = None,
        pids: int | str | None = None,
        cpus: float | str | None = None,
    ) -> None:
        """Changes the limits that are named. "none" lifts one."""
        self._control.request("limit", "info", memory=memory, pids=pids, cpus=cpus)

    def pending(self) -> list[ApprovalRequest]:
        """The requests that wait for an answer."""
        held: list[ApprovalRequest] = []
        while True:  # A reply has only as many as fit a message.
            reply = self._control.request("pending", "pending", after=held[-1].id if held else 0)
            if not reply["requests"]:
                return held
            held += _approvals.from_reply(reply)

    def approve(self, request: ApprovalRequest | int, *, seconds: float | None = None) -> None:
        """Lets a held request go ahead: this once, or whenever it comes within `seconds`."""
        self._answer(request, True, seconds)

    def deny(self, request: ApprovalRequest | int, *, seconds: float | None = None) -> None:
        """Refuses a held request: this once, or whenever it comes within `seconds`."""
        self._answer(request, False, seconds)

    def _answer(self, request: ApprovalRequest | int, approve: bool, seconds: float | None) -> None:
        number = request.id if isinstance(request, ApprovalRequest) else request
        self._control.request("answer", "answered", id=number, approve=approve, seconds=seconds)

    def notes(self) -> list[str]:
        """What was refused, and what expiring grants ended, since the last call."""
        return list(self._control.request("notes", "notes")["notes"])

    def _explain_failure(self) -> None:
        if self._has_grants_to_watch and not self._quiet:
            try:
                notes = self.notes()
            except SandboxError:  # It has ended since, which the next call reports.
                return
            for text in notes:
                warnings.warn(text, SandboxWarning, stacklevel=3)

    def close(self) -> None:
        """Ends every process inside and drops the scratch files. Calls under way raise.

        An idle interpreter first exits as a script does, which closes its files.
        """
        self._end()
        self._control.notices.say(2)

    def _end(self) -> None:
        try:
            self._let_cells_exit()
        finally:
            self._control.stop()
            for interpreter in self._interpreters if self._control.owned else ():
                interpreter.close()

    def _skip_grace(self) -> None:
        """Makes its end a kill."""
        self._let_cells_exit.detach()

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._control.notices.say(2)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}{' (closed)' if self.closed else ''}>"


def _let_exit(control: Control, interpreters: list[Interpreter]) -> None:
    if not (control.owned and any(interpreter.is_used for interpreter in interpreters)):
        return
    with contextlib.suppress(SandboxError):  # It has ended.
        control.request("prepare_stop", "noted")  # Work on the files would keep them paused.
    for interpreter in interpreters:
        if not interpreter.exit():
            late = f"the interpreter had not exited after {EXIT_SECONDS:g} s"
            control.notices.add([f"{late}, so a thread or an exit handler was cut short"])


def _is_outlet(grant: Mapping[str, Any]) -> bool:
    """Even a read-only grant is one, if it is of a socket."""
    return grant["kind"] != "ro" or not any(
        is_plain(grant["path"]) for is_plain in (os.path.isdir, os.path.isfile)
    )


def _absolute(path: StrPath | None) -> str | None:
    # Unlike abspath, this leaves ".." to the supervisor, which knows where links lead.
    if path is None or not os.fspath(path):
        return None
    return os.path.join(os.getcwd(), os.path.expanduser(path))
