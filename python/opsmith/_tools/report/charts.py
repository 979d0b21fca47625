"""The geometry of the page's pictures. The template draws them."""

import base64
import math
import struct
import zlib
from dataclasses import dataclass

import numpy

from opsmith._harness import tables
from opsmith._harness.bench.results import Record
from opsmith._harness.check.result import ErrorMap

#: Error over bound, and its colour. Rounding a half-precision result alone comes close to 1.
ERROR_RAMP = {0.001: (240, 244, 250), 0.1: (181, 206, 236), 0.7: (110, 160, 217), 1: (20, 55, 115)}
PAST_BOUND = (217, 48, 37)


def error_image(error_map: ErrorMap) -> str:
    """Returns a PNG with a pixel for each cell, as a data address."""
    ratios = numpy.nan_to_num(numpy.array(error_map, dtype=float), nan=math.inf)
    powers = numpy.log10(ratios.clip(1e-9, 1))
    channels = [
        numpy.interp(powers, numpy.log10(list(ERROR_RAMP)), ramp)
        for ramp in zip(*ERROR_RAMP.values(), strict=True)
    ]
    pixels = numpy.where(ratios[..., None] > 1, PAST_BOUND, numpy.stack(channels, -1)).astype(numpy.uint8)
    chunks = {
        b"IHDR": struct.pack(">IIBBBBB", *reversed(ratios.shape), 8, 2, 0, 0, 0),
        b"IDAT": zlib.compress(b"".join(b"\0" + row.tobytes() for row in pixels)),
        b"IEND": b"",
    }
    png = b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        for kind, data in chunks.items()
    )
    return f"data:image/png;base64,{base64.b64encode(png).decode()}"


def bar_reach(record: Record) -> float:
    """Returns the speedup, and the slowdown, that fill a bar's half."""
    ratios = [ratio for race in record.races for name in record.candidates if (ratio := race.speedup(name))]
    return min(max([1.5, *(max(ratio, 1 / ratio) for ratio in ratios)]), 8)


def bar(speedup: float, reach: float) -> tuple[float, float]:
    """Returns its left edge and width in percent, on a logarithmic scale with 1× in the middle."""
    length = 50 * min(abs(math.log(speedup, reach)), 1)
    return round(50 if speedup >= 1 else 50 - length, 1), round(length, 1)


@dataclass(frozen=True)
class Axis:
    """The values from `low` to `high` lie from `start` to `end` in the picture, on a logarithmic scale."""

    low: float
    high: float
    start: float
    end: float

    @staticmethod
    def around(values: list[float], start: float, end: float) -> "Axis":
        return Axis(min(values) / 2, max(values) * 2, start, end)

    def __call__(self, value: float) -> float:
        share = math.log(value / self.low, self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        steps = (1, 2, 5) if self.high < 1000 * self.low else (1,)
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)))
        values = (step * 10.0**power for power in powers for step in steps)
        return [(self(value), f"{value:,g}") for value in values if self.low <= value <= self.high]


@dataclass(frozen=True)
class Point:
    number: int  #: of the case on the page
    intensity: float
    ours: float
    peer: float | None
    title: str


@dataclass(frozen=True)
class Roofline:
    """The chart plots TFLOP/s against FLOPs per byte."""

    x: Axis
    y: Axis
    bandwidth: float  #: TB/s
    peaks: list[float]
    points: list[Point]

    @property
    def slope_start(self) -> float:
        """Returns the intensity at which the bandwidth limit enters the picture."""
        return max(self.x.low, self.y.low / self.bandwidth)


def roofline(record: Record) -> Roofline | None:
    points, peaks = [], set()
    for number, race in enumerate((race for races in record.groups.values() for race in races), 1):
        ours, peer = race.leader, race.best_peer
        if race.flops and race.bytes and race.peak_flops and ours and ours.seconds:
            rate = race.flops / ours.seconds / 1e12
            peer_rate = race.flops / peer.seconds / 1e12 if peer and peer.seconds else None
            other = f", {peer.name} {tables.figure(peer_rate)}" if peer else ""
            title = f"{number}. {race.name}: {ours.name} {tables.figure(rate)} TFLOP/s{other}"
            points.append(Point(number, race.flops / race.bytes, rate, peer_rate, title))
            peaks.add(race.peak_flops / 1e12)
    if not points or not (bandwidth := record.bytes_per_second / 1e12):
        return None
    x = Axis.around([*(point.intensity for point in points), *(peak / bandwidth for peak in peaks)], 70, 940)
    rates = [rate for point in points for rate in (point.ours, point.peer) if rate]
    y = Axis.around([*peaks, *rates], 400, 16)
    return Roofline(x, y, bandwidth, sorted(peaks), points)
