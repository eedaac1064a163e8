"""`highball report` writes an HTML page of charts from metrics files."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from highball.common.errors import UsageError
from highball.common.logs import escape_control_characters
from highball.common.text import abbreviated_list
from highball.training.config.flags import Parser
from highball.training.report.advice import bottleneck_advice
from highball.training.report.history import read_history
from highball.training.report.page import render


def main(arguments: Sequence[str], description: str) -> None:
    parser = Parser("highball report", f"{description} A run may still be in progress.")
    parser.usage = "%(prog)s METRICS… [--output FILE]"
    parser.add_argument("files", metavar="METRICS", nargs="+", help="What --metrics-file wrote. Several are overlaid.")
    parser.add_argument("--output", "-o", metavar="FILE", default="report.html", help="Default: report.html.")
    parsed = parser.parse(arguments)
    paths = [os.path.abspath(os.path.expanduser(file)) for file in parsed.files]
    output = Path(parsed.output).expanduser()
    common_folder = os.path.commonpath([os.path.dirname(path) for path in paths])
    runs = [
        read_history(file, os.path.relpath(path, common_folder)) for file, path in zip(parsed.files, paths, strict=True)
    ]
    if output.exists() and any(output.samefile(path) for path in paths):
        raise UsageError(f"--output {output} is one of the metrics files. Choose another.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(render(runs), encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write --output {output}: {error.strerror}.") from None
    for run in runs:
        if run.unreadable:
            lines = abbreviated_list(map(str, run.unreadable))
            print(
                escape_control_characters(f"Warning: {run.name} has lines that cannot be read: {lines}."),
                file=sys.stderr,
            )
        print(escape_control_characters(f"{run.name}: {bottleneck_advice(run)}"))
    print(f"Wrote {output}.")
