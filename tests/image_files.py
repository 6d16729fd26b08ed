"""Encoded images for tests, whole and damaged."""

import io
import struct
import zlib

import numpy as np
from PIL import Image


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def flat(colour, size=(4, 4), format="PNG"):
    return encode(Image.new("RGB", size, colour), format)


def noise(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


def truncated(format="JPEG"):
    data = encode(Image.fromarray(noise(64, 64)), format)
    return data[: len(data) // 2]


def png_that_claims(width, height):
    """Returns a small PNG whose header states another size."""
    data, header = flat("red"), b"IHDR" + struct.pack(">II5B", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
