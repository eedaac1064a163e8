"""The report's HTML. Everything that comes from a file is escaped, and the page forbids scripts and requests."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from html import escape
from pathlib import Path

from highball.common.text import byte_size, duration, some_of
from highball.training.report.advice import SPLIT, shares, verdict
from highball.training.report.charts import COLOURS, Marker, Series, chart, short
from highball.training.report.history import History, Record, number

_SIGNS = {"join": "▲", "leave": "▼", "left_out": "!", "skipped": "×"}
_MOST_EVENTS = 200
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def render(runs: Sequence[History]) -> str:
    title = escape(f"Highball: {some_of((run.name for run in runs), 3)}")
    verdicts = "".join(
        f"<h3>{_label(n, run)}</h3><p>{escape(verdict(run))}</p>{_caveat(run)}" for n, run in enumerate(runs)
    )
    legend = "".join(
        f'<span class="legend"><span class="key {key}"></span>{name}</span>' for key, name in SPLIT.items()
    )
    signs = "Circles are held-out loss. ▲ a replica joined, ▼ one left, ! one was left out, × an update was skipped."
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}"><title>{title}</title>
<style>{Path(__file__).with_name("page.css").read_text()}</style></head>
<body><h1>Training report</h1>{verdicts}
<h2>Summary</h2>{_summary(runs)}
<h2>Progress</h2><p class="quiet">{signs}</p><div class="charts">{_charts(runs)}</div>
<h2>Where each rank's time goes</h2><p>{legend}</p>{"".join(itertools.starmap(_ranks, enumerate(runs)))}
<h2>Events and settings</h2>{"".join(itertools.starmap(_details, enumerate(runs)))}
</body></html>
"""


def _label(index: int, run: History) -> str:
    return f'<span class="key run{index % COLOURS}"></span>{escape(run.name)}'


def _caveat(run: History) -> str:
    lines = some_of(map(str, run.unreadable))
    return f'<p class="quiet">These lines could not be read, and are left out: {lines}.</p>' if lines else ""


def _table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    body = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    return f'<div class="scroll"><table><tr>{"".join(f"<th>{name}</th>" for name in header)}</tr>{body}</table></div>'


def _shown(value: float | None, style: Callable[[float], str] = short) -> str:
    return "–" if value is None else style(value)


def _sent(update: Record) -> float:
    return sum(number(update, key) or 0 for key in ("dp_bytes", "pp_bytes", "tp_bytes"))


def _seconds(update: Record) -> float:
    return number(update, "step_s") or 0


def _summary(runs: Sequence[History]) -> str:
    def row(index: int, run: History) -> list[str]:
        last, valid = (run.updates or [{}])[-1], (run.of_kind("valid") or [{}])[-1]
        steady = run.updates[2:] or run.updates
        seconds = sum(map(_seconds, steady))
        rates = [
            sum((number(u, key) or 0) * _seconds(u) for u in steady) / seconds if seconds else None
            for key in ("tokens_per_s", "tflops")
        ]
        return [
            _label(index, run),
            escape(str(run.config.get("dp_mode", "–"))),
            _shown(number(last, "step"), "{:,.0f}".format) + ("" if run.finished else ", unfinished"),
            *(_shown(value, "{:.4f}".format) for value in (number(last, "loss"), number(valid, "valid.loss"))),
            duration(sum(map(_seconds, run.updates))),
            byte_size(sum(map(_sent, run.updates))),
            *map(_shown, rates),
        ]

    header = ["run", "mode", "step", "loss", "held-out loss", "time", "sent", "tokens/s", "TFLOP/s"]
    return _table(header, itertools.starmap(row, enumerate(runs)))


