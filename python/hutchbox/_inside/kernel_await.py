"""Top-level `await`. All cells share one event loop, which runs only while a cell awaits."""

import asyncio
from collections.abc import Coroutine
from typing import Any

loop = asyncio.new_event_loop()


def complete(cell: "Coroutine[Any, Any, object]") -> object:
    global loop
    if loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(cell)
    try:
        return loop.run_until_complete(task)
    except BaseException as error:
        if task.done():
            raise
        stopped_by = error
    # The interrupt hit the loop, not the cell, which must not go on during a later one.
    task.cancel()
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError as cancelled:
        stopped_by.__traceback__ = cancelled.__traceback__
    raise stopped_by
