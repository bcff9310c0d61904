"""What `hutch mcp` sends stays within what common clients and their models take."""

import asyncio
import base64
import io
import json
import random
import re
import struct
import sys
import zlib

import pytest
from google.genai import types as gemini
from PIL import Image
from test_mcp import in_loop, served

pytestmark = pytest.mark.once

# Claude Desktop's limit on a result, Anthropic's on a side in a long chat, and the time after which
# the TypeScript SDK's clients give up.
MAX_RESULT, MAX_SIDE, CLIENT_SECONDS = 1_000_000, 2000, 60
SHOW = """
class Shown:
    def __init__(self, **forms): self.forms = forms
    def __repr__(self): return "Shown()"
    def _repr_mimebundle_(self, **_): return self.forms
def show(media_type, form): display(Shown(**{media_type: form}))
"""


def encoded(image, format, **options):
    data = io.BytesIO()
    image.save(data, format, **options)
    return data.getvalue()


def opened(result):
    """The text of a result, and its images as another decoder reads them."""
    assert len(result.model_dump_json(exclude_none=True).encode()) <= MAX_RESULT
    images = []
    for block in result.content:
        if block.type == "image":
            images.append(image := Image.open(io.BytesIO(base64.b64decode(block.data))))
            image.load()
            assert block.mime_type == image.get_format_mimetype()
            assert image.format in ("PNG", "JPEG")
            assert max(image.size) <= MAX_SIDE
    return "".join(block.text for block in result.content if block.type == "text"), images


async def put(tools, path, data):
    content = base64.encodebytes(data).decode()
    await tools.ok("write_file", path=path, content=content, encoding="base64")


async def both_ways(tools, data):
    """As a file, and as a cell's value."""
    await put(tools, "image", data)
    code = f"{SHOW}\nshow('image/png', open('image', 'rb').read())"
    calls = [("read_file", {"path": "image"}), ("run_python", {"code": code})]
    return [opened(await tools.client.call_tool(*call)) for call in calls]


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--pids=32"]], ids=["default", "few tasks"])
@in_loop
async def test_hundreds_of_calls_at_once_wait_their_turn(hutch, options):
    count = 15 if options else 150
    # No command ends before the last cell has run, so all are under way together.
    line = "until [ -e /tmp/go ]; do sleep 0.2; done | cat | cat"
    async with served(hutch, *options) as tools:
        calls = [
            call
            for n in range(count)
            for call in [
                tools.ok("run_command", command=f"{line}; echo {n}"),
                tools.ok("run_python", code=str(n)),
                tools.ok("write_file", path=str(n), content="x" * n),
            ]
        ]
        last = tools.ok("run_python", code="open('/tmp/go', 'w')")
        *said, _ = await asyncio.gather(*calls, last)
    assert said[0::3] == said[1::3] == [str(n) for n in range(count)]
    assert [int(text.split()[1]) for text in said[2::3]] == list(range(count))


@in_loop
async def test_a_tall_image_is_scaled_and_a_small_one_keeps_its_pixels(hutch):
    tall = Image.new("RGB", (80, 9288), "red")
    tall.paste("blue", (0, 4644, 80, 9288))
    small = Image.frombytes("RGBA", (30, 20), random.Random(1).randbytes(2400))
    async with served(hutch) as tools:
        for text, [image] in await both_ways(tools, encoded(tall, "PNG")):
            assert "scaled from 80x9288 to 17x2000" in text
            assert [image.getpixel((8, y))[:3] for y in (990, 1010)] == [(255, 0, 0), (0, 0, 255)]
        for text, [image] in await both_ways(tools, encoded(small, "PNG")):
            assert (text, image.tobytes()) == ("", small.tobytes())


@in_loop
async def test_every_format_arrives_upright_as_png_or_jpeg(hutch):
    red, turned = Image.new("RGB", (40, 20), "red"), Image.Exif()
    turned[0x0112] = 6
    frames = {"save_all": True, "append_images": [Image.new("RGB", (40, 20), "blue")]}
    async with served(hutch) as tools:
        for data, size in [
            (encoded(red, "GIF", **frames), (40, 20)),
            (encoded(red, "WEBP"), (40, 20)),
            (encoded(red, "JPEG", exif=turned), (20, 40)),
        ]:
            for _, [image] in await both_ways(tools, data):
                assert image.size == size
                assert image.getpixel((9, 9))[:3] == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.slow
