"""Line charts as inline SVG. They need no script, and follow the page's colours."""

import math
from collections.abc import Callable, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 520, 280, 52, 16, 10, 42
_MOST_POINTS = 400
COLOURS = 8
Point = tuple[float, float]


class Series(NamedTuple):
    run: int
    name: str
    points: Sequence[Point]
    dots: bool = False


class Marker(NamedTuple):
    run: int
    x: float
    sign: str
    text: str


def short(value: float) -> str:
    for limit, unit in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if abs(value) >= limit:
            return f"{value / limit:.4g}{unit}"
    return f"{value:.4g}"


class _Axis:
    def __init__(self, values: Sequence[float], start: float, stop: float, zero: bool, log: bool) -> None:
        self._scale: Callable[[float], float] = math.log10 if log else float
        low = self._scale(0 if zero and not log else min(values))
        high = self._scale(max(values))
        high = high if high - low > 1e-9 * max(1, abs(high)) else low + max(1, abs(low))
        power = 10 ** math.floor(math.log10((high - low) / 6))
        step = max(log, next(power * m for m in (1, 2, 5, 10, 20) if power * m * 6 >= high - low))
        first, last = math.floor(low / step), math.ceil(high / step)
        self._low = first * step
        self._high = last * step
        self._start = start
        self._stop = stop
        self.ticks = [10.0 ** (n * step) if log else n * step for n in range(first, last + 1)]

    def at(self, value: float) -> str:
        share = (self._scale(value) - self._low) / (self._high - self._low)
        return f"{self._start + share * (self._stop - self._start):.1f}"


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Means over runs of points."""
    size = -(-len(points) // _MOST_POINTS) or 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(sum(x for x, _ in run) / len(run), sum(y for _, y in run) / len(run)) for run in runs]


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    markers: Sequence[Marker] = (),
    zero: bool = False,
    log: bool = False,
) -> str:
    series = [own._replace(points=_thinned([p for p in own.points if p[0] > 0 or not log])) for own in series]
    if not (points := [point for own in series for point in own.points]):
        return f'<figure><figcaption>{title}</figcaption><p class="quiet">Nothing to show yet.</p></figure>'
    floor, right = _HEIGHT - _BOTTOM, _WIDTH - _RIGHT
    xs = _Axis([x for x, _ in points] + [marker.x for marker in markers], _LEFT, right, False, log)
    ys = _Axis([y for _, y in points], floor, _TOP, zero, False)
    parts = [f'<path class="grid" d="M{_LEFT} {ys.at(y)}H{right}"/>' for y in ys.ticks]
    parts += [f'<text x="{_LEFT - 6}" y="{ys.at(y)}" dy="4" text-anchor="end">{short(y)}</text>' for y in ys.ticks]
    parts += [f'<text x="{xs.at(x)}" y="{floor + 16}" text-anchor="middle">{short(x)}</text>' for x in xs.ticks]
    parts.append(f'<text x="{(_LEFT + right) / 2}" y="{_HEIGHT - 6}" text-anchor="middle">{x_label}</text>')
    for own in series:
        colour = f'class="run{own.run % COLOURS}"'
        if own.dots or len(own.points) == 1:
            tips = ((x, y, escape(f"{own.name}: {y:.4f} at {short(x)}")) for x, y in own.points)
            parts += [
                f'<circle {colour} cx="{xs.at(x)}" cy="{ys.at(y)}" r="3.5"><title>{t}</title></circle>'
                for x, y, t in tips
            ]
        else:
            line = " ".join(f"{xs.at(x)},{ys.at(y)}" for x, y in own.points)
            parts.append(f'<polyline {colour} points="{line}"><title>{escape(own.name)}</title></polyline>')
    for run, x, sign, text in markers:
        place = f'x="{xs.at(x)}" y="{floor - 4}" text-anchor="middle"'
        parts.append(f'<text class="marker run{run % COLOURS}" {place}>{sign}<title>{escape(text)}</title></text>')
    svg = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{svg}</figure>"
