"""A chat backend's code interpreter. Each conversation has a sandbox that outlives the workers.

pip install fastapi uvicorn pandas matplotlib
uvicorn --app-dir examples chat_backend:app --workers 2

Variables last until a conversation has been idle for 30 minutes, and files until it is deleted.
There is no login. Before you expose it, check that each conversation is the caller's.
"""

import asyncio
import base64
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Body, Depends, FastAPI, HTTPException, Path, Request, Response
from fastapi.responses import JSONResponse

from hutchbox import AsyncSandbox, FileError, NameTakenError, SandboxError

MAX_FILE_BYTES = 32 << 20

app = FastAPI()

Conversation = Annotated[str, Path(pattern=r"^[A-Za-z0-9-]{1,50}$")]


async def find(name: str) -> AsyncSandbox | None:
    try:
        return await AsyncSandbox.connect(name)
    except SandboxError as error:
        if error.kind != "not_found":
            raise
        return None


async def sandbox_of(conversation: Conversation) -> AsyncIterator[AsyncSandbox]:
    name = f"chat-{conversation}"
    try:
        box = await find(name) or await AsyncSandbox(
            name=name, home=name, detached=True, idle_timeout="30m"
        )
    except NameTakenError:  # Another worker was quicker.
        box = await AsyncSandbox.connect(name)
    async with box:  # Its end only lets go.
        yield box


Box = Annotated[AsyncSandbox, Depends(sandbox_of)]


@app.post("/conversations/{conversation}/cells")
async def run_cell(box: Box, code: Annotated[str, Body(embed=True)]) -> dict[str, object]:
    cell = await box.run_python(code, timeout=120)
    return {
        "stdout": cell.stdout,
        "stderr": cell.stderr,
        "text": cell.text,
        "error": cell.error and str(cell.error),
        "charts": [base64.b64encode(it.png).decode() for it in cell.results if it.png],
    }


@app.put("/conversations/{conversation}/files/{name}", status_code=204)
async def upload(box: Box, name: str, request: Request) -> None:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_FILE_BYTES:
            raise HTTPException(413, f"a file has at most {MAX_FILE_BYTES} bytes")
    await box.files.write(name, bytes(content))


@app.get("/conversations/{conversation}/files/{name}")
async def download(box: Box, name: str) -> Response:
    content = await box.files.read_bytes(name, max_bytes=MAX_FILE_BYTES)
    # The sandboxed code wrote it, so a browser must not take it for a page of ours.
    return Response(content, media_type="application/octet-stream")


@app.delete("/conversations/{conversation}", status_code=204)
async def end(conversation: Conversation) -> None:
    name = f"chat-{conversation}"
    if box := await find(name):
        await box.close()
    discard = await asyncio.create_subprocess_exec("hutch", "home", "discard", name)
    if await discard.wait():
        raise HTTPException(409, "there is no such conversation, or it is in use again")


@app.exception_handler(SandboxError)
async def report(_: Request, error: SandboxError) -> JSONResponse:
    if isinstance(error, FileError):
        status = 404 if isinstance(error, FileNotFoundError) else 400
    else:
        status = 503  # As when it has just ended. The next request starts a new one.
    return JSONResponse({"detail": str(error)}, status)
