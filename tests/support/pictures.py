"""Image files made byte by byte, and a process with little memory to read them in."""

import importlib
import io
import struct
import subprocess
import sys
import textwrap
import zlib

import numpy as np
from PIL import Image

ERROR_PAGE = b"<html><body><h1>502 Bad Gateway</h1>The server did not answer.</body></html>\n"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"


def noise(width=24, height=16, channels=3, seed=0):
    shape = (height, width, channels) if channels > 1 else (height, width)
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def blocks():
    """48×32 pixels that survive lossy formats."""
    return noise(3, 2).repeat(16, axis=0).repeat(16, axis=1)


def outcome(data, **limits):
    """The bytes of the decoded pixels, or the reason to skip the file."""
    from pipeline.images.decode import ImageLimits, SampleError, decode_image

    try:
        return decode_image(data, ImageLimits(**limits)).tobytes()
    except SampleError as error:
        return error.reason


def encoded(image, format, **options):
    if format == "HEIF":
        importlib.import_module("pillow_heif").register_heif_opener()
    elif format == "JXL":
        importlib.import_module("pillow_jxl")
    buffer = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(buffer, format, **options)
    return buffer.getvalue()


def in_two_passes(image, size, filter=Image.Resampling.BICUBIC):
    """Pillow's resize, with the horizontal pass first in every version."""
    return image.resize((size[0], image.height), filter).resize(size, filter)


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def stored_for(upright, orientation):
    """The pixels that a camera stores, written out from the EXIF standard's table."""
    turned = upright.swapaxes(0, 1)
    stored = [upright, upright[:, ::-1], upright[::-1, ::-1], upright[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    return np.ascontiguousarray(stored[orientation - 1])


def png_chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def raw_png(size, depth, colour_type, rows, before=b"", after=b""):
    header = struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0)
    packer = zlib.compressobj(1)
    pixels = b"".join(packer.compress(b"\0" + row) for row in rows) + packer.flush()
    chunks = png_chunk(b"IHDR", header), before, png_chunk(b"IDAT", pixels), after
    return PNG_SIGNATURE + b"".join(chunks) + png_chunk(b"IEND", b"")


def rgb_png(pixels, **chunks):
    return raw_png(pixels.shape[1::-1], 8, 2, [row.tobytes() for row in pixels], **chunks)


def black_png(width, height):
    """A real image of any size, made without holding its pixels."""
    return raw_png((width, height), 1, 0, [bytes(-(-width // 8))] * height)


def run_capped(setup, work, megabytes, *arguments):
    """Runs `setup`, then `work` with this much more memory at most, and returns what it prints."""
    cap = f"""
        import re, resource
        status = open("/proc/self/status").read()
        used = int(re.search(r"VmData:\\s*(\\d+)", status)[1]) * 1024
        resource.setrlimit(resource.RLIMIT_DATA, (used + {megabytes} * 10**6,) * 2)
    """
    program = "\n".join(map(textwrap.dedent, ("import sys", setup, cap, work)))
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()
