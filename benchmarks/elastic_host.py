"""`highball train`, with a note after every update: the time, the members, and a checksum of the global model.

The first two arguments are the file for the notes, and the least seconds that an update is to take.
"""

import json
import sys
import time
from typing import Any

from highball.cli.main import main
from highball.common.digests import checksum
from highball.training import trainer as loop

_update = loop.update


def update(run: Any, reporter: Any) -> None:
    started = time.monotonic()
    _update(run, reporter)
    mode = run.mode
    commit = mode.context.consensus.latest
    weights = mode.masters if mode.exact else mode.g
    note = {
        "rank": run.config.layout.rank,
        "time": time.time(),
        "step": run.progress.step,
        "syncs": run.progress.update if mode.exact else mode.state()["syncs_applied"],
        "members": commit.quorum.members,
        "history": commit.quorum.first_token,
        "model": "".join(checksum(vector.numpy().data) for vector in weights.values()),
    }
    with open(sys.argv[1], "a") as notes:
        print(json.dumps(note), file=notes)
    time.sleep(max(0, float(sys.argv[2]) - (time.monotonic() - started)))


if __name__ == "__main__":
    loop.update = update
    sys.exit(main(["train", *sys.argv[3:]]))
