"""Draws a ticket's background, a guilloche: the fine, interlaced curves that banknotes have.

Every pixel is computed in Python, which keeps a core busy for half a second. That is why tickets
are rendered by a task, in a process of its own.
"""

import struct
import zlib
from collections.abc import Iterator
from math import cos, sin, tau
from random import Random

WIDTH, HEIGHT = 680, 320
GOLD = 240, 192, 106
#: How many degrees of opacity a pixel can have. With few, the file is small.
SHADES = 16

#: A point of a curve, and how much ink it leaves: x, y and a number from 0 to 1.
Dot = tuple[float, float, float]


def guilloche(seed: str, resolution: float) -> bytes:
    """Return a transparent PNG whose pattern depends on the seed alone.

    The image has `resolution` pixels for each unit of `WIDTH` and `HEIGHT`.
    """
    width, height = round(WIDTH * resolution), round(HEIGHT * resolution)
    ink = [[0.0] * width for _ in range(height)]
    random = Random(seed)
    for pattern in _waves, _rosette:
        for x, y, amount in pattern(random, resolution):
            across, down = x * resolution, y * resolution
            if 0 <= across < width - 1 and 0 <= down < height - 1:
                # The four nearest pixels share a dot, which makes the curves smooth.
                column, row = int(across), int(down)
                right, lower = across - column, down - row
                for line, share in (ink[row], 1 - lower), (ink[row + 1], lower):
                    line[column] += amount * share * (1 - right)
                    line[column + 1] += amount * share * right
    return _png([bytes(min(SHADES - 1, int(each * SHADES)) for each in line) for line in ink])


def _waves(random: Random, resolution: float) -> Iterator[Dot]:
    """Yield a ribbon of waves along the lower edge."""
    length, phase = random.uniform(50, 80), random.uniform(0, tau)
    for strand in range(18):
        shift = strand * tau / 18
        for step in range(round(WIDTH * resolution)):
            x = step / resolution
            swell = 14 + 8 * sin(x / 47 + phase)
            yield x, HEIGHT - 22 + 8 * sin(x / length + phase) + swell * sin(x / 21 + shift), 0.45


def _rosette(random: Random, resolution: float) -> Iterator[Dot]:
    """Yield rings of petals. Each ring is many copies of one wavy circle, each turned a little."""
    petals = random.randrange(5, 10)
    for radius, depth, amount in (34, 22, 0.4), (86, 30, 0.45), (146, 30, 0.35), (196, 20, 0.2):
        waves, bulge = petals * random.randint(1, 2), random.uniform(0.04, 0.1)
        steps, strands = round(radius * tau * resolution * 2), 6 + radius // 12
        for strand in range(strands):
            for step in range(steps):
                angle = step * tau / steps
                wave = depth * sin(waves * angle + strand * tau / strands)
                reach = (radius + wave) * (1 + bulge * cos(petals * angle))
                yield WIDTH - 110 + reach * cos(angle), 130 + reach * sin(angle), amount


def _png(rows: list[bytes]) -> bytes:
    """Encode rows of opacities, from 0 to `SHADES - 1`, as a PNG with a palette of one colour."""
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 3, 0, 0, 0),
        b"PLTE": bytes(GOLD) * SHADES,
        b"tRNS": bytes(255 * shade // (SHADES - 1) for shade in range(SHADES)),
        # Each row starts with the number of its filter, and 0 is none.
        b"IDAT": zlib.compress(b"".join(b"\0" + row for row in rows)),
        b"IEND": b"",
    }
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
