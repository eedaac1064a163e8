"""`highball train`, with a note after every update: the time, the members, and a checksum of the global model.

The first two arguments are the file for the notes, and the least seconds that an update is to take.
"""

import json
import sys
import time
from typing import Any

from highball.cli.main import main
from highball.common.digests import checksum
from highball.data_parallel.outer.vectors import master_weights
from highball.training.trainer import Trainer

_update = Trainer.update


def update(trainer: Any) -> None:
    started = time.monotonic()
    _update(trainer)
    scheduler = trainer.data_parallel.scheduler
    commit = trainer.coordinator._commits.latest
    weights = scheduler.outer.global_weights if scheduler else master_weights(trainer.state.model.weights.chunks)
    note = {
        "rank": trainer.config.layout.rank,
        "time": time.time(),
        "step": trainer.progress.step,
        "syncs": scheduler.syncs_applied if scheduler else trainer.progress.update,
        "members": commit.quorum.members,
        "history": commit.quorum.first_token,
        "model": "".join(checksum(vector.numpy().data) for vector in weights.values()),
    }
    with open(sys.argv[1], "a") as notes:
        print(json.dumps(note), file=notes)
    time.sleep(max(0, float(sys.argv[2]) - (time.monotonic() - started)))


if __name__ == "__main__":
    Trainer.update = update  # type: ignore[method-assign, assignment]
    sys.exit(main(["train", *sys.argv[3:]]))
