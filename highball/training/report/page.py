"""Renders the report as HTML. All text from a file is escaped, and the page forbids scripts and requests."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from highball.common.settings import flag_name
from highball.common.text import abbreviated_list, byte_size, duration
from highball.training.report.advice import TIME_CATEGORIES, bottleneck_advice, time_shares
from highball.training.report.charts import COLOURS, Marker, Series, chart, short_number
from highball.training.report.history import History, Record, number

_SIGNS = {"join": "▲", "leave": "▼", "left_out": "!", "skipped": "×"}
_MAX_EVENTS = 200
_CONTENT_SECURITY_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(runs: Sequence[History]) -> str:
    title = escape(f"Highball: {abbreviated_list((run.name for run in runs), 3)}")
    advice = "".join(
        f"<h3>{_label(index, run)}</h3><p>{escape(bottleneck_advice(run))}</p>{_unreadable_notice(run)}"
        for index, run in enumerate(runs)
    )
    legend = "".join(
        f'<span class="legend"><span class="key {key}"></span>{name}</span>' for key, name in TIME_CATEGORIES.items()
    )
    signs = "Circles are held-out loss. ▲ a replica joined, ▼ one left, ! one was left out, × an update was skipped."
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_CONTENT_SECURITY_POLICY}"><title>{title}</title>
<style>{Path(__file__).with_name("page.css").read_text()}</style></head>
<body><h1>Training report</h1>{advice}
<h2>Summary</h2>{_summary(runs)}
<h2>Progress</h2><p class="quiet">{signs}</p><div class="charts">{_charts(runs)}</div>
<h2>Where each rank's time goes</h2><p>{legend}</p>{"".join(itertools.starmap(_time_table, enumerate(runs)))}
<h2>Events and settings</h2>{"".join(itertools.starmap(_details, enumerate(runs)))}
</body></html>
"""


def _label(index: int, run: History) -> str:
    return f'<span class="key run{index % COLOURS}"></span>{escape(run.name)}'


def _unreadable_notice(run: History) -> str:
    lines = abbreviated_list(map(str, run.unreadable))
    return f'<p class="quiet">These lines could not be read, and are left out: {lines}.</p>' if lines else ""


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{"".join(f"<th>{name}</th>" for name in header)}</tr>{body}</table></div>'


def _formatted(value: float | None, style: Callable[[float], str] = short_number) -> str:
    return "–" if value is None else style(value)


def _bytes_sent(update: Record) -> float:
    return sum(number(update, key) or 0 for key in ("dp_bytes", "pp_bytes", "tp_bytes"))


def _seconds(update: Record) -> float:
    return number(update, "step_s") or 0


def _mean_rate(updates: Sequence[Record], key: str) -> float | None:
    """Average a rate over updates, weighted by their durations."""
    seconds = sum(map(_seconds, updates))
    if not seconds:
        return None
    return sum((number(update, key) or 0) * _seconds(update) for update in updates) / seconds


def _summary(runs: Sequence[History]) -> str:
    def row(index: int, run: History) -> list[str]:
        last = (run.updates or [{}])[-1]
        valid = (run.of_kind("valid") or [{}])[-1]
        rates = [_mean_rate(run.steady_updates, key) for key in ("tokens_per_s", "tflops")]
        return [
            _label(index, run),
            escape(str(run.config.get("dp_mode", "–"))),
            _formatted(number(last, "step"), "{:,.0f}".format) + ("" if run.finished else ", unfinished"),
            *(_formatted(value, "{:.4f}".format) for value in (number(last, "loss"), number(valid, "valid.loss"))),
            duration(sum(map(_seconds, run.updates))),
            byte_size(sum(map(_bytes_sent, run.updates))),
            *map(_formatted, rates),
        ]

    header = ["run", "mode", "step", "loss", "held-out loss", "time", "sent", "tokens/s", "TFLOP/s"]
    return _table(header, itertools.starmap(row, enumerate(runs)))


