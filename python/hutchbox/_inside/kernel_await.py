"""Top-level `await`. All cells share one event loop, which runs only while a cell awaits."""

import asyncio
from types import CodeType

from .kernel import CO_COROUTINE

loop = asyncio.new_event_loop()


async def evaluate(codes: "list[CodeType]", variables: "dict[str, object]") -> object:
    for code in codes:
        value = eval(code, variables)
        if code.co_flags & CO_COROUTINE:
            value = await value
    return value


def complete(codes: "list[CodeType]", variables: "dict[str, object]") -> object:
    global loop
    if loop.is_closed():
        loop = asyncio.new_event_loop()
    asyncio.set_event_loop(loop)
    task = loop.create_task(evaluate(codes, variables))
    try:
        return loop.run_until_complete(task)
    except BaseException as error:
        if task.done():
            if not task.cancelled():
                task.exception()  # Or asyncio would log it as never retrieved.
            raise
        stopped_by = error
    # The interrupt hit the loop, not the cell, which must not go on during a later one.
    task.cancel()
    try:
        return loop.run_until_complete(task)
    except asyncio.CancelledError as cancelled:
        stopped_by.__traceback__ = cancelled.__traceback__
    raise stopped_by
