"""`Sandbox`: cells, commands and files in one live sandbox. Any thread may use it."""

from __future__ import annotations

import builtins
import os
import sys
import warnings
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, overload

from . import _approvals, _cancel, _changes, _commands, _revoked, _supervisor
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
from ._marks import Mark
from ._notebook import Notebook
from ._options import Options, check_callback, own_root, resolve, with_value
from ._revoked import Revoked


class Sandbox:
    """A running sandbox. It ends on `close`, when it is collected, or with this process.

    The keywords are the keys of hutch's config file, such as `ro=["data"]` and `memory="512M"`.
    `python` names the interpreter for cells; the default is this one, with its packages, or
    with `image` that image's `python3`.
    `on_approval` answers the requests that `policy` or `ask` holds. A `detached` sandbox outlives
    this object and this process: it ends on `close`, or after `idle_timeout` (an hour).
    """

    files: Files

    def __init__(
        self,
        *,
        python: StrPath | None = None,
        on_approval: OnApproval | None = None,
        detached: bool = False,
        **options: object,
    ) -> None:
        resolved = resolve(python, options, on_approval, detached)
        try:
            _cancel.shielded(lambda: self._launch(resolved, ()))
            self._warn(resolved)
        except BaseException:
            if hasattr(self, "_control"):
                self._control.stop()
            raise

    @classmethod
    def connect(
        cls, name: str, *, on_approval: OnApproval | None = None, quiet: bool = False
    ) -> Sandbox:
        """Joins your live sandbox with this name or id, whichever process started it.

        If there is none, it raises a SandboxError of the kind not_found.
        """
        check_callback(on_approval)
        box = cls._over(
            Control(_supervisor.find(name), quiet), on_approval and Approver(on_approval)
        )
        if box._approver:
            box._approver.start(box._control.info["socket"])
        return box

    @classmethod
    def _from_options(cls, options: Options, preload: Sequence[str] = ()) -> Sandbox:
        box = cls.__new__(cls)
        box._launch(options, preload)
        return box

    @classmethod
    def _over(cls, control: Control, approver: Approver | None = None) -> Sandbox:
        box = cls.__new__(cls)
        box._adopt(control, approver, Notebook(control))
        return box

    def _adopt(self, control: Control, approver: Approver | None, notebook: Notebook) -> None:
        self._control, self._approver, self._notebook = control, approver, notebook
        self._quiet = control.notices.quiet
        # Only then can there be notes, and asking for them takes as long as a small cell.
        self._has_grants_to_watch = True
        # Whether anything that is done inside can have an effect outside.
        self._has_outlet = True
        if approver and control.lasting:
            weakref.finalize(control, approver.stop)
        self.files = Files(control)

    def _note_grants(self, options: Options) -> None:
        watched = ("allow_net", "allow_http", "secret", "preset", "policy", "ask")
        has_grants_to_watch = any(map(options.config.get, watched))
        self._has_grants_to_watch = has_grants_to_watch or options.detached
        self._has_outlet = has_grants_to_watch or any(map(_is_outlet, self._control.info["grants"]))

    def _launch(self, options: Options, preload: Sequence[str]) -> None:
        config = options.config
        approver = None if options.on_approval is None else Approver(options.on_approval)
        info, supervisor = _supervisor.launch(options, approver.start if approver else None)
        control = Control(info, bool(config.get("quiet")), supervisor)
        try:
            notebook = Notebook(control, shares_bytecode=options.python == sys.executable)
            self._adopt(control, approver, notebook)
            self._note_grants(options)
            if preload:
                notebook.describe(preload=list(preload))
            # A root without Python still runs commands, unless `python=` asked for one.
            if (root := own_root(config)) and options.python and not self._python:
                why = f"cells need Python in {root}=, and {options.python} is not there"
                raise SandboxError(f"{why}; python= takes a name or a path inside it", "not_found")
            _cancel.check()
        except BaseException:
            control.stop()
            raise

    @property
    def _python(self) -> str | None:
        """The interpreter's path inside, if there is one."""
        path: str | None = self._notebook.describe()["python"]
        return path

    def _with_own_interpreter(self, cwd: str | None, name: str | None = None) -> Sandbox:
        """The same sandbox, whose cells run in another notebook. A `cwd` sets that one up."""
        twin = Sandbox.__new__(Sandbox)
        vars(twin).update(vars(self))
        twin._notebook = Notebook(self._control, os.urandom(8).hex() if name is None else name)
        if cwd is not None:
            twin._notebook.describe(cwd=cwd)
        return twin

    def _restart(self) -> None:
        self._notebook.restart()

    def _warn(self, options: Options) -> None:
        try:
            for text in () if options.config.get("quiet") else self.warnings:
                warnings.warn(text, SandboxWarning, stacklevel=3)
        except SandboxWarning:  # The caller's filter makes it an error.
            self.close()
            raise

    @property
    def id(self) -> str:
        """What `hutch ps` shows, and `connect` and `hutch exec` take."""
        return str(self._control.info["id"])

    @property
    def name(self) -> str | None:
        name: str | None = self._control.info["name"]
        return name

    @property
    def warnings(self) -> list[str]:
        """What hutch warned of at the start and, once it is closed, at the end."""
        return self._control.notices.at_start + self._control.notices.at_end

    @property
    def closed(self) -> bool:
        """Whether it was closed or detached, or has ended by itself."""
        return not self._control.alive

    @property
    def audit_head(self) -> str | None:
        """After `close`, the last hash of the audit log, for `hutch audit verify --head`."""
        # A pool may still be closing it, or it has ended by itself.
        if self.closed and not self._control.lasting:
            self._control.stop()
        return self._control.report.get("audit_head")

    def info(self) -> dict[str, Any]:
        """The sandbox's folders, labels and lifetime, its use of memory and CPU, and its limits."""
        return _public(self._control.request("info", "info"))

    def run_python(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_stdout: Listener | None = None,
        on_stderr: Listener | None = None,
    ) -> Cell:
        """Runs code as a notebook does. Cells take turns, and share their variables."""
        return self._run_cell(code, timeout=timeout, on_stdout=on_stdout, on_stderr=on_stderr)

    def _run_cell(self, code: str, **how: Any) -> Cell:
        """`run_python`, with every keyword of `Notebook.run`."""
        cell = self._notebook.run(code, **how)
        if cell.error and cell.status != "refused":
            self._explain_failure(stacklevel=4)
        return cell

    def snapshot(self, *, variables: bool = True) -> Mark:
        """Saves the variables, and the files of the home folder, `/tmp` and the `cow` folders.

        In an image it saves the whole root too. What could not be brought back, such as a thread,
        makes it raise and say so.
        """
        return self._notebook.snapshot(variables)

    def rollback(self, mark: Mark | str) -> None:
        """Goes back, or forward, to a mark, which stays usable. Running commands are ended."""
        for text in self._notebook.rollback(mark):
            if not self._quiet:
                warnings.warn(text, SandboxWarning, stacklevel=2)

    def forget(self, mark: Mark | str) -> None:
        """Frees the memory and the disk space that a mark holds."""
        self._notebook.forget(mark)

    def commit(self, ref: str) -> str:
        """Saves the root of a sandbox in an image as the image `ref`, and returns its digest."""
        digest: str = self._control.work("commit", "committed", image=ref)["digest"]
        return digest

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
        self._notebook.check_not_called_back()
        return _changes.apply(self._control, paths, skip_ignored)

    def interrupt(self) -> None:
        """Interrupts the cell that is running, whoever sent it, as Ctrl-C would."""
        self._notebook.interrupt()

    @overload
    def run(
        self,
        command: CommandLine,
        *,
        background: Literal[False] = False,
        stdin: Input | None = None,
        env: Mapping[str, str] | None = None,
        cwd: StrPath | None = None,
        user: str | None = None,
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
        user: str | None = None,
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
        user: str | None = None,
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
        In an image, `user` is who runs it, as "NAME_OR_UID[:GROUP]".
        """
        request = _commands.Request(
            command, stdin, env or {}, cwd, timeout, on_stdout, on_stderr, output_limit
        )._replace(
            pty=pty,
            on_stdout_bytes=on_stdout_bytes,
            on_stderr_bytes=on_stderr_bytes,
            pip_layer=True,
            user=user,
        )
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
        allow_http: str | None = None,
        secret: str | Mapping[str, object] | None = None,
        publish: int | str | None = None,
        seconds: float | None = None,
    ) -> None:
        """Adds one path, host, rule, secret or port, until it is revoked or for `seconds`.

        A secret replaces that of its name. It is "NAME@HOST", or a mapping of `name`, `hosts`, and
        `value` or `file`.
        """
        what: dict[str, object] = {"ro": _absolute(ro), "rw": _absolute(rw), "allow_net": allow_net}
        what |= _given(allow_http=allow_http, secret=secret and with_value(secret), publish=publish)
        self._grant(seconds, **what)

    def publish(self, port: int | str, *, seconds: float | None = None) -> int:
        """Leads a free port of the host's 127.0.0.1 to `port` inside, and returns its number.

        A str is read as `--publish` reads it, as in "8080:8000".
        """
        spelled = f"0:{port}" if isinstance(port, int) else port
        return int(self._grant(seconds, publish=spelled)["port"])

    def _grant(self, seconds: float | None, **what: object) -> dict[str, Any]:
        reply = self._control.request("grant", "granted", seconds=seconds, **what)
        is_path = bool(what.get("ro") or what.get("rw"))
        self._control.watched |= is_path  # Its masks must follow the host's edits.
        self._has_outlet = True
        self._has_grants_to_watch |= not is_path or seconds is not None
        for text in () if self._quiet else reply["warnings"]:
            warnings.warn(text, SandboxWarning, stacklevel=3)
        return reply

    def revoke(
        self,
        *,
        path: StrPath | None = None,
        host: str | None = None,
        allow_http: str | None = None,
        secret: str | None = None,
        publish: int | str | None = None,
    ) -> Revoked:
        """Takes a grant back. What still holds the path is ended, the interpreter included."""
        others = _given(allow_http=allow_http, secret=secret, publish=publish)
        reply = self._control.request(
            "revoke", "revoked", path=_absolute(path), host=host, **others
        )
        return _revoked.from_reply(reply)

    def limit(
        self,
        *,
        memory: str | None = None,
        pids: int | str | None = None,
        cpus: float | str | None = None,
        timeout: float | str | None = None,
    ) -> None:
        """Changes the limits that are named. "none" lifts one, and `timeout` counts from now."""
        self._control.request("limit", "info", memory=memory, pids=pids, cpus=cpus, timeout=timeout)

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

    def _explain_failure(self, stacklevel: int = 3) -> None:
        if self._has_grants_to_watch and not self._quiet:
            try:
                notes = self.notes()
            except SandboxError:  # It has ended since, which the next call reports.
                return
            for text in notes:
                warnings.warn(text, SandboxWarning, stacklevel=stacklevel)

    def detach(self) -> None:
        """Lets go of a detached or connected sandbox, which goes on. `close` still ends it."""
        if not self._control.lasting:
            why = "this sandbox ends with this process; start it with detached=True to keep it"
            raise SandboxError(why, "invalid_input")
        self._control.let_go()
        if self._approver:
            self._approver.stop()

    def close(self) -> None:
        """Ends every process inside and drops the scratch files. Calls under way raise.

        An idle interpreter first exits as a script does, which closes its files.
        """
        self._end()
        self._control.notices.say(2)

    def _end(self) -> None:
        self._control.stop()

    def _skip_grace(self) -> None:
        """Makes its end a kill."""
        self._control.at_once = True

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *_: object) -> None:
        if self._control.lasting:
            self.detach()
        else:
            self._end()
            self._control.notices.say(2)

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}{' (closed)' if self.closed else ''}>"

    @staticmethod
    def list() -> builtins.list[dict[str, Any]]:
        """The `info()` of each of your live sandboxes, oldest first."""
        return [_public(info) for info in _supervisor.find_all()]


def _public(info: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in info.items() if key not in ("event", "version")}


def _given(**fields: object) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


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