def _events(run: History) -> list[tuple[float, str, str]]:
    """Return (step, kind, description) for each membership change, resume and skipped update."""
    verbs = {"join": "joined", "leave": "left", "left_out": "was left out of a sync"}
    events = []
    for record in run.of_kind(*verbs):
        kind = record["event"]
        events.append((record["step"], kind, f"Replica {record.get('replica')} {verbs[kind]}."))
    for record in run.of_kind("start"):
        if record["step"]:
            events.append((record["step"], "start", "The run went on from here."))
    for record in run.updates:
        if record.get("skipped"):
            events.append((record["step"], "skipped", "An update was skipped: it was not finite."))
    return sorted(events)


def _series(runs: Sequence[History], key: str, cost: Callable[[Record], float] | None = None) -> list[Series]:
    """Return each run's training and held-out curves of a metric, against the step or else the cumulative `cost`."""
    series = []
    for index, run in enumerate(runs):
        steps = [update["step"] for update in run.updates]
        x_values = itertools.accumulate(map(cost, run.updates)) if cost else steps
        x_at_step = dict(zip(steps, x_values, strict=True))
        for records, name in ((run.updates, key), (run.of_kind("valid"), f"valid.{key}")):
            points = []
            for record in records:
                y = number(record, name)
                if y is not None and record["step"] in x_at_step:
                    points.append((x_at_step[record["step"]], y))
            series.append(Series(index, run.name, points, dots=name != key))
    return series


def _charts(runs: Sequence[History]) -> str:
    markers = [
        Marker(index, step, _SIGNS[kind], f"Step {step:,.0f}: {text}")
        for index, run in enumerate(runs)
        for step, kind, text in _events(run)[-_MAX_EVENTS:]
        if kind in _SIGNS
    ]
    totals = [total for run in runs if (total := sum(map(_bytes_sent, run.updates)))]
    far_apart = bool(totals) and max(totals) > 20 * min(totals)
    charts = [
        chart("Loss against steps", "step", _series(runs, "loss"), markers),
        chart("Loss against time", "seconds of training", _series(runs, "loss", _seconds)),
        chart(
            "Loss against bytes",
            "bytes sent by the rank that logs",
            _series(runs, "loss", _bytes_sent) if totals else [],
            log=far_apart,
        ),
        chart("Throughput of the job, in tokens a second", "step", _series(runs, "tokens_per_s"), zero=True),
    ]
    if any(run.of_kind("join", "leave") for run in runs):
        charts.append(chart("Replicas", "step", _series(runs, "replicas"), zero=True))
    return "".join(charts)


def _time_table(index: int, run: History) -> str:
    def row(rank: Record) -> list[str]:
        split = time_shares(rank)
        bar = "".join(
            f'<span class="{key}" style="flex:{share:.4f}" title="{TIME_CATEGORIES[key]}: {share:.0%}"></span>'
            for key, share in split.items()
            if share > 0.002
        )
        who = (escape(str(rank.get(key, "–"))) for key in ("rank", "replica", "stage"))
        rates = (_formatted(number(rank, key)) for key in ("tokens_per_s", "tflops"))
        return [*who, f'<div class="bar">{bar}</div>', *(f"{share:.0%}" for share in split.values()), *rates]

    categories = ["compute", "pipeline", "sync", "data", "saving", "evaluation"]
    header = ["rank", "replica", "stage", "", *categories, "tokens/s", "TFLOP/s"]
    content = _table(header, map(row, run.ranks)) if run.ranks else "<p>Nothing yet.</p>"
    return f"<h3>{_label(index, run)}</h3>{content}"


def _details(index: int, run: History) -> str:
    rows = [[escape(flag_name(name)), escape(str(value))] for name, value in run.config.items()]
    settings = f"<details><summary>Settings</summary>{_table(['flag', 'value'], rows)}</details>"
    return f"<h3>{_label(index, run)}</h3>{_event_list(run)}{settings}"


def _event_list(run: History) -> str:
    events = _events(run)
    if not events:
        return '<p class="quiet">No replica joined or left, and no update was skipped.</p>'
    items = "".join(f"<li>Step {step:,.0f}: {escape(text)}</li>" for step, _, text in events[-_MAX_EVENTS:])
    summary = f"{len(events):,} events"
    if len(events) > _MAX_EVENTS:
        summary += f", of which the last {_MAX_EVENTS}"
    expanded = " open" if len(events) <= 12 else ""
    return f"<details{expanded}><summary>{summary}</summary><ul>{items}</ul></details>"
