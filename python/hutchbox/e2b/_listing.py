"""`Sandbox.list`: the running sandboxes that `hutchbox.e2b` has started, in any process."""

from __future__ import annotations

import contextlib
from typing import Any

from .._control import Control
from .._errors import SandboxError
from .._sandbox import Sandbox
from .._threads import in_thread
from ._errors import InvalidArgumentException, SandboxException, translated
from ._models import SandboxInfo, SandboxListOrder, SandboxQuery
from ._record import SharedRecord
from ._session import describe, ignore_connection_options

_PAGE = 100


class _Paginator:
    def __init__(
        self,
        query: SandboxQuery | None = None,
        limit: int | None = None,
        next_token: str | None = None,
        order: SandboxListOrder | None = None,
        **opts: Any,
    ) -> None:
        ignore_connection_options(opts)
        self.query, self.limit, self.order = query, limit, order
        self._next_token = next_token
        self._has_next = True

    @property
    def has_next(self) -> bool:
        return self._has_next

    @property
    def next_token(self) -> str | None:
        return self._next_token

    def _next_page(self, opts: dict[str, Any]) -> list[SandboxInfo]:
        ignore_connection_options(opts)
        if not self._has_next:
            raise SandboxException("No more items to fetch")
        if self.order not in (None, "asc", "desc"):
            raise InvalidArgumentException(f"order is 'asc' or 'desc', not {self.order!r}")
        if not isinstance(limit := self.limit or _PAGE, int) or limit < 0:
            raise InvalidArgumentException(f"limit is a number of sandboxes, not {limit!r}")
        query, token, ascends = self.query or SandboxQuery(), self._next_token, self.order == "asc"
        found = sorted((it for it in _all() if _fits(it, query)), key=_place, reverse=not ascends)
        if token:
            found = [it for it in found if (_place(it) > token if ascends else _place(it) < token)]
        self._has_next = len(found) > limit
        self._next_token = _place(found[limit - 1]) if self._has_next else None
        return found[:limit]


class SandboxPaginator(_Paginator):
    def next_items(self, **opts: Any) -> list[SandboxInfo]:
        """The next page. The newest sandbox comes first, unless the order is "asc"."""
        return self._next_page(opts)


class AsyncSandboxPaginator(_Paginator):
    async def next_items(self, **opts: Any) -> list[SandboxInfo]:
        return await in_thread(lambda: self._next_page(opts))


def _all() -> list[SandboxInfo]:
    found = []
    with translated():
        for info in Sandbox.list():
            # It is not one of these, or has ended since.
            with contextlib.suppress(SandboxError):
                found.append(describe(info, SharedRecord(Control(info, True)).read()))
    return found


def _place(info: SandboxInfo) -> str:
    """As a token, this holds even if that sandbox ends before the next page."""
    return f"{info.started_at:%Y%m%d%H%M%S%f}-{info.sandbox_id}"


def _fits(info: SandboxInfo, query: SandboxQuery) -> bool:
    return (
        all(info.metadata.get(key) == value for key, value in (query.metadata or {}).items())
        and (not query.state or info.state in query.state)
        and (not query.started_after or info.started_at >= query.started_after.astimezone())
        and (not query.template or query.template == info.template_id)
    )
