"""Draws line charts as inline SVG, which needs no script and takes its colours from the page's style sheet."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

# The size of a chart and its margins, in pixels.
_WIDTH = 520
_HEIGHT = 280
_LEFT = 52
_RIGHT = 16
_TOP = 10
_BOTTOM = 42
_MAX_POINTS = 400
COLOURS = 8
Point = tuple[float, float]


class Series(NamedTuple):
    """One curve. `run` is the index of its run, which selects the colour."""

    run: int
    name: str
    points: Sequence[Point]
    dots: bool = False


class Marker(NamedTuple):
    """A symbol on the x-axis that marks an event, with `text` as its tooltip."""

    run: int
    x: float
    sign: str
    text: str


def short_number(value: float) -> str:
    for limit, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= limit:
            return f"{value / limit:.4g}{unit}"
    return f"{value:.4g}"


class _Axis:
    """Maps values to the pixels from `start` to `stop`, with about six round ticks. `zero` makes it begin at 0."""

    def __init__(self, values: Sequence[float], start: float, stop: float, zero: bool, log: bool) -> None:
        self._scale: Callable[[float], float] = math.log10 if log else float
        low = self._scale(0 if zero and not log else min(values))
        high = self._scale(max(values))
        high = high if high - low > 1e-9 * max(1, abs(high)) else low + max(1, abs(low))
        power = 10 ** math.floor(math.log10((high - low) / 6))
        step = next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * 6 >= high - low)
        if log:
            step = max(1, step)  # Ticks fall on whole powers of ten.
        first = math.floor(low / step)
        last = math.ceil(high / step)
        self._low = first * step
        self._high = last * step
        self._start = start
        self._stop = stop
        self.ticks = [10.0 ** (n * step) if log else n * step for n in range(first, last + 1)]

    def pixel(self, value: float) -> str:
        share = (self._scale(value) - self._low) / (self._high - self._low)
        return f"{self._start + share * (self._stop - self._start):.1f}"


def _downsampled(points: Sequence[Point]) -> list[Point]:
    """Average consecutive points, so that at most `_MAX_POINTS` remain."""
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [(sum(x for x, _ in group) / len(group), sum(y for _, y in group) / len(group)) for group in groups]


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    markers: Sequence[Marker] = (),
    zero: bool = False,
    log: bool = False,
) -> str:
    """Return a chart as an HTML figure. `zero` starts the y-axis at 0, and `log` makes the x-axis logarithmic."""
    curves = []
    for curve in series:
        drawable = [(x, y) for x, y in curve.points if x > 0 or not log]
        curves.append(curve._replace(points=_downsampled(drawable)))
    points = [point for curve in curves for point in curve.points]
    if not points:
        return f'<figure><figcaption>{title}</figcaption><p class="quiet">Nothing to show yet.</p></figure>'

    bottom = _HEIGHT - _BOTTOM
    right = _WIDTH - _RIGHT
    x_axis = _Axis([x for x, _ in points] + [marker.x for marker in markers], _LEFT, right, zero=False, log=log)
    y_axis = _Axis([y for _, y in points], bottom, _TOP, zero=zero, log=False)
    parts = [f'<path class="grid" d="M{_LEFT} {y_axis.pixel(y)}H{right}"/>' for y in y_axis.ticks]
    for y in y_axis.ticks:
        parts.append(f'<text x="{_LEFT - 6}" y="{y_axis.pixel(y)}" dy="4" text-anchor="end">{short_number(y)}</text>')
    for x in x_axis.ticks:
        parts.append(f'<text x="{x_axis.pixel(x)}" y="{bottom + 16}" text-anchor="middle">{short_number(x)}</text>')
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x_label}</text>')
    parts += [_draw_curve(curve, x_axis, y_axis) for curve in curves]
    for run, x, sign, text in markers:
        place = f'x="{x_axis.pixel(x)}" y="{bottom - 4}" text-anchor="middle"'
        parts.append(f'<text class="marker run{run % COLOURS}" {place}>{sign}<title>{escape(text)}</title></text>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{svg}</figure>"


def _draw_curve(curve: Series, x_axis: _Axis, y_axis: _Axis) -> str:
    colour = f'class="run{curve.run % COLOURS}"'
    if not curve.dots and len(curve.points) != 1:
        line = " ".join(f"{x_axis.pixel(x)},{y_axis.pixel(y)}" for x, y in curve.points)
        return f'<polyline {colour} points="{line}"><title>{escape(curve.name)}</title></polyline>'
    circles = []
    for x, y in curve.points:
        centre = f'cx="{x_axis.pixel(x)}" cy="{y_axis.pixel(y)}"'
        tooltip = escape(f"{curve.name}: {y:.4f} at {short_number(x)}")
        circles.append(f'<circle {colour} {centre} r="3.5"><title>{tooltip}</title></circle>')
    return "".join(circles)