def _events(run: History) -> list[tuple[float, str, str]]:
    verbs = {"join": "joined", "leave": "left", "left_out": "was left out of a sync"}
    events = [(e["step"], e["event"], f"Replica {e.get('replica')} {verbs[e['event']]}.") for e in run.of_kind(*verbs)]
    events += [(e["step"], "start", "The run went on from here.") for e in run.of_kind("start") if e["step"]]
    events += [
        (u["step"], "skipped", "An update was skipped: it was not finite.") for u in run.updates if u.get("skipped")
    ]
    return sorted(events)


def _charts(runs: Sequence[History]) -> str:
    def series(key: str, cost: Callable[[Record], float] | None = None) -> list[Series]:
        found = []
        for index, run in enumerate(runs):
            steps = [update["step"] for update in run.updates]
            places = dict(zip(steps, itertools.accumulate(map(cost, run.updates)) if cost else steps, strict=True))
            for records, name in ((run.updates, key), (run.of_kind("valid"), f"valid.{key}")):
                points = [
                    (places[r["step"]], y)
                    for r in records
                    if r["step"] in places and (y := number(r, name)) is not None
                ]
                found.append(Series(index, run.name, points, dots=name != key))
        return found

    markers = [
        Marker(index, step, _SIGNS[kind], f"Step {step:,.0f}: {text}")
        for index, run in enumerate(runs)
        for step, kind, text in _events(run)[-_MOST_EVENTS:]
        if kind in _SIGNS
    ]
    totals = [total for run in runs if (total := sum(map(_sent, run.updates)))]
    far_apart = bool(totals) and max(totals) > 20 * min(totals)
    charts = [
        chart("Loss against steps", "step", series("loss"), markers),
        chart("Loss against time", "seconds of training", series("loss", _seconds)),
        chart(
            "Loss against bytes",
            "bytes sent by the rank that logs",
            series("loss", _sent) if totals else [],
            log=far_apart,
        ),
        chart("Throughput of the job, in tokens a second", "step", series("tokens_per_s"), zero=True),
    ]
    if any(run.of_kind("join", "leave") for run in runs):
        charts.append(chart("Replicas", "step", series("replicas"), zero=True))
    return "".join(charts)


def _ranks(index: int, run: History) -> str:
    def row(rank: Record) -> list[str]:
        split = shares(rank)
        bar = "".join(
            f'<span class="{k}" style="flex:{v:.4f}" title="{SPLIT[k]}: {v:.0%}"></span>'
            for k, v in split.items()
            if v > 0.002
        )
        who = (escape(str(rank.get(key, "–"))) for key in ("rank", "replica", "stage"))
        rates = (_shown(number(rank, key)) for key in ("tokens_per_s", "tflops"))
        return [*who, f'<div class="bar">{bar}</div>', *(f"{share:.0%}" for share in split.values()), *rates]

    header = [
        "rank",
        "replica",
        "stage",
        "",
        "compute",
        "pipeline",
        "sync",
        "data",
        "saving",
        "evaluation",
        "tokens/s",
        "TFLOP/s",
    ]
    return f"<h3>{_label(index, run)}</h3>" + (
        _table(header, map(row, run.ranks)) if run.ranks else "<p>Nothing yet.</p>"
    )


def _details(index: int, run: History) -> str:
    events = _events(run)
    items = "".join(f"<li>Step {step:,.0f}: {escape(text)}</li>" for step, _, text in events[-_MOST_EVENTS:])
    count = f"{len(events):,} events" + f", of which the last {_MOST_EVENTS}" * (len(events) > _MOST_EVENTS)
    listed = f"<details{' open' * (len(events) <= 12)}><summary>{count}</summary><ul>{items}</ul></details>"
    settings = _table(
        ["flag", "value"], ([escape("--" + k.replace("_", "-")), escape(str(v))] for k, v in run.config.items())
    )
    none = '<p class="quiet">No replica joined or left, and no update was skipped.</p>'
    folded = f"<details><summary>Settings</summary>{settings}</details>"
    return f"<h3>{_label(index, run)}</h3>{listed if events else none}{folded}"