@in_loop
async def test_heavy_images_share_one_result_in_their_order(hutch):
    noise = Image.frombytes("RGB", (650, 650), random.Random(1).randbytes(650 * 650 * 3))
    noise.putalpha(255)
    noise.paste((0, 0, 0, 0), (0, 0, 200, 200))
    async with served(hutch) as tools:
        await put(tools, "noise", encoded(noise, "PNG"))
        await put(tools, "dot", encoded(Image.new("RGB", (1, 1)), "PNG"))
        code = f"""{SHOW}
print("\\1" * 20_000)
for name in ["noise", "dot"] * 3 + ["dot"] * 6: show("image/png", open(name, "rb").read())"""
        text, images = opened(await tools.client.call_tool("run_python", {"code": code}))
    assert [image.width > 300 for image in images] == [True, False] * 3 + [False] * 4
    assert images[0].getpixel((20, 20))[:3] == (255, 255, 255)
    assert "2 more of the images left out" in text


@in_loop
async def test_what_is_no_image_becomes_a_note(hutch):
    good = encoded(Image.effect_noise((64, 64), 50), "PNG")
    header = b"IHDR" + struct.pack(">II", 9000, 9000) + good[24:29]
    vast = good[:12] + header + struct.pack(">I", zlib.crc32(header)) + good[33:]
    async with served(hutch) as tools:
        for data, why in [(good[:999], "not a valid image"), (vast, "9000x9000 pixels")]:
            for text, images in await both_ways(tools, data):
                assert images == []
                assert re.search(f"image 1 is left out: .*{why}", text)
        [(_, from_file), (text, from_cell)] = await both_ways(tools, good[:6])
        assert from_file == from_cell == []
        assert "not a valid image" in text


@in_loop
async def test_html_and_svg_come_back_as_their_content_or_a_note(hutch):
    async with served(hutch, python=sys.executable) as tools:
        await tools.ok("run_python", code=SHOW)
        for media_type, form in [("text/html", "<b>42</b>"), ("image/svg+xml", "<svg><g/></svg>")]:
            said = await tools.ok("run_python", code=f"show({media_type!r}, {form!r})")
            assert said == f"Shown()\n[{media_type}]\n{form}"
            said = await tools.ok("run_python", code=f"show({media_type!r}, 'x' * 99_999)")
            assert f"its {media_type} form, of 99999 bytes, is not shown" in said
        table = await tools.ok("run_python", code="import pandas; pandas.DataFrame({'a': [7]})")
        assert table.split() == ["a", "0", "7"]


@in_loop
async def test_schemas_and_defaults_suit_common_clients(hutch):
    async with served(hutch) as tools:
        schemas = {it.name: it.input_schema for it in (await tools.client.list_tools()).tools}
        # Gemini's own clients send every number as a float.
        assert "empty" in await tools.ok("list_files", depth=2.0)
    for schema in schemas.values():
        gemini.Schema.model_validate(schema)
        # That class has this keyword for Vertex AI alone.
        assert "additionalProperties" not in json.dumps(schema)
    with pytest.raises(ValueError, match="exclusiveMinimum"):
        gemini.Schema.model_validate({"type": "number", "exclusiveMinimum": 0})
    for tool in "run_python", "run_command":
        assert schemas[tool]["properties"]["timeout"]["default"] <= CLIENT_SECONDS - 10


@in_loop
async def test_write_file_takes_binary(hutch):
    async with served(hutch) as tools:
        await put(tools, "all", bytes(range(256)))
        for wrong, why in [("base64", "not base64"), ("hex", '"utf-8" or "base64"')]:
            assert why in await tools.error("write_file", path="all", content="?", encoding=wrong)
        code = "open('all', 'rb').read() == bytes(range(256))"
        assert await tools.ok("run_python", code=code) == "True"
