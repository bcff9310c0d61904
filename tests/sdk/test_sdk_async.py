"""`AsyncSandbox`: calls overlap, and a cancelled one ends its work."""

import asyncio
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import host
from hutchbox import AsyncSandbox, Pool, SandboxError

pytestmark = pytest.mark.usefixtures("sdk")


def in_sandbox(test):
    async def main():
        async with asyncio.timeout(120), AsyncSandbox() as box:
            await test(box)
        assert box.closed

    return lambda: asyncio.run(main())


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@in_sandbox
async def test_cells_commands_and_files_are_awaited(box):
    await box.files.write("a", "6")
    assert (await box.run_python("int(open('a').read()) * 7")).text == "42"
    async with await box.run("cat", background=True) as process:
        await process.write(await box.files.read("a"))
        await process.close_stdin()
        assert (await process.wait()).stdout == "6"
    with pytest.raises(FileNotFoundError):
        await box.files.read("missing")


@in_sandbox
async def test_more_calls_overlap_than_the_executor_has_threads(box):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
    started = asyncio.Semaphore(0)
    script = "echo; until [ -e go ]; do sleep 0.2; done"
    calls = asyncio.gather(
        *(box.run(script, on_stdout=lambda _: started.release()) for _ in range(40))
    )
    for _ in range(40):
        await started.acquire()
    await box.files.write("go", "")
    assert all(done.ok for done in await calls)


@in_sandbox
async def test_callbacks_run_on_the_loop(box):
    seen = []

    async def listener(text):
        await asyncio.sleep(0)
        seen.append((text, threading.current_thread()))

    await box.run("printf a", on_stdout=listener)
    await box.run_python("print(end='b')", on_stdout=listener)
    assert seen == [(text, threading.current_thread()) for text in "ab"]


@in_sandbox
async def test_cancelling_ends_the_command(box):
    started = asyncio.Event()
    task = asyncio.create_task(box.run("sleep 600 & echo; wait", on_stdout=lambda _: started.set()))
    await started.wait()
    await cancel(task)
    assert "sleep" not in (await box.run("grep -hv ') [ZX] ' /proc/[0-9]*/stat")).stdout


@in_sandbox
async def test_cancelling_interrupts_its_own_cell_and_keeps_variables(box):
    started = asyncio.Event()
    code = "x = 1\nprint()\nwhile True: pass"
    running = asyncio.create_task(box.run_python(code, on_stdout=lambda _: started.set()))
    await started.wait()
    waiting = asyncio.create_task(box.run_python("x = 2"))
    await asyncio.sleep(0.1)
    await cancel(waiting)
    await asyncio.sleep(0.2)
    assert not running.done()
    await cancel(running)
    assert (await box.run_python("x")).text == "1"


def test_cancelling_the_start_leaves_nothing():
    async def main():
        box = AsyncSandbox()
        task = asyncio.ensure_future(box)
        await asyncio.sleep(0)
        await cancel(task)
        assert not host.descendants(os.getpid())
        with pytest.raises(SandboxError):
            await box.run("true")

    asyncio.run(main())


def test_pool_serves_tasks():
    async def job(pool, n):
        async with pool.sandbox() as box:
            return (await box.run_python(f"{n}")).text

    async def main():
        async with Pool(size=2) as pool:
            return await asyncio.gather(*(job(pool, n) for n in range(5)))

    assert asyncio.run(main()) == list("01234")
