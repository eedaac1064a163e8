"""A host's status as plain data, and as text for a terminal."""

import math
from typing import Any

from highball.comm.rpc import sites_pb2 as pb
from highball.common.logs import escape_control_characters
from highball.common.text import duration, table

_SITE_FIELDS = [field.name for field in pb.SiteStatus.DESCRIPTOR.fields]


def as_data(status: pb.Status) -> dict[str, Any]:
    """What `status --json` prints. JSON has no NaN, so a number that is not finite becomes null."""
    return {
        "step": status.step,
        "total_steps": status.total_steps,
        "loss": _finite(status.loss) if status.HasField("loss") else None,
        "tokens": status.tokens,
        "seconds_left": _finite(status.seconds_left) if status.HasField("seconds_left") else None,
        "finished": status.finished,
        "pause": status.pause,
        "sync": status.sync,
        "sites": [{name: _finite(getattr(site, name)) for name in _SITE_FIELDS} for site in status.sites],
        "losses": [[point.step, point.loss] for point in status.losses if math.isfinite(point.loss)],
    }


def as_text(status: pb.Status) -> str:
    progress = [f"Step {status.step:,} of {status.total_steps:,}", f"{status.tokens:,} tokens synced"]
    if status.HasField("loss"):
        progress.insert(1, f"loss {status.loss:.4f}")
    if status.finished:
        progress.append("finished")
    elif 0 < status.seconds_left < math.inf:
        progress.append(f"{duration(status.seconds_left)} left")
    lines = [", ".join(progress) + "."]
    lines += [_one_line(text) for text in (status.sync and f"Syncing with {status.sync}.", status.pause) if text]
    header = ["site", "state", "tokens/s", "share of tokens", "up/down Mbit/s", "round trip", "waiting", "note"]
    rows = [_row(site, status.tokens) for site in status.sites]
    return "\n".join([*lines, "", table(header, rows) if rows else "No site has joined yet."])


def _row(site: pb.SiteStatus, all_tokens: int) -> list[str]:
    share = f"{site.tokens / all_tokens:.0%}" if all_tokens else "-"
    link = [f"{site.up_mbit:,.1f}/{site.down_mbit:,.1f}", f"{site.round_trip_ms:.0f} ms", f"{site.waiting_share:.1%}"]
    cells = [site.name, site.state, f"{site.tokens_per_s:,.0f}", share, *(link if site.up_mbit else "---"), site.note]
    return [_one_line(cell) for cell in cells]


def _one_line(text: str) -> str:
    return escape_control_characters(" ".join(text.split()))


def _finite(value: Any) -> Any:
    return None if isinstance(value, float) and not math.isfinite(value) else value
