"""`highball train`, with a note after every update: the time, the members, and a checksum of the shared model.

The first two arguments are the file for the notes, and the least seconds that an update is to take.
"""

import json
import sys
import time
from typing import Any

from highball.cli.main import main
from highball.digests import checksum
from highball.training import loop

_update = loop.update


def update(run: Any, reporter: Any) -> None:
    started = time.monotonic()
    _update(run, reporter)
    mode, verdict = run.mode, run.mode.context.consensus.latest
    sums = [checksum(vector.numpy().data) for vector in (mode.masters if mode.exact else mode.g).values()]
    with open(sys.argv[1], "a") as notes:
        print(
            json.dumps([run.config.layout.rank, time.time(), verdict.applied, verdict.quorum.members, "".join(sums)]),
            file=notes,
        )
    time.sleep(max(0, float(sys.argv[2]) - (time.monotonic() - started)))


if __name__ == "__main__":
    loop.update = update
    sys.exit(main(["train", *sys.argv[3:]]))
